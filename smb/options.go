package smb

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/weft/weft/internal/bulk"
	"github.com/weft/weft/internal/serve"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/smbdirect"
)

// DefaultMemory is the default for Options.Memory.
const DefaultMemory = 256 << 20

const (
	// maxMessage holds the largest READ or WRITE that Samba and Windows allow.
	maxMessage  = 8<<20 + 8<<10
	maxCompound = 1024

	// maxDescriptors bounds those of a client's unanswered requests together.
	maxDescriptors = 16 << 10
)

// Options is what a [Gateway] and a [Connector] have in common. Zero values work.
type Options struct {
	// Allow names the networks whose clients are let in, besides loopback. The
	// server sees our address in place of theirs, so its own list cannot do this.
	Allow []netip.Prefix

	// MaxClients bounds the connections served at once; 1024 by default.
	MaxClients int

	// Memory bounds the buffers for TCP messages and RDMA transfers, over all
	// clients. It must be at least 17 MiB. At the limit, clients wait their turn.
	Memory int

	// Transport tunes each SMB Direct connection, which has a memory bound of its own.
	Transport smbdirect.Config

	// Providers is as in [smbdirect.Dialer].
	Providers []rdma.Provider

	// Log, if not nil, is told of each client that comes, goes or is refused.
	Log *slog.Logger
}

func (o *Options) validate() error {
	if need := 2 * bulk.Size(maxMessage); cmp.Or(o.Memory, DefaultMemory) < need {
		return fmt.Errorf("a memory limit of %d bytes; the largest request and response need %d: %w", o.Memory, need, syscall.EINVAL)
	}
	return o.Transport.Validate()
}

func newLoop[C serve.Client](o *Options, a *accounts) *serve.Loop[C] {
	return &serve.Loop[C]{Allow: o.Allow, MaxClients: o.MaxClients, Log: o.Log, Counters: &a.clients}
}

// Stats counts what a [Gateway] or a [Connector] has done so far.
type Stats struct {
	// Clients is how many are connected now. Failed counts connections that ended in an error.
	Clients                   int
	Accepted, Refused, Failed uint64

	// DirectReadBytes and DirectWriteBytes count the data of SMB READs and WRITEs
	// that moved by RDMA: by Write for the first, and by Read for the second.
	DirectReadBytes, DirectWriteBytes uint64

	// Transport is the sum over all SMB Direct connections.
	Transport smbdirect.Stats

	// Memory is how much of Options.Memory is taken now.
	Memory int
}

// accounts is the memory and the counters that a server's connections share.
type accounts struct {
	clients                 serve.Counters
	directRead, directWrite atomic.Uint64

	mu sync.Mutex
	// Each has half of the memory, so that requests waiting for a server cannot
	// keep out the responses that it is waiting to be rid of.
	requests, responses *bulk.Pool
	live                map[*smbdirect.Conn]struct{}
	ended               smbdirect.Stats
}

func (a *accounts) open(o *Options) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.live == nil {
		half := cmp.Or(o.Memory, DefaultMemory) / 2
		a.requests, a.responses, a.live = bulk.New(half), bulk.New(half), make(map[*smbdirect.Conn]struct{})
	}
}

// track counts c until the result is called.
func (a *accounts) track(c *smbdirect.Conn) (done func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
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
		Failed: a.clients.Failed.Load(), Transport: a.ended,
		DirectReadBytes: a.directRead.Load(), DirectWriteBytes: a.directWrite.Load(),
	}
	for c := range a.live {
		add(&s.Transport, c.Stats())
	}
	if a.live != nil {
		s.Memory = a.requests.Size() + a.responses.Size()
	}
	return s
}

func add(sum *smbdirect.Stats, s smbdirect.Stats) {
	sum.MessagesIn += s.MessagesIn
	sum.MessagesOut += s.MessagesOut
	sum.ReadBytes += s.ReadBytes
	sum.WriteBytes += s.WriteBytes
	sum.Invalidations += s.Invalidations
	sum.KeepAlives += s.KeepAlives
}
