package smbdirect

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"syscall"

	"github.com/weft/weft/internal/transport/msgconn"
	"github.com/weft/weft/internal/transport/relayview"
)

// probeCredits is the credit that a keepalive requests. In Linux 6.12's cifs,
// smbd_post_send_credits answers a keepalive only if we have less credit than we request, and
// idle_connection_timer drops the connection if one is still unanswered.
const probeCredits = 2 * maxCredits

// outgoing is the message being sent. Whoever learns of new credit sends more of it.
type outgoing struct {
	rest        []byte
	missing     int      // the end of rest that its source does not have yet
	kept        *Message // a copy of rest, if its writer's context ended
	owned       bool     // its writer has not yet returned
	waiting     int      // writers that have not begun
	token       uint32
	invalidates bool
}

// Write sends a message, which must not be empty, and keeps nothing of it. It waits
// for credit. If ctx ends before the first fragment has left, nothing was sent. If
// it ends later, the rest is copied to follow in the background, and Write succeeds.
func (c *Conn) Write(ctx context.Context, message []byte) error {
	return c.transport.Wrap("write", c.write(ctx, message, nil, 0, false))
}

// WriteInvalidate is Write that also ends this side's access to the peer's memory
// through token, on a path that can. The peer must have asked for that.
func (c *Conn) WriteInvalidate(ctx context.Context, message []byte, token uint32) error {
	return c.transport.Wrap("write", c.write(ctx, message, nil, token, c.caps.SendInvalidate))
}

func (c *Conn) write(ctx context.Context, message []byte, source relayview.Source, token uint32, invalidates bool) error {
	if len(message) == 0 || len(message) > c.limits.SendMessage {
		return fmt.Errorf("a message of %d bytes, where the peer takes from 1 to %d: %w", len(message), c.limits.SendMessage, syscall.EMSGSIZE)
	}
	c.transport.Lock()
	defer c.transport.Unlock()
	out := &c.out
	out.waiting++
	err := c.transport.Wait(ctx, c.writable)
	out.waiting--
	if err := cmp.Or(c.sendErr(), err); err != nil {
		c.flush() // what was left for this message to carry
		return err
	}
	out.rest, out.owned, out.token, out.invalidates = message, true, token, invalidates
	if source != nil {
		out.missing = len(message)
	}
	c.flush()
	if err := c.follow(source, len(message)); err != nil {
		return err
	}
	_ = c.transport.Wait(ctx, c.written) // what counts is how far the message got
	out.owned = false
	switch {
	case len(out.rest) == 0:
	case c.sendErr() != nil:
		out.rest = nil
		return c.sendErr()
	default:
		out.kept = newMessage(len(out.rest))
		copy(out.kept.data, out.rest)
		out.rest = out.kept.data
	}
	if out.waiting > 0 {
		c.transport.Notify()
	}
	return nil
}

func (c *Conn) sendErr() error {
	if c.closed {
		return net.ErrClosed
	}
	return c.transport.SendErr()
}

// flush sends what credit allows: more of the message, or else a grant or keepalive.
// So an empty fragment never lands within a message.
func (c *Conn) flush() {
	out := &c.out
	if !c.negotiated || c.closed && out.kept == nil {
		return
	}
	if len(out.rest) == 0 {
		if c.due() && out.waiting == 0 && c.canSend() { // a waiting writer has more use for the credit
			c.send(nil, 0)
		}
		return
	}
	for len(out.rest) > 0 {
		n := min(len(out.rest), c.limits.SendFragment-dataOffset)
		if ready := len(out.rest) - out.missing; n > ready {
			if ready == 0 || !c.due() {
				return
			}
			n = 1 // the other bytes may have to carry grants too
		}
		if !c.canSend() || !c.send(out.rest[:n], len(out.rest)-n) {
			return
		}
		out.rest = out.rest[n:]
	}
	if out.kept != nil {
		out.kept.Release()
	}
	out.rest, out.kept = nil, nil
	c.stats.MessagesSent++
	c.transport.Notify()
}

// due reports whether the peer needs a fragment, with data or without.
func (c *Conn) due() bool {
	return c.timers.answerDue || c.timers.probeDue || c.timers.rationDue || c.credits.low() && c.backlog < readAhead
}

// send reports whether the fragment was posted. If not, the connection is about to end.
func (c *Conn) send(data []byte, remaining int) bool {
	f := fragment{requested: c.requested(), granted: uint16(c.grant()), remaining: uint32(remaining), data: data}
	if c.timers.probeDue {
		f.flags, f.requested = flagResponseRequested, probeCredits
		c.stats.KeepAlives++
	}
	m := msgconn.Message{Parts: [3][]byte{f.header(&c.header), data}}
	if len(data) > 0 && remaining == 0 && c.out.invalidates {
		m.Invalidate, m.Invalidates = c.out.token, true
		c.stats.Invalidations++
	}
	c.credits.ours--
	c.credits.theirs += int(f.granted)
	c.timers.probeDue, c.timers.answerDue, c.timers.rationDue, c.timers.spoke = false, false, false, true
	return c.transport.TrySend(&m) == nil
}
