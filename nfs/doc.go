// Package nfs carries NFS over RDMA for clients and servers that know only TCP.
//
// This serves the RDMA clients of one network from the NFS server on this host,
// which gives them all the rights of 127.0.0.1:
//
//	gateway := &nfs.Gateway{
//		Backend: "127.0.0.1:2049",
//		Options: nfs.Options{Allow: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}},
//	}
//	ln, err := gateway.Listen(ctx, "rdma", ":20049")
//	err = gateway.Serve(ctx, ln) // until ctx ends
//
// The package has a part for each end of the RDMA link:
//
//	client --TCP--> Connector --RDMA--> Gateway --TCP--> server
//
// A [Gateway] stands in front of a TCP server and accepts RDMA clients, such as
// Linux's. A [Connector] stands beside TCP clients and dials an RDMA server. Either
// works without the other. Both pass RPC messages through, and make up no reply but
// errors, so a restart loses nothing that was acknowledged. They lower the sizes
// that a server offers to those they carry, which is 4 MiB of data by default.
//
// [Binding] is NFS's part of RPC over RDMA (RFC 8267), for programs that use package
// rpcrdma themselves. A Go NFS server needs only that, and no gateway.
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
//   - Linux's RDMA client comes from an unprivileged port, and so does the gateway on
//     its behalf: the export needs the option "insecure". See also Connector.Insecure.
//   - MOUNT and locking in version 3, and callbacks in version 4.0, use connections
//     of their own, which do not pass through here.
package nfs
