package nfs

import (
	"context"
	"errors"
	"io"
	"net"
	"syscall"
	"time"

	"github.com/weft/weft/internal/gateway"
	"github.com/weft/weft/internal/wire/xdr"
	"github.com/weft/weft/rpcrdma"
)

const (
	// firstCallWait is ample for a client that has reconnected in order to send calls again.
	firstCallWait = time.Second

	// resetWait is how long the end of a connection may take to show after a probe that did
	// not wait for the peer.
	resetWait = 100 * time.Millisecond

	// portWait bounds the wait for a port's last connection to wind up.
	portWait = 2 * time.Second
)

// A backendDial finds one client its source port, and connects from there.
type backendDial struct {
	ports   *portTable
	backend *gateway.Backend
	client  *rpcrdma.Conn

	lease *lease           // nil if the system chose the port
	first *rpcrdma.Message // a call that was read to tell who the client is
}

func (d *backendDial) dial(ctx context.Context) (net.Conn, error) {
	peer := d.client.RemoteAddr()
	from := hostOf(peer)
	d.lease = d.formerPort(ctx, from)
	if d.lease != nil {
		conn, err := d.backend.Dial(ctx, peer, d.lease.port)
		for start := time.Now(); portTaken(err) && time.Since(start) < portWait; {
			time.Sleep(10 * time.Millisecond)
			conn, err = d.backend.Dial(ctx, peer, d.lease.port)
		}
		if !portTaken(err) {
			return conn, err
		}
		d.ports.end(d.lease, false)
	}
	within := usualPorts
	if from.privileged {
		within = reservedPorts
	}
	for next, tries := 0, 0; tries < maxPortTries; tries++ {
		d.lease, next = d.ports.fresh(from, within, next, viewOf(d.client))
		if d.lease == nil {
			break
		}
		conn, err := d.backend.Dial(ctx, peer, d.lease.port)
		if errors.Is(err, syscall.EACCES) && within == reservedPorts { // we may not, so the server gets to decide
			within, next = usualPorts, 0
		} else if !portTaken(err) {
			return conn, err
		}
		d.ports.end(d.lease, false)
	}
	d.lease = nil
	return d.backend.Dial(ctx, peer, 0)
}

// formerPort returns a lease on the port that the client had before, or nil if it is new.
func (d *backendDial) formerPort(ctx context.Context, from host) *lease {
	if !d.ports.knows(from) {
		return nil
	}
	brief, cancel := context.WithTimeout(ctx, firstCallWait)
	defer cancel()
	d.first, _ = d.client.ReadMessage(brief) // the relay meets any error again
	if d.first == nil {
		return nil
	}
	xid, _, _ := xdr.Start(d.first.Bytes())
	old := d.ports.nearest(from, xid)
	if old == nil {
		return nil
	}
	if client := d.ports.clientOf(old); client != nil {
		awaitEnd(ctx, client, old.ended)
	}
	return d.ports.inherit(old, viewOf(d.client))
}

// awaitEnd finds out whether a connection that seems alive is one that the client has given
// up, as after an outage of the link, and if so waits for its relay to end.
func awaitEnd(ctx context.Context, client prober, ended <-chan struct{}) {
	probing, cancel := context.WithTimeout(ctx, gateway.DialTimeout)
	defer cancel()
	var alive <-chan time.Time
	if client.Probe(probing) == nil {
		alive = time.After(resetWait)
	}
	select {
	case <-ended:
	case <-alive:
	case <-probing.Done():
	}
}

// dialLike dials from a privileged port only if the client came from one, so that
// the server's check of it still means what it did.
func dialLike[C io.Closer](ctx context.Context, client net.Addr, dial func(ctx context.Context, port uint16) (C, error)) (conn C, err error) {
	ctx, cancel := context.WithTimeout(ctx, gateway.DialTimeout)
	defer cancel()
	if !privileged(client) {
		return dial(ctx, 0)
	}
	for n := reservedPorts.count - 1; n >= 0; n-- {
		conn, err = dial(ctx, uint16(reservedPorts.first+n))
		if errors.Is(err, syscall.EACCES) { // we may not, so the server gets to decide
			return dial(ctx, 0)
		}
		if !portTaken(err) {
			break
		}
	}
	return conn, err
}
