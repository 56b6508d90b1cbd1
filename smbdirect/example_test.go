package smbdirect_test

import (
	"context"
	"fmt"
	"log"

	"github.com/weft/weft/rdma"
	"github.com/weft/weft/smbdirect"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// A client sends a descriptor in a message, and the server fetches the data by RDMA Read.
func Example() {
	ctx := context.Background()
	ln, err := smbdirect.Listen("rdma", "127.0.0.1:0")
	check(err)
	defer ln.Close()
	client, err := smbdirect.Dial("rdma", ln.Addr().String())
	check(err)
	defer client.Close()
	server, err := ln.AcceptConn(ctx)
	check(err)
	defer server.Close()

	source, err := client.Register([]byte("the file's data"), rdma.AccessRemoteRead)
	check(err)
	check(client.Write(ctx, smbdirect.Describe(source).Append(nil)))

	request, err := server.ReadMessage(ctx)
	check(err)
	defer request.Release()
	from, err := smbdirect.ParseDescriptors(nil, request.Bytes())
	check(err)
	target, err := server.Register(make([]byte, 15), 0)
	check(err)
	check(server.ReadRemote(target.Slice(0, 15), from))
	fmt.Printf("%s\n", target.Data)
	// Output: the file's data
}
