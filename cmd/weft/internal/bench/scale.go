package bench

import (
	"context"
	"errors"
	"time"

	"github.com/weft/weft/internal/wait/chans"
)

const (
	maxIdleConnections = 10_000
	maxIdleTime        = 30 * time.Second
)

var idleMetrics = []metric{
	{"resident_kib_per_end", "per end", formatKiB, incomparable}, // the kernel's share is not seen
	{"dial_ns", "dial", formatTime, lowerIsBetter},
	{"exchange_ns", "exchange", formatTime, lowerIsBetter},
	{"threads_added", "new threads", formatCount, lowerIsBetter},
	cpuUsed,
}

// A tally is the usage of both processes.
type tally struct{ near, far usage }

func (t trial) tally(question op) (tally, error) {
	far, err := t.ask(request{op: question})
	near := census(question == opCensus)
	if err == nil && (near.resident == 0 || far.resident == 0) {
		err = errors.New("this test needs Linux at both ends")
	}
	return tally{near, far.usage}, err
}

// residentSince returns the KiB that the end which grew more has grown by.
func (t tally) residentSince(before tally) float64 {
	return float64(max(t.near.resident-before.near.resident, t.far.resident-before.far.resident))
}

// idle holds n connections. It reports the memory of the end that needs more, the
// time to make each, the time for an exchange on each in turn once they have rested,
// and the threads and resting CPU of both ends. Each of the server's ends has a
// goroutine blocked in Read.
func idle(n int) runFunc {
	return func(ctx context.Context, t trial) ([]float64, error) {
		before, err := t.tally(opCensus)
		if err != nil {
			return nil, err
		}
		start := time.Now()
		clients, err := connectMany(ctx, t.dial, n)
		dialing := time.Since(start)
		defer closeAll(clients)
		if err != nil {
			return nil, err
		}

		window := min(t.budget, maxIdleTime)
		chans.Sleep(ctx, min(2*window, 2*time.Second)) // connections tidy up once when they fall quiet
		resting, err := t.measure(func() (int, error) { chans.Sleep(ctx, window); return 0, nil })
		if err != nil {
			return nil, err
		}
		after, err := t.tally(opCensus)
		start = time.Now()
		for i := 0; i < n && err == nil; i++ {
			err = clients[i].exchange()
		}
		each := func(total float64) float64 { return total / float64(n) }
		return []float64{
			each(after.residentSince(before)), each(float64(dialing)), each(float64(time.Since(start))),
			float64(after.near.threads - before.near.threads + after.far.threads - before.far.threads), resting.cpu,
		}, err
	}
}

const (
	burstConnections = 200
	burstRest        = 4 * time.Second
)

// burst has connections carry 16 MiB each, one after another, and then rest. It
// forces no garbage collection, as a program would not.
func burst(ctx context.Context, t trial) ([]float64, error) {
	before, err := t.tally(opGlance)
	if err != nil {
		return nil, err
	}
	clients, err := connectMany(ctx, t.dial, burstConnections)
	defer closeAll(clients)
	peak := 0.0
	for i := 0; i < len(clients) && err == nil; i++ {
		if err = clients[i].pour(64<<10, 256); err == nil {
			_, err = clients[i].ask(request{op: opReport})
		}
		if err == nil {
			var now tally
			now, err = t.tally(opGlance)
			peak = max(peak, now.residentSince(before))
		}
	}
	if err != nil {
		return nil, err
	}
	chans.Sleep(ctx, burstRest)
	after, err := t.tally(opGlance)
	return []float64{peak / burstConnections, after.residentSince(before) / burstConnections}, err
}
