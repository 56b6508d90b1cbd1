// Package smb carries SMB 3 over RDMA for clients and servers that know only TCP.
//
// A [Gateway] stands in front of a TCP server such as Samba, and accepts SMB Direct
// clients. A [Connector] stands beside TCP clients and dials an SMB Direct server.
//
// Both change only READ and WRITE, whose data moves by RDMA on one side and within
// the message on the other. They hold no keys: every other message, and all that are
// signed or encrypted, pass as they are. They never answer a request themselves, so
// a restart loses nothing that was acknowledged.
package smb
