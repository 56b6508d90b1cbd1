package weft

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"weak"

	"github.com/weft/weft/internal/container/ring"
	"github.com/weft/weft/internal/transport/accept"
	"github.com/weft/weft/internal/transport/progress"
	"github.com/weft/weft/internal/wait/chans"
)

// Events is a set of conditions that a [Poller] waits for.
type Events uint8

const (
	// Readable means that a read or an accept would not wait, if only because it
	// would return io.EOF or fail.
	Readable Events = 1 << iota

	// Writable means that a write would make progress or fail.
	Writable

	// HungUp means closed, broken, or ended in both directions. There may still be
	// bytes to read. It is reported whether or not it was asked for.
	HungUp
)

func (e Events) String() string {
	var names []string
	for i, name := range []string{"readable", "writable", "hung up"} {
		if e&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	if names == nil {
		return "none"
	}
	return strings.Join(names, ", ")
}

// A Pollable is a *Conn, a *Listener or a *PacketConn.
type Pollable interface {
	slot() *watchSlot
	observable() observable
}

type observable interface {
	Readiness() progress.Readiness

	// Observe has fn told the conditions now and whenever one may have begun to
	// hold, until fn is replaced by nil. Fn may be called with locks held.
	Observe(fn func(progress.Readiness))
}

// A watchSlot holds a Pollable's place in the one Poller that it may be in.
type watchSlot struct {
	mu    sync.Mutex // held through Add and Remove
	watch *watch
}

type watch struct {
	poller *Poller
	source Pollable
	state  observable
	want   atomic.Uint32 // Events; 0 once removed
	queued bool          // guarded by the poller's lock
}

// A Ready is one result of [Poller.Wait].
type Ready struct {
	Source Pollable
	Events Events
}

// A Poller waits on many connections and listeners at once, as rpoll does, at a
// cost in proportion to those that are ready. It reports a condition for as long
// as it holds. The zero value is empty, and its methods may be called concurrently.
//
// Most Go programs are better served by a goroutine for each connection, which
// saves a hand-off on every message.
type Poller struct {
	mu         sync.Mutex
	watches    map[*watch]struct{}
	candidates ring.Queue[*watch] // those that were ready when last heard of
	wake       chan struct{}      // holds a token while there may be candidates
	closed     bool
}

var errOtherPoller = errors.New("weft: already in another Poller")

// Add watches source for want, or changes what it is watched for. A source can be
// in one Poller at a time, and stays there until Remove, even once it is closed.
func (p *Poller) Add(source Pollable, want Events) error {
	if isNil(source) {
		return syscall.EINVAL
	}
	slot := source.slot()
	slot.mu.Lock()
	defer slot.mu.Unlock()
	w := slot.watch
	if w == nil {
		w = &watch{poller: p, source: source, state: source.observable()}
	} else if w.poller != p {
		return errOtherPoller
	}
	p.mu.Lock()
	p.init()
	closed := p.closed
	if !closed {
		p.watches[w] = struct{}{}
	}
	p.mu.Unlock()
	if closed {
		return net.ErrClosed
	}
	slot.watch = w
	w.want.Store(uint32(want | HungUp))
	held := weak.Make(w) // or a source that is dropped with its Poller would never be collected
	w.state.Observe(func(r progress.Readiness) {
		if w := held.Value(); w != nil {
			w.notify(Events(r))
		}
	})
	return nil
}

// isNil also knows the results of a failed dial or listen.
func isNil(source Pollable) bool {
	switch source {
	case nil, (*Conn)(nil), (*Listener)(nil), (*PacketConn)(nil):
		return true
	}
	return false
}

func (p *Poller) init() {
	if p.watches == nil {
		p.watches, p.wake = make(map[*watch]struct{}), make(chan struct{}, 1)
	}
}

// Remove stops watching source. It does nothing if source is not in p.
func (p *Poller) Remove(source Pollable) {
	if isNil(source) {
		return
	}
	slot := source.slot()
	slot.mu.Lock()
	defer slot.mu.Unlock()
	w := slot.watch
	if w == nil || w.poller != p {
		return
	}
	slot.watch = nil
	w.want.Store(0)
	w.state.Observe(nil)
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.watches, w)
	if p.candidates.Len() > 2*len(p.watches) { // mostly removed ones, which only Wait would drop
		for range p.candidates.Len() {
			if c := p.candidates.Pop(); c.want.Load() != 0 {
				p.candidates.Push(c)
			}
		}
	}
}

func (w *watch) notify(events Events) {
	if events&Events(w.want.Load()) == 0 {
		return
	}
	p := w.poller
	p.mu.Lock()
	defer p.mu.Unlock()
	if !w.queued {
		w.queued = true
		p.candidates.Push(w)
		p.signal()
	}
}

func (p *Poller) signal() { chans.Signal(p.wake) }

// Wait stores the sources that are ready in dst, taking them in turn if there are
// more than fit, and returns how many. If there are none it waits for one, or until
// ctx ends. A context that has ended already makes it look without waiting.
func (p *Poller) Wait(ctx context.Context, dst []Ready) (int, error) {
	for {
		n, err := p.collect(dst)
		if n > 0 || err != nil || len(dst) == 0 {
			return n, err
		}
		select {
		case <-p.wake:
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}
}

func (p *Poller) collect(dst []Ready) (n int, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.init()
	// Those still ready go to the back of the queue, and are not met again.
	for left := p.candidates.Len(); left > 0 && n < len(dst) && p.candidates.Len() > 0; left-- {
		w := p.candidates.Pop()
		w.queued = false
		p.mu.Unlock() // a source takes its own lock first
		if events := Events(w.state.Readiness()) & Events(w.want.Load()); events != 0 {
			dst[n] = Ready{Source: w.source, Events: events}
			n++
			w.notify(events)
		}
		p.mu.Lock()
	}
	if p.closed || p.candidates.Len() > 0 {
		p.signal() // for the next goroutine in Wait
	}
	if p.closed {
		return 0, net.ErrClosed
	}
	return n, nil
}

// Close removes every source, leaving them open, and makes Wait return net.ErrClosed.
func (p *Poller) Close() error {
	p.mu.Lock()
	p.init()
	p.closed = true
	p.signal()
	sources := make([]Pollable, 0, len(p.watches))
	for w := range p.watches {
		sources = append(sources, w.source)
	}
	p.mu.Unlock()
	for _, source := range sources {
		p.Remove(source)
	}
	return nil
}

func (c *Conn) slot() *watchSlot       { return &c.watch }
func (c *Conn) observable() observable { return c.stream.Observable() }

func (c *PacketConn) slot() *watchSlot       { return &c.watch }
func (c *PacketConn) observable() observable { return c.socket.Observable() }

func (l *Listener) slot() *watchSlot       { return &l.watch }
func (l *Listener) observable() observable { return backlog{l.queue} }

// A backlog is a listener's queue as an observable.
type backlog struct{ queue *accept.Queue[net.Conn] }

func (b backlog) Readiness() progress.Readiness { return backlogReadiness(b.queue.State()) }

func (b backlog) Observe(fn func(progress.Readiness)) {
	if fn == nil {
		b.queue.Observe(nil)
		return
	}
	b.queue.Observe(func(s accept.State) { fn(backlogReadiness(s)) })
}

func backlogReadiness(s accept.State) progress.Readiness {
	return progress.ReadinessOf(s.Waiting || s.Ended, false, s.Ended)
}
