package weftgrpc_test

import (
	"context"
	"fmt"
	"log"

	"google.golang.org/grpc/health"
	pb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/weft/weft"
	"github.com/weft/weft/weftgrpc"
)

// The health service of gRPC stands for a service of yours, with its generated stubs.
func Example() {
	ln, err := weft.Listen("rdma", "127.0.0.1:0")
	if err != nil {
		log.Panic(err)
	}
	server := weftgrpc.NewServer()
	pb.RegisterHealthServer(server, health.NewServer())
	defer server.Stop()
	go server.Serve(ln) //nolint:errcheck // ends at Stop

	cc, err := weftgrpc.NewClient(ln.Addr().String())
	if err != nil {
		log.Panic(err)
	}
	defer cc.Close()
	reply, err := pb.NewHealthClient(cc).Check(context.Background(), &pb.HealthCheckRequest{})
	fmt.Println(reply.GetStatus(), err)
	// Output: SERVING <nil>
}
