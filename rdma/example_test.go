package rdma_test

import (
	"context"
	"fmt"

	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// A protocol written straight on the seam: the server says in its private data
// where a buffer is, and the client fetches it with a Read.
func Example() {
	ctx := context.Background()
	ln, err := (&auto.ListenConfig{}).Listen(ctx, "rdma", "127.0.0.1:0")
	check(err)
	defer ln.Close()

	finished := make(chan struct{})
	defer close(finished)
	go func() {
		request, err := ln.Next(ctx)
		check(err)
		ep, err := request.Open(rdma.Config{})
		check(err)
		defer ep.Close()
		motto, err := ep.Register([]byte("warp and weft"), rdma.AccessRemoteRead)
		check(err)
		where := fmt.Appendln(nil, motto.Remote.Addr, motto.Remote.Key, len(motto.Data))
		check(request.Accept(ctx, rdma.Params{PrivateData: where, ReadsIn: 1}))
		<-finished // the Read is served while this goroutine is elsewhere
	}()

	var (
		at   rdma.Remote
		size uint16
	)
	ep, _, err := (&auto.Dialer{}).Dial(ctx, "rdma", ln.Addr().String(), func(ctx context.Context, ep rdma.Outgoing) error {
		reply, err := ep.Connect(ctx, rdma.Params{ReadsOut: 1})
		if err == nil {
			_, err = fmt.Sscanln(string(reply.PrivateData), &at.Addr, &at.Key, &size)
		}
		return err
	})
	check(err)
	defer ep.Close()

	buf, err := ep.Alloc(int(size), 0)
	check(err)
	_, err = ep.Post([]rdma.Work{{Op: rdma.OpRead, Signal: true, Local: buf.Slice(0, len(buf.Data)), Remote: at}})
	check(err)
	_, err = rdma.Await(ctx, ep, make([]rdma.Completion, 1))
	check(err)
	fmt.Println(string(buf.Data))
	// Output: warp and weft
}
