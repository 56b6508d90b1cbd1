package nfs_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"log"
	"net"

	"github.com/weft/weft/nfs"
	"github.com/weft/weft/rpcrdma"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// answerNull stands for an NFS server on TCP. It answers one null call.
func answerNull(ln net.Listener) {
	c, err := ln.Accept()
	check(err)
	defer c.Close()
	var call [11]uint32 // the record mark, and then the XID
	check(binary.Read(c, binary.BigEndian, &call))
	check(binary.Write(c, binary.BigEndian, []uint32{1<<31 | 24, call[1], 1, 0, 0, 0, 0}))
}

// An RDMA client pings a TCP server through a Gateway.
func Example() {
	backend, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	defer backend.Close()
	go answerNull(backend)

	ctx, stop := context.WithCancel(context.Background())
	gateway := &nfs.Gateway{Backend: backend.Addr().String()}
	ln, err := gateway.Listen(ctx, "rdma", "127.0.0.1:0") // usually ":20049"
	check(err)
	stopped := make(chan error)
	go func() { stopped <- gateway.Serve(ctx, ln) }()

	dialer := rpcrdma.Dialer{Options: rpcrdma.Options{Binding: nfs.Binding{}}}
	client, err := dialer.DialContext(ctx, "rdma", ln.Addr().String())
	check(err)
	defer client.Close()
	// The record mark, the XID 7, and a call in RPC 2 to procedure 0 of NFS 3, with no credential.
	check(binary.Write(client, binary.BigEndian, []uint32{1<<31 | 40, 7, 0, 2, 100003, 3, 0, 0, 0, 0, 0}))
	var reply [7]uint32
	check(binary.Read(client, binary.BigEndian, &reply))

	stop() // a daemon would stop on a signal
	check(<-stopped)
	fmt.Println("a reply to call", reply[1], "- calls served:", gateway.Stats().Transport.Calls)
	// Output: a reply to call 7 - calls served: 1
}
