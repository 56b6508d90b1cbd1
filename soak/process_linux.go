package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"sync/atomic"
	"syscall"
	"time"
)

// A process is a peer as the supervisor sees it.
type process struct {
	cmd     *exec.Cmd
	orders  io.Writer
	reports chan report
	ending  atomic.Bool
	gone    chan struct{}
}

// spawn starts a peer and waits until it is ready. Like ask, it does nothing once
// the trial has failed, and fails the trial if it cannot.
func (t *trial) spawn(ctx context.Context, r role) {
	if ctx.Err() != nil {
		return
	}
	p, err := t.start(r)
	if err != nil {
		t.fail(fmt.Errorf("starting the %s: %w", r, err))
		return
	}
	t.peers[r] = p
	t.await(ctx, r, "start")
}

func (t *trial) start(r role) (*process, error) {
	host, local := t.host(r)
	_, server := t.host(listener)
	task, err := json.Marshal(task{
		Role: r, Protocol: t.protocol, Provider: t.path.provider, Local: local,
		Server: netip.AddrPortFrom(server, t.port), Seed: t.random.Uint64(), Bound: t.bound, Largest: t.largest,
	})
	if err != nil {
		return nil, err
	}
	cmd := exec.Command("/proc/self/exe", peerArgument, string(task))
	cmd.Env = append(os.Environ(), "TMPDIR="+t.scratch, "GORACE=halt_on_error=1 atexit_sleep_ms=0")
	cmd.Stderr = t.logFile
	// Its own group keeps Ctrl-C away from it.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	orders, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	if err = errors.Join(inErr, outErr); err != nil {
		return nil, err
	}
	if host == nil {
		err = cmd.Start()
	} else {
		err = host.Start(cmd)
	}
	if err != nil {
		return nil, err
	}
	p := &process{cmd: cmd, orders: orders, reports: make(chan report, 1), gone: make(chan struct{})}
	go p.watch(out, func(err error) { t.fail(fmt.Errorf("the %s: %w", r, err)) })
	return p, nil
}

// watch passes reports on until the process has exited.
func (p *process) watch(out io.Reader, fail func(error)) {
	defer close(p.gone)
	for in := json.NewDecoder(out); ; {
		var r report
		if in.Decode(&r) != nil {
			break
		}
		if r.Failure != "" {
			fail(errors.New(r.Failure))
		} else {
			p.reports <- r // there is room, as orders are given one at a time
		}
	}
	if exit := p.cmd.Wait(); !p.ending.Load() || p.cmd.ProcessState.Exited() {
		fail(fmt.Errorf("crashed: %w", exit))
	}
}

// ask gives the peers an order, and waits for them to carry it out.
func (t *trial) ask(ctx context.Context, o order, roles ...role) {
	if ctx.Err() != nil {
		return
	}
	for _, r := range roles {
		fmt.Fprintln(t.peers[r].orders, o) // if it has died, watch says why
	}
	for _, r := range roles {
		t.await(ctx, r, o)
	}
}

func (t *trial) await(ctx context.Context, r role, o order) {
	// A peer keeps to the bound itself. This is for one that is wedged, or crawls.
	limit := 5 * max(t.bound, defaultBound)
	select {
	case answer := <-t.peers[r].reports:
		t.total.add(answer.Tally)
	case <-time.After(limit):
		t.fail(fmt.Errorf("hang: the %s did not %s within %v", r, o, limit))
	case <-ctx.Done():
	}
}

func (p *process) signal(s syscall.Signal) { _ = p.cmd.Process.Signal(s) } // if it has died, watch says why

func (p *process) kill() {
	p.ending.Store(true)
	p.signal(syscall.SIGKILL)
	<-p.gone
}

// autopsy writes the peers' goroutines to the log, which ends them. All are stopped
// first, so that none sees another end.
func (t *trial) autopsy() {
	for _, p := range t.peers {
		p.ending.Store(true)
		p.signal(syscall.SIGSTOP)
	}
	if t.network != nil { // on a device, the table would be the whole machine's
		for r, p := range t.peers {
			table, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/tcp", p.cmd.Process.Pid)) // it may have crashed
			t.log.Printf("TCP where the %s is:\n%s", r, table)
		}
		t.network.Set(cut)
	}
	for r, p := range t.peers {
		t.log.Printf("the goroutines of the %s:", r)
		p.signal(syscall.SIGQUIT)
		p.signal(syscall.SIGCONT)
		select {
		case <-p.gone:
		case <-time.After(5 * time.Second):
		}
	}
}
