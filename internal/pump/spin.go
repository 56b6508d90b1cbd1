package pump

import (
	"runtime"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// DefaultSpin covers the time that a sleeping peer takes to wake and answer.
	DefaultSpin = 80 * time.Microsecond

	// Where polls are slow so are wake-ups, as on an emulated machine. So the
	// default spin also lasts for patientPolls, but never beyond maxDefaultSpin.
	patientPolls   = 192
	maxDefaultSpin = 2 * time.Millisecond

	// pollsPerLook spreads the cost of reading the clock.
	pollsPerLook = 4

	// A spinner offers its processor to others after firstCourtesy, and then
	// after each courtesyInterval, if it has polled courtesyPolls times since.
	courtesyPolls    = 12
	firstCourtesy    = 2 * time.Microsecond
	courtesyInterval = 5 * time.Microsecond

	// The runtime looks at the network only when a processor is idle. While
	// spinners hold them all, one parks this often.
	networkInterval = time.Millisecond

	maxSkips = 127

	// A yield that takes this long gave a whole time slice to another program. A
	// sleeper would have been woken at once, so nobody spins for a while: the longer,
	// the more often it happens. On a slow machine the kernel's own work takes that
	// long, so the yield must also outlast lostPolls.
	lostSlice              = 500 * time.Microsecond
	lostPolls              = 512
	minCrowded, maxCrowded = time.Millisecond, 256 * time.Millisecond
)

var epoch = time.Now()

// Now returns monotonic time, for half the cost of time.Now.
func Now() time.Duration { return time.Since(epoch) }

// A backoff learns whether spinning pays: each spin in a row that fails doubles
// the number of waits that do without.
type backoff struct{ skips, penalty uint8 }

func (b *backoff) allows() bool {
	if b.skips == 0 {
		return true
	}
	b.skips--
	return false
}

func (b *backoff) record(paid bool) {
	if paid {
		b.penalty /= 2
		return
	}
	b.skips = b.penalty
	b.penalty = min(2*b.penalty+1, maxSkips)
}

// spinFor polls until w is ready, and reports false if it gave up first.
func (p *Pump) spinFor(w *Waiter) bool {
	if p.spin <= 0 || !w.backoff.allows() {
		return false
	}
	start := Now()
	if !processors.take(start) {
		return false
	}
	ready := p.spinUntil(w, start)
	processors.spinners.Add(-1)
	w.backoff.record(ready)
	return ready
}

func (p *Pump) spinUntil(w *Waiter, start time.Duration) bool {
	courtesy, offeredAt, resumed := start+firstCourtesy, 0, start
	for polls := pollsPerLook; ; polls += pollsPerLook {
		for range pollsPerLook {
			p.handler.Settle()
			p.breathe()
			if p.Poll(); w.due() {
				return true
			}
		}
		now := Now()
		if spun := now - start; spun > p.spin && (p.spin != DefaultSpin || polls >= patientPolls || spun > maxDefaultSpin) {
			return false
		}
		if now > courtesy && polls-offeredAt >= courtesyPolls {
			p.Unlock()
			crowded := processors.offer(now, (now-resumed)/time.Duration(polls-offeredAt))
			if p.Lock(); crowded {
				return false
			}
			resumed = Now()
			courtesy, offeredAt = resumed+courtesyInterval, polls
		}
	}
}

// processors is what the spinners of the whole process share.
var processors = sharing{runnable: [1]metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}}}

type sharing struct {
	spinners atomic.Int32
	limit    atomic.Int32 // GOMAXPROCS, as of lastTurn
	lastTurn atomic.Int64

	crowdedUntil, crowdedFor atomic.Int64

	mu       sync.Mutex
	runnable [1]metrics.Sample
}

// take reports whether one more goroutine may spin, and if so counts it.
func (s *sharing) take(now time.Duration) bool {
	if int64(now) < s.crowdedUntil.Load() {
		return false
	}
	limit := s.limit.Load()
	if last := s.lastTurn.Load(); (limit == 0 || now-time.Duration(last) > networkInterval) &&
		s.lastTurn.CompareAndSwap(last, int64(now)) {
		limit = int32(runtime.GOMAXPROCS(0))
		s.limit.Store(limit)
		if now-time.Duration(last) < networkInterval+DefaultSpin { // else nobody has spun lately
			limit--
		}
	}
	if s.spinners.Add(1) > limit {
		s.spinners.Add(-1)
		return false
	}
	return true
}

// offer lets others run: what we wait for may well be their work. It asks before
// calling Gosched, which would otherwise wake an idle thread to no purpose. It reports
// whether other programs are competing for the core.
func (s *sharing) offer(now, pollTime time.Duration) (crowded bool) {
	wanted := false
	if s.mu.TryLock() {
		metrics.Read(s.runnable[:])
		value := s.runnable[0].Value
		wanted = value.Kind() != metrics.KindUint64 || value.Uint64() > 0
		s.mu.Unlock()
	}
	if wanted {
		runtime.Gosched()
		return false
	}
	yieldThread()
	after := Now()
	if crowded = after-now > max(lostSlice, lostPolls*pollTime); crowded {
		s.noteCrowded(now, after)
	}
	return crowded
}

// noteCrowded records a slice that was lost between from and to.
func (s *sharing) noteCrowded(from, to time.Duration) {
	pause := minCrowded
	if last := time.Duration(s.crowdedFor.Load()); from-time.Duration(s.crowdedUntil.Load()) < 4*lostSlice+last/4 {
		pause = min(max(4*last, minCrowded), maxCrowded)
	}
	s.crowdedFor.Store(int64(pause))
	s.crowdedUntil.Store(int64(to + pause))
}
