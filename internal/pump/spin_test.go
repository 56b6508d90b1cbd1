package pump

import (
	"runtime"
	"testing"
	"time"
)

func TestSpinningStopsWhileItDoesNotPay(t *testing.T) {
	var b backoff
	spins := func(waits int, pays bool) (n int) {
		for range waits {
			if b.allows() {
				b.record(pays)
				n++
			}
		}
		return n
	}
	if n := spins(10_000, false); n > 100 {
		t.Errorf("%d of 10000 hopeless waits spun", n)
	}
	if n := spins(1000, true); n < 1000-maxSkips {
		t.Errorf("only %d of 1000 short waits spun", n)
	}
	if spins(1, false); spins(1, true) != 1 {
		t.Error("one failure put an end to spinning")
	}
}

func TestSpinnersAreCappedAndLeaveTheNetworkATurn(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	var s sharing
	now := time.Hour
	for i := range 3 {
		if s.take(now) != (i < 2) {
			t.Fatal("the cap is not GOMAXPROCS")
		}
	}
	s.spinners.Add(-1)
	if now += networkInterval + time.Microsecond; s.take(now) || !s.take(now) {
		t.Fatal("the last processor was not given up exactly once")
	}
}

func TestNobodySpinsWhileOtherProgramsTakeTheCores(t *testing.T) {
	var s sharing
	now := time.Hour
	loseSlice := func() (pause time.Duration) {
		s.noteCrowded(now, now+lostSlice)
		for now += lostSlice; !s.take(now); now += time.Millisecond {
			pause += time.Millisecond
		}
		s.spinners.Add(-1)
		return pause
	}
	for range 10 {
		loseSlice()
	}
	if pause := loseSlice(); pause < maxCrowded {
		t.Errorf("on a crowded machine the pause is only %v", pause)
	}
	if now += time.Second; loseSlice() > 2*minCrowded {
		t.Error("one stray slice stops spinning for long")
	}
}
