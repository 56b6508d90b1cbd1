package nfs

import (
	"cmp"
	"context"
	"log/slog"
	"net/netip"
	"time"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/gateway"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rpcrdma"
)

const defaultMemory = 128 << 20

// Options is what a [Gateway] and a [Connector] have in common. The zero value works.
// A field that is out of range makes Listen or Serve fail with [rdma.ErrInvalid].
type Options struct {
	// Allow names the networks whose clients are let in, besides loopback. Unless
	// a Gateway is Transparent, the server does not see their addresses.
	Allow []netip.Prefix

	// MaxClients bounds the connections served at once; 1024 by default.
	MaxClients int

	// DrainTime is how long what is in flight gets to finish once Serve is told to stop; 5 seconds by default.
	DrainTime time.Duration

	// Memory bounds the buffers for large messages, over all clients: 128 MiB by
	// default, and at least 2.1 MiB. At the limit, clients wait in order.
	// One client gets at most half of what the others leave. A READ or WRITE may
	// have 4 MiB from 32 MiB of memory on, 2 MiB from 16, and otherwise 1 MiB.
	Memory int

	// Transport tunes each RDMA connection. Its Binding, MaxMessage and Pool are
	// the package's to set, and must be zero.
	Transport rpcrdma.Options

	// Providers is as in [rpcrdma.Dialer].
	Providers []rdma.Provider

	// TypeOfService marks the RDMA side, as in [rdma.Route] and [rdma.ListenOptions].
	TypeOfService uint8

	// Log, if not nil, is told of each client that comes, goes or is refused.
	Log *slog.Logger
}

// Validate reports a field that is out of range, as Listen and Serve would.
func (o Options) Validate() error {
	_, err := new(accounts).open(&o)
	return err
}

// open checks o, makes the pool if there is none, and returns the options of a connection.
func (a *accounts) open(o *Options) (rpcrdma.Options, error) {
	t := o.Transport
	switch {
	case o.MaxClients < 0:
		return t, check.Invalid("MaxClients is %d", o.MaxClients)
	case o.DrainTime < 0:
		return t, check.Invalid("DrainTime is %v", o.DrainTime)
	case t.Binding != nil || t.MaxMessage != 0 || t.Pool != nil:
		return t, check.Invalid("Transport has a Binding, a MaxMessage or a Pool")
	}
	memory := cmp.Or(o.Memory, defaultMemory)
	t.Binding, t.MaxMessage, t.Pool = Binding{}, messageFor(memory), rpcrdma.NewPool(memory)
	if err := t.Validate(); err != nil {
		return t, err
	}
	a.pool.CompareAndSwap(nil, t.Pool)
	t.Pool = a.pool.Load()
	return t, nil
}

func newLoop[C gateway.Client](ctx context.Context, o *Options, backend gateway.Backend, a *accounts) *gateway.Loop[C] {
	settings := gateway.Settings{Allow: o.Allow, MaxClients: o.MaxClients, DrainTime: o.DrainTime, Backend: backend}
	return &gateway.Loop[C]{Service: gateway.ServiceOf(ctx, settings), Log: o.Log, Counters: &a.Counters}
}
