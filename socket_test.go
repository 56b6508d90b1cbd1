package weft_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"testing"
	"time"

	"github.com/weft/weft"
)

// A socket is read in place, yet an idle one must not keep other writers waiting.
func TestReadFromSocket(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	connect := func(ln net.Listener, dial func(network, address string) (net.Conn, error)) (near, far net.Conn) {
		defer ln.Close()
		near, err := dial("tcp", ln.Addr().String())
		check(err)
		far, err = ln.Accept()
		check(err)
		t.Cleanup(func() { near.Close(); far.Close() })
		return near, far
	}
	tcp, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	producer, socket := connect(tcp, net.Dial)
	ln, err := weft.Listen("rdma", "127.0.0.1:0")
	check(err)
	near, far := connect(ln, new(weft.Dialer).Dial)
	check(far.SetDeadline(time.Now().Add(time.Minute)))
	expect := func(want []byte) {
		t.Helper()
		got := make([]byte, len(want))
		if _, err := io.ReadFull(far, got); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("other bytes came: %v", err)
		}
	}
	done := make(chan error, 1)
	carry := func() {
		_, err := near.(io.ReaderFrom).ReadFrom(socket)
		done <- err
	}

	go carry()
	data := make([]byte, 3<<20+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	go func() { _, _ = producer.Write(data) }()
	expect(data)
	_, err = near.Write([]byte("between"))
	check(err)
	expect([]byte("between"))
	check(socket.SetReadDeadline(time.Now()))
	if err := <-done; !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("got %v, want the socket's deadline", err)
	}

	check(socket.SetReadDeadline(time.Time{}))
	_, err = producer.Write([]byte("last"))
	check(errors.Join(err, producer.Close()))
	go carry()
	expect([]byte("last"))
	check(<-done)
}
