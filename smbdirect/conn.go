package smbdirect

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/weft/weft/internal/container/ring"
	"github.com/weft/weft/internal/transport/framed"
	"github.com/weft/weft/internal/transport/msgconn"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

// A Conn is one end of an SMB Direct connection. Its methods may be called
// concurrently. Errors are *net.OpError values, but for io.EOF.
type Conn struct {
	transport *msgconn.Conn
	opt       Options
	caps      rdma.Caps
	mayRead   bool   // the peer serves RDMA Reads
	limits    Limits // fixed once negotiated

	// The transport's lock guards the rest.
	peerOffer  *Message // the peer's negotiate request or response
	negotiated bool
	closed     bool
	credits    credits
	timers     timers
	stats      Stats

	partial *Message // being reassembled
	filled  int
	told    int // how much of partial a reader has, if ReadStart returned it
	unread  ring.Queue[*Message]
	backlog int // the memory that unread takes

	out    outgoing
	header [dataOffset]byte

	readable, begun, grown, writable, written func() bool // for Wait, made once
}

// open prepares an endpoint that is not yet connected.
func open(ep rdma.Endpoint, opt Options) (*Conn, error) {
	opt.Credits = max(min(opt.Credits, ep.Caps().ReceiveQueue-1), minCredits)
	transport, err := msgconn.Open(ep, opt.transportConfig())
	if err != nil {
		return nil, err
	}
	c := &Conn{transport: transport, opt: opt, caps: ep.Caps()}
	c.readable = func() bool { return c.unread.Len() > 0 || c.closed }
	c.begun = func() bool { return c.readable() || c.partial != nil && c.filled >= earlyStep }
	c.grown = func() bool { return c.told == 0 || c.filled >= c.told+earlyStep || c.closed }
	c.writable = func() bool { return c.closed || !c.out.owned && len(c.out.rest) == 0 && c.canSend() }
	c.written = func() bool { return c.closed || len(c.out.rest) == 0 }
	return c, nil
}

// start is for when the endpoint is connected.
func (c *Conn) start(peer rdma.Params) {
	c.mayRead = peer.ReadsIn > 0 && c.caps.ReadDepth > 0
	c.transport.Start((*events)(c))
}

// events keeps the methods of msgconn.Handler out of Conn's.
type events Conn

func (e *events) Receive(message []byte, invalidated uint32) error {
	c := (*Conn)(e)
	c.transport.Release() // whatever is kept is copied before the next Send reposts it
	if c.negotiated {
		return c.receive(message, invalidated)
	}
	return c.receiveOffer(message)
}

func (e *events) PostPending() { (*Conn)(e).flush() }

func (e *events) Ended() {
	e.timers.tick.Stop()
	e.timers.ration.Stop()
}

// Close frees blocked callers and ends the connection. It waits for at most
// 5 seconds for what was written to leave.
func (c *Conn) Close() error {
	c.transport.Lock()
	defer c.transport.Unlock()
	if c.closed {
		return c.transport.Wrap("close", net.ErrClosed)
	}
	c.closed = true
	c.transport.Notify()
	deadline := time.Now().Add(linger)
	ctx, cancel := context.WithDeadline(context.Background(), deadline)
	defer cancel()
	err := c.transport.Wait(ctx, func() bool { return c.out.kept == nil })
	if errors.Is(err, context.DeadlineExceeded) {
		c.transport.Abort(net.ErrClosed)
		err = fmt.Errorf("the peer did not take the last message within %v: %w", linger, os.ErrDeadlineExceeded)
	} else {
		err = c.transport.Close(time.Until(deadline))
	}
	for c.unread.Len() > 0 {
		c.unread.Pop().Release()
	}
	return c.transport.Wrap("close", err)
}

// Done is closed when the connection has ended, for whatever reason. ReadMessage
// may still have messages, and then tells the reason.
func (c *Conn) Done() <-chan struct{} { return c.transport.Done() }

// Limits returns what was negotiated.
func (c *Conn) Limits() Limits { return c.limits }

// LocalAddr returns a *net.TCPAddr, unless the connection came by a socket path or a GID.
func (c *Conn) LocalAddr() net.Addr { return c.transport.Local }

// RemoteAddr is like LocalAddr.
func (c *Conn) RemoteAddr() net.Addr { return c.transport.Remote }

// Provider returns the name of the provider that carries the connection.
func (c *Conn) Provider() string { return c.transport.Choice.Provider }

// Choice returns the provider and, on the side that dialed, why each faster one was passed over.
func (c *Conn) Choice() auto.Choice { return c.transport.Choice }

// Stream returns c as the TCP connection that would carry its messages, each behind
// a four-byte length. It takes c over: use only one of the two. A message above
// Limits.SendMessage fails with EMSGSIZE.
func (c *Conn) Stream() net.Conn {
	return framed.New(c, c.transport.Wrap, framed.Framing{Max: c.limits.SendMessage})
}

func stream(c *Conn, err error) (net.Conn, error) {
	if err != nil {
		return nil, err
	}
	return c.Stream(), nil
}

// Stats counts what a connection has done so far.
type Stats struct {
	MessagesReceived, MessagesSent uint64

	// RemoteBytesRead and RemoteBytesWritten count what this side moved by RDMA Read and Write.
	RemoteBytesRead, RemoteBytesWritten uint64

	// Invalidations counts the messages, of both directions, that invalidated a token.
	Invalidations uint64

	// KeepAlives counts the signs of life that this side asked for.
	KeepAlives uint64
}

// Stats returns the counters. It works after Close too.
func (c *Conn) Stats() Stats {
	c.transport.Lock()
	defer c.transport.Unlock()
	return c.stats
}
