package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/wait/chans"
	"github.com/weft/weft/rdma"
)

const (
	heartbeat      = 200 * time.Millisecond
	minTimeout     = time.Second
	defaultTimeout = 10 * time.Second
)

func checkTimeout(timeout time.Duration) error {
	if timeout < minTimeout {
		return fmt.Errorf("the timeout is %v, but must be at least %v: %w", timeout, minTimeout, rdma.ErrInvalid)
	}
	return nil
}

// stall returns the error for a wait that ran out.
func stall(format string, args ...any) error {
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), os.ErrDeadlineExceeded)
}

// A control is the connection that carries the protocol. Both ends keep sending
// on it, so silence means a stalled network or a frozen peer.
type control struct {
	conn    peerConn
	timeout time.Duration
	inbox   chan message
	pings   chan struct{} // for whoever is listening

	// alive ends, with the cause, when the connection does or the peer gives up.
	alive context.Context
	end   context.CancelCauseFunc

	writing sync.Mutex
	workers sync.WaitGroup
}

func newControl(conn peerConn, timeout time.Duration) *control {
	c := &control{conn: conn, timeout: timeout, inbox: make(chan message, 1), pings: make(chan struct{})}
	c.alive, c.end = context.WithCancelCause(context.Background())
	c.workers.Go(func() { c.end(c.read()) })
	c.workers.Go(c.beat)
	return c
}

func (c *control) read() error {
	for {
		_ = c.conn.SetReadDeadline(time.Now().Add(c.timeout)) // fails only if the read will
		m, err := readMessage(c.conn)
		switch {
		case errors.Is(err, os.ErrDeadlineExceeded):
			return stall("the link has stalled: nothing came from the other end for %v", c.timeout)
		case err != nil:
			return fmt.Errorf("the link to the other end broke: %w", err)
		case m.Kind == kindAbort:
			return m.expect(kindOK)
		case m.Kind == kindPing:
			chans.Signal(c.pings)
			continue
		}
		select {
		case c.inbox <- m:
		default:
			return check.Violation("the other end spoke out of turn")
		}
	}
}

func (c *control) beat() {
	ticker := time.NewTicker(heartbeat)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			c.send(message{Kind: kindPing})
		case <-c.alive.Done():
			return
		}
	}
}

// send leaves it to the reader to report a broken connection, since the peer's reason
// may still be on its way.
func (c *control) send(m message) {
	c.writing.Lock()
	defer c.writing.Unlock()
	_ = c.conn.SetWriteDeadline(time.Now().Add(c.timeout))
	_ = writeMessage(c.conn, m)
}

// receive waits for the next message. One that came before the connection ended counts.
func (c *control) receive(ctx context.Context, want kind) (message, error) {
	var err error
	select {
	case m := <-c.inbox:
		return m, m.expect(want)
	case <-c.alive.Done():
		err = context.Cause(c.alive)
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	select {
	case m := <-c.inbox:
		return m, m.expect(want)
	default:
		return message{}, err
	}
}

// ask waits long enough for the receiver to time out on its QEMU and say so.
func (c *control) ask(ctx context.Context, question message) error {
	ctx, cancel := context.WithTimeoutCause(ctx, 2*c.timeout, stall("the other end did not answer %q", question.Kind))
	defer cancel()
	c.send(question)
	_, err := c.receive(ctx, kindOK)
	return err
}

// awaitReason gives the peer time to report a failure, which ends a bound ctx. Its pings are counted,
// so that a peer on a busy host is not taken for one with nothing to say.
func (c *control) awaitReason(ctx context.Context) error {
	const pings = 3
	for range pings {
		select {
		case <-c.pings:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// bind returns a context that also ends with the connection.
func (c *control) bind(ctx context.Context) (context.Context, context.CancelCauseFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(c.alive, func() { cancel(context.Cause(c.alive)) })
	return ctx, func(cause error) { stop(); cancel(cause) }
}

// close tells the peer of err, if there is one, and whether the guest stays at the source.
func (c *control) close(err error, neverRan bool) {
	if err != nil && c.alive.Err() == nil {
		c.send(abortFor(err, neverRan))
	}
	_ = c.conn.raw.SetLinger(1)
	c.conn.raw.Close()
	c.workers.Wait()
}
