package nfs

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"time"

	"github.com/weft/weft/internal/addrs"
	"github.com/weft/weft/internal/pool"
	"github.com/weft/weft/internal/serve"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rpcrdma"
)

// DefaultMemory is the default for Options.Memory.
const DefaultMemory = 128 << 20

// Options is what a [Gateway] and a [Connector] have in common. Zero values work.
type Options struct {
	// Allow names the networks whose clients are let in, besides loopback. The
	// server sees our address in place of theirs, so its own list cannot do this.
	Allow []netip.Prefix

	// MaxClients bounds the connections served at once; 1024 by default.
	MaxClients int

	// Memory bounds the buffers for large messages, over all clients.
	Memory int

	// Credits and InlineSize are as in [rpcrdma.Config].
	Credits, InlineSize int

	// Providers is as in [rpcrdma.Dialer].
	Providers []rdma.Provider

	// Log, if not nil, is told of each client that comes, goes or is refused.
	Log *slog.Logger
}

// A Gateway accepts NFS over RDMA and forwards it to a server over TCP, with one
// connection for each client. When either side's ends, so does the other's, and
// the client reconnects as it would to the server itself.
type Gateway struct {
	// Backend is the server's TCP address.
	Backend string
	Options Options

	accounts accounts
}

// Listen listens at address, for Serve. Package auto lists the networks and addresses.
func (g *Gateway) Listen(ctx context.Context, network, address string) (*rpcrdma.Listener, error) {
	config := rpcrdma.ListenConfig{
		Config: g.accounts.config(&g.Options), Providers: g.Options.Providers,
		Admit:   func(peer net.Addr) error { return addrs.Admit(g.Options.Allow, peer) },
		Refused: newLoop[*rpcrdma.Conn](&g.Options, &g.accounts).Refuse,
	}
	return config.Listen(ctx, network, address)
}

// Serve serves the clients of ln, which came from Listen, and closes it. When ctx
// ends it gives the calls in flight 5 seconds to finish, and returns nil.
func (g *Gateway) Serve(ctx context.Context, ln *rpcrdma.Listener) error {
	loop := newLoop[*rpcrdma.Conn](&g.Options, &g.accounts)
	loop.Listener, loop.Handle = ln, g.handle
	loop.Accept = func() (*rpcrdma.Conn, error) { return ln.AcceptConn(context.Background()) }
	return loop.Run(ctx)
}

func (g *Gateway) handle(drain, abort context.Context, client *rpcrdma.Conn) error {
	defer g.accounts.track(client)()
	dial := func(ctx context.Context) (*recordConn, error) {
		conn, err := dialLike(ctx, client.RemoteAddr(), func(ctx context.Context, source net.Addr) (net.Conn, error) {
			return (&net.Dialer{LocalAddr: source}).DialContext(ctx, "tcp", g.Backend)
		})
		if err != nil {
			return nil, fmt.Errorf("reaching the backend: %w", err)
		}
		return newRecordConn(conn), nil
	}
	backend, err := dial(drain)
	if err != nil {
		return afterPause(drain, err)
	}
	repair := &repairer{dial: dial, repaired: &g.accounts.repaired, reads: make(map[uint32]*pool.Buffer)}
	defer repair.close()
	return (&relay{rdma: client, tcp: backend, clientRDMA: true, repair: repair}).run(drain, abort)
}

// Stats returns the counters. It may be called at any time.
func (g *Gateway) Stats() Stats { return g.accounts.stats() }

// A Connector accepts NFS over TCP and forwards it to a server over RDMA, as a
// [Gateway] does the other way.
type Connector struct {
	// Server is the server's address, and Network is "rdma" unless it names a provider.
	Server, Network string
	Options         Options

	accounts accounts
}

// Serve serves the clients of ln, and closes it. When ctx ends it gives the calls
// in flight 5 seconds to finish, and returns nil.
func (c *Connector) Serve(ctx context.Context, ln net.Listener) error {
	config := c.accounts.config(&c.Options)
	if err := config.Validate(); err != nil {
		ln.Close()
		return err
	}
	loop := newLoop[net.Conn](&c.Options, &c.accounts)
	loop.Listener, loop.Accept = ln, ln.Accept
	loop.Handle = func(drain, abort context.Context, client net.Conn) error {
		server, err := dialLike(drain, client.RemoteAddr(), func(ctx context.Context, source net.Addr) (*rpcrdma.Conn, error) {
			dialer := rpcrdma.Dialer{Config: config, LocalAddr: source, Providers: c.Options.Providers}
			return dialer.DialConn(ctx, cmp.Or(c.Network, "rdma"), c.Server)
		})
		if err != nil {
			return afterPause(drain, err)
		}
		defer c.accounts.track(server)()
		serve.Logger(c.Options.Log).Info("server reached", "client", client.RemoteAddr().String(), "provider", server.Choice().String())
		return (&relay{rdma: server, tcp: newRecordConn(client)}).run(drain, abort)
	}
	return loop.Run(ctx)
}

// Stats returns the counters. It may be called at any time.
func (c *Connector) Stats() Stats { return c.accounts.stats() }

// afterPause returns err a little later. A client whose connection ends makes the next
// at once, and would do so in a tight loop for as long as the server is away.
func afterPause(ctx context.Context, err error) error {
	select {
	case <-time.After(time.Second):
	case <-ctx.Done():
	}
	return err
}

func newLoop[C serve.Client](o *Options, a *accounts) *serve.Loop[C] {
	return &serve.Loop[C]{Allow: o.Allow, MaxClients: o.MaxClients, Log: o.Log, Counters: &a.clients}
}
