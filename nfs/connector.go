package nfs

import (
	"cmp"
	"context"
	"net"

	"github.com/weft/weft/internal/gateway"
	"github.com/weft/weft/internal/transport/relayview"
	"github.com/weft/weft/rpcrdma"
)

// A Connector accepts NFS over TCP and forwards it to a server over RDMA, as a
// [Gateway] does the other way.
type Connector struct {
	// Server is the server's address, and Network is "rdma" unless it names a provider.
	Server, Network string

	// Insecure passes on every call of a client on an unprivileged port. By default those
	// without Kerberos are denied unless the server is weft, because Linux's takes every RDMA
	// client for privileged, whatever the export's option "secure" says.
	Insecure bool

	Options Options

	accounts accounts
}

// Serve serves the clients of ln, and closes it. When ctx ends it gives the calls
// in flight Options.DrainTime to finish, and returns nil.
func (c *Connector) Serve(ctx context.Context, ln net.Listener) error {
	transport, err := c.accounts.open(&c.Options)
	if err != nil {
		return gateway.Abandon(ln, err)
	}
	loop := newLoop[net.Conn](ctx, &c.Options, gateway.Backend{Address: c.Server}, &c.accounts)
	loop.Listener, loop.Accept = ln, ln.Accept
	loop.Handle = func(drain, abort context.Context, client net.Conn) error {
		return c.handle(drain, abort, loop.Service, transport, client)
	}
	return loop.Run(ctx)
}

func (c *Connector) handle(drain, abort context.Context, service *gateway.Service, transport rpcrdma.Options, client net.Conn) error {
	backend, err := service.BackendFor(client.RemoteAddr())
	if err != nil {
		return err
	}
	server, err := dialLike(drain, client.RemoteAddr(), func(ctx context.Context, port uint16) (*rpcrdma.Conn, error) {
		dialer := rpcrdma.Dialer{Options: transport, Providers: c.Options.Providers, TypeOfService: c.Options.TypeOfService}
		if port != 0 {
			dialer.LocalAddr = &net.TCPAddr{Port: int(port)}
		}
		return dialer.DialConn(relayview.AgreeMaxMessage(ctx), cmp.Or(c.Network, "rdma"), backend.Address)
	})
	if service.Reached(drain, err) != nil {
		return err
	}
	defer c.accounts.Track(server)()
	gateway.VisitOf(abort).SetProvider(server.Provider())
	log := gateway.Logger(c.Options.Log).With("client", client.RemoteAddr().String())
	log.Info("server reached", "provider", server.Choice().String())
	r := &relay{rdma: server, tcp: newRecordConn(client), log: c.Options.Log}
	if !c.Insecure && !privileged(client.RemoteAddr()) && !viewOf(server).PeerSeesPort() {
		r.screen = &screen{log: log}
	}
	return r.run(drain, abort)
}

// Stats returns the counters. It may be called at any time.
func (c *Connector) Stats() Stats { return c.accounts.stats() }
