package valkey

import (
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/weft/weft/internal/addrs"
	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/container/ring"
	"github.com/weft/weft/internal/transport/msgconn"
	"github.com/weft/weft/internal/transport/progress"
	"github.com/weft/weft/internal/transport/standin"
	"github.com/weft/weft/internal/transport/workqueue"
	"github.com/weft/weft/internal/wait/timer"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

var errNoImmediate = check.Unsupported("Valkey's protocol needs immediate data, which iWARP lacks; use InfiniBand, RoCE or shared memory")

// A Conn is a full-duplex stream on Valkey's RDMA transport. It implements net.Conn, and
// its methods may be called concurrently.
type Conn struct {
	path   msgconn.Path
	ep     rdma.Endpoint
	client bool

	// Each admits one call, and is taken before the engine's lock.
	readMu, writeMu             sync.Mutex
	readDeadline, writeDeadline timer.Deadline

	// The engine's lock guards the rest. The endpoint's memory is touched only under it,
	// and only while err is nil.
	engine             progress.Engine
	readable, writable progress.Waiter

	in       inbox
	receives workqueue.Receive
	used     int                // receives that are to be posted again
	asked    ring.Queue[uint16] // the selectors of requests for features that are unanswered

	out     outbox
	target  span // what is left of the peer's buffer
	pacer   pacer
	scratch [commandSize]byte
	watch   watch

	// lastWords says that a client has written, and has yet to post the fence that precedes its disconnect.
	lastWords bool

	closed  bool
	sendErr error // why nothing more can be posted
	err     error // why the connection has ended; io.EOF if the peer disconnected
}

var (
	_ net.Conn     = (*Conn)(nil)
	_ syscall.Conn = (*Conn)(nil)
)

// netConn keeps a nil *Conn from becoming a net.Conn that is not nil.
func netConn(c *Conn, err error) (net.Conn, error) {
	if err != nil {
		return nil, err
	}
	return c, nil
}

// params has the depths that Valkey's own ends ask for, although neither ever reads.
var params = rdma.Params{ReadsIn: 1, ReadsOut: 1}

// open readies an endpoint for connecting. It stays the caller's to close until start.
func open(ep rdma.Endpoint, opt Options, client bool) (*Conn, error) {
	caps := ep.Caps()
	if !caps.Immediate {
		return nil, errNoImmediate
	}
	c := &Conn{ep: ep, client: client}
	// A byte is written once between two completions, which relaxed ordering needs.
	buffer, err := ep.Alloc(opt.ReadBuffer&^1, rdma.AccessRemoteWrite|check.Hints(caps, rdma.AccessRelaxed))
	if err != nil {
		return nil, err
	}
	c.in = inbox{ring: buffer.Data, remote: buffer.Remote}
	count := min(receives, caps.ReceiveQueue)
	commands, err := ep.Alloc(count*commandSize, 0)
	if err != nil {
		return nil, err
	}
	if client {
		c.pacer.window = max(count-reserved, reserved)
	}
	if err := c.out.open(ep, caps); err != nil {
		return nil, err
	}
	return c, c.receives.Init(ep, commands, count)
}

// start begins to drive the endpoint, which must be connected.
func (c *Conn) start() {
	c.path.Local, c.path.Remote = addrs.Net(c.ep.LocalAddr()), addrs.Net(c.ep.RemoteAddr())
	c.readable.Ready, c.writable.Ready = c.readWouldReturn, c.writeWouldProceed
	c.readDeadline.Expired, c.writeDeadline.Expired = c.engine.Recheck, c.engine.Recheck
	c.engine.Init(c.ep, (*events)(c), 0)
	c.engine.Lock()
	defer c.engine.Unlock()
	c.engine.Start()
	c.startWatch()
	c.postPending()
}

// LocalAddr returns this end's address.
func (c *Conn) LocalAddr() net.Addr { return c.path.Local }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() net.Addr { return c.path.Remote }

// Provider returns the name of the provider that carries the connection.
func (c *Conn) Provider() string { return c.path.Choice.Provider }

// Choice returns the provider and, on the side that dialed, why each faster one was passed over.
func (c *Conn) Choice() auto.Choice { return c.path.Choice }

// SetDeadline implements net.Conn. A deadline that passes leaves the connection usable.
func (c *Conn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

// SetReadDeadline implements net.Conn.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.path.Wrap("set", c.readDeadline.Set(t)) }

// SetWriteDeadline implements net.Conn.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.path.Wrap("set", c.writeDeadline.Set(t)) }

// SyscallConn implements syscall.Conn as package weft's connection does. It serves only the
// peek by which a pool, such as that of go-redis, finds dead connections and pushed messages.
func (c *Conn) SyscallConn() (syscall.RawConn, error) {
	return standin.Conn[*peeker]{Stream: (*peeker)(c)}, nil
}
