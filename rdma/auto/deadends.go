package auto

import (
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/weft/weft/rdma"
)

const (
	slowFailure = time.Second // quicker failures are cheap enough to repeat
	retryAfter  = time.Minute
	maxDeadEnds = 4096
)

type path struct {
	provider string
	from     netip.Addr
	to       rdma.Addr
}

type deadEnd struct {
	err   error
	until time.Time
}

// A memory remembers the paths that were slow to fail.
type memory struct {
	mu    sync.Mutex
	paths map[path]deadEnd
}

// deadEnds is shared by the process, as a route cache is, because most programs
// make a new Dialer for each call.
var deadEnds memory

// recall returns why p should not be tried now, or nil.
func (m *memory) recall(p path, now time.Time) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	end, ok := m.paths[p]
	if !ok {
		return nil
	}
	if now.Before(end.until) {
		return fmt.Errorf("not tried, as it was lately slow to fail: %w", end.err)
	}
	// This caller tries again, and the others keep away until it knows.
	m.paths[p] = deadEnd{err: end.err, until: now.Add(attemptTimeout)}
	return nil
}

// record notes the outcome of an attempt.
func (m *memory) record(p path, err error, start, now time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err == nil || now.Sub(start) < slowFailure {
		delete(m.paths, p)
		return
	}
	if m.paths == nil {
		m.paths = make(map[path]deadEnd)
	}
	for victim := range m.paths { // a random one, which is good enough for a cache
		if len(m.paths) < maxDeadEnds {
			break
		}
		delete(m.paths, victim)
	}
	m.paths[p] = deadEnd{err: err, until: now.Add(retryAfter)}
}
