package rsocket

import (
	"io"
	"os"
)

// lockedCopy is the longest copy that is not worth letting go of the lock for.
const lockedCopy = 2 << 10

func (c *Conn) readWouldReturn() bool {
	return c.window.buffered > 0 || c.ending.readEnded() || c.closed.Load() || c.readDeadline.Passed()
}

// awaitData returns nil once there are bytes to read.
func (c *Conn) awaitData(wait bool) error {
	for polls := 0; ; polls++ {
		switch e := &c.ending; {
		case c.closed.Load():
			return errClosed
		case c.readDeadline.Passed():
			return os.ErrDeadlineExceeded
		case e.readShut:
			return io.EOF
		case c.window.buffered > 0:
			raceSync()
			return nil
		case e.peerShutdown:
			raceSync()
			return io.EOF
		case e.err != nil:
			return e.err
		case wait:
			c.pump.Await(&c.reader)
		case c.caughtUp(polls) || !c.pump.Poll():
			return ErrWouldBlock
		}
	}
}

// caughtUp reports that so many fruitful polls have seen all that had arrived before
// the first. It keeps a peer that never falls silent from holding a call for ever.
func (c *Conn) caughtUp(polls int) bool { return polls > c.rx.receives+c.settings.SendQueue }

// Read is net.Conn's.
func (c *Conn) Read(p []byte) (int, error) {
	c.reading.Lock()
	n, err := c.read(source{head: p}, true)
	c.reading.Unlock()
	return n, err
}

// ReadBuffers fills the buffers in order with what has arrived. Unless it may
// wait, it returns ErrWouldBlock if nothing has.
func (c *Conn) ReadBuffers(buffers [][]byte, wait bool) (int, error) {
	if err := c.takeTurn(&c.reading, wait); err != nil {
		return 0, err
	}
	defer c.reading.Unlock()
	dst := source{rest: buffers}
	dst.advance(0)
	return c.read(dst, wait)
}

func (c *Conn) read(dst source, wait bool) (n int, err error) {
	if len(dst.head) == 0 {
		return 0, c.errIfClosed()
	}
	c.pump.Lock()
	err = c.awaitData(wait)
	for err == nil && len(dst.head) > 0 && c.hasUnread() {
		data := c.window.unread()
		to := dst.take(len(data))
		if len(to) <= lockedCopy {
			c.markRead(copy(to, data))
		} else {
			c.lend()
			c.takeBack(copy(to, data))
		}
		n += len(to)
	}
	c.settle()
	c.pump.Unlock()
	c.inPace.Moved(n)
	return n, err
}

func (c *Conn) hasUnread() bool {
	return c.window.buffered > 0 && !c.ending.readShut && !c.closed.Load()
}

func (c *Conn) markRead(n int) {
	c.rx.bytesRead += uint64(n)
	c.consume(n)
}

// lend unlocks the pump, and keeps the unread bytes in place until takeBack. It
// settles first, so that the peer can go on while they are used.
func (c *Conn) lend() {
	c.window.lent = true
	c.loans.Add(1)
	c.settle()
	c.pump.Unlock()
}

// takeBack locks the pump again, and drops the n bytes that were used.
func (c *Conn) takeBack(n int) {
	c.repay()
	c.pump.Lock()
	c.window.lent = false
	if !c.ending.released {
		c.markRead(n)
		c.rx.unsettled = c.rx.unsettled || c.ending.readShut
	}
}

// Peek is Read that leaves the bytes to be read again.
func (c *Conn) Peek(p []byte, wait bool) (n int, err error) {
	if len(p) == 0 {
		return 0, c.errIfClosed()
	}
	if err := c.takeTurn(&c.reading, wait); err != nil {
		return 0, err
	}
	defer c.reading.Unlock()
	c.pump.Lock()
	defer c.pump.Unlock()
	defer c.settle()
	c.pump.Poll() // a caller that peeks again wants more than last time
	if err := c.awaitData(wait); err != nil {
		return 0, err
	}
	w := &c.window
	for i := 0; n < min(len(p), w.buffered); i++ {
		ch := w.chunks.At(i)
		n += copy(p[n:], ch.Data[ch.read:ch.filled])
	}
	return n, nil
}

// Poll handles what has arrived, and reports whether anything had.
func (c *Conn) Poll() bool {
	c.pump.Lock()
	defer c.pump.Unlock()
	defer c.settle()
	return c.pump.Poll()
}
