package accept

import (
	"net"
	"sync"
	"time"

	"github.com/weft/weft/internal/container/ring"
)

// drainStall is how long a closed queue keeps connections that nobody accepts.
const drainStall = 5 * time.Second

// Close frees the port and blocked callers, and drops the waiting connections. If the
// port is shared, the kernel would have kept those for the other process, and their
// dials have succeeded. So Accept then returns them before it fails.
func (q *Queue[C]) Close() error {
	var again, drain bool
	q.update(func() {
		again = q.closed
		if !again {
			q.closed, drain = true, q.shared.Load()
			q.ended = !drain
		}
	})
	switch {
	case again:
		return q.wrap("close", net.ErrClosed)
	case drain:
		q.requests.Drain()
		go q.drain()
		return nil
	}
	return q.wrap("close", q.release())
}

func (q *Queue[C]) drain() {
	q.mu.Lock()
	for progress := true; progress && (q.waiting.Len() > 0 || !q.exhausted()); {
		progress = q.awaitChange(time.After(drainStall))
	}
	q.mu.Unlock()
	q.update(func() { q.ended = true })
	_ = q.release() // Close has returned
}

func (q *Queue[C]) release() error {
	q.stop()
	q.deadline.Close()
	err := q.requests.Close()
	q.mu.Lock()
	for q.working > 0 {
		q.awaitChange(nil)
	}
	q.mu.Unlock()
	q.dropWaiting()
	return err
}

// awaitChange lets go of the lock until the next change, or reports false at the timeout.
func (q *Queue[C]) awaitChange(timeout <-chan time.Time) bool {
	changed := q.nextChange()
	q.mu.Unlock()
	defer q.mu.Lock()
	select {
	case <-changed:
		return true
	case <-timeout:
		return false
	}
}

func (q *Queue[C]) dropWaiting() {
	q.mu.Lock()
	unaccepted := q.waiting
	q.waiting = ring.Queue[waiter[C]]{}
	q.mu.Unlock()
	var dropping sync.WaitGroup // each may linger
	for unaccepted.Len() > 0 {
		c := unaccepted.Pop().conn
		dropping.Go(func() { q.cfg.Drop(c) })
	}
	dropping.Wait()
}
