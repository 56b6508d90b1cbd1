package rsocket

import (
	"encoding/binary"
	"errors"
	"math/bits"

	"github.com/weft/weft/rdma"
)

const (
	// A provider that takes this much inline is spared the copy into staging.
	directInline = 4 << 10

	initialStaging = 8 << 10

	// The last places of the send queue are kept from data for a control message,
	// which is a Write and a Send, and the very last for a probe.
	controlWork = 2
	probeWork   = 1

	scratchSize = 32
)

// A mark is a point in the send queue: the work and the bytes posted so far. Both
// wrap. Work carries its own mark as its ID.
type mark struct{ work, bytes uint32 }

func (m mark) pack() uint64     { return uint64(m.bytes)<<32 | uint64(m.work) }
func unpackMark(id uint64) mark { return mark{work: uint32(id), bytes: uint32(id >> 32)} }

// A sendQueue keeps the books of the endpoint's send queue and of the memory
// that outstanding work holds.
type sendQueue struct {
	posted    mark
	signalled mark // the last that asked for a completion
	done      mark

	direct   bool   // data goes inline, however long
	staging  buffer // otherwise through this ring, whose size is a power of two
	retired  buffer // the ring before, in use until retireAt
	retireAt uint32
	capped   bool // staging could not grow, so make do until the next upkeep

	scratch     rdma.Region // for entries and words, if they cannot go inline
	nextScratch int

	work  []rdma.Work
	entry [mappingSize]byte
	word  [messageSize]byte
}

func (c *Conn) openSendQueue() (err error) {
	q := &c.queue
	q.work = make([]rdma.Work, 0, controlWork)
	if q.direct = c.settings.Inline >= directInline; q.direct {
		return nil
	}
	if q.staging, err = c.alloc(initialStaging, 0, false); err == nil && c.settings.Inline < mappingSize {
		q.scratch, err = c.ep.Alloc(c.settings.SendQueue*scratchSize, 0)
	}
	return err
}

// freeWork returns the places left in the send queue, less the reserved ones.
func (c *Conn) freeWork(reserved int) int {
	return c.settings.SendQueue - int(c.queue.posted.work-c.queue.done.work) - reserved
}

// byteLimit returns how many bytes outstanding work may hold.
func (c *Conn) byteLimit() int {
	if c.queue.direct {
		return c.settings.SendBuffer
	}
	return min(len(c.queue.staging.Data), c.settings.SendBuffer)
}

func (c *Conn) freeBytes() int { return c.byteLimit() - int(c.queue.posted.bytes-c.queue.done.bytes) }

// roomForData reports whether a Write and its message can be posted. If not, a
// completion is on its way.
func (c *Conn) roomForData() bool {
	return c.freeWork(controlWork+probeWork) >= controlWork && c.freeBytes() > 0 || c.expectCompletion()
}

// roomForControl is roomForData for a control message. A false answer makes the
// next completion bring Settle back.
func (c *Conn) roomForControl() bool {
	if c.postHeld(); c.tx.muted || c.tx.silent {
		return false
	}
	if c.freeWork(probeWork) >= controlWork || c.expectCompletion() {
		return true
	}
	c.tx.waitsForRoom = true
	return false
}

// expectCompletion sees to it that some outstanding work is signalled. It reports
// whether that emptied the queue on the spot.
func (c *Conn) expectCompletion() (idle bool) {
	q := &c.queue
	if int32(q.signalled.work-q.done.work) <= 0 && q.posted.work != q.done.work {
		c.probe()
	}
	return q.posted.work == q.done.work
}

// probe posts an empty signalled Write, which is also rsocket's keepalive.
func (c *Conn) probe() {
	if c.postHeld(); c.freeWork(0) > 0 && !c.tx.muted && !c.tx.silent {
		c.queue.work = append(c.queue.work[:0], rdma.Work{Op: rdma.OpWrite, Signal: true})
		c.post(0)
	}
}

// addWrite begins or continues the next batch with a Write of local.
func (c *Conn) addWrite(at rdma.Remote, local rdma.Buffer, inline bool) {
	q := &c.queue
	q.work = append(q.work, rdma.Work{Op: rdma.OpWrite, Inline: inline, Local: local, Remote: at})
}

// addMessage ends the batch with m, in the form that the path calls for.
func (c *Conn) addMessage(m message) {
	q := &c.queue
	if !c.caps.Immediate {
		binary.LittleEndian.PutUint32(q.word[:], uint32(m))
		local, inline := c.small(q.word[:])
		q.work = append(q.work, rdma.Work{Op: rdma.OpSend, Inline: inline, Local: local})
		return
	}
	if len(q.work) == 0 {
		q.work = append(q.work, rdma.Work{})
	}
	last := &q.work[len(q.work)-1]
	last.Op, last.Value = rdma.OpWriteImmediate, uint32(m)
}

// small makes a word or an entry fit to post. A scratch slot comes round again
// only after a whole send queue of work, so it is free by then.
func (c *Conn) small(b []byte) (_ rdma.Buffer, inline bool) {
	q := &c.queue
	if len(b) <= c.settings.Inline {
		return rdma.Buffer{Data: b}, true
	}
	q.nextScratch = (q.nextScratch + 1) % c.settings.SendQueue
	slot := q.scratch.Slice(q.nextScratch*scratchSize, q.nextScratch*scratchSize+len(b))
	copy(slot.Data, b)
	return slot, false
}

// postControl sends m after writing entry, if there is one, to at.
func (c *Conn) postControl(m message, at rdma.Remote, entry []byte) {
	if len(entry) > 0 {
		local, inline := c.small(entry)
		c.addWrite(at, local, inline)
	}
	c.addMessage(m)
	c.post(0)
}

// post posts the batch, which holds so many bytes until it is done. A failure
// silences the transmitter and nothing more: the peer may just have closed, and
// what it sent first is still to be read.
func (c *Conn) post(bytes int) bool {
	q := &c.queue
	// A completion wakes whoever is parked, so ask only now and then. Work that
	// goes direct is mostly done at once, and is not counted before it is known.
	unsignalled := int(q.posted.bytes - q.signalled.bytes)
	if !q.direct {
		unsignalled += bytes
	}
	last := &q.work[len(q.work)-1]
	last.Signal = last.Signal || int(q.posted.work-q.signalled.work) >= c.settings.SendQueue/4 || unsignalled >= c.byteLimit()/4
	q.posted = mark{q.posted.work + uint32(len(q.work)), q.posted.bytes + uint32(bytes)}
	if last.Signal {
		last.ID, q.signalled = q.posted.pack(), q.posted
	}
	idle, err := c.ep.Post(q.work)
	for i := range q.work {
		q.work[i].Local.Data = nil // not to keep the caller's memory alive
	}
	q.work = q.work[:0]
	if err != nil {
		c.silence(err)
		if errors.Is(err, rdma.ErrInvalid) || errors.Is(err, rdma.ErrQueueFull) {
			go c.disconnect() // the connection is still up, and the peer would wait for ever
		}
		return false
	}
	if idle {
		q.signalled = q.posted
		c.retire(q.posted)
	}
	return true
}

// retire notes that all work up to m is done.
func (c *Conn) retire(m mark) {
	q := &c.queue
	if int32(m.work-q.done.work) > 0 {
		q.done = m
	}
	if q.retired.Data != nil && int32(q.done.work-q.retireAt) >= 0 {
		c.free(q.retired)
		q.retired = buffer{}
	}
	if c.tx.waitsForRoom {
		c.tx.waitsForRoom = false
		c.attention.Store(true)
	}
}

// stagingRoom returns the free part of the ring, up to want bytes, having tried
// to make the ring large enough.
func (c *Conn) stagingRoom(want int) rdma.Buffer {
	q := &c.queue
	largest := 1 << (bits.Len(uint(c.settings.SendBuffer)) - 1)
	if size := len(q.staging.Data); want > c.freeBytes() && size < largest && !q.capped && !c.tx.lent && q.retired.Data == nil {
		q.capped = !c.restage(min(size*growthFactor, largest))
		c.watchSize()
	}
	at := int(q.posted.bytes) & (len(q.staging.Data) - 1)
	return q.staging.Slice(at, min(at+min(want, c.freeBytes()), len(q.staging.Data)))
}

// skipStagingTail moves on to the start of the ring if fewer than want bytes are left
// before its end, which writes that go inline would never use up. Work must follow.
func (c *Conn) skipStagingTail(want int) {
	q := &c.queue
	size := len(q.staging.Data)
	if tail := size - int(q.posted.bytes)&(size-1); tail < want && c.freeBytes() >= tail+want {
		q.posted.bytes += uint32(tail)
	}
}

// restage replaces the ring. Bytes outstanding in the old one count against the
// new one, which errs on the safe side.
func (c *Conn) restage(size int) bool {
	q := &c.queue
	b, err := c.alloc(size, 0, size > initialStaging)
	if err != nil {
		return false
	}
	q.retired, q.retireAt, q.staging = q.staging, q.posted.work, b
	c.retire(q.done)
	return true
}

// shrinkStaging goes back to a small ring, once the large one is not in use.
func (c *Conn) shrinkStaging() {
	c.postHeld()
	if q := &c.queue; len(q.staging.Data) > initialStaging && !c.tx.lent && c.expectCompletion() {
		c.restage(initialStaging)
	}
}
