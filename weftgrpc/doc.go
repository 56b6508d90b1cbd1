// Package weftgrpc runs gRPC services and generated stubs, unchanged, over weft. It replaces
// HTTP/2 with a lighter protocol of its own. Change only how the server and the client are made:
//
//	ln, err := (&weft.ListenConfig{AcceptTCP: true}).Listen(ctx, "rdma", ":7471")
//	s := weftgrpc.NewServer()
//	pb.RegisterGreeterServer(s, impl)
//	err = s.Serve(ln)
//
//	cc, err := weftgrpc.NewClient("host:7471")
//	client := pb.NewGreeterClient(cc)
//
// Metadata, deadlines, statuses, codecs, compressors, credentials, interceptors and stats
// handlers are gRPC's own. The options have gRPC's names, but come from this package. Nothing is
// encrypted without [Creds] and [WithTransportCredentials].
//
// # Moving one side at a time
//
// Stock gRPC is the usual kind, on HTTP/2. A [Server] also answers stock clients, if its listener
// has AcceptTCP. A [ClientConn] falls back to HTTP/2 at a stock server, and [ClientConn.Path] tells
// whether it has.
//
// # What is missing
//
// A ClientConn has one server: there are no resolvers, load balancers or retry policies.
// docs/grpc.md has the whole list.
package weftgrpc
