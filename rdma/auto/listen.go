package auto

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/transport/devices"
	"github.com/weft/weft/internal/transport/socket"
	"github.com/weft/weft/internal/wait/chans"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/internal/handshake"
)

// portAttempts bounds the search for a port that is free on every provider.
const portAttempts = 16

// ListenConfig holds the options for listening. The zero value works.
type ListenConfig struct {
	// Providers lists the providers, fastest first. The default is the result
	// of [Providers].
	Providers []rdma.Provider

	// Options is passed to each provider.
	Options rdma.ListenOptions
}

// A Listener takes requests from several providers on one port.
//
// On Linux it follows RDMA devices as they come and go. A provider that could not listen, or
// has lost its device, listens as soon as it can. Meanwhile Next waits, even if no other provider
// is left. [Listener.Providers] has the present state, and [WithObserver] tells of each change.
type Listener struct {
	addr      rdma.Addr
	providers []rdma.Provider
	options   rdma.ListenOptions
	following bool          // devices can matter here
	lost      chan struct{} // wakes the follower

	looking sync.Mutex // held while the follower may add listeners, and taken before mu

	mu         sync.Mutex
	layout     *layout
	retired    []*member // drained, and to be closed once they have no more requests
	forwarding int       // listeners that may yet have a request
	lent       bool      // SyscallConn has given the holder out
	changes    []Change  // for the follower to report

	requests chan rdma.Request
	closed   context.Context
	close    context.CancelCauseFunc
	taking   context.Context // ends at Drain too
	stop     context.CancelFunc
	running  sync.WaitGroup
}

var _ rdma.Listener = (*Listener)(nil)

// Listen listens at address with every provider that network allows and that can
// serve it. It fails if none can, or if the port is taken on any of them. Where a
// kernel iWARP device serves the address, it takes the place of the providers
// that need the TCP port; [Listener.Providers] tells where.
//
// Options.TCPListener takes the place of address. With that, or with SO_REUSEPORT, a
// provider whose port is taken starts to listen once it is free.
func (c *ListenConfig) Listen(ctx context.Context, network, address string) (*Listener, error) {
	providers, family, err := candidates(c.Providers, network)
	if err != nil {
		return nil, err
	}
	opt := c.Options
	var addr rdma.Addr
	if opt.TCPListener != nil {
		addr, opt.IPv6Only = handshake.Addr(opt.TCPListener.Addr()), socket.IPv6Only(opt.TCPListener)
	} else {
		opt.IPv6Only = opt.IPv6Only || family == ipv6
		if addr, err = listenAddr(ctx, family, address, opt.IPv6Only); err != nil {
			return nil, err
		}
	}
	f := &follower{}
	f.observe, _ = ctx.Value(observerKey{}).(func(Change))
	following := addr.Path == "" && (addr.Native || !addr.IP.IsLoopback()) && devices.Followable()
	if following {
		f.devices = presentDevices() // first, so that no change is missed
	}
	y, err := findPort(ctx, providers, addr, opt)
	if err != nil {
		return nil, err
	}
	if err := y.checkTCP(); err != nil {
		_ = y.close() // the first error is the one to tell
		return nil, err
	}

	l := &Listener{
		addr: y.addr, providers: providers, options: opt, following: following,
		lost: make(chan struct{}, 1), requests: make(chan rdma.Request),
	}
	l.closed, l.close = context.WithCancelCause(context.Background())
	l.taking, l.stop = context.WithCancel(l.closed)
	l.mu.Lock()
	l.adopt(y)
	l.mu.Unlock()
	if following || l.awaitsPort() {
		f.Listener, f.eagerUntil = l, time.Now().Add(eagerTime)
		go f.run()
	}
	return l, nil
}

func findPort(ctx context.Context, providers []rdma.Provider, addr rdma.Addr, opt rdma.ListenOptions) (*layout, error) {
	for attempt := 1; ; attempt++ {
		y, err := listenAll(ctx, providers, addr, opt, false)
		if addr.Port != 0 || addr.Path != "" || !errors.Is(err, syscall.EADDRINUSE) || attempt == portAttempts {
			return y, err
		}
	}
}

// checkTCP refuses the options that no provider has a TCP socket to honour with.
func (y *layout) checkTCP() error {
	switch {
	case y.opt.PlainTCP != nil && y.holder == nil:
		return check.Unsupported("plain TCP needs the iwarp provider, which is not listening here")
	case y.opt.TCPListener != nil && y.holder == nil:
		return check.Unsupported("an inherited socket needs the iwarp provider, which is not listening here")
	}
	return nil
}

// adopt needs the lock.
func (l *Listener) adopt(y *layout) {
	l.layout = y
	for _, ln := range y.listeners() {
		l.forward(ln)
	}
}

// forward passes ln's requests on until it fails or l is closed. It needs the lock.
func (l *Listener) forward(ln *member) {
	l.forwarding++
	l.running.Go(func() {
		err := l.pass(ln)
		l.lose(ln, err)
		l.mu.Lock()
		defer l.mu.Unlock()
		l.forwarded(err)
	})
}

func (l *Listener) pass(ln *member) error {
	for {
		request, err := ln.Next(l.closed)
		if err != nil {
			return err
		}
		select {
		case l.requests <- request:
		case <-l.closed.Done():
			_ = request.Reject(nil) // the dialer may have left already
			return net.ErrClosed
		}
	}
}

// forwarded notes that a source of requests has ended. The last takes l with it,
// unless a provider may return. It needs the lock.
func (l *Listener) forwarded(err error) {
	l.forwarding--
	if l.taking.Err() != nil {
		err = net.ErrClosed
	} else if l.following && slices.ContainsFunc(l.layout.slots, func(s *slot) bool { return s.returning }) {
		return
	}
	if l.forwarding == 0 {
		l.close(err)
	}
}

// lose closes a listener that is of no more use, and records why. After Drain it leaves that to Close.
func (l *Listener) lose(ln *member, cause error) {
	l.mu.Lock()
	i := slices.IndexFunc(l.layout.slots, func(s *slot) bool { return slices.Contains(s.listeners, ln) })
	isIt := func(other *member) bool { return other == ln }
	switch {
	case slices.Contains(l.retired, ln):
		l.retired = slices.DeleteFunc(l.retired, isIt)
	case i < 0 || l.taking.Err() != nil:
		l.mu.Unlock()
		return
	default:
		s := l.layout.slots[i]
		s.listeners, s.errs = slices.DeleteFunc(slices.Clone(s.listeners), isIt), append(s.errs, cause)
		if len(s.listeners) == 0 {
			s.awaited = errors.Is(cause, rdma.ErrUnavailable)
			s.returning = s.awaited
			l.changes = append(l.changes, Change{Provider: s.provider.Name(), Err: cause})
		}
		defer l.wakeFollower() // once the port is free
	}
	l.mu.Unlock()
	ln.Close()
}

func (l *Listener) wakeFollower() { chans.Signal(l.lost) }

// Next implements [rdma.Listener].
func (l *Listener) Next(ctx context.Context) (rdma.Request, error) {
	if l.closed.Err() == nil {
		select {
		case request := <-l.requests:
			return request, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-l.closed.Done():
		}
	}
	return nil, context.Cause(l.closed)
}

// Addr implements [rdma.Listener].
func (l *Listener) Addr() rdma.Addr { return l.addr }

// Providers returns the names of the providers that listen now, fastest first, and
// why the others do not. One that had to leave out an interface is in both lists.
func (l *Listener) Providers() (listening []string, skipped []Skip) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.layout.providers()
}

// Close implements [rdma.Listener].
func (l *Listener) Close() error {
	l.close(net.ErrClosed)
	err := closeAll(l.stopTaking())
	l.running.Wait()
	return err
}
