package nfs

import (
	"cmp"
	"sync"
	"sync/atomic"

	"github.com/weft/weft/internal/serve"
	"github.com/weft/weft/rpcrdma"
)

// Stats counts what a [Gateway] or a [Connector] has done so far.
type Stats struct {
	// Clients is how many are connected now. Failed counts connections that ended in an error.
	Clients                   int
	Accepted, Refused, Failed uint64

	// Transport is the sum over all RDMA connections.
	Transport rpcrdma.Stats

	// Repaired counts the READ replies whose attributes had to be fetched.
	Repaired uint64

	// Memory is how much of Options.Memory is taken now.
	Memory int
}

// accounts is the memory and the counters that a server's connections share.
type accounts struct {
	clients  serve.Counters
	repaired atomic.Uint64

	mu    sync.Mutex
	pool  *rpcrdma.Pool
	live  map[*rpcrdma.Conn]struct{}
	ended rpcrdma.Stats
}

func (a *accounts) config(o *Options) rpcrdma.Config {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.pool == nil {
		a.pool = rpcrdma.NewPool(cmp.Or(o.Memory, DefaultMemory))
	}
	return rpcrdma.Config{Binding: Binding{}, Credits: o.Credits, InlineSize: o.InlineSize, MaxMessage: maxMessage, Pool: a.pool}
}

// track counts c until the result is called.
func (a *accounts) track(c *rpcrdma.Conn) (done func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.live == nil {
		a.live = make(map[*rpcrdma.Conn]struct{})
	}
	a.live[c] = struct{}{}
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.live, c)
		add(&a.ended, c.Stats())
	}
}

func (a *accounts) stats() Stats {
	a.mu.Lock()
	defer a.mu.Unlock()
	s := Stats{
		Clients: int(a.clients.Active.Load()), Accepted: a.clients.Accepted.Load(), Refused: a.clients.Refused.Load(),
		Failed: a.clients.Failed.Load(), Transport: a.ended, Repaired: a.repaired.Load(),
	}
	for c := range a.live {
		add(&s.Transport, c.Stats())
	}
	if a.pool != nil {
		s.Memory = a.pool.Size()
	}
	return s
}

func add(sum *rpcrdma.Stats, s rpcrdma.Stats) {
	sum.Calls += s.Calls
	sum.Replies += s.Replies
	sum.ChunkBytesIn += s.ChunkBytesIn
	sum.ChunkBytesOut += s.ChunkBytesOut
	sum.Errors += s.Errors
	sum.Invalidations += s.Invalidations
}
