package smbdirect

import (
	"bufio"
	"context"
	"encoding/binary"
	"io"
	"net"
	"testing"
	"time"

	"github.com/weft/weft/rdma"
)

// An exchange is one request and its response.
type exchange func() error

const benchHeader = 64

// overTCP makes exchanges with SMB's framing on loopback.
func overTCP(b *testing.B, request, response int) exchange {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	must(b, err)
	defer ln.Close()
	client, err := net.Dial("tcp", ln.Addr().String())
	must(b, err)
	b.Cleanup(func() { client.Close() })
	server, err := ln.Accept()
	must(b, err)
	side := func(c net.Conn, out, in int) (send, receive exchange) {
		frame, room, reader := append(binary.BigEndian.AppendUint32(nil, uint32(out)), noise(out)...), make([]byte, in), bufio.NewReader(c)
		send = func() error { _, err := c.Write(frame); return err }
		return send, func() (err error) {
			if _, err = io.ReadFull(reader, room[:4]); err == nil {
				_, err = io.ReadFull(reader, room[:binary.BigEndian.Uint32(room)])
			}
			return err
		}
	}
	go func() {
		defer server.Close()
		for send, receive := side(server, response, request); receive() == nil; {
			_ = send() // the next receive fails too
		}
	}()
	send, receive := side(client, request, response)
	return func() error {
		_ = send() // the receive fails too
		return receive()
	}
}

// overShm makes exchanges of whole messages. If move is not nil, the server also
// calls it for 1 MiB of the client's memory.
func overShm(b *testing.B, request, response int, move func(*Conn, rdma.Buffer, []Descriptor) error) exchange {
	client, server := pair(b, "shm", nil, Options{}, Options{})
	theirs, err := client.Register(noise(1<<20), rdma.AccessRemoteRead|rdma.AccessRemoteWrite)
	must(b, err)
	ours, err := server.Register(noise(1<<20), 0)
	must(b, err)
	ctx, list, question, answer := context.Background(), []Descriptor{Describe(theirs)}, noise(request), noise(response)
	receive := func(c *Conn) error {
		m, err := c.ReadMessage(ctx)
		if err == nil {
			m.Release()
		}
		return err
	}
	go func() {
		for receive(server) == nil && (move == nil || move(server, ours.Slice(0, 1<<20), list) == nil) {
			_ = server.Write(ctx, answer) // the next receive fails too
		}
	}()
	return func() error {
		_ = client.Write(ctx, question) // the receive fails too
		return receive(client)
	}
}

// BenchmarkShm tells how many times faster than framed TCP on loopback an exchange is.
func BenchmarkShm(b *testing.B) {
	const large = benchHeader + 1<<20
	for _, test := range []struct {
		name              string
		request, response int
		move              func(*Conn, rdma.Buffer, []Descriptor) error
	}{
		{"64B", benchHeader, benchHeader, nil},
		{"1MiB-read", benchHeader, large, (*Conn).WriteRemote},
		{"1MiB-write", large, benchHeader, (*Conn).ReadRemote},
		{"1MiB-message", large, benchHeader, nil},
	} {
		b.Run(test.name, func(b *testing.B) {
			tcp := overTCP(b, test.request, test.response)
			if test.move != nil {
				test.request, test.response = benchHeader, benchHeader
			}
			shm := overShm(b, test.request, test.response, test.move)
			run := func(once exchange) {
				if err := once(); err != nil {
					b.Fatal(err)
				}
			}
			b.ReportAllocs()
			for b.Loop() {
				run(shm)
			}
			n, start := 0, time.Now()
			for ; time.Since(start) < b.Elapsed(); n++ {
				run(tcp)
			}
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds()/(float64(n)/time.Since(start).Seconds()), "speed/tcp")
		})
	}
}
