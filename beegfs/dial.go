package beegfs

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"github.com/weft/weft/internal/addrs"
	"github.com/weft/weft/internal/beegfswire"
	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

// staleRetries is how often a dial starts again because the peer remembers a
// connection from before this host's reboot.
const staleRetries = 128

// DevicesExist reports whether this machine has an RDMA device that processes can
// use. BeeGFS's servers are usually out of reach without one; weft's are not.
func DevicesExist() bool {
	nodes, _ := filepath.Glob("/dev/infiniband/uverbs*") // the pattern is well formed
	return len(nodes) > 0
}

// A Dialer holds the options for connecting. The zero value works.
type Dialer struct {
	Buffers  Buffers
	Timeouts Timeouts
	KeyType  KeyType

	// TypeOfService is as in [rdma.Route].
	TypeOfService uint8

	// LocalAddr is the source: a *net.TCPAddr, a *net.IPAddr or an [rdma.Addr].
	LocalAddr net.Addr

	// Providers is as in [auto.Dialer].
	Providers []rdma.Provider

	// RemapFailure, if not nil, may replace the error of a request that failed, as
	// remapConnectionFailureStatus does in BeeGFS. It is for tests: an
	// [rdma.RejectError] for a stale connection exercises the retries.
	RemapFailure func(error) error
}

// DialConn connects to a server. Package auto lists the networks and addresses. The
// context bounds only the dial. After a rejection for a stale connection it starts
// again at once, up to 128 times.
func (d *Dialer) DialConn(ctx context.Context, network, address string) (*Conn, error) {
	resolved, err := d.resolve()
	for retry := 0; err == nil; retry++ {
		var c *Conn
		if c, err = resolved.attempt(ctx, network, address, retry < staleRetries); err == nil {
			return c, nil
		} else if errors.Is(err, errStale) {
			err = ctx.Err()
		}
	}
	return nil, &net.OpError{Op: "dial", Net: network, Source: d.LocalAddr, Addr: addrs.Given{Net: network, Address: address}, Err: err}
}

// DialContext is DialConn with the signature of net.Dialer's.
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	c, err := d.DialConn(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return c, nil
}

// resolve returns a checked copy of d with the defaults filled in.
func (d *Dialer) resolve() (r Dialer, err error) {
	r = *d
	if r.Buffers, err = d.Buffers.resolve(); err != nil {
		return r, err
	}
	if r.Timeouts, err = d.Timeouts.resolve(); err != nil {
		return r, err
	}
	return r, d.KeyType.check()
}

var errStale = errors.New("stale connection")

func (d *Dialer) attempt(parent context.Context, network, address string, mayRetry bool) (*Conn, error) {
	local, err := addrs.Source(d.LocalAddr)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(parent, d.Timeouts.Connect)
	defer cancel()
	var (
		c     *Conn
		stale bool
	)
	dialer := auto.Dialer{
		Providers: d.Providers, Route: rdma.Route{Local: local, TypeOfService: d.TypeOfService},
		Config: linkConfig(d.Buffers, d.Timeouts).Endpoint(),
	}
	_, choice, err := dialer.Dial(ctx, network, address, func(ctx context.Context, ep rdma.Outgoing) (err error) {
		c, err = d.connect(ctx, ep)
		if reject, ok := errors.AsType[*rdma.RejectError](err); ok && reject.Reason == rdma.RejectStale && mayRetry {
			stale = true
			cancel() // or a slower provider would be tried
		}
		return err
	})
	switch {
	case err == nil:
		c.choice = choice
		return c, nil
	case stale:
		return nil, errStale
	case ctx.Err() != nil && parent.Err() == nil:
		return nil, fmt.Errorf("no answer within %v: %w", d.Timeouts.Connect, os.ErrDeadlineExceeded)
	}
	return nil, err
}

func (d *Dialer) connect(ctx context.Context, ep rdma.Outgoing) (*Conn, error) {
	c, err := open(ep, d.Buffers, d.Timeouts)
	if err != nil {
		return nil, err
	}
	reply, err := ep.Connect(ctx, c.params(true))
	if err != nil {
		if d.RemapFailure != nil {
			if other := d.RemapFailure(err); other != nil {
				err = other
			}
		}
		return nil, err
	}
	theirs, err := beegfswire.ParseHello(reply.PrivateData)
	if err != nil {
		return nil, check.Violation("%v", err)
	}
	c.start(theirs, reply)
	return c, nil
}
