package weft_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/weft/weft"
)

func Example() {
	ln, err := weft.Listen("rdma", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	defer ln.Close()
	go func() {
		if conn, err := ln.Accept(); err == nil {
			defer conn.Close()
			_, _ = io.Copy(conn, conn)
		}
	}()

	conn, err := weft.Dial("rdma", ln.Addr().String())
	if err != nil {
		panic(err)
	}
	defer conn.Close()
	fmt.Fprint(conn, "hello")
	_ = conn.CloseWrite()
	echo, err := io.ReadAll(conn)
	fmt.Println(string(echo), err)
	// Output: hello <nil>
}

// Both ends of net/http run over weft unchanged.
func ExampleDialer() {
	ln, err := weft.Listen("rdma", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	server := &http.Server{ReadHeaderTimeout: time.Minute, Handler: http.NotFoundHandler()}
	defer server.Close()
	go server.Serve(ln) //nolint:errcheck // ends at Close

	dialer := &weft.Dialer{Timeout: 30 * time.Second}
	client := &http.Client{Transport: &http.Transport{DialContext: dialer.DialContext}}
	response, err := client.Get("http://" + ln.Addr().String())
	if err != nil {
		panic(err)
	}
	defer response.Body.Close()
	fmt.Println(response.Status)
	// Output: 404 Not Found
}

// A listener can go on serving plain TCP clients while the others move to weft.
func ExampleListenConfig() {
	config := weft.ListenConfig{AcceptTCP: true}
	ln, err := config.Listen(context.Background(), "rdma", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	server := &http.Server{ReadHeaderTimeout: time.Minute, Handler: http.NotFoundHandler()}
	defer server.Close()
	go server.Serve(ln) //nolint:errcheck // ends at Close

	response, err := http.Get("http://" + ln.Addr().String()) // over plain TCP
	if err != nil {
		panic(err)
	}
	defer response.Body.Close()
	fmt.Println(response.Status)
	// Output: 404 Not Found
}

func ExampleConn_Choice() {
	ln, err := weft.Listen("iwarp", "127.0.0.1:0") // offers only the slowest provider
	if err != nil {
		panic(err)
	}
	defer ln.Close()
	conn, err := weft.Dial("rdma", ln.Addr().String())
	if err != nil {
		panic(err)
	}
	defer conn.Close()

	fmt.Println("using", conn.Provider())
	for _, skip := range conn.Choice().PassedOver {
		fmt.Println("passed over", skip.Provider) // skip.Err says why
	}
	// Output:
	// using iwarp
	// passed over shm
	// passed over verbs
}

// connected returns the two ends of a connection.
func connected(ctx context.Context) (client, server *weft.Conn) {
	ln, err := weft.Listen("iwarp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	defer ln.Close()
	if client, err = (&weft.Dialer{}).DialConn(ctx, "rdma", ln.Addr().String()); err != nil {
		panic(err)
	}
	if server, err = ln.AcceptConn(ctx); err != nil {
		panic(err)
	}
	return client, server
}

// The owner maps a buffer, and the writer fills it directly. Neither step is announced, so
// each side then writes a byte to the stream, to tell the other that its step is done.
func ExampleConn_WriteAt() {
	writer, owner := connected(context.Background()) // the two ends of a connection
	defer writer.Close()
	defer owner.Close()
	signal := make([]byte, 1)

	mapping, err := owner.MapNew(1<<20, 0)
	if err != nil {
		panic(err)
	}
	defer mapping.Unmap() //nolint:errcheck // nothing is left to do about it
	_, _ = owner.Write(signal)

	_, _ = writer.Read(signal)
	_, err = writer.WriteAt([]byte("placed"), 4096)
	_, _ = writer.Write(signal)

	_, _ = owner.Read(signal)
	fmt.Println(string(mapping.Bytes()[4096:][:6]), err)
	// Output: placed <nil>
}

func ExamplePoller() {
	client, server := connected(context.Background()) // the two ends of a connection
	defer client.Close()
	defer server.Close()

	var poller weft.Poller
	defer poller.Close()
	if err := poller.Add(server, weft.Readable); err != nil {
		panic(err)
	}
	fmt.Fprint(client, "ping")

	ready := make([]weft.Ready, 64)
	n, err := poller.Wait(context.Background(), ready)
	if err != nil {
		panic(err)
	}
	for _, r := range ready[:n] {
		buf := make([]byte, 100)
		n, _ := r.Source.(*weft.Conn).TryRead(buf)
		fmt.Println(r.Events, string(buf[:n]))
	}
	// Output: readable ping
}

func ExampleWithTrace() {
	ctx := weft.WithTrace(context.Background(), &weft.Trace{
		DialDone: func(c *weft.Conn, err error) { fmt.Println("dialed:", c.Provider(), err) },
		Closed:   func(c *weft.Conn, _ error) { fmt.Println("closed after", c.Stats().BytesWritten, "bytes") },
	})
	client, server := connected(ctx) // passes ctx to Dialer.DialConn
	defer server.Close()
	fmt.Fprint(client, "hello")
	client.Close()
	// Output:
	// dialed: iwarp <nil>
	// closed after 5 bytes
}
