package nfs_test

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/weft/weft/nfs"
)

func ExampleGateway() {
	gateway := &nfs.Gateway{
		Backend: "127.0.0.1:2049",
		Options: nfs.Options{Allow: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}},
	}
	ctx, stop := context.WithCancel(context.Background())
	ln, err := gateway.Listen(ctx, "rdma", "127.0.0.1:0") // usually ":20049"
	if err != nil {
		panic(err)
	}
	stop() // a daemon would stop on a signal
	fmt.Println(gateway.Serve(ctx, ln))
	// Output: <nil>
}
