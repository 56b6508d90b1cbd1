package weft_test

import (
	"fmt"
	"log"

	"github.com/weft/weft"
)

func ExampleListenPacket() {
	server, err := weft.ListenPacket("rdma", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	client, err := weft.DialPacket("rdma", server.LocalAddr().String())
	if err != nil {
		log.Fatal(err)
	}
	if _, err := client.Write([]byte("hello")); err != nil {
		log.Fatal(err)
	}
	buffer := make([]byte, 2048)
	n, peer, err := server.ReadFromAddrPort(buffer)
	if err != nil {
		log.Fatal(err)
	}
	// No device serves the loopback address. The Choice's String says so.
	fmt.Printf("%s over %s\n", buffer[:n], server.ChoiceFor(peer).Provider)

	client.Close()
	server.Close()
	// Output: hello over udp
}
