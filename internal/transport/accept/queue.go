// Package accept is the inside of every protocol's listener. It finishes
// handshakes ahead of Accept, as a kernel does for TCP.
package accept

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/weft/weft/internal/addrs"
	"github.com/weft/weft/internal/admission"
	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/container/ring"
	"github.com/weft/weft/internal/wait/timer"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

const maxBacklog = 1 << 16

var errEvicted = fmt.Errorf("the handshake was unfinished after %v or more, and others were waiting: %w", admission.Grace, os.ErrDeadlineExceeded)

// ErrEmpty is what Try returns when no connection is waiting.
var ErrEmpty error = syscall.EAGAIN

// Config says how to listen, and how to turn a request into a connection.
type Config[C any] struct {
	auto.ListenConfig

	// Backlog bounds the connections being made or waiting. At the bound, requests
	// wait with the providers, and evict unfinished handshakes as package admission says.
	Backlog int

	// Admit, if not nil, may turn a peer down before anything is allocated for it.
	Admit func(peer net.Addr) error

	// Handshake accepts or rejects the request, within a bound of its own or
	// when its context ends.
	Handshake func(context.Context, rdma.Request) (C, error)

	// Made, if not nil, is told of a connection before it can be accepted. Like Admit
	// and Refused, and unlike Handshake, it may call Close.
	Made func(C)

	// Refused, if not nil, is told when Admit or Handshake fails.
	Refused func(peer net.Addr, err error)

	// PlainTCP, if not nil, turns a plain TCP client of the same port into a
	// connection. Such clients have a backlog of their own.
	PlainTCP func(net.Conn) C

	// Drop disposes of a connection that was never accepted. Calls are concurrent.
	Drop func(C)
}

// A Queue holds connections until they are accepted. Its errors are *net.OpError
// values, but for ErrEmpty.
type Queue[C any] struct {
	cfg      Config[C]
	requests *auto.Listener
	divert   Diverter // may be nil
	network  string
	addr     net.Addr

	gate     *admission.Gate // a connection holds a slot while it is being made or waiting
	order    order
	deadline timer.Deadline
	stop     context.CancelFunc
	shared   atomic.Bool // another process may listen on the port

	mu       sync.Mutex
	waiting  ring.Queue[waiter[C]]
	changed  chan struct{} // closed at the next change, if anyone waits for that
	err      error         // why no more requests will come
	making   int           // handshakes under way
	working  int           // goroutines that Close waits for
	closed   bool          // Close has been called
	ended    bool          // and nothing more may be accepted
	observer func(State)
}

type waiter[C any] struct {
	conn C
	gate *admission.Gate // at which it holds a slot
}

// ListenError gives err the shape of an error from net.Listen.
func ListenError(network, address string, err error) error {
	return &net.OpError{Op: "listen", Net: network, Addr: addrs.Given{Net: network, Address: address}, Err: err}
}

// Listen listens at address. The context bounds only this call.
func Listen[C any](ctx context.Context, network, address string, cfg Config[C]) (*Queue[C], error) {
	if cfg.Backlog < 0 || cfg.Backlog > maxBacklog {
		return nil, ListenError(network, address, check.Invalid("the Backlog is %d, but must be from 1 to %d", cfg.Backlog, maxBacklog))
	}
	backlog := cmp.Or(cfg.Backlog, rdma.DefaultBacklog)
	cfg.Options.Backlog = max(backlog, rdma.DefaultBacklog)
	running, stop := context.WithCancel(context.Background())
	q := &Queue[C]{cfg: cfg, network: network, gate: admission.NewGate(backlog), stop: stop}
	q.watchSharing(ctx, &cfg.Options)
	q.divert, _ = ctx.Value(diverterKey{}).(Diverter)
	q.deadline.Expired = func() { q.update(func() {}) }
	if cfg.PlainTCP != nil {
		gate := admission.NewGate(backlog)
		cfg.Options.PlainTCP = func(conn net.Conn) {
			if gate.Acquire(running.Done()) {
				q.offer(cfg.PlainTCP(conn), gate)
			} else {
				conn.Close()
			}
		}
	}
	var err error
	if q.requests, err = cfg.Listen(ctx, network, address); err != nil {
		stop()
		q.dropWaiting()
		return nil, ListenError(network, address, err)
	}
	q.addr = addrs.Net(q.requests.Addr())
	q.update(func() { q.working = 1 })
	go q.admit(running)
	return q, nil
}

func (q *Queue[C]) admit(ctx context.Context) {
	defer q.update(func() { q.working-- })
	for {
		request, err := q.requests.Next(ctx)
		if err != nil {
			q.update(func() { q.err = err })
			return
		}
		if !q.gate.Acquire(ctx.Done()) {
			_ = request.Reject(nil) // the dialer may have left already
			return
		}
		q.begin(ctx, request)
	}
}

// begin runs a handshake that has a slot.
func (q *Queue[C]) begin(running context.Context, request rdma.Request) {
	ctx, cancel := context.WithCancelCause(running)
	finish := q.gate.Begin(func() { cancel(errEvicted) })
	q.update(func() { q.making++; q.working++ })
	go func() {
		defer q.update(func() { q.making--; q.working-- })
		defer cancel(nil)
		if q.divert != nil && q.divert(ctx, request) {
			finish(false)
			q.gate.Release()
			return
		}
		peer := addrs.Net(request.RemoteAddr())
		err := q.vet(ctx, request, peer)
		if err == nil {
			err = q.handshake(ctx, request, finish, running.Done())
		} else {
			finish(false)
		}
		if err == nil {
			return
		}
		q.gate.Release()
		if errors.Is(context.Cause(ctx), errEvicted) {
			err = errEvicted
		}
		if q.cfg.Refused != nil {
			q.callOut(func() { q.cfg.Refused(peer, err) })
		}
	}()
}

// vet rejects the request if Admit turns the peer down.
func (q *Queue[C]) vet(ctx context.Context, request rdma.Request, peer net.Addr) (err error) {
	if q.cfg.Admit != nil {
		err = net.ErrClosed // unless it is asked
		q.callOut(func() { err = q.cfg.Admit(peer) })
	}
	if err = cmp.Or(err, ctx.Err()); err != nil {
		_ = request.Reject(nil) // the dialer may have left already
	}
	return err
}

// handshake makes a connection of the request, and offers it in its turn.
func (q *Queue[C]) handshake(ctx context.Context, request rdma.Request, finish func(bool), stopped <-chan struct{}) error {
	wait, leave := q.order.join(request.RemoteAddr().AddrPort().Addr())
	defer leave()
	c, err := q.cfg.Handshake(ctx, request)
	finish(err == nil)
	if err == nil && q.cfg.Made != nil {
		q.callOut(func() { q.cfg.Made(c) })
	}
	wait(stopped)
	if err == nil {
		q.offer(c, q.gate)
	}
	return err
}

// callOut runs a hook of the user's, unless the queue has ended. Close does not wait
// for it, since the hook may be what called Close.
func (q *Queue[C]) callOut(hook func()) {
	var ended bool
	q.update(func() {
		ended = q.ended
		if !ended {
			q.working--
		}
	})
	if !ended {
		defer q.update(func() { q.working++ })
		hook()
	}
}

// offer lets c be accepted, or drops it if it is too late for that.
func (q *Queue[C]) offer(c C, gate *admission.Gate) {
	var ended bool
	q.update(func() {
		ended = q.ended
		if !ended {
			q.waiting.Push(waiter[C]{c, gate})
		}
	})
	if ended {
		q.cfg.Drop(c)
	}
}

// update applies a change and tells those who wait.
func (q *Queue[C]) update(change func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	change()
	q.announce()
}

func (q *Queue[C]) nextChange() <-chan struct{} {
	if q.changed == nil {
		q.changed = make(chan struct{})
	}
	return q.changed
}

func (q *Queue[C]) announce() {
	if q.changed != nil {
		close(q.changed)
		q.changed = nil
	}
	if q.observer != nil {
		q.observer(q.state())
	}
}

// Accept waits for the next connection, until ctx ends or the deadline passes.
func (q *Queue[C]) Accept(ctx context.Context) (C, error) {
	for {
		q.mu.Lock()
		c, err := q.take()
		if !errors.Is(err, ErrEmpty) {
			q.mu.Unlock()
			return c, err
		}
		changed := q.nextChange()
		q.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			return c, q.wrap("accept", ctx.Err())
		}
	}
}

// Try is Accept that does not wait.
func (q *Queue[C]) Try() (C, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.take()
}

func (q *Queue[C]) take() (none C, err error) {
	switch {
	case q.ended:
		err = net.ErrClosed
	case q.deadline.Passed():
		err = os.ErrDeadlineExceeded
	case q.waiting.Len() > 0:
		w := q.waiting.Pop()
		w.gate.Release()
		if q.closed {
			q.announce() // to drain
		}
		return w.conn, nil
	case !q.exhausted():
		return none, ErrEmpty
	case q.closed:
		err = net.ErrClosed
	}
	return none, q.wrap("accept", cmp.Or(err, q.err))
}

// exhausted reports whether no connection will be added to those waiting.
func (q *Queue[C]) exhausted() bool { return q.err != nil && q.making == 0 }

func (q *Queue[C]) wrap(op string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: q.network, Addr: q.addr, Err: err}
}

// SetDeadline bounds waiting for connections. The zero time removes the bound.
func (q *Queue[C]) SetDeadline(t time.Time) error { return q.wrap("set", q.deadline.Set(t)) }

// Addr returns the address listened on.
func (q *Queue[C]) Addr() net.Addr { return q.addr }

// Providers returns the providers that listen, and why the others do not.
func (q *Queue[C]) Providers() (listening []string, skipped []auto.Skip) {
	return q.requests.Providers()
}

// State says whether Accept would wait.
type State struct{ Waiting, Ended bool }

func (q *Queue[C]) state() State {
	return State{Waiting: q.waiting.Len() > 0, Ended: q.ended || q.exhausted()}
}

// State returns the present state.
func (q *Queue[C]) State() State {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.state()
}

// Observe has fn told the state now and at each change, under the queue's lock,
// until it is replaced by nil.
func (q *Queue[C]) Observe(fn func(State)) { q.update(func() { q.observer = fn }) }
