package smbdirect

import (
	"context"
	"io"

	"github.com/weft/weft/internal/transport/relayview"
	"github.com/weft/weft/rdma"
)

// A relayView is what package smb needs of a Conn beyond its methods. [relayview.SMB] has the contract.
type relayView struct{ *Conn }

var _ relayview.SMB[*Message] = relayView{}

func init() {
	relayview.OfSMB = func(conn io.Closer) io.Closer { return relayView{conn.(*Conn)} }
}

func (c relayView) Binder() rdma.WindowBinder { return c.transport.Binder() }

// earlyStep is how much more of a message must have arrived for its reader to be told.
const earlyStep = 128 << 10

func (c relayView) ReadStart(ctx context.Context) (m *Message, n int, err error) {
	c.transport.Lock()
	defer c.transport.Unlock()
	if err := c.awaitMessage(ctx, c.begun); err != nil {
		return nil, 0, err
	}
	if c.unread.Len() > 0 {
		m = c.pop()
		return m, len(m.data), nil
	}
	c.told = c.filled
	return c.partial, c.filled, nil
}

func (c relayView) ReadMore(ctx context.Context, m *Message) (n int, err error) {
	c.transport.Lock()
	defer c.transport.Unlock()
	if err := c.awaitMessage(ctx, c.grown); err != nil {
		return 0, err
	}
	if c.told == 0 {
		return len(m.data), nil
	}
	c.told = c.filled
	return c.filled, nil
}

func (c relayView) WriteFrom(ctx context.Context, message []byte, source relayview.Source) error {
	return c.transport.Wrap("write", c.write(ctx, message, source, 0, false))
}

// follow sends the outgoing message, of size bytes, until none of it is missing.
func (c *Conn) follow(source relayview.Source, size int) error {
	for out := &c.out; out.missing > 0; c.flush() {
		next := size - out.missing + 1
		c.transport.Unlock()
		ready, err := source.Await(next)
		c.transport.Lock()
		if err != nil {
			out.rest, out.missing, out.owned = nil, 0, false
			_ = c.transport.Close(linger) // earlier messages still arrive, if anything can
			return err
		}
		out.missing = size - min(ready, size)
	}
	return nil
}
