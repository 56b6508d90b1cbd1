//go:build linux && (amd64 || arm64) && !noverbs

package verbs

import (
	"context"
	"os"
	"sync"
	"sync/atomic"

	"github.com/weft/weft/internal/container/ring"
	"github.com/weft/weft/internal/wait/chans"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/verbs/internal/ibv"
)

// The bounds on the endpoints that share one queue, and with it one lock.
const minSharing, maxSharing = 4, 64

// A sharedQueue is a completion queue of several endpoints. Whoever polls it sorts the
// completions into their inboxes. One goroutine does so at each event.
type sharedQueue struct {
	entries int
	members int // guarded by the group's lock, like free
	free    int // entries that no member may need

	mu sync.Mutex // taken after an endpoint's locks
	channelQueue
	receives *sharedReceives // nil if the members have their own
	byNumber map[uint32]*share
	sleepers int
	err      error
}

// openSharedQueue makes a queue for so many endpoints like e, or returns nil.
func openSharedQueue(g *group, e *endpoint, members int) *sharedQueue {
	q := &sharedQueue{byNumber: make(map[uint32]*share)}
	// Where a message that finds no buffer ends the connection, each needs all of its own.
	if size := g.wishes.ReceiveSize; size > 0 && e.domain.shared && e.caps.WaitsForReceive {
		q.receives = openSharedReceives(e.domain, max(buffersForEach*members, 2*e.caps.ReceiveQueue), size)
	}
	q.entries = q.receives.len() + members*q.need(e)
	q.entries = min(q.entries, int(e.device.limits.MaxCQE))
	q.free = q.entries - q.receives.len()
	if q.free < q.need(e) || q.open(e.device, q.entries) != nil {
		q.close()
		return nil
	}
	q.armIfNeeded()
	raw, _ := q.file.SyscallConn()             // pollable has done this before
	go func() { _ = raw.Read(q.serveEvent) }() // until close
	return q
}

// need returns how many completions e can have in the queue at once, as after a flush.
func (q *sharedQueue) need(e *endpoint) int {
	if q.receives != nil {
		return e.sendEntries()
	}
	return e.sendEntries() + e.caps.ReceiveQueue
}

// admit returns nil if there is no room for e.
func (q *sharedQueue) admit(e *endpoint) *share {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.err != nil || q.members == maxSharing || q.need(e) > q.free || q.receives != nil && !q.receives.ledger.hasRoom(q.members+1) {
		return nil
	}
	q.members++
	q.free -= q.need(e)
	if q.receives != nil {
		e.caps.SharedReceive, e.caps.WaitsForReceive = q.receives.size, false
	}
	return &share{queue: q, endpoint: e, bell: make(chan struct{}, 1), secondBell: make(chan struct{}, 1)}
}

// dismiss returns how many members are left.
func (q *sharedQueue) dismiss(s *share) int {
	q.members--
	q.free += q.need(s.endpoint)
	return q.members
}

func (q *sharedQueue) close() {
	_ = q.file.Close() // first, as it waits for serveEvent, though not in a way that the race detector sees
	q.mu.Lock()
	defer q.mu.Unlock()
	q.channelQueue.close()
	q.receives.close()
}

func (q *sharedQueue) serveEvent(uintptr) (done bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.armed && q.poller.TakeEvent(q.cq) {
		q.armed = false
		q.armIfNeeded()
	}
	return false
}

// armIfNeeded sees to it that no completion goes unnoticed while a member sleeps, or while
// senders may be waiting for shared buffers to be posted again.
func (q *sharedQueue) armIfNeeded() {
	if !q.armed && (q.sleepers > 0 || q.receives != nil) {
		q.fail(q.arm())
		q.sort(nil)
	}
}

// sort empties the queue, or stops early if until has a completion. It polls no more than the
// queue holds, so that a flood cannot keep the lock. It reports whether it stopped early.
func (q *sharedQueue) sort(until *share) (more bool) {
	for left := q.entries; left >= 0 && q.err == nil; left -= ibv.PollBatch {
		batch, err := q.poller.Poll(q.cq)
		q.fail(os.NewSyscallError("ibv_poll_cq", err))
		for i := range batch {
			q.deliver(batch[i])
		}
		if q.receives != nil {
			q.fail(q.receives.repost())
		}
		if len(batch) < ibv.PollBatch {
			break
		}
		if until != nil && until.inbox.Len() > 0 {
			return true
		}
	}
	return false
}

func (q *sharedQueue) deliver(wc ibv.WC) {
	s := q.byNumber[wc.QP]
	if q.receives != nil && wc.ID&sharedFlag != 0 {
		message := q.receives.take(&wc)
		if s == nil || !s.receive(&wc, message) {
			return
		}
	}
	if s != nil {
		s.inbox.Push(wc)
		s.wakeAll()
	}
}

func (q *sharedQueue) fail(err error) {
	if err == nil || q.err != nil {
		return
	}
	q.err = err
	for _, s := range q.byNumber {
		s.wakeAll()
	}
}

// A share is the source of an endpoint in a sharedQueue. Its waiters park on Go channels.
type share struct {
	queue    *sharedQueue
	endpoint *endpoint

	bell, secondBell chan struct{} // rung for each completion, for wait and for parkUntil
	woken            atomic.Bool
	batch            []ibv.WC // what take returns; guarded by the endpoint's poll lock

	// Guarded by the queue's lock.
	number   uint32
	inbox    ring.Queue[ibv.WC]
	receives ring.Queue[rdma.Receive] // if the queue has shared ones
	failed   bool                     // a receive has, so later messages are dropped
}

func (s *share) queues() (*ibv.CQ, *ibv.SRQ) {
	if r := s.queue.receives; r != nil {
		return s.queue.cq, r.srq
	}
	return s.queue.cq, nil
}

// attach first sorts what is in the queue, since an earlier queue pair may have had the number.
func (s *share) attach(qp *ibv.QP) {
	q := s.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	q.sort(nil)
	s.number = qp.Number
	q.byNumber[s.number] = s
}

func (s *share) detach() {
	q := s.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.byNumber[s.number] == s {
		delete(q.byNumber, s.number)
	}
	s.receives = ring.Queue[rdma.Receive]{}
	if q.receives != nil {
		q.receives.ledger.memberLeft()
	}
}

func (s *share) take() (batch []ibv.WC, more bool, err error) {
	q := s.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	more = s.inbox.Len() > 0 || q.sort(s)
	for s.batch = s.batch[:0]; s.inbox.Len() > 0; {
		s.batch = append(s.batch, s.inbox.Pop())
	}
	return s.batch, more, q.err
}

func (s *share) wait() {
	e := s.endpoint
	e.poll.Lock()
	defer e.poll.Unlock()
	s.sleep(s.bell, nil, func() bool { return s.woken.Swap(false) || e.canPoll() })
}

func (s *share) parkUntil(ctx context.Context, done func() bool) error {
	s.sleep(s.secondBell, ctx.Done(), func() bool { return done() || ctx.Err() != nil })
	return nil
}

// sleep lets go of the endpoint's poll lock while it waits.
func (s *share) sleep(bell, cancel <-chan struct{}, done func() bool) {
	e := s.endpoint
	for e.poll.end == nil {
		s.countSleeper(1)
		e.collectAll()
		finished := done()
		if !finished {
			e.poll.Unlock()
			select {
			case <-bell:
			case <-cancel:
			}
			e.poll.Lock()
		}
		s.countSleeper(-1)
		if finished {
			return
		}
	}
}

func (s *share) countSleeper(n int) {
	q := s.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	q.sleepers += n
	q.armIfNeeded()
}

func (s *share) wake() {
	s.woken.Store(true)
	chans.Signal(s.bell)
}

func (s *share) wakeAll() {
	chans.Signal(s.bell)
	chans.Signal(s.secondBell)
}

func (s *share) close() { s.endpoint.group.releaseShare(s) }
