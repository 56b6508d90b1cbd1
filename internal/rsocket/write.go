package rsocket

import (
	"os"
	"sync"
	"syscall"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/rdma"
)

// maxPieces bounds the Writes that one message of a vectored write covers.
const maxPieces = 32

// A transmitter is the state for outgoing messages.
type transmitter struct {
	sync.Mutex
	sent, limit uint16 // messages that cost a credit, and the peer's limit on them
	margin      uint16 // credits that we leave unspent

	table  table
	slot   int  // the next to take from the table
	polled int  // how many may be taken; see raiseLimit
	target span // what is left of the current buffer
	lent   bool // the start of target, or of the free staging, is being filled

	debts        debts
	waitsForRoom bool  // a control message found the send queue full
	muted        bool  // nothing may be posted yet
	silent       bool  // nothing may be posted any more
	err          error // why nothing more may be written

	bytesWritten, messages, creditWaits uint64
}

// debts is a set of control messages that are waiting for their turn.
type debts uint8

const (
	oweYield debts = 1 << iota
	oweYielded
	oweMapsSeen
	oweShutdown
	oweDisconnect
)

func (c *Conn) owe(d debts) {
	c.tx.Lock()
	c.tx.debts |= d
	c.tx.Unlock()
	c.attention.Store(true)
}

func (c *Conn) payDebts() {
	t := &c.tx
	c.sendMappings()
	for debt := oweYield; t.debts >= debt; debt <<= 1 {
		if t.debts&debt == 0 || debt == oweYielded && t.lent || !c.roomForControl() {
			continue
		}
		t.debts &^= debt
		m := msgYield
		switch debt {
		case oweYielded:
			m = msgYielded
			for t.target.length = 0; c.nextTarget(); {
				t.target.length = 0
			}
		case oweMapsSeen:
			m = msgMapsSeen | message(c.maps.seen)
		case oweShutdown:
			m = msgShutdown
		case oweDisconnect:
			m = msgDisconnect
		}
		c.postControl(m, rdma.Remote{}, nil)
		if debt == oweDisconnect {
			c.silence(syscall.EPIPE)
		}
	}
}

// silence ends all posting. Writes fail with err, unless they fail already.
func (c *Conn) silence(err error) {
	t := &c.tx
	t.silent, t.debts = true, 0
	c.merger.held, c.merger.loan = nil, nil
	if t.err == nil {
		t.err = err
	}
}

// raiseLimit handles an SGL message. Each that may have brought a buffer lets us take
// one more from the table. One taken on sight may be half written, and would draw
// further announcements, which unpolled would use up the receives.
func (c *Conn) raiseLimit(m message) error {
	t, limit := &c.tx, uint16(m)
	t.Lock()
	defer t.Unlock()
	if limit-t.sent < t.limit-t.sent {
		return check.Violation("the peer took back credits")
	}
	t.limit = limit
	if m&sglCreditsOnly == 0 || !c.peer.weft {
		t.polled = min(t.polled+1, c.settings.slots)
	}
	if len(c.maps.unsent) > 0 {
		c.attention.Store(true)
	}
	return nil
}

func (t *transmitter) hasCredit() bool { return t.limit-t.sent > t.margin }

// nextTarget reports whether there is buffer space at the peer.
func (c *Conn) nextTarget() bool {
	t := &c.tx
	if t.target.length > 0 {
		return true
	}
	if t.polled == 0 {
		return false
	}
	next, ok := t.table.takeSpan(t.slot)
	if ok {
		t.target, t.slot, t.polled = next, (t.slot+1)%c.settings.slots, t.polled-1
	}
	return ok
}

// canPlace reports whether a Write can be posted now.
func (c *Conn) canPlace() bool {
	c.postHeld()
	if len(c.maps.unsent) > 0 {
		c.maps.due = true
		if c.sendMappings(); len(c.maps.unsent) > 0 {
			return false
		}
	}
	return !c.tx.muted && c.roomForData() && c.tx.err == nil
}

// canSend reports whether bytes of the stream can be posted now.
func (c *Conn) canSend() bool { return c.canPlace() && c.tx.hasCredit() && c.nextTarget() }

// writeError returns what stands in the way of any write.
func (c *Conn) writeError() error {
	switch {
	case c.closed.Load():
		return errClosed
	case c.writeDeadline.Passed():
		return os.ErrDeadlineExceeded
	}
	return c.tx.err
}

func (c *Conn) writeWouldReturn() bool {
	t := &c.tx
	t.Lock()
	defer t.Unlock()
	if c.writeError() != nil {
		return true
	}
	if c.maps.placing {
		return c.canPlace() || t.err != nil
	}
	return c.canSend() || t.err != nil
}

// awaitWritable waits until a write would make progress or fail.
func (c *Conn) awaitWritable() {
	c.pump.Lock()
	c.pump.Await(&c.writer)
	c.settle()
	c.pump.Unlock()
}

// Write is net.Conn's.
func (c *Conn) Write(p []byte) (int, error) {
	c.writing.Lock()
	n, err := c.write(source{head: p}, true)
	c.writing.Unlock()
	return n, err
}

// WriteBuffers writes the buffers as one, with as few messages as it can. Unless
// it may wait, it stops where it would have to, with ErrWouldBlock.
func (c *Conn) WriteBuffers(buffers [][]byte, wait bool) (int, error) {
	if err := c.takeTurn(&c.writing, wait); err != nil {
		return 0, err
	}
	defer c.writing.Unlock()
	s := source{rest: buffers}
	s.advance(0)
	return c.write(s, wait)
}

func (c *Conn) takeTurn(turn *sync.Mutex, wait bool) error {
	if wait {
		turn.Lock()
	} else if !turn.TryLock() {
		return ErrWouldBlock
	}
	return nil
}

func (c *Conn) write(s source, wait bool) (written int, err error) {
	raceSync()
	t := &c.tx
	for polls := 0; ; polls++ {
		n := 0
		t.Lock()
		if err = c.writeError(); err == nil && len(s.head) > 0 {
			if c.mergeable(&s) {
				n = c.sendSmall(&s)
			} else if c.canSend() {
				n = c.send(&s)
			}
			if n == 0 {
				if wait && (!t.hasCredit() || t.target.length == 0) {
					t.creditWaits++
				}
				err = t.err
			}
		}
		t.Unlock()
		c.outPace.Moved(n)
		switch written += n; {
		case err != nil || len(s.head) == 0:
			return written, err
		case n > 0:
			polls = 0
		case wait:
			c.awaitWritable()
		case c.caughtUp(polls) || !c.Poll():
			return written, ErrWouldBlock
		}
	}
}

// send posts one message, and returns how many bytes of s it carries.
func (c *Conn) send(s *source) int {
	t := &c.tx
	n, held := c.addData(s, t.target.Remote, int(min(t.target.length, uint32(c.settings.MaxSegment))))
	c.addMessage(opData | message(n))
	if !c.post(held) {
		return 0
	}
	t.target = span{t.target.Add(n), t.target.length - uint32(n)}
	t.sent++
	t.messages++
	t.bytesWritten += uint64(n)
	return n
}

// addData adds Writes of up to limit bytes of s to the batch. It returns how many
// it took, and how many of those count against the send buffer.
func (c *Conn) addData(s *source, at rdma.Remote, limit int) (n, held int) {
	if c.queue.direct {
		limit = min(limit, c.freeBytes())
		for pieces := min(c.freeWork(controlWork+probeWork+1), maxPieces); pieces > 0 && n < limit && len(s.head) > 0; pieces-- {
			piece := s.take(min(limit-n, c.settings.Inline))
			c.addWrite(at.Add(n), rdma.Buffer{Data: piece}, true)
			n += len(piece)
		}
		return n, n
	}
	want := s.length(limit)
	if want <= min(c.settings.Inline, len(s.head)) {
		c.addWrite(at, rdma.Buffer{Data: s.take(want)}, true)
		return want, 0
	}
	room := c.stagingRoom(want)
	for n < len(room.Data) {
		n += copy(room.Data[n:], s.take(len(room.Data)-n))
	}
	c.addWrite(at, room, false)
	return n, n
}

// A source is what is left of a write. Head is empty only at the end.
type source struct {
	head []byte
	rest [][]byte
}

func (s *source) advance(n int) {
	for s.head = s.head[n:]; len(s.head) == 0 && len(s.rest) > 0; {
		s.head, s.rest = s.rest[0], s.rest[1:]
	}
}

// take removes up to limit bytes that lie together.
func (s *source) take(limit int) []byte {
	piece := s.head[:min(limit, len(s.head))]
	s.advance(len(piece))
	return piece
}

// length returns how many bytes are left, up to limit.
func (s *source) length(limit int) int {
	n := len(s.head)
	for i := 0; n < limit && i < len(s.rest); i++ {
		n += len(s.rest[i])
	}
	return min(n, limit)
}
