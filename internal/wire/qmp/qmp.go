// Package qmp calls QEMU's monitor, and never waits for it without a bound.
package qmp

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/weft/weft/internal/wait/chans"
)

// A Refusal is QEMU's own answer that it did not carry out a command. After any
// other error the command may have run, or may still.
type Refusal struct{ Command, Reason, Class string }

func (r *Refusal) Error() string { return fmt.Sprintf("QEMU refused %s: %q", r.Command, r.Reason) }

// Refused reports whether err is a Refusal.
func Refused(err error) bool {
	var refusal *Refusal
	return errors.As(err, &refusal)
}

// Lacked reports whether err is the Refusal of a command that this QEMU does not have.
func Lacked(err error) bool {
	var refusal *Refusal
	return errors.As(err, &refusal) && refusal.Class == "CommandNotFound"
}

// ErrGone means that QEMU closed the monitor.
var ErrGone = errors.New("QEMU has exited; its standard error says why")

// A Monitor connects at the first call, and again if the connection has ended. A
// call that is given up keeps the connection, so that no event is missed and later
// commands run after it. Only one goroutine may use a Monitor at a time.
type Monitor struct {
	Timeout time.Duration // for each call

	// OnEvent, if set before the first call, hears each event on another goroutine,
	// before any answer that QEMU sent after it is returned.
	OnEvent func(Event)

	path    string
	session *session
	news    chan struct{}
}

// New returns a monitor for the Unix socket at path.
func New(path string, timeout time.Duration) *Monitor {
	return &Monitor{Timeout: timeout, path: path, news: make(chan struct{}, 1)}
}

// News yields a value if QEMU has announced anything since it last did.
func (m *Monitor) News() <-chan struct{} { return m.news }

// Gone is closed when the present connection ends. It needs a call that succeeded.
func (m *Monitor) Gone() <-chan struct{} { return m.session.ended }

// Close frees the socket for QEMU's next client.
func (m *Monitor) Close() {
	if m.session != nil {
		m.session.close()
		m.session = nil
	}
}

// None stands for no arguments.
type None struct{}

// Do runs a command that returns nothing.
func Do[A any](ctx context.Context, m *Monitor, command string, args A) error {
	_, err := Call[struct{}](ctx, m, command, args)
	return err
}

// Call runs a command and returns its result. If QEMU takes too long, the error
// matches os.ErrDeadlineExceeded.
func Call[R, A any](ctx context.Context, m *Monitor, command string, args A) (R, error) {
	return invoke[R](ctx, m, command, args, false)
}

// Urgent is Do for one of the few commands that QEMU can run while its main loop is stuck.
func Urgent[A any](ctx context.Context, m *Monitor, command string, args A) error {
	_, err := invoke[struct{}](ctx, m, command, args, true)
	return err
}

func invoke[R, A any](ctx context.Context, m *Monitor, command string, args A, urgent bool) (result R, err error) {
	if ctx.Err() != nil {
		return result, context.Cause(ctx)
	}
	encoded, err := json.Marshal(args)
	if err != nil {
		return result, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, m.Timeout, fmt.Errorf(
		"QEMU at %s did not answer within %v, so it is frozen or another client holds that monitor: %w",
		m.path, m.Timeout, os.ErrDeadlineExceeded))
	defer cancel()
	if m.session == nil {
		if err := m.connect(ctx); err != nil {
			return result, err
		}
	}
	answer, err := m.run(ctx, command, encoded, urgent)
	if err == nil && json.Unmarshal(answer, &result) != nil {
		err = fmt.Errorf("QEMU's answer does not fit %s: %.200q", command, answer)
	}
	return result, err
}

func (m *Monitor) connect(ctx context.Context) error {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", m.path)
	if err != nil {
		return fmt.Errorf("no QEMU monitor (start QEMU with -qmp unix:PATH,server=on,wait=off): %w", err)
	}
	m.session = newSession(conn, m.announce)
	// Nothing is written to a socket that has not shown itself to be a monitor.
	if err = m.session.await(ctx, m.session.greeted); err == nil {
		var enable json.RawMessage
		if m.session.outOfBand {
			enable = json.RawMessage(`{"enable": ["oob"]}`)
		}
		_, err = m.run(ctx, "qmp_capabilities", enable, false)
	}
	if err != nil {
		m.Close()
	}
	return err
}

func (m *Monitor) run(ctx context.Context, command string, args json.RawMessage, urgent bool) (json.RawMessage, error) {
	// QEMU gives a new connection the answer that an earlier one did not wait for,
	// so a count would not do as an ID.
	r := request{Execute: command, Arguments: args, ID: rand.Text()}
	if urgent && m.session.outOfBand {
		r.Execute, r.OutOfBand = "", command
	}
	answer, err := m.session.exchange(ctx, r)
	switch {
	case err != nil:
		if m.session.over() {
			m.Close()
		}
		return nil, err
	case answer.Error != nil:
		return nil, &Refusal{command, answer.Error.Description, answer.Error.Class}
	}
	return answer.Return, nil
}

func (m *Monitor) announce(event Event) {
	if m.OnEvent != nil {
		m.OnEvent(event)
	}
	chans.Signal(m.news)
}
