package beegfs

import (
	"net"
	"sync"
	"time"

	"github.com/weft/weft/internal/container/ring"
	"github.com/weft/weft/internal/transport/msgconn"
	"github.com/weft/weft/internal/wait/timer"
	"github.com/weft/weft/internal/wire/beegfswire"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

// A Conn is a BeeGFS RDMA socket. It implements net.Conn, but the two ends must take
// turns: see the package's documentation. Its methods may be called concurrently.
type Conn struct {
	transport *msgconn.Conn
	opt       Options

	// Each admits one call, and is taken before the transport's lock.
	readMu, writeMu, moveMu     sync.Mutex
	readDeadline, writeDeadline timer.Deadline

	// The transport's lock guards the rest.
	flow    flow
	inbox   ring.Queue[[]byte] // messages that flow control has not counted yet
	rest    []byte             // what is unread of the last one that it has
	writing bool               // a Write has sent some of its bytes

	closed, shuttingDown bool
	stats                Stats

	watch                                  watch
	dataWait, grantWait, flowWait, outWait wait
}

var _ net.Conn = (*Conn)(nil)

// netConn keeps a nil *Conn from becoming a net.Conn that is not nil.
func netConn(c *Conn, err error) (net.Conn, error) {
	if err != nil {
		return nil, err
	}
	return c, nil
}

// open readies an endpoint for connecting. It stays the caller's to close until start.
func open(ep rdma.Endpoint, opt Options) (*Conn, error) {
	transport, err := msgconn.Open(ep, opt.transportConfig())
	if err != nil {
		return nil, err
	}
	c := &Conn{transport: transport, opt: opt, flow: newFlow(opt.Buffers.Count)}
	c.inbox.Reserve(opt.Buffers.Count)
	c.initWaits()
	c.readDeadline.Expired, c.writeDeadline.Expired = transport.Recheck, transport.Recheck
	c.watch.timer.Func = c.inspect
	if c.watch.served, err = ep.Register(make([]byte, beegfswire.LivenessSize), rdma.AccessRemoteRead); err != nil {
		return nil, err
	}
	if c.watch.sink, err = ep.Register(make([]byte, beegfswire.LivenessSize), 0); err != nil {
		return nil, err
	}
	return c, nil
}

func (c *Conn) params(emptyFlow bool) rdma.Params {
	hello := beegfswire.Hello{
		Liveness: c.watch.served.Remote, EmptyFlow: emptyFlow,
		Buffers: uint32(c.opt.Buffers.Count), BufferSize: uint32(c.opt.Buffers.Size),
	}
	return rdma.Params{PrivateData: hello.Encode(), ReadsIn: 1, ReadsOut: 1}
}

func (c *Conn) start(theirs beegfswire.Hello, params rdma.Params) {
	c.watch.target, c.watch.mayRead, c.watch.epoch = theirs.Liveness, params.ReadsIn > 0, time.Now()
	if theirs.EmptyFlow {
		c.flow.message = nil
	}
	c.transport.Start((*handler)(c))
}

// LocalAddr returns this end's address.
func (c *Conn) LocalAddr() net.Addr { return c.transport.Local }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() net.Addr { return c.transport.Remote }

// Provider returns the name of the provider that carries the connection.
func (c *Conn) Provider() string { return c.transport.Choice.Provider }

// Choice returns the provider and, on the side that dialed, why each faster one was passed over.
func (c *Conn) Choice() auto.Choice { return c.transport.Choice }

// Options returns the options in force, with the buffers that the dialing side chose.
func (c *Conn) Options() Options { return c.opt }

// SetDeadline implements net.Conn. A deadline that passes leaves the connection usable.
func (c *Conn) SetDeadline(t time.Time) error {
	return c.setDeadlines(t, &c.readDeadline, &c.writeDeadline)
}

// SetReadDeadline implements net.Conn.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadlines(t, &c.readDeadline) }

// SetWriteDeadline implements net.Conn.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadlines(t, &c.writeDeadline) }

func (c *Conn) setDeadlines(t time.Time, deadlines ...*timer.Deadline) error {
	for _, d := range deadlines {
		if err := d.Set(t); err != nil {
			return c.transport.Wrap("set", err)
		}
	}
	return nil
}

// Stats counts what a connection has done so far.
type Stats struct {
	BytesRead, BytesWritten uint64

	// RemoteBytesRead and RemoteBytesWritten count what ReadRemote and WriteRemote moved.
	RemoteBytesRead, RemoteBytesWritten uint64

	// KeepAlives counts the liveness Reads that this side issued.
	KeepAlives uint64
}

// Stats returns the counters. It works after Close too.
func (c *Conn) Stats() Stats {
	c.transport.Lock()
	defer c.transport.Unlock()
	return c.stats
}
