package rdmatest_test

import (
	"context"
	"fmt"
	"log"

	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/rdmatest"
)

// This protocol frees a buffer before its Send has completed. It would get away
// with that on most software providers, and send the wrong bytes on a device.
func ExampleFake() {
	must := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx := context.Background()
	fake := rdmatest.NewFake(rdmatest.FakeConfig{Seed: 1})

	listener, err := fake.Listen(ctx, rdma.Addr{}, rdma.ListenOptions{})
	must(err)
	defer listener.Close()
	go func() {
		request, err := listener.Next(ctx)
		must(err)
		server, err := request.Open(rdma.Config{})
		must(err)
		defer server.Close()
		inbox, err := server.Alloc(5, 0)
		must(err)
		must(server.PostReceive([]rdma.Receive{{Local: inbox.Slice(0, 5)}}))
		must(request.Accept(ctx, rdma.Params{}))
		for err == nil {
			_, err = rdma.Await(ctx, server, make([]rdma.Completion, 1))
		}
	}()

	client, err := fake.Resolve(ctx, rdma.Route{Remote: listener.Addr()}, rdma.Config{})
	must(err)
	defer client.Close()
	_, err = client.Connect(ctx, rdma.Params{})
	must(err)
	outbox, err := client.Alloc(5, 0)
	must(err)
	_, err = client.Post([]rdma.Work{{ID: 7, Op: rdma.OpSend, Signal: true, Local: outbox.Slice(0, 5)}})
	must(err)
	must(client.Deregister(outbox)) // too soon

	fmt.Println(fake.Misuse())
	// Output: a region was deregistered while outstanding work named it
}
