// Package progress polls an endpoint on behalf of a protocol. There is no goroutine
// between a caller and the endpoint: one that waits for something polls for it itself,
// and wakes the other waiters for whatever else it finds. When no caller is there,
// a background poller takes over.
package progress

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/wait/chans"
	"github.com/weft/weft/internal/wait/park"
	"github.com/weft/weft/rdma"
)

// A Handler is the protocol. Its methods are called with the engine locked.
type Handler interface {
	// Handle takes completions. It may change them.
	Handle(batch []rdma.Completion)

	// End is called once, after the last completion.
	End(err error)

	// PostPending posts the messages that are due to the peer. It is called before
	// every wait, so Handle may put that off. It must be cheap when none is due.
	PostPending()
}

// A Source is the part of an endpoint that an engine uses.
type Source interface {
	Poll(dst []rdma.Completion) (int, error)
	Wait()
	Wake()
}

// An Engine polls one endpoint. Its lock guards the protocol's receiving state too,
// and every method but Init and Recheck needs it held.
type Engine struct {
	sync.Mutex
	ep      Source
	handler Handler
	spin    spinLimit
	batch   [32]rdma.Completion
	ended   bool
	streak  int         // waits without a sleep
	counted int64       // the last period in which it was counted as busy
	wrote   atomic.Bool // since the last wait began

	waiters    []*Waiter // those that are parked
	leader     *Waiter   // the one parked in the endpoint; the others park on channels
	background Waiter    // the leader, while that is the background poller
	idle       park.IdleTimer
	observer   func()

	// CostlyPolls says that each poll is a system call.
	CostlyPolls bool

	// Spins counts the waits that ended while spinning, and Parks the sleeps.
	Spins, Parks uint64
}

// A Waiter is one reason to wait, used by one goroutine at a time.
type Waiter struct {
	// Ready is called with the engine locked, from any goroutine. It must become
	// true when the connection ends or is closed.
	Ready func() bool

	Pace Pace

	ctx     context.Context // during AwaitContext
	woken   chan struct{}
	history history
}

func (w *Waiter) ready() bool { return w.Ready() || w.ctx != nil && w.ctx.Err() != nil }

// Init attaches e to a connected endpoint. Waits spin for at most spin, or by default if it is 0.
func (e *Engine) Init(ep Source, handler Handler, spin time.Duration) {
	e.ep, e.handler, e.spin = ep, handler, spinLimit(spin)
	e.idle.Init(e.pollInBackground)
}

// Start makes e responsible for the endpoint's progress, until Stop.
func (e *Engine) Start() {
	e.delegate(true)
	e.idle.Touch()
}

// Relax says whether the peer can do without the background poller, which may then start later.
func (e *Engine) Relax(relaxed bool) { e.idle.Relax(relaxed) }

func (e *Engine) delegate(toOwner bool) {
	if d, ok := e.ep.(park.Delegator); ok {
		d.DelegateProgress(toOwner)
	}
}

// Stop ends all polling. Parked waiters must be ready by now.
func (e *Engine) Stop() {
	e.ended = true
	e.idle.Stop()
	e.delegate(false)
	e.Notify()
	if e.leader != nil {
		e.ep.Wake()
	}
}

// Poll handles one batch of completions, and reports whether there was any. The
// caller must see to it that PostPending follows.
func (e *Engine) Poll() bool {
	e.idle.Touch()
	return e.poll()
}

func (e *Engine) poll() bool {
	if e.ended {
		return false
	}
	n, err := e.ep.Poll(e.batch[:])
	switch {
	case n > 0:
		e.handler.Handle(e.batch[:n])
		e.Notify()
	case err != nil:
		e.handler.End(err)
		e.Stop()
	}
	return n > 0 || err != nil
}

// Notify wakes the waiters that have become ready through something other than
// a completion.
func (e *Engine) Notify() {
	for _, w := range e.waiters {
		if w.ready() {
			e.wake(w)
		}
	}
	if e.observer != nil {
		e.observer()
	}
}

func (e *Engine) wake(w *Waiter) {
	if w == e.leader {
		e.ep.Wake()
		return
	}
	chans.Signal(w.woken)
}

// Await returns once w is ready. It lets go of the lock meanwhile. The caller
// must see to it that PostPending follows.
func (e *Engine) Await(w *Waiter) {
	e.shareProcessor()
	// After a request the answer is rarely there yet, and a new leader's Wait looks for itself.
	if !e.CostlyPolls || !e.wrote.Load() || e.leader != nil {
		e.Poll()
	}
	if w.ready() {
		return
	}
	if e.wrote.Load() {
		e.wrote.Store(false)
	}
	if e.spinFor(w) {
		e.Spins++
	} else {
		e.sleepUntil(w)
	}
	w.history.teamwork = e.wrote.Load()
}

func (e *Engine) sleepUntil(w *Waiter) {
	for polled := false; !w.ready(); polled = e.Poll() { // Wait returns at once if the last poll left anything
		e.handler.PostPending()
		if w.ready() {
			break
		}
		if polled {
			e.yieldLock()
		} else {
			e.sleep(w)
		}
	}
	e.handOver()
}

// AwaitContext is Await that also returns when ctx ends. It allocates only if it sleeps.
func (e *Engine) AwaitContext(ctx context.Context, w *Waiter) {
	if ctx.Done() != nil {
		w.ctx = ctx
	}
	e.Await(w)
	w.ctx = nil
}

// Recheck is Notify for a caller that does not hold the lock.
func (e *Engine) Recheck() {
	e.Lock()
	defer e.Unlock()
	e.Notify()
}

// yieldLock gives others a turn at the lock.
func (e *Engine) yieldLock() {
	e.Unlock()
	e.Lock()
}

func (e *Engine) sleep(w *Waiter) {
	if w.ctx != nil {
		defer context.AfterFunc(w.ctx, e.Recheck)()
	}
	e.Parks++
	e.streak = 0
	e.waiters = append(e.waiters, w)
	if e.leader == nil && !e.ended {
		e.lead(w)
	} else {
		if e.leader == &e.background {
			e.ep.Wake() // it makes way, so that the next message wakes w itself
		}
		if w.woken == nil {
			w.woken = make(chan struct{}, 1)
		}
		e.Unlock()
		<-w.woken
		e.Lock()
	}
	i := slices.Index(e.waiters, w)
	e.waiters = slices.Delete(e.waiters, i, i+1)
}

func (e *Engine) lead(w *Waiter) {
	e.leader = w
	e.Unlock()
	e.ep.Wait()
	e.Lock()
	e.leader = nil
}

// handOver finds the endpoint another poller, if the caller was the last one.
func (e *Engine) handOver() {
	switch {
	case e.leader != nil:
	case len(e.waiters) > 0:
		e.wake(e.waiters[0])
	case e.observer != nil && !e.ended:
		go e.pollInBackground()
	default:
		e.idle.Touch()
	}
}

// pollInBackground polls until a caller comes.
func (e *Engine) pollInBackground() {
	e.Lock()
	defer e.Unlock()
	for !e.ended && e.leader == nil && len(e.waiters) == 0 && (e.observer != nil || !e.idle.Touched()) {
		polled := e.poll()
		e.handler.PostPending()
		switch {
		case polled:
			e.yieldLock()
		case !e.ended:
			e.lead(&e.background)
		}
	}
	e.handOver()
}
