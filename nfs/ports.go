package nfs

import (
	"context"
	"hash/fnv"
	"math/bits"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/container/ring"
	"github.com/weft/weft/internal/wait/chans"
)

// A portRange is where source ports are taken from.
type portRange struct{ first, count int }

// RPC takes a port under 1024 as proof of root. These are the ranges that Linux uses.
var (
	reservedPorts = portRange{665, 359}
	usualPorts    = portRange{32768, 28232}
)

func privileged(client net.Addr) bool {
	from, ok := client.(*net.TCPAddr)
	return ok && from.Port > 0 && from.Port < 1024
}

const (
	// nearXID is how far a call that is sent again may lie from its client's latest.
	nearXID = 1 << 16

	// keepPort is how long a client that lost calls has its port kept for it. Linux's
	// duplicate reply cache keeps a reply for as long.
	keepPort = 2 * time.Minute

	// maxEnded bounds the leases that are remembered after their connections.
	maxEnded = 4096

	// maxPortTries bounds the search for a port that no other program has.
	maxPortTries = 400
)

// A host is where clients come from. A client must never inherit a privileged port.
type host struct {
	ip         netip.Addr
	privileged bool
}

func hostOf(client net.Addr) host {
	h := host{privileged: privileged(client)}
	if from, ok := client.(*net.TCPAddr); ok {
		h.ip = from.AddrPort().Addr().Unmap()
	}
	return h
}

// port returns the host's nth choice. It depends on nothing else, so that a host with one
// connection gets the same port from a gateway that has been restarted.
func (h host) port(within portRange, n int) uint16 {
	hash := fnv.New32a()
	hash.Write(h.ip.AsSlice())
	return uint16(within.first + (int(hash.Sum32()>>8)+n)%within.count)
}

// A lease is one connection's hold on a source port.
type lease struct {
	host   host
	port   uint16
	client prober
	latest atomic.Int64  // the XID of its latest call, or -1
	ended  chan struct{} // closed when the port is free again

	keptUntil time.Time // guarded by the table
}

// A prober is a client's connection.
type prober interface{ Probe(context.Context) error }

func (l *lease) note(xid uint32) {
	if l != nil {
		l.latest.Store(int64(xid))
	}
}

func (l *lease) over() bool { return chans.Closed(l.ended) }

// distance says how far xid is from the latest call's. Linux counts in its own byte order.
func (l *lease) distance(xid uint32) uint32 {
	latest := l.latest.Load()
	if latest < 0 {
		return nearXID
	}
	apart := func(a, b uint32) uint32 { return min(a-b, b-a) }
	return min(apart(xid, uint32(latest)), apart(bits.ReverseBytes32(xid), bits.ReverseBytes32(uint32(latest))))
}

// A portTable gives a client that reconnects the source port that it had before. A server's
// duplicate reply cache knows a call by its address, port and XID, and would otherwise run it
// again. An RDMA client's own port changes each time, so it is known by its host and its XIDs.
type portTable struct {
	mu     sync.Mutex
	leases map[host][]*lease
	ended  ring.Queue[*lease] // oldest first
}

// knows reports whether a client of h has made calls, which it may now send again.
func (t *portTable) knows(h host) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.ContainsFunc(t.leases[h], func(l *lease) bool { return l.latest.Load() >= 0 })
}

// nearest returns the lease whose calls xid belongs with, or nil.
func (t *portTable) nearest(h host, xid uint32) (best *lease) {
	t.mu.Lock()
	defer t.mu.Unlock()
	least := uint32(nearXID)
	for _, l := range t.leases[h] {
		if d := l.distance(xid); d < least || d == least && best != nil && l.over() {
			best, least = l, d
		}
	}
	return best
}

// inherit leases the port of old, or returns nil if that is in use.
func (t *portTable) inherit(old *lease, client prober) *lease {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !old.over() || !slices.Contains(t.leases[old.host], old) {
		return nil
	}
	l := t.lease(old.host, old.port, client)
	l.latest.Store(old.latest.Load()) // for the next try, if the server is away
	return l
}

// fresh leases the first of the host's ports, from the nth on, that is neither in use nor kept.
// It returns nil if there is none, and otherwise also where to go on.
func (t *portTable) fresh(h host, within portRange, n int, client prober) (_ *lease, next int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	held, now := make(map[uint16]bool), time.Now()
	for _, l := range t.leases[h] {
		held[l.port] = !l.over() || now.Before(l.keptUntil)
	}
	for last := n + len(held); n <= last; n++ {
		if port := h.port(within, n); !held[port] {
			return t.lease(h, port, client), n + 1
		}
	}
	return nil, n
}

func (t *portTable) lease(h host, port uint16, client prober) *lease {
	l := &lease{host: h, port: port, client: client, ended: make(chan struct{})}
	l.latest.Store(-1)
	if t.leases == nil {
		t.leases = make(map[host][]*lease)
	}
	t.leases[h] = append(slices.DeleteFunc(t.leases[h], func(old *lease) bool { return old.port == port }), l)
	return l
}

// end frees the port of l, which may be nil. If its client has lost calls, no stranger gets it for a while.
func (t *portTable) end(l *lease, lostCalls bool) {
	if l == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	close(l.ended)
	l.client = nil
	if l.latest.Load() < 0 {
		t.forget(l)
		return
	}
	if lostCalls {
		l.keptUntil = time.Now().Add(keepPort)
	}
	t.ended.Push(l)
	if t.ended.Len() > maxEnded {
		t.forget(t.ended.Pop())
	}
}

func (t *portTable) forget(l *lease) {
	t.leases[l.host] = slices.DeleteFunc(t.leases[l.host], func(other *lease) bool { return other == l })
	if len(t.leases[l.host]) == 0 {
		delete(t.leases, l.host)
	}
}

// clientOf returns nil once l has ended.
func (t *portTable) clientOf(l *lease) prober {
	t.mu.Lock()
	defer t.mu.Unlock()
	return l.client
}
