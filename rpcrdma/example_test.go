package rpcrdma_test

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/weft/weft/rpcrdma"
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func words(w ...uint32) []byte {
	b, err := binary.Append(nil, binary.BigEndian, w)
	check(err)
	return b
}

// A null call, the ping of every RPC program.
func Example() {
	ctx := context.Background()
	ln, err := rpcrdma.Listen("rdma", "127.0.0.1:0")
	check(err)
	defer ln.Close()
	go func() {
		server, err := ln.AcceptConn(ctx)
		check(err)
		defer server.Close()
		call, err := server.ReadMessage(ctx)
		check(err)
		xid := binary.BigEndian.Uint32(call.Bytes())
		call.Release()
		check(server.Write(ctx, words(xid, 1, 0, 0, 0, 0))) // a reply: accepted, and successful
	}()

	client, err := rpcrdma.Dial("rdma", ln.Addr().String())
	check(err)
	defer client.Close()
	check(client.Write(ctx, words(7, 0, 2, 100003, 3, 0, 0, 0, 0, 0)))
	reply, err := client.ReadMessage(ctx)
	check(err)
	defer reply.Release()
	fmt.Printf("%x\n", reply.Bytes()[:8])
	// Output: 0000000700000001
}
