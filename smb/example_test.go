package smb_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"

	"github.com/weft/weft/smb"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// A TCP client reaches a TCP server, with SMB Direct between a Connector and a Gateway.
func Example() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	server, err := net.Listen("tcp", "127.0.0.1:0") // stands for Samba
	check(err)
	defer server.Close()

	gateway := &smb.Gateway{Backend: server.Addr().String()}
	direct, err := gateway.Listen(ctx, "rdma", "127.0.0.1:0")
	check(err)
	go func() { check(gateway.Serve(ctx, direct)) }()

	connector := &smb.Connector{Server: direct.Addr().String()}
	local, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	go func() { check(connector.Serve(ctx, local)) }()

	client, err := net.Dial("tcp", local.Addr().String())
	check(err)
	defer client.Close()
	_, err = client.Write([]byte("\x00\x00\x00\x05hello"))
	check(err)

	accepted, err := server.Accept()
	check(err)
	defer accepted.Close()
	frame := make([]byte, 9)
	_, err = io.ReadFull(accepted, frame)
	check(err)
	fmt.Printf("%s\n", frame[4:])
	// Output: hello
}
