package rpcrdma

import (
	"context"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/weft/weft/internal/framed"
	"github.com/weft/weft/internal/xdr"
)

func messagesOf(size int) (call, reply []byte) {
	return makeCall(1, sizes{0, size}, sizes{0, size}), makeReply(1, sizes{0, size})
}

// echoOver returns a function that makes one call, with so many bytes each way.
func echoOver(t testing.TB, p path, size int) func() {
	client, server := p.pair(t, Config{Binding: testBinding{}})
	call, reply := messagesOf(size)
	ctx := context.Background() // the connections end at cleanup
	go func() {
		for m, err := server.ReadMessage(ctx); err == nil; m, err = server.ReadMessage(ctx) {
			m.Release()
			_ = server.Write(ctx, reply) // the next read fails too
		}
	}()
	return func() {
		must(t, client.Write(ctx, call))
		m, err := client.ReadMessage(ctx)
		if must(t, err); len(m.Bytes()) != len(reply) {
			t.Fatalf("the reply has %d bytes", len(m.Bytes()))
		}
		m.Release()
	}
}

// echoOverTCP is echoOver at its cheapest on TCP: one write and one read for each record.
func echoOverTCP(t testing.TB, size int) func() {
	record := func(message []byte) []byte {
		header := framed.Framing{LastBit: 1 << 31}.Header(len(message))
		return slices.Concat(header[:], message)
	}
	call, reply := messagesOf(size)
	call, reply = record(call), record(reply)
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer ln.Close()
	client, err := net.Dial("tcp", ln.Addr().String())
	must(t, err)
	t.Cleanup(func() { client.Close() })
	server, err := ln.Accept()
	must(t, err)
	go func() {
		defer server.Close()
		buf := make([]byte, len(call))
		for _, err := io.ReadFull(server, buf); err == nil; _, err = io.ReadFull(server, buf) {
			_, _ = server.Write(reply) // the next read fails too
		}
	}()
	buf := make([]byte, len(reply))
	return func() {
		_, err := client.Write(call)
		must(t, err)
		_, err = io.ReadFull(client, buf)
		if _, direction, _ := xdr.Start(buf[framed.HeaderSize:]); err != nil || direction != xdr.Reply {
			t.Fatal(err)
		}
	}
}

// BenchmarkCall takes turns with record-marked TCP on loopback, one call at a time.
func BenchmarkCall(b *testing.B) {
	for _, p := range realPaths() {
		for _, load := range []struct {
			name        string
			size, batch int
		}{{"null", 0, 1000}, {"1MiB", 1 << 20, 20}} {
			b.Run(p.network+"/"+load.name, func(b *testing.B) {
				exchanges := [2]func(){echoOver(b, p, load.size), echoOverTCP(b, load.size)}
				var spent [2]time.Duration
				for b.Loop() {
					for i, exchange := range exchanges {
						start := time.Now()
						for range load.batch {
							exchange()
						}
						spent[i] += time.Since(start)
					}
				}
				b.ReportMetric(float64(spent[0])/float64(b.N*load.batch), "ns/op")
				b.ReportMetric(float64(spent[1])/float64(spent[0]), "x-TCP")
			})
		}
	}
}
