package smbdirect

import (
	"context"
	"net"

	"github.com/weft/weft/internal/addrs"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

// A Dialer holds the options for connecting. The zero value works.
type Dialer struct {
	Config Config

	// LocalAddr is the source: a *net.TCPAddr, a *net.IPAddr or an [rdma.Addr].
	LocalAddr net.Addr

	// Providers is as in [auto.Dialer].
	Providers []rdma.Provider
}

// DialConn connects to a server and negotiates. Package auto lists the networks and
// addresses, and the port may be left out. The context bounds only the dial.
func (d *Dialer) DialConn(ctx context.Context, network, address string) (*Conn, error) {
	c, err := d.dial(ctx, place{network, address, d.Providers}.forDialling())
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Source: d.LocalAddr, Addr: addrs.Given{Net: network, Address: address}, Err: err}
	}
	return c, nil
}

// DialContext is DialConn and then [Conn.Stream].
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	c, err := d.DialConn(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return c.Stream(), nil
}

func (d *Dialer) dial(ctx context.Context, to place) (*Conn, error) {
	cfg, err := d.Config.resolve()
	if err != nil {
		return nil, err
	}
	local, err := addrs.Source(d.LocalAddr)
	if err != nil {
		return nil, err
	}
	var c *Conn
	dialer := auto.Dialer{Providers: to.providers, Route: rdma.Route{Local: local}, Config: cfg.link().Endpoint()}
	_, choice, err := dialer.Dial(ctx, to.network, to.address, func(ctx context.Context, ep rdma.Outgoing) (err error) {
		if c, err = open(ep, cfg); err != nil {
			return err
		}
		mine := rdma.Params{ReadsIn: c.caps.ReadDepth, ReadsOut: c.caps.ReadDepth}
		if isIWARP(c.caps) {
			mine.PrivateData = readDepths(mine.ReadsIn, mine.ReadsOut)
		}
		theirs, err := ep.Connect(ctx, mine)
		if err == nil {
			c.start(theirs)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	c.choice = choice
	if err := c.negotiate(ctx, cfg.Timeout, c.request); err != nil {
		return nil, err
	}
	return c, nil
}
