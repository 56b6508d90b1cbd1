package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"time"
)

// A scenario is one test. To add one, write its run function and list it in
// scenarios; the flags, the table and the JSON follow from there.
type scenario struct {
	name, title string
	metrics     []metric // the first is compared with the baseline, if it has a direction
	optional    bool     // run only when asked for
	fresh       bool     // run once, in new processes

	// run takes one sample, and returns a value for each metric.
	run func(context.Context, trial) ([]float64, error)
}

// A trial is what one sample has to work with.
type trial struct {
	*client // newly connected
	dial    dialFunc
	budget  time.Duration
}

var (
	latencies = []metric{
		{"p50_ns", "p50", formatTime, lowerIsBetter},
		{"p99_ns", "p99", formatTime, lowerIsBetter},
		cpuUsed,
	}
	throughput = []metric{{"bytes_per_second", "throughput", formatRate("B/s"), higherIsBetter}, cpuUsed}
	cpuUsed    = metric{"cpu_percent", "CPU", formatPercent, lowerIsBetter}
)

var scenarios = []scenario{
	{name: "rtt", title: "Round trip, 64 B", metrics: latencies, run: roundTrips(64, nil)},
	{
		name: "rtt-50us", title: "Round trip, 64 B, 50 µs apart", optional: true,
		metrics: latencies, run: roundTrips(64, func() { spin(50 * time.Microsecond) }),
	},
	{
		name: "rtt-1ms", title: "Round trip, 64 B, 1 ms apart",
		metrics: latencies, run: roundTrips(64, func() { time.Sleep(time.Millisecond) }),
	},
	{name: "stream", title: "Stream of 64 KiB writes", metrics: throughput, run: stream(64<<10, 64<<10)},
	{name: "stream-1m", title: "Stream of 1 MiB writes", optional: true, metrics: throughput, run: stream(1<<20, 1<<20)},
	{
		name: "rate", title: "Stream of 64 B writes", run: stream(64, 1),
		metrics: []metric{{"messages_per_second", "messages", formatRate("/s"), higherIsBetter}, cpuUsed},
	},
	{name: "place", title: "Direct placement of 1 MiB", metrics: placement, run: place},
	{
		name: "dial", title: "Dial, exchange 64 B, close", optional: true, run: dials,
		metrics: []metric{{"connections_per_second", "connections", formatRate("/s"), higherIsBetter}, cpuUsed},
	},
	{
		name: "idle", title: "1,000 idle connections", optional: true, fresh: true, run: idle,
		metrics: []metric{
			{"resident_kib_per_end", "per end", formatKiB, incomparable}, // the kernel's share is not seen
			{"threads_added", "new threads", formatCount, lowerIsBetter},
			cpuUsed,
		},
	},
}

// All stands for every test.
const All = "all"

// A Test describes a scenario to the user.
type Test struct {
	Name, Title string
	Default     bool
}

// Tests lists the tests in the order in which they run.
func Tests() []Test {
	var tests []Test
	for _, s := range scenarios {
		tests = append(tests, Test{s.name, s.title, !s.optional})
	}
	return tests
}

// chooseScenarios returns the named scenarios, or the default ones for no names.
func chooseScenarios(names []string) ([]scenario, error) {
	var chosen []scenario
	var known []string
	for _, s := range scenarios {
		known = append(known, s.name)
		if len(names) == 0 && !s.optional || slices.Contains(names, s.name) || slices.Contains(names, All) {
			chosen = append(chosen, s)
		}
	}
	for _, name := range names {
		if name != All && !slices.Contains(known, name) {
			return nil, fmt.Errorf("unknown test %q: choose from %s, %s", name, strings.Join(known, ", "), All)
		}
	}
	return chosen, nil
}

// stallTimeout is how far a sample may overrun before it counts as stuck.
const stallTimeout = 20 * time.Second

// sample runs the scenario once, on a connection of its own.
func (s scenario) sample(ctx context.Context, dial dialFunc, budget time.Duration) ([]float64, error) {
	limit := budget + stallTimeout
	if s.fresh {
		limit = requestTimeout
	}
	ctx, cancel := context.WithTimeoutCause(ctx, limit, errStalled)
	defer cancel()
	c, err := connect(ctx, dial)
	if err != nil {
		return nil, cause(ctx, err)
	}
	defer c.close()
	values, err := s.run(ctx, trial{c, dial, budget})
	return values, cause(ctx, err)
}

// maxTrips bounds the round trips of one sample.
const maxTrips = 1 << 20

// spareTimes keeps one sample's garbage from starting a collection in the next.
var spareTimes = sync.Pool{New: func() any { return new([maxTrips]time.Duration) }}

// roundTrips times each message and its echo, calling pause, if any, before it.
func roundTrips(size int, pause func()) func(context.Context, trial) ([]float64, error) {
	return func(_ context.Context, t trial) ([]float64, error) {
		reply := make([]byte, size)
		room, _ := spareTimes.Get().(*[maxTrips]time.Duration)
		defer spareTimes.Put(room)
		clear(room[:]) // so that recording takes no page faults
		times := room[:0]
		epoch := time.Now()
		batch := func(count int) error {
			// The first trip shares the path with the request, and is not timed.
			if err := t.send(request{opEcho, size, count + 1}); err != nil {
				return err
			}
			if err := t.trip(reply); err != nil {
				return err
			}
			// Without pauses, one look at the clock ends a trip and starts the next.
			began := time.Since(epoch)
			for range count {
				if pause != nil {
					pause()
					began = time.Since(epoch)
				}
				if err := t.trip(reply); err != nil {
					return err
				}
				now := time.Since(epoch)
				times = append(times, now-began)
				began = now
			}
			return nil
		}
		s, err := t.sample(t.budget, maxTrips, batch, func() { times = times[:0] })
		if err != nil {
			return nil, err
		}
		slices.Sort(times)
		return []float64{float64(percentile(times, 50)), float64(percentile(times, 99)), s.cpu}, nil
	}
}

// percentile returns the least of sorted that p percent of it do not exceed.
func percentile(sorted []time.Duration, p int) time.Duration {
	return sorted[(len(sorted)*p+99)/100-1]
}

// spin stands in for a sleep too short for the runtime's timers, which round up
// to a millisecond in an idle process.
func spin(d time.Duration) {
	for start := time.Now(); time.Since(start) < d; { //nolint:revive // the wait is the work
	}
}

// stream writes messages one way. Each counts as worth in the rate.
func stream(size int, worth float64) func(context.Context, trial) ([]float64, error) {
	return func(_ context.Context, t trial) ([]float64, error) {
		s, err := t.sample(t.budget, math.MaxInt, func(count int) error {
			err := t.send(request{opSink, size, count})
			for ; count > 0 && err == nil; count-- {
				_, err = t.conn.Write(t.sunk.next(size))
			}
			return err
		}, nil)
		return []float64{s.perSecond() * worth, s.cpu}, err
	}
}

// maxDials bounds the connections of one sample, since each leaves a TCP port
// unusable for a while.
const maxDials = 1000

func dials(ctx context.Context, t trial) ([]float64, error) {
	s, err := t.sample(t.budget, maxDials, func(count int) error {
		for range count {
			c, err := connect(ctx, t.dial)
			if err != nil {
				return err
			}
			err = c.exchange()
			c.close()
			if err != nil {
				return err
			}
		}
		return nil
	}, nil)
	return []float64{s.perSecond(), s.cpu}, err
}

const (
	idleConnections = 1000
	maxIdleTime     = 30 * time.Second
)

// idle reports the memory of the end that needs more, and the threads and CPU
// of both. Each of the server's ends has a goroutine blocked in Read.
func idle(ctx context.Context, t trial) ([]float64, error) {
	farBefore, err := t.ask(request{op: opCensus})
	if err != nil {
		return nil, err
	}
	nearBefore := census()
	if nearBefore.resident == 0 || farBefore.resident == 0 {
		return nil, errors.New("this test needs Linux at both ends")
	}
	for i := range idleConnections {
		c, err := connect(ctx, t.dial)
		if err == nil {
			defer c.close()
			err = c.exchange()
		}
		if err != nil {
			return nil, fmt.Errorf("connection %d: %w", i+1, err)
		}
	}

	rest := func(d time.Duration) {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
	window := min(t.budget, maxIdleTime)
	rest(min(2*window, 2*time.Second)) // connections tidy up once when they fall quiet
	s, err := t.measure(func() (int, error) { rest(window); return 0, nil })
	if err != nil {
		return nil, err
	}
	far, err := t.ask(request{op: opCensus})
	near := census()
	resident := max(near.resident-nearBefore.resident, far.resident-farBefore.resident)
	threads := near.threads - nearBefore.threads + far.threads - farBefore.threads
	return []float64{float64(resident) / idleConnections, float64(threads), s.cpu}, err
}
