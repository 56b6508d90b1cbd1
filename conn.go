package weft

import (
	"errors"
	"io"
	"net"
	"runtime"
	"syscall"
	"time"
	"weak"

	"github.com/weft/weft/internal/addrs"
	"github.com/weft/weft/internal/rsocket"
	"github.com/weft/weft/rdma/auto"
)

// A Conn is a stream connection. It implements net.Conn, and its methods may be
// called concurrently. As in package net, the garbage collector closes one that is
// dropped, in its own time. A [Poller] or a [Mapping] that is in use keeps it open.
type Conn struct {
	stream        rsocket.Stream
	network       string
	local, remote net.Addr
	choice        auto.Choice
	trace         *Trace
	watch         watchSlot

	// Each method uses the Conn after it has called the stream, which keeps this from running meanwhile.
	cleanup runtime.Cleanup
}

var (
	_ net.Conn      = (*Conn)(nil)
	_ io.ReaderFrom = (*Conn)(nil)
	_ io.WriterTo   = (*Conn)(nil)
	_ io.WriterAt   = (*Conn)(nil)
	_ syscall.Conn  = (*Conn)(nil)
)

func newConn(stream rsocket.Stream, network string, choice auto.Choice, trace *Trace) *Conn {
	ep := stream.Endpoint()
	c := &Conn{
		stream: stream, network: network, choice: choice, trace: trace,
		local: addrs.Net(ep.LocalAddr()), remote: addrs.Net(ep.RemoteAddr()),
	}
	c.cleanup = runtime.AddCleanup(c, closeDropped, io.Closer(stream))
	if trace.Failure != nil {
		owner := weak.Make(c) // the stream is always reachable, from its poller
		stream.OnFailure(func(err error) {
			if c := owner.Value(); c != nil {
				c.trace.Failure(c, err)
			}
		})
	}
	return c
}

// closeDropped does not hold up other cleanups, as Close may wait.
func closeDropped(c io.Closer) { go c.Close() }

func (c *Conn) wrap(op string, err error) error {
	if err == nil || err == io.EOF {
		return err
	}
	return &net.OpError{Op: op, Net: c.network, Source: c.local, Addr: c.remote, Err: err}
}

// Provider returns the name of the provider that carries the connection.
func (c *Conn) Provider() string {
	if c == nil {
		return ""
	}
	return c.choice.Provider
}

// Choice returns the provider that carries the connection and, on the side that
// dialed, why each faster one was passed over.
func (c *Conn) Choice() auto.Choice {
	if c == nil {
		return auto.Choice{}
	}
	return c.choice
}

// LocalAddr returns a *net.TCPAddr, or a *net.UnixAddr for a socket path, or an
// [rdma.Addr] for native InfiniBand. The caller must not change it.
func (c *Conn) LocalAddr() net.Addr {
	if c == nil {
		return nil
	}
	return c.local
}

// RemoteAddr is like LocalAddr.
func (c *Conn) RemoteAddr() net.Addr {
	if c == nil {
		return nil
	}
	return c.remote
}

// Read implements net.Conn.
func (c *Conn) Read(p []byte) (int, error) {
	if c == nil {
		return 0, syscall.EINVAL
	}
	n, err := c.stream.Read(p)
	return n, c.wrap("read", err)
}

// Write implements net.Conn. The bytes of concurrent calls do not interleave.
func (c *Conn) Write(p []byte) (int, error) {
	if c == nil {
		return 0, syscall.EINVAL
	}
	n, err := c.stream.Write(p)
	return n, c.wrap("write", err)
}

// ReadBuffers is Read into several buffers, each filled before the next.
func (c *Conn) ReadBuffers(buffers [][]byte) (int, error) {
	if c == nil {
		return 0, syscall.EINVAL
	}
	n, err := c.stream.ReadBuffers(buffers, true)
	return n, c.wrap("read", err)
}

// WriteBuffers is one Write of several buffers, which it leaves as they are. Use
// it in place of net.Buffers.WriteTo, which gathers only for package net's types.
func (c *Conn) WriteBuffers(buffers [][]byte) (int, error) {
	if c == nil {
		return 0, syscall.EINVAL
	}
	n, err := c.stream.WriteBuffers(buffers, true)
	return n, c.wrap("write", err)
}

// Peek is Read, except that the bytes stay to be read again.
func (c *Conn) Peek(p []byte) (int, error) {
	if c == nil {
		return 0, syscall.EINVAL
	}
	n, err := c.stream.Peek(p, true)
	return n, c.wrap("read", err)
}

// TryRead is ReadBuffers that does not wait: if nothing has arrived, or another
// goroutine is reading, the error is [ErrWouldBlock].
func (c *Conn) TryRead(buffers ...[]byte) (int, error) {
	if c == nil {
		return 0, syscall.EINVAL
	}
	n, err := c.stream.ReadBuffers(buffers, false)
	return n, c.wrapTry("read", err)
}

// TryPeek is Peek that does not wait, as TryRead does not.
func (c *Conn) TryPeek(p []byte) (int, error) {
	if c == nil {
		return 0, syscall.EINVAL
	}
	n, err := c.stream.Peek(p, false)
	return n, c.wrapTry("read", err)
}

// TryWrite is WriteBuffers that does not wait: it writes what there is room for,
// and if that is not everything, the error is [ErrWouldBlock].
func (c *Conn) TryWrite(buffers ...[]byte) (int, error) {
	if c == nil {
		return 0, syscall.EINVAL
	}
	n, err := c.stream.WriteBuffers(buffers, false)
	return n, c.wrapTry("write", err)
}

// ErrWouldBlock is returned by the Try methods where they would have to wait. It
// is syscall.EAGAIN, and is never wrapped, so that it costs no allocation.
var ErrWouldBlock = rsocket.ErrWouldBlock

func (c *Conn) wrapTry(op string, err error) error {
	if errors.Is(err, ErrWouldBlock) {
		return err
	}
	return c.wrap(op, err)
}

// ReadFrom implements io.ReaderFrom. On a device, a regular file is read straight into
// registered memory, and on Linux so is a *net.TCPConn or a stream *net.UnixConn.
func (c *Conn) ReadFrom(r io.Reader) (int64, error) {
	if c == nil {
		return 0, syscall.EINVAL
	}
	n, err := c.stream.ReadFrom(r)
	return n, c.wrapCopy("readfrom", err)
}

// WriteTo implements io.WriterTo. It may hand w the transport's own memory, which a
// hostile peer could change while w looks at it.
func (c *Conn) WriteTo(w io.Writer) (int64, error) {
	if c == nil {
		return 0, syscall.EINVAL
	}
	n, err := c.stream.WriteTo(w)
	return n, c.wrapCopy("writeto", err)
}

// wrapCopy passes on the other party's errors as io.Copy would: untouched.
func (c *Conn) wrapCopy(op string, err error) error {
	if foreign := (rsocket.ForeignError{}); errors.As(err, &foreign) {
		return foreign.Err
	}
	return c.wrap(op, err)
}

// SetDeadline implements net.Conn.
func (c *Conn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

// SetReadDeadline implements net.Conn.
func (c *Conn) SetReadDeadline(t time.Time) error {
	if c == nil {
		return syscall.EINVAL
	}
	return c.wrap("set", c.stream.SetReadDeadline(t))
}

// SetWriteDeadline implements net.Conn.
func (c *Conn) SetWriteDeadline(t time.Time) error {
	if c == nil {
		return syscall.EINVAL
	}
	return c.wrap("set", c.stream.SetWriteDeadline(t))
}

// CloseRead makes Read return io.EOF, and discards what the peer writes.
func (c *Conn) CloseRead() error {
	if c == nil {
		return syscall.EINVAL
	}
	return c.traceShutdown(Readable, c.stream.CloseRead())
}

// CloseWrite makes the peer's Read return io.EOF after the bytes written so far.
func (c *Conn) CloseWrite() error {
	if c == nil {
		return syscall.EINVAL
	}
	return c.traceShutdown(Writable, c.stream.CloseWrite())
}

func (c *Conn) traceShutdown(side Events, err error) error {
	if err == nil && c.trace.Shutdown != nil {
		c.trace.Shutdown(c, side)
	}
	return c.wrap("close", err)
}

// Close frees blocked callers and ends the connection. What was written before it
// arrives, even if the process exits as soon as Close returns. As with TCP, closing
// with bytes unread resets the connection instead.
//
// Between two wefts on shared memory or iWARP it returns at once. Elsewhere it waits for
// bytes that are still unsent. If the peer takes none of them for 5 seconds it returns an
// error, and they go on in the background. Options.Linger changes both.
func (c *Conn) Close() error {
	if c == nil {
		return syscall.EINVAL
	}
	c.cleanup.Stop()
	err := c.wrap("close", c.stream.Close())
	if c.trace.Closed != nil && !errors.Is(err, net.ErrClosed) {
		c.trace.Closed(c, err)
	}
	return err
}

// Stats counts what a connection has done so far.
type Stats struct {
	BytesRead, BytesWritten uint64
	BytesPlaced             uint64 // by WriteAt

	// Messages that carry bytes of the stream. A long write takes several.
	MessagesReceived, MessagesSent uint64

	// CreditWaits counts the times that a write waited for the peer to make room.
	CreditWaits uint64

	// Spins counts the waits that ended while polling, and Parks the times that a
	// caller went to sleep.
	Spins, Parks uint64
}

// Stats returns the counters. It works after Close too.
func (c *Conn) Stats() Stats {
	if c == nil {
		return Stats{}
	}
	return Stats(c.stream.Stats())
}
