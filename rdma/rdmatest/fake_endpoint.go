package rdmatest

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/container/ring"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/internal/regions"
)

var (
	errEnded    = check.Lost(errors.New("the connection has ended"))
	errPeerGone = check.Lost(errors.New("the peer dropped the connection"))
)

type endpoint struct {
	fake          *Fake
	link          *link
	caps          rdma.Caps
	local, remote rdma.Addr
	changed       *sync.Cond

	request *request
	peer    *endpoint
	table   regions.Table
	regions map[uint32]registration
	domain  *domain // or nil

	// Work is numbered from 0. Each count below trails the next, and sends
	// has the work from retired on.
	retired, completed, fetched uint64
	lastSignal                  uint64 // the number after the last signaled work's
	sends                       ring.Queue[*work]
	wire                        ring.Queue[*work] // fetched and not yet delivered

	receives    ring.Queue[rdma.Receive]
	receivesOut int                         // posted and not yet returned by Poll
	landed      ring.Queue[rdma.Completion] // of receives that Poll cannot see yet
	ready       ring.Queue[completion]
	delay       [stages]int // ticks until each stage next moves

	err     error // why the connection ended
	noticed bool  // the application may learn of err

	connected, mayRead, draining, closed bool
	waiting, woken                       bool
}

type completion struct {
	rdma.Completion
	retires uint64 // the value that polling it gives endpoint.retired
}

func (k *link) newEndpoint(local, remote rdma.Addr, cfg rdma.Config) *endpoint {
	f := k.fake
	caps := f.cfg.Caps
	grant := func(wish, limit int) int {
		return min(limit, check.Size(wish, limit, limit)+pick(k.rng, 0, 0, 1, 5))
	}
	caps.SendQueue = grant(cfg.SendQueue, caps.SendQueue)
	caps.ReceiveQueue = grant(cfg.ReceiveQueue, caps.ReceiveQueue)
	caps.Gather = grant(cfg.Gather, caps.Gather)
	if cfg.Inline < 0 {
		caps.Inline = 0
	}
	if size := check.SharedReceive(cfg.Group); size <= caps.SharedReceive {
		caps.SharedReceive = size
	} else {
		caps.SharedReceive = 0
	}
	caps.WaitsForReceive = caps.WaitsForReceive && caps.SharedReceive == 0
	e := &endpoint{
		fake: f, link: k, caps: caps, local: local, remote: remote,
		changed: sync.NewCond(&f.mu),
		regions: make(map[uint32]registration),
	}
	e.join(cfg.Group)
	k.ends = append(k.ends, e)
	f.endpoints[e] = struct{}{}
	return e
}

func (e *endpoint) Caps() rdma.Caps       { return e.caps }
func (e *endpoint) LocalAddr() rdma.Addr  { return e.local }
func (e *endpoint) RemoteAddr() rdma.Addr { return e.remote }

func (e *endpoint) posted() uint64 { return e.retired + uint64(e.sends.Len()) }

func (e *endpoint) Post(batch []rdma.Work) (idle bool, err error) {
	e.fake.mu.Lock()
	defer e.fake.mu.Unlock()
	if err := e.admit(batch); err != nil {
		return false, err
	}
	for i := range batch {
		e.sends.Push(newWork(&batch[i]))
		if batch[i].Signal {
			e.lastSignal = e.posted()
		}
	}
	k := e.link
	idle = k.offersIdle && !k.oneIn(4) && e.finishAll()
	if e.sends.Len() == e.caps.SendQueue && e.lastSignal <= e.retired && !k.ended {
		_ = e.fake.blame(errors.New("the send queue is full and none of its work asks for a signal"))
	}
	k.schedule()
	return idle, nil
}

// admit reports whether the whole batch can be posted.
func (e *endpoint) admit(batch []rdma.Work) error {
	f := e.fake
	switch {
	case e.closed, e.draining:
		return net.ErrClosed
	case e.noticed:
		return errEnded
	case !e.connected:
		return f.blame(check.Invalid("Post on an endpoint that is not connected"))
	}
	for i := range batch {
		w := &batch[i]
		if _, err := check.Work(w, &e.caps); err != nil {
			return f.blame(err)
		}
		if err := e.table.LocalWork(w); err != nil {
			return f.blame(err)
		}
		if w.Op == rdma.OpRead && !e.mayRead {
			return f.blame(check.Invalid("no Reads were agreed"))
		}
	}
	if e.sends.Len()+len(batch) > e.caps.SendQueue {
		return rdma.ErrQueueFull
	}
	if err := f.inject(CallPost); err != nil {
		e.link.end(e, errCut, errCut)
		return check.Lost(err)
	}
	return nil
}

func (e *endpoint) PostReceive(batch []rdma.Receive) error {
	e.fake.mu.Lock()
	defer e.fake.mu.Unlock()
	if e.closed {
		return net.ErrClosed
	}
	for _, r := range batch {
		if err := e.table.Receive(r.Local, &e.caps); err != nil {
			return e.fake.blame(err)
		}
	}
	if e.noticed {
		return nil
	}
	if e.receivesOut+len(batch) > e.caps.ReceiveQueue {
		return rdma.ErrQueueFull
	}
	for _, r := range batch {
		e.receives.Push(r)
	}
	e.receivesOut += len(batch)
	e.link.schedule()
	return nil
}

func (e *endpoint) Poll(dst []rdma.Completion) (int, error) {
	e.fake.mu.Lock()
	defer e.fake.mu.Unlock()
	if e.closed {
		return 0, net.ErrClosed
	}
	if len(dst) == 0 {
		return 0, e.fake.blame(check.Invalid("Poll with no room for a completion"))
	}
	n := min(len(dst), e.ready.Len())
	if n == 0 && e.noticed {
		return 0, e.err
	}
	if n > 1 && e.link.oneIn(2) {
		n = 1 + e.link.rng.IntN(n)
	}
	for i := range n {
		c := e.ready.Pop()
		dst[i] = c.Completion
		if c.Received {
			e.receivesOut--
		}
		e.retire(c.retires)
	}
	// What this tick brings lands between the caller's Poll and its Wait.
	e.link.tick()
	return n, nil
}

// retire frees the slots and buffers of the work before number upTo.
func (e *endpoint) retire(upTo uint64) {
	for ; e.retired < upTo; e.retired++ {
		e.verify(e.sends.Pop())
	}
}

func (e *endpoint) Wait() {
	e.fake.mu.Lock()
	defer e.fake.mu.Unlock()
	if e.waiting {
		_ = e.fake.blame(errors.New("two goroutines were in Wait at once"))
	}
	e.waiting = true
	spurious := e.link.oneIn(16)
	for !spurious && !e.woken && !e.closed && !e.noticed && e.ready.Len() == 0 {
		e.changed.Wait()
	}
	e.waiting, e.woken = false, false
}

func (e *endpoint) Wake() {
	e.fake.mu.Lock()
	defer e.fake.mu.Unlock()
	e.woken = true
	e.changed.Broadcast()
}

func (e *endpoint) Shutdown(ctx context.Context) error {
	e.fake.mu.Lock()
	defer e.fake.mu.Unlock()
	if e.closed {
		return net.ErrClosed
	}
	e.draining = true
	err := await(ctx, e.changed, func() bool { return e.link.ended || e.drained() })
	if e.closed {
		return net.ErrClosed
	}
	if err == nil && !e.drained() {
		err = errEnded
	}
	e.disconnect()
	e.notice()
	return err
}

func (e *endpoint) drained() bool { return e.completed == e.posted() && e.wire.Len() == 0 }

// disconnect ends the connection from this side, losing what is in flight.
func (e *endpoint) disconnect() {
	seen := io.EOF
	if !e.drained() && e.link.oneIn(2) {
		seen = errPeerGone
	}
	if r := e.request; r != nil && r.acceptor == e {
		r.refuse(nil)
	}
	e.link.end(e, net.ErrClosed, seen)
}

func (e *endpoint) Close() error {
	e.fake.mu.Lock()
	defer e.fake.mu.Unlock()
	e.close()
	return nil
}

func (e *endpoint) close() {
	if e.closed {
		return
	}
	e.disconnect()
	e.closed = true
	for key := range e.regions {
		e.free(key)
	}
	e.table.Close()()
	e.leave()
	delete(e.fake.endpoints, e)
	e.changed.Broadcast()
}

// abort ends the connection over this side's misuse.
func (e *endpoint) abort(cause error) {
	e.link.end(e, check.Lost(e.fake.blame(cause)), errPeerGone)
}
