package rsocket

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/rdma"
)

// unmapTimeout bounds Unmap's wait for the peer to stop writing.
const unmapTimeout = 5 * time.Second

// ErrUnmapped is matched by the error for a placement outside the peer's mappings.
var ErrUnmapped = errors.New("the peer has not mapped that range")

// mappings is the state of direct placement, in both directions.
type mappings struct {
	mine   []*Mapping // by slot in the peer's table; nil where free
	unsent []int      // slots that have changed
	due    bool       // a write is waiting to go behind them
	// Counts of opIOMap messages: sent, and known to be handled by the peer.
	sent, seenByPeer uint16

	theirs      []mapEntry // by slot in our table
	seen        uint16     // opIOMap messages handled
	lastHit     int
	placing     bool // the writer is in WriteAt, which needs no credit
	bytesPlaced uint64

	unmapping sync.Mutex // one at a time bounds the confirmations in flight
}

// A Mapping is a buffer that the peer may write to.
type Mapping struct {
	conn      *Conn
	region    rdma.Region
	offset    int64
	allocated bool

	// The transmitter's lock guards the rest.
	slot      int
	withdrawn bool
	sentAs    uint16 // the count of opIOMap messages after its last one
}

// Bytes returns the buffer.
func (m *Mapping) Bytes() []byte { return m.region.Data }

// Offset returns where the peer finds it.
func (m *Mapping) Offset() int64 { return m.offset }

// Map offers buf to the peer at offset, or size new bytes if buf is nil. A negative
// offset stands for the first free one after the other mappings.
func (c *Conn) Map(buf []byte, size int, offset int64) (*Mapping, error) {
	if size <= 0 || uint64(size) > math.MaxUint32 || offset > math.MaxInt64-int64(size) {
		return nil, check.Invalid("cannot map %d bytes at offset %d", size, offset)
	}
	t := &c.tx
	t.Lock()
	defer t.Unlock()
	switch {
	case c.closed.Load():
		return nil, errClosed
	case t.silent:
		return nil, t.err
	}
	m := &Mapping{conn: c, allocated: buf == nil}
	var err error
	if m.slot, m.offset, err = c.placeMapping(int64(size), offset); err != nil {
		return nil, err
	}
	if m.allocated {
		m.region, err = c.ep.Alloc(size, rdma.AccessRemoteWrite)
	} else {
		m.region, err = c.ep.Register(buf, rdma.AccessRemoteWrite)
	}
	if err != nil {
		return nil, err
	}
	if m.allocated {
		c.loans.Add(1)
	}
	if m.slot == len(c.maps.mine) {
		c.maps.mine = append(c.maps.mine, nil)
	}
	c.maps.mine[m.slot] = m
	c.changed(m.slot)
	return m, nil
}

// placeMapping finds the lowest free slot, and settles the offset.
func (c *Conn) placeMapping(size, offset int64) (slot int, _ int64, err error) {
	mine := c.maps.mine
	if slot = slices.Index(mine, nil); slot < 0 {
		slot = len(mine)
	}
	if slot >= c.peer.mapSlots {
		return 0, 0, fmt.Errorf("the peer has room for only %d mappings (its MapSlots, or RDMA_IOMAPSIZE): %w",
			c.peer.mapSlots, syscall.ENOMEM)
	}
	var last int64
	for _, other := range mine {
		if other == nil {
			continue
		}
		end := other.offset + int64(len(other.region.Data))
		if offset >= 0 && offset < end && other.offset < offset+size {
			return 0, 0, fmt.Errorf("the range overlaps the mapping at offset %d: %w", other.offset, syscall.EEXIST)
		}
		last = max(last, end)
	}
	if offset < 0 {
		if offset = last; last > math.MaxInt64-size {
			return 0, 0, fmt.Errorf("no offset is left after the last mapping: %w", syscall.ENOMEM)
		}
	}
	return slot, offset, nil
}

func (c *Conn) changed(slot int) {
	if !slices.Contains(c.maps.unsent, slot) {
		c.maps.unsent = append(c.maps.unsent, slot)
	}
	c.sendMappings()
}

// sendMappings brings the peer's table up to date. librdmacm never returns the
// credit for an entry, so towards it they go uncharged, and only ahead of a write
// as its own do, which keeps them from flooding its receives.
func (c *Conn) sendMappings() {
	t, maps := &c.tx, &c.maps
	c.postHeld()
	for len(maps.unsent) > 0 && (c.peer.weft || maps.due) && t.hasCredit() && c.roomForControl() {
		slot := maps.unsent[0]
		maps.unsent = slices.Delete(maps.unsent, 0, 1)
		maps.sent++
		var entry mapEntry
		if m := maps.mine[slot]; m != nil {
			// A withdrawal changes only the length, so it cannot be read half done.
			entry, m.sentAs = mapEntry{uint64(m.offset), span{Remote: m.region.Remote}}, maps.sent
			if !m.withdrawn {
				entry.length = uint32(len(m.region.Data))
			}
		}
		at := c.peer.table.Add(int(c.peer.slots)*spanSize + slot*mappingSize)
		c.postControl(opIOMap|message(slot), at, entry.append(c.queue.entry[:0], c.peer.bigEndian))
		if c.peer.weft {
			t.sent++
		}
	}
	maps.due = maps.due && len(maps.unsent) > 0
}

// Unmap ends the peer's access, and frees a buffer that Map allocated. Another
// weft is asked to stop writing first, so that a race does not break the connection.
func (m *Mapping) Unmap() error {
	c, maps := m.conn, &m.conn.maps
	maps.unmapping.Lock()
	defer maps.unmapping.Unlock()

	c.lockBoth()
	if m.withdrawn {
		c.unlockBoth()
		return check.Invalid("already unmapped")
	}
	m.withdrawn = true
	c.changed(m.slot)
	c.tx.Unlock()
	if c.peer.weft {
		ctx, cancel := context.WithTimeout(context.Background(), unmapTimeout)
		c.awaitUntil(ctx, func() bool {
			return c.closed.Load() || !slices.Contains(maps.unsent, m.slot) && int16(maps.seenByPeer-m.sentAs) >= 0
		})
		cancel()
	}
	c.tx.Lock()
	maps.mine[m.slot] = nil
	c.unlockBoth()

	err := c.ep.Deregister(m.region)
	if m.allocated {
		c.repay()
	}
	if errors.Is(err, errClosed) { // closing the endpoint has done it
		return nil
	}
	return err
}

// loadMapping handles an IOMAP message.
func (c *Conn) loadMapping(slot int) error {
	if slot >= c.settings.MapSlots {
		return check.Violation("the peer names mapping slot %d of %d", slot, c.settings.MapSlots)
	}
	c.tx.Lock()
	defer c.tx.Unlock()
	maps := &c.maps
	if missing := slot + 1 - len(maps.theirs); missing > 0 {
		maps.theirs = append(maps.theirs, make([]mapEntry, missing)...)
	}
	maps.theirs[slot] = c.tx.table.mapEntry(c.settings.slots, slot)
	maps.seen++
	if maps.theirs[slot].length == 0 && c.peer.weft && !c.tx.silent {
		c.tx.debts |= oweMapsSeen
		c.attention.Store(true)
	}
	return nil
}

// find returns the peer's memory from offset to the end of its mapping.
func (m *mappings) find(offset uint64) (span, bool) {
	for i := range m.theirs {
		slot := (m.lastHit + i) % len(m.theirs)
		if e := &m.theirs[slot]; offset >= e.offset && offset-e.offset < uint64(e.length) {
			m.lastHit = slot
			skip := offset - e.offset
			return span{rdma.Remote{Addr: e.Addr + skip, Key: e.Key}, e.length - uint32(skip)}, true
		}
	}
	return span{}, false
}

func (m *mappings) cover(offset uint64, n int) bool {
	for end := offset + uint64(n); offset < end; {
		s, ok := m.find(offset)
		if !ok {
			return false
		}
		offset += uint64(s.length)
	}
	return true
}

// WriteAt places p in the peer's mappings. It writes nothing unless they cover
// all of it. Unless it may wait, it stops where it would have to, with ErrWouldBlock.
func (c *Conn) WriteAt(p []byte, offset int64, wait bool) (written int, err error) {
	if err := c.takeTurn(&c.writing, wait); err != nil {
		return 0, err
	}
	defer c.writing.Unlock()
	raceSync()
	for polls := 0; ; polls++ {
		n, err := c.placeSome(p[written:], offset+int64(written))
		c.outPace.Moved(n)
		switch written += n; {
		case errors.Is(err, ErrUnmapped):
			if c.caughtUp(polls) || !c.Poll() { // else the mapping may just have arrived
				return written, fmt.Errorf("%d bytes at offset %d: %w", len(p), offset, err)
			}
		case err != nil || written == len(p):
			return written, err
		case n > 0:
			polls = 0
		case wait:
			c.awaitPlaceable()
		case c.caughtUp(polls) || !c.Poll():
			return written, ErrWouldBlock
		}
	}
}

func (c *Conn) awaitPlaceable() {
	c.pump.Lock()
	defer c.pump.Unlock()
	c.maps.placing = true
	c.pump.Await(&c.writer)
	c.maps.placing = false
	c.settle()
}

func (c *Conn) placeSome(p []byte, offset int64) (int, error) {
	t := &c.tx
	t.Lock()
	defer t.Unlock()
	if err := c.writeError(); err != nil || len(p) == 0 {
		return 0, err
	}
	if offset < 0 || !c.maps.cover(uint64(offset), len(p)) {
		return 0, ErrUnmapped
	}
	if !c.canPlace() {
		return 0, t.err
	}
	target, _ := c.maps.find(uint64(offset))
	// Nobody waits for the first part, so a direct provider gets long pieces.
	limit := c.settings.MaxSegment
	if c.queue.direct && limit == c.caps.Stride {
		limit = min(c.settings.Inline, c.caps.MaxTransfer)
	}
	n, held := c.addData(&source{head: p}, target.Remote, int(min(target.length, uint32(limit))))
	if !c.post(held) {
		return 0, t.err
	}
	c.maps.bytesPlaced += uint64(n)
	return n, nil
}
