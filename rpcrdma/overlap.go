package rpcrdma

import (
	"context"
	"encoding/binary"
	"slices"

	"github.com/weft/weft/internal/transport/workqueue"
	"github.com/weft/weft/internal/wire/xdr"
)

// This file lets a server that only relays messages overlap their transfer with its other hop.

const (
	// A call is fetched in pieces of at least this size, and in at most so many.
	minPiece  = 256 << 10
	maxPieces = 16
)

// A fetch is the Reads that are filling a call.
type fetch struct {
	start  int // of the data
	pieces [maxPieces]struct {
		end    int
		ticket workqueue.Ticket
	}
}

func (c relayView) BeginMessage(ctx context.Context) (*Message, error) { return c.read(ctx, true) }

func (relayView) Await(m *Message, n int) (int, error) {
	if m.fetch.start == 0 {
		return len(m.data), nil
	}
	t := m.owner.transport
	t.Lock()
	defer t.Unlock()
	arrived := m.fetch.start
	for _, piece := range m.fetch.pieces {
		if arrived >= len(m.data) || arrived > n && !t.Finished(piece.ticket) {
			break
		}
		if err := t.Finish(piece.ticket); err != nil {
			return arrived, t.Wrap("read", err)
		}
		arrived = piece.end
	}
	return min(arrived, len(m.data)), nil
}

// worthPieces reports whether a call is one large chunk, behind an RPC header that came inline.
// It needs a header that callSize has passed.
func (h *header) worthPieces(inline []byte) bool {
	_, others, length := nextChunk(h.reads)
	if len(others) > 0 || length < 2*minPiece {
		return false
	}
	_, ok := xdr.ParseCall(inline[:h.reads[0].position])
	return ok && binary.BigEndian.Uint32(inline) == h.xid
}

// beginChunk is readChunks for a call that is worth pieces. It does not wait for them.
func (c *Conn) beginChunk(m *Message, reads []readSegment, inline []byte) error {
	_, _, length := nextChunk(reads)
	data := Item{Offset: int(reads[0].position), Length: int(length)}
	copy(m.data, inline[:data.Offset])
	clear(m.data[data.Offset+data.Length : data.end()])
	copy(m.data[data.end():], inline[data.Offset:])

	f := fetcher{conn: c, into: m, at: data.Offset}
	size, i := max(minPiece, xdr.Pad(data.Length/maxPieces+1)), 0
	for ; f.at < data.Offset+data.Length && f.err == nil; i++ {
		reads = f.read(reads, size)
		m.fetch.pieces[i].end, m.fetch.pieces[i].ticket = f.at, f.ticket
	}
	if f.err != nil {
		return f.err
	}
	m.fetch.start, m.fetch.pieces[i-1].end, m.busyUntil = data.Offset, len(m.data), f.ticket
	return nil
}

func (c relayView) WriteAhead(m *Message, n int) {
	start := m.data[:min(max(n, 0), len(m.data))]
	xid, _, _ := xdr.Start(start)
	s := c.server
	if s == nil || m.owner != c.Conn || !m.large.From(c.outgoing()) {
		return
	}
	c.transport.Lock()
	defer c.transport.Unlock()
	i := s.find(xid)
	if i < 0 || len(s.serving[i].header.writes) == 0 {
		return
	}
	x := s.serving[i]
	x.items = c.itemsOf(x.subject, start, x.items)
	if len(x.items) == 0 || !x.items[0].within(len(m.data)) || int64(x.items[0].Length) > x.header.writes[0].length() {
		return
	}
	data := start[min(x.items[0].Offset, len(start)):]
	data = data[:min(len(data), x.items[0].Length)]

	s.serving = slices.Delete(s.serving, i, i+1) // so that nobody answers it while we wait for room
	f := filler{conn: c.Conn, from: m, chunk: x.header.writes[0], done: x.placed(m), signal: true}
	if f.write(data) == nil { // or else WriteMessage meets the error too
		x.ahead, m.aheadFor, m.placed, m.busyUntil = m, x, len(data), max(m.busyUntil, f.ticket)
	}
	s.serving = slices.Insert(s.serving, 0, x)
}

// placed returns how much of m's first item is in x's first Write chunk already. Both are
// recycled, so each must still name the other.
func (x *exchange) placed(m *Message) int {
	if m == nil || x.ahead != m || m.aheadFor != x {
		return 0
	}
	return m.placed
}

// settle waits until the device has no more use for m.
func (m *Message) settle() {
	if m.busyUntil != 0 {
		t := m.owner.transport
		t.Lock()
		defer t.Unlock()
		_ = t.Finish(m.busyUntil) // the connection's end does as well
	}
}
