// Package udfake is a datagram provider in memory, for tests. It loses and reorders
// datagrams on request, and frees room in a send queue only when it is polled.
package udfake

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/wait/chans"
	"github.com/weft/weft/rdma"
)

// A Fabric is a provider named "fake" that has a device at each loopback address. The
// zero value loses only what finds no room. Set its fields before use.
type Fabric struct {
	Seed          uint64
	Loss, Reorder float64 // shares of the datagrams
	MTU           int     // of paths; 4096 by default

	// BeforeResolve, if not nil, may delay a resolution or fail it.
	BeforeResolve func(ctx context.Context) error

	mu        sync.Mutex
	random    *rand.Rand
	endpoints map[uint32]*endpoint
	opened    uint32
	stalled   bool
}

var _ rdma.DatagramProvider = (*Fabric)(nil)

const maxMTU = 4096

// Name implements rdma.Provider.
func (*Fabric) Name() string { return "fake" }

// Resolve fails: there are no connections.
func (*Fabric) Resolve(context.Context, rdma.Route, rdma.Config) (rdma.Outgoing, error) {
	return nil, rdma.ErrUnavailable
}

// Listen fails likewise.
func (*Fabric) Listen(context.Context, rdma.Addr, rdma.ListenOptions) (rdma.Listener, error) {
	return nil, rdma.ErrUnavailable
}

// OpenDatagram implements rdma.DatagramProvider. Numbers count from 2.
func (f *Fabric) OpenDatagram(local netip.Addr, cfg rdma.Config) (rdma.DatagramEndpoint, error) {
	if !local.IsLoopback() {
		return nil, check.Unavailable("no device has the address %v", local)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.endpoints == nil {
		f.endpoints, f.random = make(map[uint32]*endpoint), rand.New(rand.NewPCG(f.Seed, 0))
	}
	f.opened++
	e := &endpoint{fabric: f, local: local, bell: make(chan struct{}, 1), caps: rdma.DatagramCaps{
		QPN: f.opened + 1, MTU: maxMTU,
		SendQueue: check.Size(cfg.SendQueue, 16, 256), ReceiveQueue: check.Size(cfg.ReceiveQueue, 64, 4096),
	}}
	f.endpoints[e.caps.QPN] = e
	return e, nil
}

// Stall keeps sends from completing, as a paused link does, or lets them again.
func (f *Fabric) Stall(on bool) {
	f.each(func(e *endpoint) { f.stalled = on; e.Wake() })
}

// Fail ends every queue pair.
func (f *Fabric) Fail(cause error) {
	f.each(func(e *endpoint) { e.err = cause; e.Wake() })
}

// Inject delivers a packet to every queue pair.
func (f *Fabric) Inject(packet []byte) {
	f.each(func(e *endpoint) { e.deliver(packet, nil) })
}

// Paths returns how many are resolved and not released.
func (f *Fabric) Paths() (n int) {
	f.each(func(e *endpoint) { n += e.paths })
	return n
}

// Leaks reports endpoints that are still open.
func (f *Fabric) Leaks() (err error) {
	f.each(func(e *endpoint) { err = fmt.Errorf("the queue pair on %v is open", e.local) })
	return err
}

func (f *Fabric) each(fn func(*endpoint)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, e := range f.endpoints {
		fn(e)
	}
}

type endpoint struct {
	fabric *Fabric
	local  netip.Addr
	caps   rdma.DatagramCaps
	bell   chan struct{}

	// Guarded by the fabric.
	err                  error
	sending, paths       int
	arrived, lent, spare [][]byte
}

type path struct {
	from     *endpoint
	to       netip.Addr
	released bool
}

func (p *path) MTU() int { return check.Size(p.from.fabric.MTU, maxMTU, maxMTU) }

func (p *path) Release() {
	p.from.fabric.mu.Lock()
	defer p.from.fabric.mu.Unlock()
	p.released = true
	p.from.paths--
}

func (e *endpoint) Caps() rdma.DatagramCaps { return e.caps }

func (e *endpoint) Resolve(ctx context.Context, remote netip.Addr) (rdma.Path, error) {
	if before := e.fabric.BeforeResolve; before != nil {
		if err := before(ctx); err != nil {
			return nil, err
		}
	}
	e.fabric.mu.Lock()
	defer e.fabric.mu.Unlock()
	e.paths++
	return &path{from: e, to: remote}, nil
}

func (e *endpoint) Room() int {
	e.fabric.mu.Lock()
	defer e.fabric.mu.Unlock()
	return e.caps.SendQueue - e.sending
}

func (e *endpoint) Send(batch []rdma.Datagram) error {
	f := e.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	if e.err != nil {
		return e.err
	}
	for _, d := range batch {
		if p := d.Path.(*path); p.from != e || p.released || len(d.Header)+len(d.Payload) > p.MTU() {
			return check.Invalid("a wrong path, or a datagram too long for it")
		}
	}
	if e.sending+len(batch) > e.caps.SendQueue {
		return rdma.ErrQueueFull
	}
	for _, d := range batch {
		if to := f.endpoints[d.QPN]; to != nil && to.local == d.Path.(*path).to && f.random.Float64() >= f.Loss {
			to.deliver(d.Header, d.Payload)
		}
	}
	e.sending += len(batch)
	e.Wake()
	return nil
}

func (e *endpoint) deliver(header, payload []byte) {
	if len(e.arrived)+len(e.lent) >= e.caps.ReceiveQueue {
		return
	}
	var buffer []byte
	if last := len(e.spare) - 1; last >= 0 {
		buffer, e.spare = e.spare[last][:0], e.spare[:last]
	}
	at := len(e.arrived)
	if f := e.fabric; f.random.Float64() < f.Reorder {
		at = f.random.IntN(at + 1)
	}
	e.arrived = slices.Insert(e.arrived, at, append(append(buffer, header...), payload...))
	e.Wake()
}

func (e *endpoint) Poll(dst [][]byte) (int, error) {
	e.fabric.mu.Lock()
	defer e.fabric.mu.Unlock()
	if e.err != nil {
		return 0, e.err
	}
	if !e.fabric.stalled {
		e.sending = 0
	}
	for _, buffer := range e.lent {
		clear(buffer) // shows up a caller that kept it
	}
	n := copy(dst, e.arrived)
	e.spare, e.lent = append(e.spare, e.lent...), append(e.lent[:0], dst[:n]...)
	e.arrived = slices.Delete(e.arrived, 0, n)
	return n, nil
}

func (e *endpoint) Wait() {
	e.fabric.mu.Lock()
	ready := e.err != nil || len(e.arrived)+len(e.lent) > 0 || e.sending > 0 && !e.fabric.stalled
	e.fabric.mu.Unlock()
	if !ready {
		<-e.bell
	}
}

func (e *endpoint) Wake() { chans.Signal(e.bell) }

func (e *endpoint) Close() error {
	e.fabric.mu.Lock()
	defer e.fabric.mu.Unlock()
	e.err = net.ErrClosed
	delete(e.fabric.endpoints, e.caps.QPN)
	e.Wake()
	return nil
}
