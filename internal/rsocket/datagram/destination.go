package datagram

import (
	"cmp"
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/weft/weft/internal/transport/progress"
	"github.com/weft/weft/internal/wait/chans"
	"github.com/weft/weft/rdma"
)

const (
	// MaxDestinations bounds the table. Any other peer is still reached by UDP.
	MaxDestinations = 4096

	// Nothing tells a sender that a queue pair is gone, so a peer's number is
	// only leased. After renewAfter, one datagram in each probeInterval goes by
	// UDP, which the peer answers with its number. After lease, all do.
	renewAfter    = time.Second
	probeInterval = 200 * time.Millisecond
	lease         = 2 * time.Second

	// Routes change, so the source of a wildcard socket and the path are found anew.
	sourceLife = 10 * time.Second
	pathLife   = time.Minute
	pathRetry  = 5 * time.Second

	// Each resolver rests after its work, so together they make at most 400 a second.
	maxResolvers = 4
	resolverRest = 10 * time.Millisecond
)

var (
	errNoLocalPair  = errors.New("the route to the peer leaves from an address that has no queue pair")
	errUnheard      = errors.New("the peer has not announced a queue pair lately")
	errNoRemotePair = errors.New("the peer has no queue pair")
	errUnresolved   = errors.New("the path to the peer is not resolved yet")
)

// A destination is what is known of one peer. Times are on the progress engine's clock.
type destination struct {
	addr netip.AddrPort
	used bool // written to since the table's hand last passed
	gone bool // evicted

	port        *port // nil if the route's source has none
	sourceUntil time.Duration

	qpn                 uint32
	leaseUntil, probeAt time.Duration

	path      rdma.Path
	pathErr   error
	resolveAt time.Duration
	resolving bool
}

func (d *destination) livePort() *port {
	if d.port == nil || d.port.err != nil {
		return nil
	}
	return d.port
}

func (d *destination) leased(now time.Duration) bool { return d.qpn != noQPN && now < d.leaseUntil }
func (d *destination) usable(now time.Duration) bool { return d.leased(now) && d.path != nil }

// probe reports whether this datagram should renew the lease.
func (d *destination) probe(now time.Duration) bool {
	if now < d.probeAt {
		return false
	}
	d.probeAt = now + probeInterval
	return true
}

// announce records the peer's number. A new one may be on a new device.
func (d *destination) announce(qpn uint32, now time.Duration) {
	if qpn != d.qpn && d.path != nil {
		d.setPath(nil)
		d.resolveAt = 0
	}
	d.qpn, d.leaseUntil, d.probeAt = qpn, now+lease, now+renewAfter
}

func (d *destination) setPath(path rdma.Path) {
	if d.path != nil {
		d.path.Release()
	}
	d.path = path
}

// A table holds destinations. When it is full, a new one replaces one that has not
// been written to lately, so that strangers mostly push out each other.
type table struct {
	byAddr  map[netip.AddrPort]*destination
	entries []*destination
	hand    int
}

func (t *table) add(addr netip.AddrPort) *destination {
	if t.byAddr == nil {
		t.byAddr = make(map[netip.AddrPort]*destination)
	}
	d := &destination{addr: addr}
	t.byAddr[addr] = d
	if len(t.entries) < MaxDestinations {
		t.entries = append(t.entries, d)
		return d
	}
	for ; t.entries[t.hand].used; t.hand = (t.hand + 1) % MaxDestinations {
		t.entries[t.hand].used = false
	}
	old := t.entries[t.hand]
	old.gone = true
	old.setPath(nil)
	delete(t.byAddr, old.addr)
	t.entries[t.hand], t.hand = d, (t.hand+1)%MaxDestinations
	return d
}

// destination finds or makes an entry. It may let go of the lock, and returns nil
// if the socket is closed.
func (c *Conn) destination(addr netip.AddrPort, now time.Duration) *destination {
	if d := c.table.byAddr[addr]; d != nil && now < d.sourceUntil {
		return d
	}
	source := c.local.Addr()
	if source.IsUnspecified() {
		c.progress.Unlock()
		source = sourceFor(addr)
		c.progress.Lock()
	}
	if c.closed.Load() {
		return nil
	}
	d := c.table.byAddr[addr]
	if d == nil {
		d = c.table.add(addr)
	}
	var via *port
	for _, p := range c.ports {
		if p.IP == source && source.Is4() == addr.Addr().Is4() {
			via = p
		}
	}
	if via != d.port {
		d.setPath(nil)
		d.port, d.resolveAt = via, 0
	}
	d.sourceUntil = now + sourceLife
	return d
}

// sourceFor asks the kernel's routes, without sending anything. It returns the
// zero address if there is none.
func sourceFor(to netip.AddrPort) netip.Addr {
	probe, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to))
	if err != nil {
		return netip.Addr{}
	}
	defer probe.Close()
	return addrPort(probe.LocalAddr()).Addr()
}

// hear notes a peer's number, and returns the port to announce in answer, if any.
// It may let go of the lock.
func (c *Conn) hear(from netip.AddrPort, h udpHeader) *port {
	if len(c.ports) == 0 || h.qpn == noQPN && c.table.byAddr[from] == nil {
		return nil
	}
	now := progress.Now()
	d := c.destination(from, now)
	if d == nil {
		return nil
	}
	d.announce(h.qpn, now)
	if h.op != opData || h.qpn == noQPN {
		return nil
	}
	return d.livePort()
}

// maybeResolve is called only for a write, so that a stranger whom the program
// does not answer causes no resolution at all.
func (c *Conn) maybeResolve(d *destination, now time.Duration) {
	if now < d.resolveAt || d.resolving || !d.leased(now) || c.resolving == maxResolvers {
		return
	}
	d.resolving = true
	c.resolving++
	via := d.port
	c.running.Go(func() { c.resolve(d, via) })
}

func (c *Conn) resolve(d *destination, via *port) {
	path, err := via.Endpoint.Resolve(c.ctx, d.addr.Addr())
	c.progress.Lock()
	d.resolving = false
	switch {
	case err != nil:
		d.setPath(nil)
		d.pathErr, d.resolveAt = err, progress.Now()+pathRetry
	case d.gone || d.port != via:
		path.Release()
	default:
		d.setPath(path)
		d.pathErr, d.resolveAt = nil, progress.Now()+pathLife
	}
	c.progress.Unlock()

	chans.Sleep(c.ctx, resolverRest)
	c.progress.Lock()
	c.resolving--
	c.progress.Unlock()
}

// Explain returns nil if datagrams to the peer go by a queue pair now, and else
// why not. The socket must have been given some.
func (c *Conn) Explain(to netip.AddrPort) error {
	c.progress.Lock()
	defer c.progress.Unlock()
	switch d := c.table.byAddr[unmap(to)]; {
	case c.closed.Load():
		return net.ErrClosed
	case d == nil:
		return errUnheard
	case d.port == nil:
		return errNoLocalPair
	case d.port.err != nil:
		return d.port.err
	case progress.Now() >= d.leaseUntil:
		return errUnheard
	case d.qpn == noQPN:
		return errNoRemotePair
	case d.path == nil:
		return cmp.Or(d.pathErr, errUnresolved)
	}
	return nil
}
