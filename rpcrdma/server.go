package rpcrdma

import (
	"context"
	"errors"
	"slices"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/link"
	"github.com/weft/weft/internal/ring"
	"github.com/weft/weft/internal/xdr"
	"github.com/weft/weft/rdma"
)

// A server is the state of the side that accepted.
type server struct {
	owed     int         // calls that have had no answer
	serving  []*exchange // those that were handed to ReadMessage's queue whole
	refusals ring.Queue[refusal]
	mayRead  bool
	wire     [plainSize]byte
}

// A refusal is an RDMA_ERROR that waits for room in the send queue.
type refusal struct{ xid, version, code uint32 }

func (c *Conn) serverReceive(message []byte) error {
	s, x := c.server, c.newExchange()
	h := &x.header
	payload, err := h.parse(message)
	xid, direction, isRPC := xdr.Start(payload)
	switch {
	case errors.Is(err, errRunt):
		return check.Violation("%v", err)
	case err == nil && h.proc == procDone:
		c.link.Repost()
	case h.proc == procError:
		c.receiveCallbackReply(h, nil)
	case err == nil && h.proc == procMessage && !h.hasChunks() && isRPC && direction == xdr.Reply && xid == h.xid:
		c.receiveCallbackReply(h, payload)
	case s.owed == c.cfg.Credits:
		return check.Violation("the client exceeded its %d credits", c.cfg.Credits)
	default:
		s.owed++
		c.calls.Add(1)
		if err == nil && c.admit(x, payload) {
			return nil
		}
		code := uint32(errChunk)
		if errors.Is(err, errVersion) {
			code = errVers
		}
		s.refusals.Push(refusal{h.xid, h.version, code})
	}
	c.recycle(x)
	return nil
}

// admit queues a call for ReadMessage, unless it makes no sense.
func (c *Conn) admit(x *exchange, payload []byte) bool {
	h := &x.header
	if len(h.reads) == 0 {
		if h.proc != procMessage || !c.adopt(x, payload) {
			return false
		}
		c.arrivals.Push(arrival{inline: copyMessage(payload)})
		return true
	}
	if _, ok := c.callSize(h, len(payload)); !ok || !c.server.mayRead {
		return false
	}
	c.arrivals.Push(arrival{inline: copyMessage(payload), exchange: x})
	return true
}

// adopt makes a whole call one that may be answered.
func (c *Conn) adopt(x *exchange, call []byte) bool {
	if xid, direction, ok := xdr.Start(call); !ok || xid != x.header.xid || direction != xdr.Call {
		return false
	}
	if x.subject = (subject{}); len(x.header.writes) > 0 {
		x.subject, _ = c.subjectOf(call)
	}
	c.server.serving = append(c.server.serving, x)
	return true
}

func (c *Conn) sendRefusals() {
	for s := c.server; s.refusals.Len() > 0 && c.link.CanSend(); {
		r := s.refusals.Pop()
		h := header{xid: r.xid, version: r.version, credits: uint32(c.cfg.Credits), proc: procError, code: r.code}
		s.owed--
		c.transportErrors.Add(1)
		_ = c.link.TrySend(&link.Message{Parts: [3][]byte{h.append(s.wire[:0])}}) // a failure ends the link
	}
}

// refuse answers with ERR_CHUNK, and is the end of x.
func (c *Conn) refuse(x *exchange) {
	c.server.refusals.Push(refusal{x.header.xid, version, errChunk})
	c.recycle(x)
	c.sendRefusals()
}

// nextChunk splits off the segments that share the first one's position.
func nextChunk(reads []readSegment) (first, rest []readSegment, length int64) {
	n := 0
	for ; n < len(reads) && reads[n].position == reads[0].position; n++ {
		length += int64(reads[n].length)
	}
	return reads[:n], reads[n:], length
}

// callSize returns the size of a call once its Read chunks are in place. The bytes
// around them come inline, or in a long call from the chunk at position zero.
func (c *Conn) callSize(h *header, inline int) (int, bool) {
	reads, around := h.reads, int64(inline)
	if long := reads[0].position == 0; long != (h.proc == procNoMessage) {
		return 0, false
	} else if long {
		_, reads, around = nextChunk(reads)
	}
	var at int64
	for len(reads) > 0 {
		position := int64(reads[0].position)
		_, rest, length := nextChunk(reads)
		if position%4 != 0 || position < at || position-at > around {
			return 0, false
		}
		around -= position - at
		at, reads = position+(length+3)&^3, rest
	}
	return int(at + around), at+around <= int64(c.cfg.MaxMessage)
}

// fetchCall returns neither a message nor an error if it refused the call.
func (c *Conn) fetchCall(ctx context.Context, a arrival) (*Message, error) {
	x := a.exchange
	size, _ := c.callSize(&x.header, len(a.inline.data))
	m, err := c.largeMessage(ctx, c.cfg.Pool.calls, size)
	c.link.Lock()
	defer c.link.Unlock()
	if err != nil && ctx.Err() != nil && !c.closed {
		c.arrivals.Push(a) // for the next caller
		c.link.Notify()
		return nil, err
	}
	defer a.inline.Release()
	if err != nil {
		if !c.closed { // or Close is still delivering what was written
			c.link.Abort(check.Lost(err)) // the client would wait for ever
		}
		return nil, err
	}
	if err := c.readChunks(m, x.header.reads, a.inline.data); err != nil {
		m.Release()
		return nil, err
	}
	if !c.adopt(x, m.data) {
		m.Release()
		c.refuse(x)
		return nil, nil
	}
	return m, nil
}

// A fetcher fills a message from front to back.
type fetcher struct {
	conn   *Conn
	into   *Message
	at     int
	ticket link.Ticket
	err    error
}

// read fetches up to limit bytes from the front of segments, and returns the rest.
func (f *fetcher) read(segments []readSegment, limit int) []readSegment {
	for len(segments) > 0 && limit > 0 && f.err == nil {
		s := &segments[0]
		if n := min(int(s.length), limit); n > 0 {
			f.ticket, f.err = f.conn.link.Move(rdma.OpRead, f.into.large.Slice(f.into.data[f.at:][:n]), s.Remote, true)
			f.conn.chunkBytesIn.Add(uint64(n))
			f.at, limit, s.segment = f.at+n, limit-n, segment{s.Add(n), s.length - uint32(n)}
		}
		if s.length == 0 {
			segments = segments[1:]
		}
	}
	return segments
}

// readChunks needs a header that callSize has passed. It leaves the keys as they were.
func (c *Conn) readChunks(m *Message, reads []readSegment, inline []byte) error {
	f := fetcher{conn: c, into: m}
	var long []readSegment
	if reads[0].position == 0 {
		long, reads, _ = nextChunk(reads)
		inline = nil
	}
	fillTo := func(end int) {
		n := copy(m.data[f.at:end], inline)
		f.at, inline = f.at+n, inline[n:]
		long = f.read(long, end-f.at)
	}
	for len(reads) > 0 && f.err == nil {
		var segments []readSegment
		segments, reads, _ = nextChunk(reads)
		fillTo(int(segments[0].position))
		f.read(segments, len(m.data))
		clear(m.data[f.at:xdr.Pad(f.at)])
		f.at = xdr.Pad(f.at)
	}
	if fillTo(len(m.data)); f.err != nil {
		return f.err
	}
	return c.link.Finish(f.ticket)
}

// find returns the index of the oldest call with this XID, or -1.
func (s *server) find(xid uint32) int {
	return slices.IndexFunc(s.serving, func(x *exchange) bool { return x.header.xid == xid })
}

func (c *Conn) writeReply(ctx context.Context, xid uint32, d *draft) error {
	s := c.server
	c.link.Lock()
	defer c.link.Unlock()
	if err := c.link.AwaitRoom(ctx); err != nil {
		return err
	}
	i := s.find(xid)
	if i < 0 {
		return ErrUnexpectedReply
	}
	x := s.serving[i]
	s.serving = slices.Delete(s.serving, i, i+1)

	writes, ok := c.planReply(x, d.data)
	if !ok {
		c.refuse(x)
		return nil
	}
	if writes {
		c.link.Unlock()
		err := c.makeLarge(ctx, d)
		if c.link.Lock(); err != nil {
			s.serving = slices.Insert(s.serving, 0, x)
			return err
		}
	}
	defer c.recycle(x)
	return c.sendReply(x, d, writes)
}

// planReply finds the items for the Write chunks, and sets the header's proc. It
// reports whether anything is to be written, and whether all of it fits.
func (c *Conn) planReply(x *exchange, reply []byte) (writes, ok bool) {
	h := &x.header
	x.items = c.itemsOf(x.subject, reply, x.items)
	x.items = x.items[:min(len(x.items), len(h.writes))]
	left, end := len(reply), 0
	for i, item := range x.items {
		if !item.within(len(reply)) || item.Offset < end {
			x.items = x.items[:i]
			break
		}
		if len(h.writes[i]) == 0 { // an empty chunk asks for that item inline
			x.items[i].Length = 0
		} else if int64(item.Length) > h.writes[i].length() {
			return false, false
		}
		left, end = left-xdr.Pad(x.items[i].Length), item.end()
	}
	returned := header{writes: h.writes}
	x.wire = returned.append(x.wire[:0])
	if h.proc = procMessage; len(x.wire)+left <= c.sendInline {
		return left < len(reply), true
	}
	h.proc, returned.reply, returned.hasReply = procNoMessage, h.reply, true
	x.wire = returned.append(x.wire[:0])
	return true, int64(left) <= h.reply.length() && len(x.wire) <= c.sendInline
}

// A filler writes a chunk from front to back.
type filler struct {
	conn  *Conn
	from  *Message
	chunk chunk
	used  uint32 // of its first segment
}

func (f *filler) write(data []byte) error {
	for len(data) > 0 {
		s := f.chunk[0]
		if n := int(min(int64(s.length-f.used), int64(len(data)))); n > 0 {
			if _, err := f.conn.link.Move(rdma.OpWrite, f.from.large.Slice(data[:n]), s.Add(int(f.used)), false); err != nil {
				return err
			}
			f.conn.chunkBytesOut.Add(uint64(n))
			f.used, data = f.used+uint32(n), data[n:]
		}
		if f.used == s.length {
			f.chunk, f.used = f.chunk[1:], 0
		}
	}
	return nil
}

// finish leaves each segment's length at what was written to it.
func (f *filler) finish() {
	for i := range f.chunk {
		f.chunk[i].length, f.used = f.used, 0
	}
}

func (c *Conn) sendReply(x *exchange, d *draft, writes bool) error {
	h := &x.header
	var send link.Message
	if send.Invalidate, send.Invalidates = h.onlyKey(); !c.invalidate {
		send.Invalidates = false
	}
	if err := c.writeItems(x, d); err != nil {
		return err
	}

	// What is left of the reply goes inline or into the Reply chunk.
	long := filler{conn: c, from: d.held, chunk: h.reply}
	var inline []byte
	for i, from := 0, 0; i <= len(x.items); i++ {
		piece := d.data[from:]
		if i < len(x.items) {
			piece, from = d.data[from:x.items[i].Offset], x.items[i].end()
		}
		switch {
		case h.proc == procNoMessage:
			if err := long.write(piece); err != nil {
				return err
			}
		case i == len(x.items):
			send.Parts[2] = piece
		case i == 0:
			inline = slices.Clip(piece)
		default:
			inline = append(inline, piece...)
		}
	}
	long.finish()
	h.reads, h.hasReply, h.credits = h.reads[:0], h.proc == procNoMessage, uint32(c.cfg.Credits)
	x.wire = h.append(x.wire[:0])
	send.Parts[0], send.Parts[1] = x.wire, inline

	if writes {
		send.Hold = d.take()
		_ = c.link.AwaitRoom(context.Background()) // TrySend has the same error
	}
	c.server.owed--
	c.replies.Add(1)
	if send.Invalidates {
		c.invalidations.Add(1)
	}
	return c.link.TrySend(&send)
}

func (c *Conn) writeItems(x *exchange, d *draft) error {
	for i, target := range x.header.writes {
		f := filler{conn: c, from: d.held, chunk: target}
		if i < len(x.items) {
			if err := f.write(d.data[x.items[i].Offset:][:x.items[i].Length]); err != nil {
				return err
			}
		}
		f.finish()
	}
	return nil
}

// onlyKey returns the key to invalidate. Like Linux, it has none for a call with
// several, since the client must then invalidate the others itself anyway.
func (h *header) onlyKey() (key uint32, ok bool) {
	several := false
	see := func(s segment) { several, key, ok = several || ok && s.Key != key, s.Key, true }
	for _, s := range h.reads {
		see(s.segment)
	}
	for _, c := range h.writes {
		for _, s := range c {
			see(s)
		}
	}
	for _, s := range h.reply {
		see(s)
	}
	return key, ok && !several
}
