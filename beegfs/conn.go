package beegfs

import (
	"io"
	"net"
	"sync"
	"time"

	"github.com/weft/weft/internal/addrs"
	"github.com/weft/weft/internal/beegfswire"
	"github.com/weft/weft/internal/link"
	"github.com/weft/weft/internal/pump"
	"github.com/weft/weft/internal/regions"
	"github.com/weft/weft/internal/ring"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

// A Conn is a BeeGFS RDMA socket. It implements net.Conn, but the two ends must take
// turns: see the package's documentation. Its methods may be called concurrently.
type Conn struct {
	link          *link.Link
	buffers       Buffers
	timeouts      Timeouts
	choice        auto.Choice
	local, remote net.Addr

	// Each admits one call, and is taken before the link's lock.
	readMu, writeMu, moveMu     sync.Mutex
	readDeadline, writeDeadline pump.Deadline

	// The link's lock guards the rest.
	flow    flow
	inbox   ring.Queue[[]byte] // messages that flow control has not counted yet
	rest    []byte             // what is unread of the last one that it has
	writing bool               // a Write has sent some of its bytes

	closed, shuttingDown bool

	watch                                  watch
	dataWait, grantWait, flowWait, outWait wait
}

var _ net.Conn = (*Conn)(nil)

// open readies an endpoint for connecting. It stays the caller's to close until start.
func open(ep rdma.Endpoint, buffers Buffers, timeouts Timeouts) (*Conn, error) {
	l, err := link.Open(ep, linkConfig(buffers, timeouts))
	if err != nil {
		return nil, err
	}
	c := &Conn{link: l, buffers: buffers, timeouts: timeouts, flow: newFlow(buffers.Count)}
	c.inbox.Reserve(buffers.Count)
	c.initWaits()
	register := func(access rdma.Access) (rdma.Region, error) {
		word, err := regions.Make(beegfswire.LivenessSize)
		if err != nil {
			return rdma.Region{}, err
		}
		return ep.Register(word, access)
	}
	if c.watch.served, err = register(rdma.AccessRemoteRead); err != nil {
		return nil, err
	}
	if c.watch.sink, err = register(0); err != nil {
		return nil, err
	}
	return c, nil
}

func (c *Conn) params(emptyFlow bool) rdma.Params {
	hello := beegfswire.Hello{
		Liveness: c.watch.served.Remote, EmptyFlow: emptyFlow,
		Buffers: uint32(c.buffers.Count), BufferSize: uint32(c.buffers.Size),
	}
	return rdma.Params{PrivateData: hello.Encode(), ReadsIn: 1, ReadsOut: 1}
}

func (c *Conn) start(theirs beegfswire.Hello, params rdma.Params) {
	ep := c.link.Endpoint()
	c.local, c.remote = addrs.Net(ep.LocalAddr()), addrs.Net(ep.RemoteAddr())
	c.watch.target, c.watch.mayRead, c.watch.epoch = theirs.Liveness, params.ReadsIn > 0, time.Now()
	if theirs.EmptyFlow {
		c.flow.message = nil
	}
	c.link.Start((*handler)(c))
}

// LocalAddr returns this end's address.
func (c *Conn) LocalAddr() net.Addr { return c.local }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() net.Addr { return c.remote }

// Choice tells which provider the connection uses, and why no faster one.
func (c *Conn) Choice() auto.Choice { return c.choice }

// Buffers returns the buffers that the dialling side chose.
func (c *Conn) Buffers() Buffers { return c.buffers }

// SetDeadline implements net.Conn. A deadline that passes leaves the connection usable.
func (c *Conn) SetDeadline(t time.Time) error {
	return c.setDeadlines(t, &c.readDeadline, &c.writeDeadline)
}

// SetReadDeadline implements net.Conn.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadlines(t, &c.readDeadline) }

// SetWriteDeadline implements net.Conn.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadlines(t, &c.writeDeadline) }

func (c *Conn) setDeadlines(t time.Time, deadlines ...*pump.Deadline) error {
	c.link.Lock()
	closed := c.closed
	c.link.Unlock()
	if closed {
		return c.wrap("set", net.ErrClosed)
	}
	for _, d := range deadlines {
		d.Set(&c.link.Pump, t)
	}
	return nil
}

func (c *Conn) wrap(op string, err error) error {
	if err == nil || err == io.EOF {
		return err
	}
	return &net.OpError{Op: op, Net: c.choice.Provider, Source: c.local, Addr: c.remote, Err: err}
}
