package rpcrdma

import (
	"cmp"
	"context"
	"errors"
	"net"
	"sync/atomic"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/container/ring"
	"github.com/weft/weft/internal/transport/framed"
	"github.com/weft/weft/internal/transport/mrpool"
	"github.com/weft/weft/internal/transport/msgconn"
	"github.com/weft/weft/internal/wire/xdr"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

// maxUnread bounds the messages that a client queues for ReadMessage. At the bound
// further calls wait. A server's are bounded by its credits.
const maxUnread = 1024

// A Conn is one end of an RPC connection. Its methods may be called concurrently.
// Errors are *net.OpError values, but for io.EOF.
type Conn struct {
	transport *msgconn.Conn
	opt       Options
	user      mrpool.User

	sendInline, receiveInline int
	invalidate                bool // replies may invalidate a key
	theirs                    offer

	// The transport's lock guards the rest. One of server and client is nil.
	server   *server
	client   *client
	back     backchannel
	arrivals ring.Queue[arrival]
	spare    []*exchange
	closed   bool
	readable func() bool

	calls, replies, transportErrors, invalidations atomic.Uint64
	chunkBytesIn, chunkBytesOut                    atomic.Uint64
}

// An exchange is the transport's record of one call.
type exchange struct {
	header  header
	subject subject
	wire    []byte // the header to send
	items   []Item
	ahead   *Message // the reply that a server has begun to place

	// These are a client's.
	call, reply *Message
	regions     []rdma.Region
	around      int // the room on each side of a Write chunk
	written     int // what the server put in the chunk
}

// An arrival is a message that waits for ReadMessage. If it has an exchange, there
// is more to it than what came inline.
type arrival struct {
	inline   *Message
	exchange *exchange
}

func (c *Conn) newExchange() *exchange {
	if len(c.spare) == 0 {
		return new(exchange)
	}
	x := c.spare[len(c.spare)-1]
	c.spare = c.spare[:len(c.spare)-1]
	return x
}

func (c *Conn) recycle(x *exchange) {
	if len(c.spare) <= c.opt.Credits {
		c.spare = append(c.spare, x)
	}
}

// open prepares an endpoint that is not yet connected.
func open(ep rdma.Endpoint, opt Options) (*Conn, error) {
	opt.Credits = max(min(opt.Credits, ep.Caps().ReceiveQueue-backCredits), 1)
	transport, err := msgconn.Open(ep, opt.transportConfig())
	if err != nil {
		return nil, err
	}
	c := &Conn{transport: transport, opt: opt, back: backchannel{granted: 1}}
	c.user = mrpool.User{
		Endpoint: ep, Memory: ep, Binder: transport.Binder(), Done: transport.Done(),
		Hints: check.Hints(ep.Caps(), rdma.AccessReadTarget|rdma.AccessRelaxed),
	}
	if domain := transport.Domain(); domain != nil {
		c.user.Memory = domain
	}
	c.readable = func() bool { return c.arrivals.Len() > 0 || c.closed }
	return c, nil
}

func (c *Conn) start(mine, theirs offer) {
	c.sendInline, c.receiveInline = min(mine.send, theirs.receive), min(mine.receive, theirs.send)
	// Linux 6.12's nfsd invalidates keys if the client offers that
	// (svc_rdma_parse_connect_private), although svc_rdma_accept leaves the flag out of its own
	// private data.
	c.invalidate = mine.invalidate && (theirs.invalidate || c.client != nil)
	c.theirs = theirs
	if mine.maxMessage != 0 {
		c.opt.MaxMessage = max(min(mine.maxMessage, cmp.Or(theirs.maxMessage, defaultMaxMessage)), c.opt.InlineSize)
	}
	c.transport.Start((*events)(c))
}

// events keeps the methods of msgconn.Handler out of Conn's.
type events Conn

func (e *events) Receive(message []byte, invalidated uint32) error {
	c := (*Conn)(e)
	c.transport.Release() // whatever is kept is copied before the next Send reposts it
	if invalidated != 0 {
		c.invalidations.Add(1)
	}
	if c.server != nil {
		return c.serverReceive(message)
	}
	return c.clientReceive(message)
}

func (e *events) PostPending() {
	if c := (*Conn)(e); c.server != nil {
		c.sendRefusals()
		c.sendCallbacks()
	}
}

func (e *events) Ended() {
	c := (*Conn)(e)
	for c.back.queued.Len() > 0 {
		c.back.queued.Pop().Release()
	}
	if c.client != nil {
		for xid, x := range c.client.inFlight {
			delete(c.client.inFlight, xid)
			x.release()
		}
	}
}

// ReadMessage returns the next call or reply, which the caller must release. A
// server fetches a call's chunks here, so several goroutines that read at once
// overlap their transfers. Once that has begun, ctx no longer interrupts it.
func (c *Conn) ReadMessage(ctx context.Context) (*Message, error) { return c.read(ctx, false) }

func (c *Conn) read(ctx context.Context, inPieces bool) (*Message, error) {
	for {
		a, err := c.nextArrival(ctx)
		m := a.inline
		switch {
		case err != nil || a.exchange == nil:
		case c.server != nil:
			m, err = c.fetchCall(ctx, a, inPieces)
		default:
			m, err = c.assembleReply(a)
		}
		if m != nil || err != nil {
			return m, c.transport.Wrap("read", err)
		}
	}
}

func (c *Conn) nextArrival(ctx context.Context) (arrival, error) {
	c.transport.Lock()
	defer c.transport.Unlock()
	err := c.transport.Wait(ctx, c.readable)
	if c.closed {
		err = net.ErrClosed
	}
	if err != nil {
		return arrival{}, err
	}
	if c.arrivals.Len() >= maxUnread-c.opt.Credits {
		defer c.transport.Notify()
	}
	return c.arrivals.Pop(), nil
}

// ErrUnexpectedReply is matched by the error for writing a reply to a call that is
// not in flight. The connection is unharmed.
var ErrUnexpectedReply = errors.New("no call with that XID is waiting for a reply")

// Write sends a call or a reply, and keeps nothing of message. It waits for credit
// and memory; if ctx ends first, nothing was sent. A call whose XID is in flight
// already is taken for a retransmission, and dropped.
func (c *Conn) Write(ctx context.Context, message []byte) error {
	return c.write(ctx, draft{data: message})
}

// WriteMessage is Write that takes m over, whatever the outcome.
func (c *Conn) WriteMessage(ctx context.Context, m *Message) error {
	return c.write(ctx, draft{data: m.data, message: m})
}

func (c *Conn) write(ctx context.Context, d draft) error {
	defer d.release()
	xid, direction, ok := xdr.Start(d.data)
	err := c.checkSize(len(d.data))
	switch {
	case err != nil:
	case !ok:
		err = check.Invalid("%d bytes that are no RPC message", len(d.data))
	case c.server != nil && direction == xdr.Reply:
		err = c.writeReply(ctx, xid, &d)
	case c.server != nil:
		err = c.writeCallback(xid, d.data)
	case direction == xdr.Call:
		err = c.writeCall(ctx, xid, &d)
	default:
		err = c.writeCallbackReply(ctx, xid, d.data)
	}
	return c.transport.Wrap("write", err)
}

// Close frees blocked callers and ends the connection. It waits for at most
// 5 seconds for what was written to leave. Messages that were read stay valid.
func (c *Conn) Close() error {
	c.transport.Lock()
	defer c.transport.Unlock()
	if c.closed {
		return c.transport.Wrap("close", net.ErrClosed)
	}
	c.closed = true
	err := c.transport.Close(linger)
	for c.arrivals.Len() > 0 {
		c.arrivals.Pop().release()
	}
	return c.transport.Wrap("close", err)
}

func (a arrival) release() {
	if a.inline != nil {
		a.inline.Release()
	}
	if a.exchange != nil {
		a.exchange.release()
	}
}

// release is for when the peer can no longer reach the exchange's memory.
func (x *exchange) release() {
	for _, m := range [...]*Message{x.call, x.reply} {
		if m != nil {
			m.Release()
		}
	}
	x.call, x.reply, x.regions = nil, nil, x.regions[:0]
}

// LocalAddr returns a *net.TCPAddr, unless the connection came by a socket path or a GID.
func (c *Conn) LocalAddr() net.Addr { return c.transport.Local }

// RemoteAddr is like LocalAddr.
func (c *Conn) RemoteAddr() net.Addr { return c.transport.Remote }

// Provider returns the name of the provider that carries the connection.
func (c *Conn) Provider() string { return c.transport.Choice.Provider }

// Choice returns the provider and, on the side that dialed, why each faster one was passed over.
func (c *Conn) Choice() auto.Choice { return c.transport.Choice }

// Stream returns c as the TCP connection that would carry its messages, with RPC's
// record marking. It takes c over: use only one of the two.
func (c *Conn) Stream() net.Conn {
	return framed.New(c, c.transport.Wrap, framed.Framing{LastBit: 1 << 31, Max: c.opt.MaxMessage})
}

func stream(c *Conn, err error) (net.Conn, error) {
	if err != nil {
		return nil, err
	}
	return c.Stream(), nil
}

// Stats counts what a connection has done so far.
type Stats struct {
	// Calls and Replies count messages of both directions.
	Calls, Replies uint64

	// ChunkBytesReceived and ChunkBytesSent count what came and went by Read and Write.
	ChunkBytesReceived, ChunkBytesSent uint64

	// Errors counts ERR_VERS and ERR_CHUNK, and backchannel calls that did not fit.
	Errors uint64

	// Invalidations counts replies that invalidated a key.
	Invalidations uint64
}

// Stats returns the counters. It works after Close too.
func (c *Conn) Stats() Stats {
	return Stats{
		Calls: c.calls.Load(), Replies: c.replies.Load(),
		ChunkBytesReceived: c.chunkBytesIn.Load(), ChunkBytesSent: c.chunkBytesOut.Load(),
		Errors: c.transportErrors.Load(), Invalidations: c.invalidations.Load(),
	}
}
