package weft

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/weft/weft/internal/ring"
	"github.com/weft/weft/internal/rsocket"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

// ListenConfig holds the options for listening. The zero value works.
type ListenConfig struct {
	// Backlog bounds the connections that are made and not yet accepted: 1024 by
	// default, and at most 65536. Further diallers wait for a place, and give up
	// after some seconds.
	Backlog int

	// IPv6Only keeps IPv4 peers away from a wildcard address.
	IPv6Only bool

	// NoReuseAddr refuses a port that closed connections still linger on.
	NoReuseAddr bool

	// KeepAlive, Providers and Options are as in [Dialer].
	KeepAlive time.Duration
	Providers []rdma.Provider
	Options   Options
}

const maxBacklog = 1 << 16

// A Listener accepts connections from every provider that it could listen on. It
// implements net.Listener, and its methods may be called concurrently.
type Listener struct {
	requests *auto.Listener
	network  string
	addr     net.Addr
	options  rsocket.Options
	trace    *Trace
	watch    watchSlot

	places  chan struct{} // one for each connection being made or waiting
	stop    context.CancelFunc
	running sync.WaitGroup

	mu       sync.Mutex
	waiting  ring.Queue[*Conn]
	changed  chan struct{} // closed at the next change, if anyone waits for that
	deadline time.Time
	err      error // why no more will come
	closed   bool
	observer func(Events)
}

var _ net.Listener = (*Listener)(nil)

// Listen listens at address; the package's documentation lists the networks.
func Listen(network, address string) (*Listener, error) {
	return (&ListenConfig{}).Listen(context.Background(), network, address)
}

// Listen listens at address. The context bounds only this call.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (*Listener, error) {
	trace := traceFrom(ctx)
	l, err := lc.listen(ctx, network, address, trace)
	if err != nil {
		err = &net.OpError{Op: "listen", Net: network, Addr: givenAddr{network, address}, Err: err}
	}
	if trace.ListenDone != nil {
		trace.ListenDone(l, err)
	}
	return l, err
}

func (lc *ListenConfig) listen(ctx context.Context, network, address string, trace *Trace) (*Listener, error) {
	l := &Listener{network: network, options: lc.Options.engine(lc.KeepAlive), trace: trace}
	err := l.options.Validate()
	if err != nil {
		return nil, err
	}
	if lc.Backlog < 0 || lc.Backlog > maxBacklog {
		return nil, fmt.Errorf("the Backlog is %d, but must be from 1 to %d: %w", lc.Backlog, maxBacklog, syscall.EINVAL)
	}
	backlog := cmp.Or(lc.Backlog, rdma.DefaultBacklog)
	config := auto.ListenConfig{
		Providers: lc.Providers,
		Options:   rdma.ListenOptions{Backlog: max(backlog, rdma.DefaultBacklog), IPv6Only: lc.IPv6Only, NoReuseAddr: lc.NoReuseAddr},
	}
	if l.requests, err = config.Listen(ctx, network, address); err != nil {
		return nil, err
	}
	l.addr, l.places = netAddr(l.requests.Addr()), make(chan struct{}, backlog)
	ctx, l.stop = context.WithCancel(context.Background())
	l.running.Go(func() { l.admit(ctx) })
	return l, nil
}

// admit finishes handshakes ahead of Accept, as a kernel does for TCP.
func (l *Listener) admit(ctx context.Context) {
	for {
		select {
		case l.places <- struct{}{}:
		case <-ctx.Done():
			return
		}
		request, err := l.requests.Next(ctx)
		if err != nil {
			l.update(func() { l.err = cmp.Or(l.err, err) })
			return
		}
		l.running.Go(func() { l.handshake(ctx, request) })
	}
}

func (l *Listener) handshake(ctx context.Context, request rdma.Request) {
	stream, err := rsocket.Accept(ctx, request, &l.options)
	if err != nil {
		<-l.places
		if l.trace.Refused != nil {
			l.trace.Refused(netAddr(request.RemoteAddr()), err)
		}
		return
	}
	c := newConn(stream, l.network, auto.Choice{Provider: request.Provider()}, l.trace)
	if l.trace.Accepted != nil {
		l.trace.Accepted(c)
	}
	l.update(func() { l.waiting.Push(c) })
}

// update applies a change and tells those who wait.
func (l *Listener) update(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
	if l.changed != nil {
		close(l.changed)
		l.changed = nil
	}
	if l.observer != nil {
		l.observer(l.eventsLocked())
	}
}

// Accept implements net.Listener. The connection is a *Conn.
func (l *Listener) Accept() (net.Conn, error) {
	c, err := l.AcceptConn(context.Background())
	if err != nil {
		return nil, err
	}
	return c, nil
}

// AcceptConn waits for the next connection, until ctx ends or the deadline passes.
func (l *Listener) AcceptConn(ctx context.Context) (*Conn, error) {
	for {
		l.mu.Lock()
		c, err := l.take()
		if !errors.Is(err, ErrWouldBlock) {
			l.mu.Unlock()
			return c, l.wrap("accept", err)
		}
		if l.changed == nil {
			l.changed = make(chan struct{})
		}
		changed := l.changed
		var expired <-chan time.Time
		if !l.deadline.IsZero() {
			expired = time.After(time.Until(l.deadline))
		}
		l.mu.Unlock()
		select {
		case <-changed:
		case <-expired:
		case <-ctx.Done():
			return nil, l.wrap("accept", ctx.Err())
		}
	}
}

// TryAccept returns a connection that is waiting, or [ErrWouldBlock].
func (l *Listener) TryAccept() (*Conn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	c, err := l.take()
	if errors.Is(err, ErrWouldBlock) {
		return nil, err
	}
	return c, l.wrap("accept", err)
}

func (l *Listener) take() (*Conn, error) {
	switch {
	case l.closed:
		return nil, net.ErrClosed
	case !l.deadline.IsZero() && time.Until(l.deadline) <= 0:
		return nil, os.ErrDeadlineExceeded
	case l.waiting.Len() > 0:
		<-l.places
		return l.waiting.Pop(), nil
	}
	return nil, cmp.Or(l.err, ErrWouldBlock)
}

func (l *Listener) wrap(op string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: l.network, Addr: l.addr, Err: err}
}

// SetDeadline bounds waiting for connections. The zero time removes the bound.
func (l *Listener) SetDeadline(t time.Time) (err error) {
	l.update(func() {
		if l.deadline = t; l.closed {
			err = net.ErrClosed
		}
	})
	return l.wrap("set", err)
}

// Addr returns the address listened on, of the types that [Conn.LocalAddr] has.
func (l *Listener) Addr() net.Addr { return l.addr }

// Providers returns the names of the providers that listen, fastest first, and
// why the others do not.
func (l *Listener) Providers() (listening []string, skipped []auto.Skip) {
	return l.requests.Providers()
}

// Close frees the port and blocked callers, and resets the connections that were
// not accepted. Those that were live on.
func (l *Listener) Close() error {
	var again bool
	l.update(func() { again, l.closed = l.closed, true })
	if again {
		return l.wrap("close", net.ErrClosed)
	}
	l.stop()
	err := l.requests.Close()
	l.running.Wait()

	l.mu.Lock()
	unaccepted := l.waiting
	l.waiting = ring.Queue[*Conn]{}
	l.mu.Unlock()
	for unaccepted.Len() > 0 {
		c := unaccepted.Pop()
		_ = c.SetLinger(0) // fails only if a trace hook has closed it
		c.Close()
	}
	return l.wrap("close", err)
}
