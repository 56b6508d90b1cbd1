package rsocket

import (
	"encoding/binary"
	"errors"
	"io"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/rdma"
)

// A receiver is the state for incoming messages.
type receiver struct {
	received  uint16 // messages that cost a credit
	granted   uint16 // the limit that the peer was last given
	heard     bool   // any message has come
	unsettled bool   // something has changed that may leave us in debt to the peer

	receives int         // how many we keep posted
	used     int         // how many have completed and are not yet posted anew
	next     int         // the number of the next to post
	words    rdma.Region // their buffers, on iWARP
	batch    [32]rdma.Receive

	bytesRead, messages uint64
}

func (c *Conn) openReceives() (err error) {
	r := &c.rx
	r.granted = uint16(c.settings.ReceiveQueue)
	r.receives = c.settings.ReceiveQueue + spareReceives(c.settings.slots)
	r.used, r.unsettled = r.receives, true
	if !c.caps.Immediate {
		if r.words, err = c.ep.Alloc(r.receives*messageSize, 0); err != nil {
			return err
		}
	}
	return c.repost()
}

func (c *Conn) repost() error {
	for r := &c.rx; r.used > 0; {
		batch := r.batch[:min(r.used, len(r.batch))]
		for i := 0; !c.caps.Immediate && i < len(batch); i++ {
			batch[i] = rdma.Receive{ID: uint64(r.next), Local: r.words.Slice(r.next*messageSize, (r.next+1)*messageSize)}
			if r.next++; r.next == r.receives {
				r.next = 0
			}
		}
		if err := c.ep.PostReceive(batch); err != nil {
			return err
		}
		r.used -= len(batch)
	}
	return nil
}

// events keeps the methods of pump.Handler out of Conn's.
type events Conn

func (e *events) Handle(batch []rdma.Completion) {
	if c := (*Conn)(e); c.ending.err == nil {
		if err := c.handle(batch); err != nil {
			c.fail(err)
		}
	}
}

func (e *events) End(err error) {
	if errors.Is(err, io.EOF) {
		err = errNoGoodbye
	}
	(*Conn)(e).lose(err)
}

func (e *events) Settle() { (*Conn)(e).settle() }

func (c *Conn) handle(batch []rdma.Completion) error {
	r := &c.rx
	batch, free, malformed := c.decode(batch)
	// Only a grant promises receives for data, but the peer may send another
	// free message as soon as we have acted on one.
	if free {
		if err := c.repost(); err != nil {
			return err
		}
	}
	for i := range batch {
		var err error
		switch m := message(batch[i].Value); {
		case !batch[i].Received:
			c.tx.Lock()
			c.retire(unpackMark(batch[i].ID))
			c.tx.Unlock()
		case !r.heard:
			r.heard, r.unsettled = true, true
			c.tx.Lock()
			c.tx.muted = false
			c.tx.Unlock()
			fallthrough
		default:
			err = c.handleMessage(m)
		}
		if err != nil {
			return err
		}
	}
	return malformed
}

// decode puts each message in its completion's Value, as far as the first that is
// malformed, and reports whether any of them cost no credit.
func (c *Conn) decode(batch []rdma.Completion) (_ []rdma.Completion, free bool, err error) {
	for i := range batch {
		switch done := &batch[i]; {
		case !done.Received:
			continue
		case c.caps.Immediate && done.Op == rdma.OpWriteImmediate:
		case !c.caps.Immediate && done.Op == rdma.OpSend && done.Len == messageSize:
			done.Value = binary.LittleEndian.Uint32(c.rx.words.Data[done.ID*messageSize:])
		default:
			return batch[:i], free, check.Violation("a %v of %d bytes is no rsocket message", done.Op, done.Len)
		}
		c.rx.used++
		free = free || message(batch[i].Value).op() != opData
	}
	return batch, free, nil
}

func (c *Conn) handleMessage(m message) error {
	r := &c.rx
	if op := m.op(); op == opData || op == opIOMap {
		if r.received == r.granted {
			return check.Violation("the peer sent a message that it had no credit for")
		}
		r.received++
		r.unsettled = r.unsettled || c.grantDue()
	}
	switch m.op() {
	case opData:
		if c.ending.peerShutdown { // librdmacm lets a racing write follow its shutdown
			return nil
		}
		r.messages++
		return c.arrive(int(m.value()))
	case opSGL:
		return c.raiseLimit(m)
	case opIOMap:
		return c.loadMapping(int(m.value()))
	case opControl:
		return c.handleControl(m)
	case opInternal:
		return nil
	}
	return check.Violation("unknown message %#08x", uint32(m))
}

func (c *Conn) handleControl(m message) error {
	switch {
	case m == msgShutdown:
		c.ending.peerShutdown = true
	case m == msgDisconnect:
		c.peerDisconnected()
	case !c.peer.weft:
	case m == msgYield:
		c.owe(oweYielded)
	case m == msgYielded:
		return c.reclaim()
	case m&^0xffff == msgMapsSeen:
		c.tx.Lock()
		c.maps.seenByPeer = uint16(m)
		c.tx.Unlock()
	}
	return nil // librdmacm ignores those that it does not know, so later versions may send them
}

// grantDue reports whether a quarter of the credits is waiting to be given back.
func (c *Conn) grantDue() bool {
	credits := c.settings.ReceiveQueue
	return credits-int(c.rx.granted-c.rx.received) >= (credits+3)/4
}

// settle posts the buffers, credits and control messages that are due.
func (c *Conn) settle() {
	if c.rx.unsettled || c.attention.Load() {
		c.settleNow()
	}
}

func (c *Conn) settleNow() {
	r := &c.rx
	r.unsettled = false
	if c.ending.readShut && !c.window.lent && !c.ending.released {
		c.discard()
	}
	if c.ending.err != nil || c.ending.released {
		c.attention.Store(false)
		return
	}
	if c.grantDue() || c.wantsChunk() {
		if err := c.repost(); err != nil {
			c.fail(err)
			return
		}
	}
	c.tx.Lock()
	c.attention.Store(false)
	c.postHeld()
	for announced := true; announced; {
		announced = c.wantsChunk() && c.roomForControl() && c.announce()
	}
	if c.grantDue() && c.roomForControl() {
		c.grant(rdma.Remote{}, nil)
	}
	c.payDebts()
	c.tx.Unlock()
	c.pump.Notify()
}

// grant sends a new limit, with a table entry if there is one. Every receive that
// it promises must be posted.
func (c *Conn) grant(at rdma.Remote, entry []byte) {
	r := &c.rx
	r.granted = r.received + uint16(c.settings.ReceiveQueue)
	m := opSGL | message(r.granted)
	if c.peer.weft && len(entry) == 0 {
		m |= sglCreditsOnly
	}
	c.postControl(m, at, entry)
}
