package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/testutil/leak"
)

// A peer is a child process, as one of its sessions sees it.
type peer struct {
	*common
	watchdog *time.Timer // nil outside a session
}

// common is what all sessions of a process share.
type common struct {
	task
	log   *log.Logger
	noise []byte

	connector string // where the protocol's beside listens

	braced                    atomic.Bool // a fault is under way, so a session may fail
	sessions, broken, checked atomic.Uint64

	reporting sync.Mutex
}

// becomePeerIfAsked returns only if this process is not a peer.
func becomePeerIfAsked() {
	if len(os.Args) != 3 || os.Args[1] != peerArgument {
		return
	}
	p := &peer{common: new(common)}
	p.must(json.Unmarshal([]byte(os.Args[2]), &p.task))
	p.log, p.noise = newLogger(os.Stderr, string(p.Role)), makeNoise(p.Largest)
	protocol, _ := findProtocol(p.Protocol) // the supervisor has checked
	obey := p.startDialer
	if p.Role == listener {
		obey = p.startListener
	}
	p.takeOrders(obey(protocol))
	os.Exit(0)
}

func (p *peer) takeOrders(obey func(order)) {
	p.report()
	for in := bufio.NewScanner(os.Stdin); in.Scan(); p.report() {
		obey(order(in.Text()))
	}
}

func (p *peer) startListener(protocol protocol) func(order) {
	// The baseline is taken at another port, since the dialer may be knocking at this one.
	before := leak.AtRest()
	stop := p.start(protocol.listen, netip.AddrPortFrom(p.Local, 0))
	listening := leak.AtRest()
	stop()
	stop = p.start(protocol.listen, p.Server)
	return func(o order) {
		switch o {
		case orderAudit:
			p.audit(listening)
		case orderClose:
			stop()
			p.audit(before)
		}
	}
}

func (p *peer) start(s service, at netip.AddrPort) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	serve, err := s(ctx, p, at.String())
	p.must(err)
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := serve(); ctx.Err() == nil {
			p.fail("stopped serving: %v", err)
		}
	})
	return func() {
		defer p.watch("closing a listener").Stop()
		cancel()
		serving.Wait()
	}
}

func (p *peer) audit(baseline leak.Census) {
	if err := baseline.Await(p.Bound); err != nil {
		p.fail("leak: %v", err)
	}
}

func (p *peer) report() {
	p.reporting.Lock()
	defer p.reporting.Unlock()
	_ = json.NewEncoder(os.Stdout).Encode(report{Tally: tally{p.sessions.Swap(0), p.broken.Swap(0), p.checked.Swap(0)}})
}

// fail tells the supervisor of a broken promise, and waits to be killed. If it
// exited, the other peer might be first to complain.
func (p *peer) fail(format string, args ...any) {
	p.reporting.Lock() // for good
	failure := fmt.Sprintf(format, args...)
	newLogger(os.Stderr, string(p.Role)).Print(failure)
	_ = json.NewEncoder(os.Stdout).Encode(report{Failure: failure})
	for {
		time.Sleep(time.Hour)
	}
}

func (p *peer) must(err error) {
	if err != nil {
		p.fail("%v", err)
	}
}

// watch fails the peer unless the timer is stopped or reset within the bound.
func (p *peer) watch(what string) *time.Timer {
	return time.AfterFunc(p.Bound, func() { p.fail("hang: %s has neither ended nor got data for %v", what, p.Bound) })
}

// session runs one end of a connection. Its calls have no deadlines, so that it is
// the protocol that must end them.
func (p *peer) session(name string, run func(*peer) error) error {
	own := &peer{p.common, p.watch(name)}
	defer own.watchdog.Stop()
	err := run(own)
	if beyondFaults(err, p.Provider) {
		p.fail("%s: an error that no fault explains: %v", name, err)
	}
	if err != nil {
		p.log.Printf("%s: %v", name, err)
	}
	return err
}

// acceptAll returns a function that gives each connection a session, until ctx ends.
func acceptAll[C any](ctx context.Context, p *peer, ln io.Closer, accept func(context.Context) (C, error), handle func(*peer, C) error) func() error {
	return func() error {
		defer ln.Close()
		for {
			c, err := accept(ctx)
			if err != nil {
				return err
			}
			go p.session("a session", func(p *peer) error { return handle(p, c) }) //nolint:errcheck // The dialer judges errors.
		}
	}
}
