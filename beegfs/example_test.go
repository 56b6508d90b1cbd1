package beegfs_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"

	"github.com/weft/weft/beegfs"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// answer serves one request of four bytes.
func answer(ln net.Listener) {
	c, err := ln.Accept()
	check(err)
	defer c.Close()
	_, err = io.ReadFull(c, make([]byte, 4)) // all of the client's turn
	check(err)
	_, err = c.Write([]byte("pong"))
	check(err)
}

func ask(c net.Conn) string {
	_, err := c.Write([]byte("ping"))
	check(err)
	response := make([]byte, 4)
	_, err = io.ReadFull(c, response)
	check(err)
	return string(response)
}

func Example() {
	ctx := context.Background()
	ln, err := beegfs.Listen("rdma", "127.0.0.1:0")
	check(err)
	defer ln.Close()
	go answer(ln)

	dialer := beegfs.Dialer{Options: beegfs.Options{Buffers: beegfs.Buffers{Count: 36, Size: 64 << 10}}}
	c, err := dialer.DialConn(ctx, "rdma", ln.Addr().String())
	check(err)
	defer c.Close()
	fmt.Println(ask(c))
	// Output: pong
}

func ExamplePool() {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	defer ln.Close()
	go answer(ln)

	// The server has no RDMA, so the pool falls back.
	addr := ln.Addr().(*net.TCPAddr).AddrPort()
	pool, err := beegfs.NewPool([]beegfs.Route{{Addr: addr}, {Addr: addr, TCP: true}}, beegfs.PoolConfig{Network: "shm"})
	check(err)
	defer pool.Close()

	c, err := pool.Get(context.Background())
	check(err)
	defer pool.Put(c)
	fmt.Println(ask(c), "- over TCP:", c.Path().Route.TCP, "- routes passed over:", len(c.Path().PassedOver))
	// Output: pong - over TCP: true - routes passed over: 1
}
