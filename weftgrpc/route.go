package weftgrpc

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/weft/weft/internal/wait/chans"
	"github.com/weft/weft/weftgrpc/internal/mux"
)

const (
	connectTimeout = 20 * time.Second

	// upgradeTimeout bounds a second try for a faster way than the one found.
	upgradeTimeout = 2 * time.Second

	// The pause after a failed attempt grows by half each time, and varies by a fifth.
	firstBackoff, maxBackoff = 100 * time.Millisecond, 10 * time.Second
)

// A route is the outcome of connecting.
type route struct {
	path Path
	conn *mux.Conn // nil to a stock server
	peer peer.Peer
}

// usable is false for a stock server that has gone, as its successor may be one of ours.
func (cc *ClientConn) usable(r *route) bool {
	switch {
	case r == nil:
		return false
	case r.path.Stock:
		return cc.stock.GetState() == connectivity.Ready
	}
	return r.conn.Usable()
}

// pick returns a route. Unless it may waitForReady, it fails while the last attempt stands failed.
func (cc *ClientConn) pick(ctx context.Context, waitForReady bool) (*route, error) {
	for {
		if r := cc.route.Load(); cc.usable(r) {
			return r, nil
		}
		changed, failure := cc.needRoute()
		if failure != nil && !waitForReady {
			return nil, status.Errorf(codes.Unavailable, "connecting to %s: %v", cc.address, failure)
		}
		select {
		case <-changed:
		case <-cc.life.Done():
			return nil, errClientClosed
		case <-ctx.Done():
			return nil, status.FromContextError(ctx.Err()).Err()
		}
	}
}

func (cc *ClientConn) needRoute() (changed <-chan struct{}, failure error) {
	cc.mu.Lock()
	defer cc.mu.Unlock()
	switch {
	case cc.life.Err() != nil:
		return nil, nil
	case cc.usable(cc.route.Load()):
		changed = cc.changed
		cc.announce()
		return changed, nil
	case !cc.connecting:
		cc.connecting = true
		cc.running.Go(cc.keepConnecting)
	}
	return cc.changed, cc.failure
}

func (cc *ClientConn) announce() {
	close(cc.changed)
	cc.changed = make(chan struct{})
}

var errShortLived = errors.New("the server ended the connection at once")

func (cc *ClientConn) keepConnecting() {
	for pause := firstBackoff; ; pause = min(pause*3/2, maxBackoff) {
		r, err := cc.connect()
		if err == nil && !cc.usable(r) {
			err = errShortLived
		}
		cc.mu.Lock()
		if err == nil {
			cc.route.Store(r)
		} else {
			cc.route.Store(nil) // or package grpc's own attempts could revive a stock route
		}
		cc.connecting, cc.failure = err != nil, err
		cc.announce()
		cc.mu.Unlock()
		if err == nil {
			return
		}
		if !chans.Sleep(cc.life, pause*9/10+rand.N(pause/5)) {
			return
		}
	}
}
