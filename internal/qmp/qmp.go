// Package qmp calls QEMU's monitor, and never waits for it without a bound.
package qmp

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/digitalocean/go-qemu/qmp"
)

// A Refusal is QEMU's own answer that it did not carry out a command. After any
// other error the command may have run, or may still.
type Refusal struct{ Command, Reason string }

func (r *Refusal) Error() string { return fmt.Sprintf("QEMU refused %s: %q", r.Command, r.Reason) }

// ErrGone means that QEMU closed the monitor.
var ErrGone = errors.New("QEMU has exited; its standard error says why")

// ErrOutOfStep means that the answer was not to this command. QEMU gives a new
// connection the answer that an earlier one did not wait for, and a burst of
// events can overwrite an answer.
var ErrOutOfStep = errors.New("QEMU's answer does not fit the command")

// A Monitor connects at the first call, and again after one that failed. Only one
// goroutine may use it at a time.
type Monitor struct {
	Timeout time.Duration // for each call

	path    string
	conn    *qmp.SocketMonitor
	gone    chan struct{}
	events  chan struct{}
	stopped atomic.Int64
	calls   uint64
}

// New returns a monitor for the Unix socket at path.
func New(path string, timeout time.Duration) *Monitor {
	return &Monitor{Timeout: timeout, path: path, events: make(chan struct{}, 1)}
}

// Events yields a value if QEMU has announced anything since it last did.
func (m *Monitor) Events() <-chan struct{} { return m.events }

// Gone is closed when the latest connection ends.
func (m *Monitor) Gone() <-chan struct{} { return m.gone }

// Stopped returns when QEMU last said that it stopped the guest, or the zero time.
func (m *Monitor) Stopped() time.Time {
	if micros := m.stopped.Load(); micros != 0 {
		return time.UnixMicro(micros)
	}
	return time.Time{}
}

// Close frees the socket for QEMU's next client.
func (m *Monitor) Close() {
	if m.conn != nil {
		_ = m.conn.Disconnect() // a call that timed out has closed it already
		<-m.gone
		m.conn = nil
	}
}

// Do runs a command that returns nothing.
func Do[A any](ctx context.Context, m *Monitor, command string, args A) error {
	_, err := Call[struct{}](ctx, m, command, args)
	return err
}

// None stands for no arguments.
type None struct{}

// Call runs a command and returns its result.
func Call[R, A any](ctx context.Context, m *Monitor, command string, args A) (R, error) {
	var reply struct {
		ID     string `json:"id"`
		Return R      `json:"return"`
	}
	if ctx.Err() != nil {
		return reply.Return, context.Cause(ctx)
	}
	m.calls++
	id := strconv.FormatUint(m.calls, 10)
	request, err := json.Marshal(struct {
		Execute   string `json:"execute"`
		Arguments A      `json:"arguments"`
		ID        string `json:"id"`
	}{command, args, id})
	if err != nil {
		return reply.Return, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, m.Timeout,
		fmt.Errorf("QEMU at %s did not answer within %v: it is frozen, or another client holds that monitor", m.path, m.Timeout))
	defer cancel()
	answer, err := m.run(ctx, command, request)
	if err == nil {
		if err = json.Unmarshal(answer, &reply); err != nil || reply.ID != id {
			m.Close()
			err = fmt.Errorf("%w %s: %.200q", ErrOutOfStep, command, answer)
		}
	}
	return reply.Return, err
}

func (m *Monitor) run(ctx context.Context, command string, request []byte) ([]byte, error) {
	if m.conn == nil {
		if err := m.connect(ctx); err != nil {
			return nil, err
		}
	}
	// The library has no deadlines, but closing its socket ends a call.
	conn := m.conn
	stop := context.AfterFunc(ctx, func() { _ = conn.Disconnect() })
	answer, err := exchange(conn, request)
	var (
		broken *net.OpError
		cutOff *json.SyntaxError
		odd    *json.UnmarshalTypeError
	)
	switch {
	case !stop():
		m.Close()
		return nil, context.Cause(ctx)
	case err == nil:
		return answer, nil
	case errors.Is(err, ErrOutOfStep), errors.As(err, &cutOff) && cutOff.Offset > 0:
		m.Close()
		return nil, fmt.Errorf("%w %s: it is garbled", ErrOutOfStep, command)
	case errors.As(err, &broken), errors.As(err, &cutOff):
		m.Close()
		return nil, ErrGone
	case errors.As(err, &odd), errors.Is(err, bufio.ErrTooLong):
		m.Close()
		return nil, fmt.Errorf("QEMU's answer to %s: %w", command, err)
	}
	return nil, &Refusal{command, err.Error()}
}

// exchange returns a copy of the answer. The library reads later events into the
// buffer that holds it, and encoding/json panics if its input changes.
func exchange(conn *qmp.SocketMonitor, request []byte) (answer []byte, err error) {
	defer func() {
		if recover() != nil {
			answer, err = nil, ErrOutOfStep
		}
	}()
	answer, err = conn.Run(request)
	return bytes.Clone(answer), err
}

func (m *Monitor) connect(ctx context.Context) error {
	conn, err := qmp.NewSocketMonitor("unix", m.path, m.Timeout)
	if err != nil {
		return fmt.Errorf("no QEMU monitor (start QEMU with -qmp unix:PATH,server=on,wait=off): %w", err)
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Disconnect() })
	err = conn.Connect()
	if !stop() {
		err = context.Cause(ctx)
	} else if err != nil {
		err = fmt.Errorf("%s does not speak QMP: %w", m.path, err)
	}
	var events <-chan qmp.Event
	if err == nil {
		events, err = conn.Events(ctx)
	}
	if err != nil {
		_ = conn.Disconnect()
		return err
	}
	m.conn, m.gone = conn, make(chan struct{})
	go m.watch(events, m.gone)
	return nil
}

func (m *Monitor) watch(events <-chan qmp.Event, gone chan<- struct{}) {
	defer close(gone)
	for event := range events {
		if event.Event == "STOP" {
			m.stopped.Store(event.Timestamp.Seconds*1e6 + event.Timestamp.Microseconds)
		}
		select {
		case m.events <- struct{}{}:
		default:
		}
	}
}
