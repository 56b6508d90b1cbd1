package rpcrdma

import (
	"context"
	"net"
	"time"

	"github.com/weft/weft/internal/transport/msgconn"
	"github.com/weft/weft/internal/transport/relayview"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

// A Dialer holds the options for connecting. The zero value works, and its methods
// may be called concurrently.
type Dialer struct {
	// Timeout bounds a dial, as in net.Dialer. Even without it, a peer that is
	// reached but does not answer is given up on.
	Timeout time.Duration

	// LocalAddr is the source: a *net.TCPAddr, a *net.IPAddr or an [rdma.Addr].
	LocalAddr net.Addr

	// Resolver and Providers are as in [auto.Dialer].
	Resolver  *net.Resolver
	Providers []rdma.Provider

	// TypeOfService is as in [rdma.Route].
	TypeOfService uint8

	Options Options
}

// Dial connects to a server. Package auto lists the networks and addresses.
func Dial(network, address string) (*Conn, error) {
	return new(Dialer).DialConn(context.Background(), network, address)
}

// DialContext is DialConn and then [Conn.Stream].
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return stream(d.DialConn(ctx, network, address))
}

// DialConn is [Dial] with options. The context bounds only the dial.
func (d *Dialer) DialConn(ctx context.Context, network, address string) (*Conn, error) {
	common := msgconn.Dialer{Timeout: d.Timeout, LocalAddr: d.LocalAddr, Resolver: d.Resolver, Providers: d.Providers, TypeOfService: d.TypeOfService}
	return msgconn.Dial(ctx, common, network, address, func(ctx context.Context, dialer auto.Dialer) (c *Conn, err error) {
		opt, err := d.Options.resolve()
		if err != nil {
			return nil, err
		}
		dialer.Config = opt.transportConfig().Endpoint()
		_, choice, err := dialer.Dial(ctx, network, address, func(ctx context.Context, ep rdma.Outgoing) (err error) {
			c, err = connect(ctx, ep, opt)
			return err
		})
		if err != nil {
			return nil, err
		}
		c.user.Alone = d.Options.Pool == nil
		c.transport.Network, c.transport.Choice = network, choice
		return c, nil
	})
}

func connect(ctx context.Context, ep rdma.Outgoing, opt Options) (*Conn, error) {
	c, err := open(ep, opt)
	if err != nil {
		return nil, err
	}
	mine := offer{invalidate: ep.Caps().Invalidate, send: opt.InlineSize, receive: opt.InlineSize, weft: true}
	if relayview.AgreesMaxMessage(ctx) {
		mine.maxMessage = opt.MaxMessage
	}
	reply, err := ep.Connect(ctx, rdma.Params{PrivateData: mine.encode(), ReadsIn: ep.Caps().ReadDepth})
	if err != nil {
		return nil, err
	}
	c.client = c.newClient()
	c.start(mine, parseOffer(reply.PrivateData))
	return c, nil
}
