// Package smb carries SMB 3 over RDMA for clients and servers that know only TCP.
//
// This serves the RDMA clients of one network from the Samba on this host, which
// takes them all for 127.0.0.1:
//
//	gateway := &smb.Gateway{
//		Backend: "127.0.0.1:445",
//		Options: smb.Options{Allow: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}},
//	}
//	ln, err := gateway.Listen(ctx, "rdma", "192.0.2.1") // on SMB Direct's usual ports
//	err = gateway.Serve(ctx, ln)                        // until ctx ends
//
// The package has a part for each end of the RDMA link:
//
//	client --TCP--> Connector --RDMA--> Gateway --TCP--> server
//
// A [Gateway] stands in front of a TCP server such as Samba, and accepts SMB Direct
// clients. A [Connector] stands beside TCP clients and dials an SMB Direct server.
// Either works without the other.
//
// Both change only READ and WRITE, whose data moves by RDMA on one side and within
// the message on the other. They hold no keys: every other message, and all that are
// signed or encrypted, pass as they are. They never answer a request themselves, so a
// restart loses nothing that was acknowledged.
//
// # Running one
//
// Set the fields, and do not change them afterwards. A Gateway serves the listener
// from its own Listen, and a Connector any net.Listener. Serve owns the listener, and
// returns when its context has ended and every client is closed. Each client has a
// connection of its own to the server, and a failure ends only that pair.
//
// # Traps
//
//   - The server sees the gateway's address in place of the client's, unless
//     Gateway.Transparent or Gateway.Sources is set. So only loopback gets in until
//     Options.Allow names more.
//   - Nothing is logged without Options.Log, not even why a client was dropped.
//   - A signed request that names RDMA descriptors cannot be rewritten, and ends its
//     connection.
//   - Signed and encrypted messages must fit the peer's largest, which with Linux is
//     about 170 KiB. For Linux clients that encrypt, set "smb2 max read = 131072" in Samba.
package smb
