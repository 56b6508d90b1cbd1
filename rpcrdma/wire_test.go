package rpcrdma

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weft/weft/internal/transport/relayview"
	"github.com/weft/weft/internal/wire/xdr"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
	"github.com/weft/weft/rdma/rdmatest"
)

// A raw is a peer driven by hand, straight on the seam, with headers spelt out in words.
type raw struct {
	t      testing.TB
	ep     rdma.Endpoint
	inbox  rdma.Region
	memory rdma.Region // that the other side may read and write
	offer  []byte      // the other side's private data
}

func newRaw(t testing.TB, ep rdma.Endpoint) *raw {
	t.Cleanup(func() { ep.Close() })
	r := &raw{t: t, ep: ep}
	var err error
	r.inbox, err = ep.Register(make([]byte, 64<<12), 0)
	must(t, err)
	r.memory, err = ep.Register(make([]byte, 64<<10), rdma.AccessRemoteRead|rdma.AccessRemoteWrite)
	must(t, err)
	for i := range 64 {
		must(t, ep.PostReceive([]rdma.Receive{{ID: uint64(i), Local: r.inbox.Slice(i<<12, (i+1)<<12)}}))
	}
	return r
}

// lenient is a fake that takes anything inline, and lets its peers misbehave.
func lenient() path {
	caps := rdma.Caps{SendQueue: 256, ReceiveQueue: 256, Gather: 3, Inline: 1 << 20, WaitsForReceive: true, SharedReceive: 1 << 20}
	return path{"fake", []rdma.Provider{rdmatest.NewFake(rdmatest.FakeConfig{Caps: caps})}}
}

var bigQueues = rdma.Config{SendQueue: 256, ReceiveQueue: 64, Inline: 1 << 20}

func rawClient(t testing.TB, p path, opt Options, privateData []byte) (*raw, *Conn) {
	ln := p.listen(t, opt)
	ep, err := p.providers[0].Resolve(t.Context(), rdma.Route{Remote: rdma.AddrFrom(netip.MustParseAddrPort(ln.Addr().String()))}, bigQueues)
	must(t, err)
	r := newRaw(t, ep)
	reply, err := ep.Connect(patient(t), rdma.Params{PrivateData: privateData, ReadsIn: 4})
	must(t, err)
	r.offer = reply.PrivateData
	return r, acceptOne(t, ln)
}

func rawServer(t testing.TB, opt Options) (*raw, *Conn) { return dialRawServer(t.Context(), t, opt) }

func dialRawServer(ctx context.Context, t testing.TB, opt Options) (*raw, *Conn) {
	p := lenient()
	ln, err := p.providers[0].Listen(t.Context(), rdma.Addr{Port: 1}, rdma.ListenOptions{})
	must(t, err)
	defer ln.Close()
	dialed := make(chan *Conn)
	go func() {
		c, _ := (&Dialer{Options: opt, Providers: p.providers}).DialConn(ctx, "rdma", ":1")
		dialed <- c
	}()
	request, err := ln.Next(patient(t))
	must(t, err)
	ep, err := request.Open(bigQueues)
	must(t, err)
	r := newRaw(t, ep)
	must(t, request.Accept(t.Context(), rdma.Params{}))
	c := <-dialed
	t.Cleanup(func() { c.Close() })
	return r, c
}

func (r *raw) send(payload []byte, words ...uint32) {
	message := append(xdr.Append(nil, words...), payload...)
	_, _ = r.ep.Post([]rdma.Work{{Op: rdma.OpSend, Inline: true, Signal: true, Local: rdma.Buffer{Data: message}}}) // the test sees any failure
}

func (r *raw) receive() ([]byte, error) {
	for ctx, done := patient(r.t), make([]rdma.Completion, 1); ; {
		if _, err := rdma.Await(ctx, r.ep, done); err != nil {
			return nil, err
		}
		if done[0].Received {
			return r.inbox.Data[done[0].ID<<12:][:done[0].Len], nil
		}
	}
}

func (r *raw) want(payload []byte, words ...uint32) {
	r.t.Helper()
	got, err := r.receive()
	if want := append(xdr.Append(nil, words...), payload...); err != nil || !bytes.Equal(got, want) {
		r.t.Fatalf("got %x, %v\nwant %x", got, err, want)
	}
}

// segment returns the words for a part of the raw peer's memory.
func (r *raw) segment(at, length int) []uint32 {
	remote := r.memory.Remote.Add(at)
	return []uint32{remote.Key, uint32(length), uint32(remote.Addr >> 32), uint32(remote.Addr)}
}

func (r *raw) readEntry(position, at, length int) []uint32 {
	return append([]uint32{1, uint32(position)}, r.segment(at, length)...)
}

type words = []uint32

func TestPrivateData(t *testing.T) {
	for _, test := range []struct {
		data          string
		send, receive int
	}{
		{"", 1024, 1024},
		{"\xf6\xab\x0e\x18\x02\x01\x03\x03", 1024, 1024}, // a later version
		{"\xf6\xab\x0e\x18\x01\x00\x01\xff", 8192, 2048},
		{"pad\xf6\xab\x0e\x18\x01\x00\xff\x02", 3072, 8192},
	} {
		r, c := rawClient(t, lenient(), Options{InlineSize: 8192}, []byte(test.data))
		if c.sendInline != test.send || c.receiveInline != test.receive || !bytes.HasPrefix(r.offer, []byte("\xf6\xab\x0e\x18\x01\x00\x07\x07")) {
			t.Errorf("%q: sends %d and receives %d, having offered %x", test.data, c.sendInline, c.receiveInline, r.offer)
		}
	}
}

func TestAgreeingOnTheLongestMessage(t *testing.T) {
	const plain, mine = "\xf6\xab\x0e\x18\x01\x00\x03\x03", 2 << 20
	for addition, want := range map[string]int{
		"": mine, "weft\x00\x00\x00\x00\x00": mine, "\x00\x00\x00\x00\x00\x00\x00\x00": mine,
		"weft\x00\x01\x00\x00": 1 << 16, "weft\xff\xff\xff\xff": mine, "weft\x00\x00\x00\x01": 4096,
	} {
		r, c := rawClient(t, lenient(), Options{MaxMessage: mine}, []byte(plain+addition))
		asked := len(addition) == 8 && addition[0] != 0
		if c.opt.MaxMessage != want || bytes.Contains(r.offer, []byte("weft\x00\x20\x00\x00")) != asked {
			t.Errorf("%q: the limit is %d, and the answer was %x", addition, c.opt.MaxMessage, r.offer)
		}
	}
	p := fakePath(t, rdmatest.FakeConfig{})
	ln, agreeing := p.listen(t, Options{MaxMessage: mine}), relayview.AgreeMaxMessage(t.Context())
	for ctx, want := range map[context.Context]int{agreeing: mine, t.Context(): 2 * mine} {
		client, err := (&Dialer{Options: Options{MaxMessage: 2 * mine}, Providers: p.providers}).DialConn(ctx, p.network, ln.Addr().String())
		must(t, err)
		defer client.Close()
		if client.opt.MaxMessage != want {
			t.Errorf("the limit is %d, want %d", client.opt.MaxMessage, want)
		}
	}
	if _, c := dialRawServer(agreeing, t, Options{MaxMessage: mine}); c.opt.MaxMessage != defaultMaxMessage {
		t.Errorf("a server that does not say is taken to carry %d bytes", c.opt.MaxMessage)
	}
}

// Our own client never sends more than one chunk of a kind, but others may.
func TestManyChunksOfManySegments(t *testing.T) {
	r, server := rawClient(t, lenient(), Options{Binding: testBinding{every: true}}, nil)
	call := makeCall(5, sizes{1501, 2000, 3}, sizes{})
	const first, second = 56, 56 + 1504 + 4
	reduced := slices.Concat(call[:first], call[first+1504:second], call[second+2000:])
	copy(r.memory.Data, reduced)
	copy(r.memory.Data[1000:], call[first:][:1501])
	copy(r.memory.Data[3000:], call[second:][:2000])
	chunks := slices.Concat(
		r.readEntry(first, 1000, 1), r.readEntry(first, 1001, 0), r.readEntry(first, 1001, 1500), r.readEntry(second, 3000, 2000),
		words{0, 1, 2}, r.segment(10_000, 100), r.segment(11_000, 5000), // the first result
		words{1, 0},                                                            // the second is wanted with the rest
		words{1, 1}, r.segment(20_000, 50), words{1, 1}, r.segment(21_000, 50), // the third, and one to spare
		words{0, 1, 3}, r.segment(30_000, 1001), r.segment(32_000, 9000), r.segment(50_000, 10))
	reply := makeReply(5, sizes{333, 1500, 7})
	for _, long := range []bool{false, true} {
		clear(r.memory.Data[10_000:])
		if long { // the bytes around the chunks are themselves in a chunk, cut across a position
			r.send(nil, slices.Concat(words{5, 1, 1, 1}, r.readEntry(0, 0, 50), r.readEntry(0, 50, len(reduced)-50), chunks)...)
		} else {
			r.send(reduced, slices.Concat(words{5, 1, 1, 0}, chunks)...)
		}
		wantMessage(t, server, call)
		must(t, server.Write(t.Context(), reply))
		rest := slices.Concat(reply[:28], reply[28+336:len(reply)-8])
		r.want(nil, slices.Concat(words{5, 1, 32, 1, 0},
			words{1, 2}, r.segment(10_000, 100), r.segment(11_000, 233), words{1, 0},
			words{1, 1}, r.segment(20_000, 7), words{1, 1}, r.segment(21_000, 0),
			words{0, 1, 3}, r.segment(30_000, 1001), r.segment(32_000, len(rest)-1001), r.segment(50_000, 0))...)
		m := r.memory.Data
		if got := slices.Concat(m[30_000:][:28], m[10_000:][:100], m[11_000:][:236], m[30_028:31_001], m[32_000:][:len(rest)-1001], m[20_000:][:8]); !bytes.Equal(got, reply) {
			t.Fatal("the chunks do not hold the reply")
		}
	}
}

func TestBadHeadersGetTheRFCsErrors(t *testing.T) {
	r, server := rawClient(t, lenient(), Options{InlineSize: 32 << 10}, nil)
	call := makeCall(9, sizes{}, sizes{})
	r.send(call, 9, 2, 1, 0, 0, 0, 0)
	r.want(nil, 9, 2, 32, 4, errVers, 1, 1)

	go serveAll(t.Context(), server) //nolint:errcheck // the script notices
	plain := words{0, 0, 0}
	for name, header := range map[string]words{
		"unknown procedure":     {7, 0, 0, 0},
		"RDMA_MSGP":             {2, 0, 0, 0, 0, 0},
		"nothing in a NOMSG":    {1, 0, 0, 0},
		"a flag that is not 1":  {0, 2, 0, 0},
		"absurd segment count":  {0, 0, 1, 1<<32 - 1},
		"too many segments":     slices.Concat(words{0, 0, 1, 1100}, make(words, 4*1100), words{0, 0}),
		"absurd length":         slices.Concat(words{0}, r.readEntry(52, 0, 1<<31-1), r.readEntry(52, 0, 1<<31-1), plain),
		"position past the end": slices.Concat(words{0}, r.readEntry(1000, 0, 4), plain),
		"odd position":          slices.Concat(words{0}, r.readEntry(41, 0, 4), plain),
		"positions backwards":   slices.Concat(words{0}, r.readEntry(48, 0, 4), r.readEntry(44, 0, 4), plain),
		"position 0 in a MSG":   slices.Concat(words{0}, r.readEntry(0, 0, 64), plain),
		"no call in the chunk":  slices.Concat(words{1}, r.readEntry(0, 0, 64), plain),
		"an empty long call":    slices.Concat(words{1}, r.readEntry(0, 0, 0), plain),
	} {
		t.Log(name)
		r.send(call, append(words{9, 1, 1}, header...)...)
		r.want(nil, 9, 1, 32, 4, errChunk)
	}
	r.send(call, 10, 1, 1, 0, 0, 0, 0) // the XIDs differ
	r.want(nil, 10, 1, 32, 4, errChunk)
	r.send(nil, 9, 1, 1, 3) // RDMA_DONE
	r.send(call, 9, 1, 1, 0, 0, 0, 0)
	r.want(makeReply(9, sizes{}), 9, 1, 32, 0, 0, 0, 0)
}

func TestWhatEndsAServersConnection(t *testing.T) {
	for reason, misbehave := range map[string]func(*raw){
		"too short": func(r *raw) { r.send(nil, 1, 1) },
		"exceeded its 2 credits": func(r *raw) {
			for xid := range uint32(3) {
				r.send(makeCall(xid, sizes{}, sizes{}), xid, 1, 1, 0, 0, 0, 0)
			}
		},
		"access violation": func(r *raw) {
			r.send(nil, slices.Concat(words{1, 1, 1, 1}, r.readEntry(0, 60_000, 60_000), words{0, 0, 0})...)
		},
	} {
		r, server := rawClient(t, lenient(), Options{Credits: 2}, nil)
		misbehave(r)
		var err error
		for ctx := patient(t); err == nil; {
			_, err = read(ctx, server)
		}
		if !errors.Is(err, syscall.ECONNRESET) || !strings.Contains(err.Error(), reason) {
			t.Errorf("got %v, want a reset that says %q", err, reason)
		}
	}
}

func TestWhatEndsAClientsConnection(t *testing.T) {
	reply := makeReply(1, sizes{})
	for reason, misbehave := range map[string]func(r *raw, offered words){
		"does not speak version 1": func(r *raw, _ words) { r.send(nil, 1, 1, 1, 4, errVers, 2, 2) },
		"nonsense":                 func(r *raw, _ words) { r.send(nil, 1, 1, 1, 0, 0) },
		"do not belong together":   func(r *raw, _ words) { r.send(reply, 2, 1, 1, 0, 0, 0, 0) },
		"was not offered": func(r *raw, offered words) {
			offered[1]++
			r.send(reply, slices.Concat(words{1, 1, 1, 0, 0, 1, 1}, offered, words{0, 0})...)
		},
		"has no place": func(r *raw, offered words) {
			r.send(reply, slices.Concat(words{1, 1, 1, 0, 0, 1, 1}, offered, words{0, 0})...)
		},
		"backchannel credits": func(r *raw, _ words) {
			for xid := range uint32(backCredits + 1) {
				r.send(makeCall(xid, sizes{}, sizes{}), xid, 1, 1, 0, 0, 0, 0)
			}
		},
	} {
		r, client := rawServer(t, Options{Binding: testBinding{}})
		must(t, client.Write(t.Context(), makeCall(1, sizes{}, sizes{0, 5000})))
		sent, err := r.receive()
		must(t, err)
		header := xdr.NewReader(sent[28:])
		misbehave(r, words{header.Uint32(), header.Uint32(), header.Uint32(), header.Uint32()})
		for ctx := patient(t); err == nil; {
			_, err = read(ctx, client)
		}
		if !errors.Is(err, rdma.ErrProtocol) || !strings.Contains(err.Error(), reason) {
			t.Errorf("got %v, want a violation that says %q", err, reason)
		}
	}
}

// On shared memory, a peer with no receive posted holds up the Read behind the Send.
func TestAClientThatStallsATransferIsDropped(t *testing.T) {
	p := realPaths()[0]
	if p.network != "shm" {
		t.Skip("needs shared memory")
	}
	ln := p.listen(t, Options{PeerTimeout: 20 * time.Millisecond})
	ep, err := auto.Providers()[0].Resolve(t.Context(), rdma.Route{Remote: rdma.AddrFrom(netip.MustParseAddrPort(ln.Addr().String()))}, bigQueues)
	must(t, err)
	defer ep.Close()
	_, err = ep.Connect(patient(t), rdma.Params{ReadsIn: 1})
	must(t, err)
	r := &raw{t: t, ep: ep}
	r.send(nil, 1, 2, 1, 0)
	r.send(nil, slices.Concat(words{1, 1, 1, 1}, r.readEntry(0, 0, 64), words{0, 0, 0})...)
	_, err = read(patient(t), acceptOne(t, ln))
	wantError(t, err, os.ErrDeadlineExceeded)
}

func FuzzHeader(f *testing.F) {
	f.Add(xdr.Append(nil, 1, 1, 1, 0, 1, 8, 1, 2, 3, 4, 0, 1, 1, 1, 2, 3, 4, 0, 1, 0, 99))
	f.Fuzz(func(t *testing.T, message []byte) {
		parseOffer(message)
		var h header
		if payload, err := h.parse(message); err == nil && h.proc <= procNoMessage && !bytes.Equal(append(h.append(nil), payload...), message) {
			t.Fatalf("%x became %+v", message, h)
		}
	})
}

// FuzzPeer sends either side any message, with its keys and addresses made good.
func FuzzPeer(f *testing.F) {
	call := makeCall(1, sizes{}, sizes{})
	f.Add(append(xdr.Append(nil, 1, 1, 1, 0, 1, 52, 0, 9, 0, 0, 0, 1, 1, 0, 6000, 0, 0, 0, 1, 1, 0, 2000, 0, 0), call...))
	f.Add(append(xdr.Append(nil, 1, 1, 1, 0, 0, 1, 1, 0, 8, 0, 0, 0, 0), makeReply(1, sizes{0, 8})[:32]...))
	f.Fuzz(func(t *testing.T, message []byte) {
		message = message[:min(len(message), 4096)]
		r, server := rawClient(t, lenient(), Options{Binding: testBinding{every: true}}, nil)
		var h header
		if payload, err := h.parse(message); err == nil && h.proc <= procNoMessage {
			for i := range h.reads {
				h.reads[i].Remote = r.memory.Remote
			}
			for _, c := range append(h.writes, h.reply) {
				for i := range c {
					c[i].Remote = r.memory.Remote
				}
			}
			message = append(h.append(nil), payload...)
		}
		s, client := rawServer(t, Options{Binding: testBinding{}})
		must(t, client.Write(t.Context(), makeCall(1, sizes{}, sizes{0, 5000})))
		for peer, c := range map[*raw]*Conn{r: server, s: client} {
			peer.send(message)
			peer.send(nil, 0) // a runt, which ends the connection
			got, err := read(patient(t), c)
			if xid, _, _ := xdr.Start(got); err == nil {
				_ = c.Write(patient(t), makeReply(xid, sizes{10, 3000, 10})) // may fail, but not crash
				_, err = read(patient(t), c)
			}
			wantError(t, err, syscall.ECONNRESET)
		}
	})
}
