package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"syscall"
	"time"

	"github.com/weft/weft/internal/testutil/testnet"
	"github.com/weft/weft/internal/wait/chans"
)

type faultKind string

const (
	kill      faultKind = "kill"      // SIGKILL, and a new process after the length
	hiccup    faultKind = "hiccup"    // a freeze so short that no session may fail
	freeze    faultKind = "freeze"    // SIGSTOP, and SIGCONT after the length
	loss      faultKind = "loss"      // of some packets, with delay
	partition faultKind = "partition" // loss of all
	vanish    faultKind = "vanish"    // a kill during a partition, as when a host loses power
)

var perfect, cut = testnet.Conditions{}, testnet.Conditions{Loss: 1}

type fault struct {
	kind          faultKind
	victim        role
	after, length time.Duration
	link          testnet.Conditions
}

func (f fault) String() string {
	if f.victim == "" {
		return fmt.Sprintf("%s for %v: %+v", f.kind, f.length, f.link)
	}
	return fmt.Sprintf("%s of the %s for %v", f.kind, f.victim, f.length)
}

// deal returns a round of faults in random order. The long ones outlast the
// time-outs of handshakes, of Close and of a short keepalive.
func deal(random *rand.Rand, link, long bool) (faults []fault) {
	between := func(from, to int) time.Duration { return time.Duration(from+random.IntN(to-from)) * time.Millisecond }
	add := func(kind faultKind, victim role, length time.Duration, link testnet.Conditions) {
		faults = append(faults, fault{kind, victim, between(0, 400), length, link})
	}
	for _, victim := range []role{listener, dialer} {
		add(kill, victim, between(0, 200), perfect)
		add(hiccup, victim, between(10, 500), perfect)
	}
	if link {
		add(loss, "", between(500, 1500), testnet.Conditions{Delay: between(0, 5), Loss: float64(1+random.IntN(10)) / 100})
		add(partition, "", between(100, 1000), cut)
	}
	if long {
		anyone := func() role { return []role{listener, dialer}[random.IntN(2)] }
		add(freeze, anyone(), between(2000, 13000), perfect)
		if link {
			add(partition, "", between(2000, 13000), cut)
			add(vanish, anyone(), between(500, 3000), cut)
		}
	}
	random.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
	return faults
}

// suffer brings f about, ends it, and waits for the peers to get over it.
func (t *trial) suffer(ctx context.Context, f fault) {
	chans.Sleep(ctx, f.after)
	if f.kind != hiccup {
		t.ask(ctx, orderBrace, listener, dialer)
		if f.victim != dialer || f.link != perfect {
			t.ask(ctx, orderBrace, bystander)
		}
	}
	if ctx.Err() != nil {
		return
	}
	t.log.Print(f)
	if f.link != perfect {
		t.network.Set(f.link)
		t.linkFaults++
	}
	switch victim := t.peers[f.victim]; f.kind {
	case kill, vanish:
		victim.kill()
		t.kills++
		chans.Sleep(ctx, f.length)
		t.spawn(ctx, f.victim)
		t.ask(ctx, orderBrace, f.victim)
	case hiccup, freeze:
		victim.signal(syscall.SIGSTOP)
		t.freezes++
		chans.Sleep(ctx, f.length)
		if f.kind == freeze && f.victim == dialer {
			t.ask(ctx, orderRecover, bystander)
		}
		victim.signal(syscall.SIGCONT)
	default:
		chans.Sleep(ctx, f.length)
	}
	if f.link != perfect {
		t.network.Set(perfect)
	}
	t.log.Print("the fault is over")
	t.ask(ctx, orderRecover, dialer, bystander)
	if f.kind == kill || f.kind == vanish || f.length > 2*time.Second {
		t.audit(ctx) // before the survivor is killed in turn, and takes the evidence with it
		t.ask(ctx, orderRecover, dialer, bystander)
	}
}
