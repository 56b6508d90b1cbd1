package libvirt

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft/weft/cmd/weft/internal/relay"
	"github.com/weft/weft/internal/wait/chans"
)

const pingInterval = time.Second

var errClosed = errors.New("the tunnel is closed")

// A Tunnel is the source's end of one migration.
type Tunnel struct {
	Dir  Dir
	Dial func(context.Context) (net.Conn, error)

	// Timeout bounds the opening of a connection, and the Server's silence.
	Timeout time.Duration

	secret  secret
	ctx     context.Context
	end     context.CancelCauseFunc
	running sync.WaitGroup

	sent, received atomic.Uint64

	mu       sync.Mutex
	channels []*net.UnixConn // in the order that they came
	cut      error
}

// Open checks that the Server is ready, and listens for libvirt. Once it has
// returned, ctx no longer matters. Close must follow unless it fails.
func (t *Tunnel) Open(ctx context.Context) error {
	if err := t.Dir.Prepare(); err != nil {
		return err
	}
	rand.Read(t.secret[:])
	server, dir, err := t.connect(ctx, control)
	if err != nil {
		return err
	}
	t.ctx, t.end = context.WithCancelCause(context.Background())
	context.AfterFunc(t.ctx, func() { _ = server.SetDeadline(time.Now()) })
	t.running.Go(func() {
		defer server.Close()
		t.end(fmt.Errorf("lost the destination: %w", t.watch(server)))
	})
	if dir != string(t.Dir) {
		err = fmt.Errorf("the destination has --dir %q, and this end %q", dir, t.Dir)
	} else {
		err = t.listen()
	}
	if err != nil {
		t.end(errClosed)
		t.running.Wait()
	}
	return err
}

// Options returns what makes "virsh migrate" use the tunnel.
func (t *Tunnel) Options() []string {
	uri := func(c channel) string { return "unix://" + t.Dir.socket(header{c, t.secret}) }
	return []string{"--migrateuri", uri(memory), "--disks-uri", uri(disks)}
}

// Sent returns the bytes relayed to the destination.
func (t *Tunnel) Sent() uint64 { return t.sent.Load() }

// Cut takes no more from QEMU, which makes libvirt fail the migration. It starts with the main
// channel, and what was written still arrives: a destination's QEMU 7.2 hangs if that channel ends up ahead of the others.
func (t *Tunnel) Cut(cause error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cut = cause
	for _, qemu := range t.channels {
		_ = qemu.CloseRead() // fails only if it has ended
	}
}

// track keeps a channel for Cut, and returns Cut's cause if it comes too late.
func (t *Tunnel) track(qemu *net.UnixConn) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.channels = append(t.channels, qemu)
	return t.cut
}

// Close ends every connection, and returns what broke the tunnel earlier, if anything did.
func (t *Tunnel) Close() error {
	t.end(errClosed)
	t.running.Wait()
	err := os.RemoveAll(t.Dir.of(t.secret))
	if cause := context.Cause(t.ctx); !errors.Is(cause, errClosed) {
		return cause
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return cmp.Or(t.cut, err)
}

// connect returns a connection that the Server has accepted, and the answer's text.
func (t *Tunnel) connect(ctx context.Context, c channel) (server net.Conn, text string, err error) {
	ctx, cancel := context.WithTimeout(ctx, t.Timeout)
	defer cancel()
	if server, err = t.Dial(ctx); err != nil {
		return nil, "", fmt.Errorf("reaching the destination: %w", err)
	}
	stop := context.AfterFunc(ctx, func() { relay.Reset(server) })
	if _, err = server.Write(header{c, t.secret}.bytes()); err == nil {
		text, err = readAnswer(server)
	}
	if !stop() {
		err = fmt.Errorf("no answer: %w", ctx.Err())
	}
	if err != nil {
		relay.Reset(server)
		return nil, "", fmt.Errorf("opening the %v channel to the destination: %w", c, err)
	}
	return server, text, nil
}

// watch returns when the Server stops answering. The transport alone may take minutes
// to notice a cut link, and the guest is stopped during the last phase.
func (t *Tunnel) watch(server net.Conn) error {
	var ping [1]byte
	for {
		_ = server.SetDeadline(time.Now().Add(t.Timeout)) // fails only if it is closed
		if t.ctx.Err() != nil {
			return t.ctx.Err()
		}
		if _, err := server.Write(ping[:]); err != nil {
			return err
		}
		if _, err := io.ReadFull(server, ping[:]); err != nil {
			return err
		}
		chans.Sleep(t.ctx, pingInterval)
	}
}

// listen makes sockets that only this user can reach. libvirt itself hands them to the guest's QEMU.
func (t *Tunnel) listen() (err error) {
	path := t.Dir.of(t.secret)
	if err := os.Mkdir(path, 0o700); errors.Is(err, os.ErrExist) {
		return fmt.Errorf("the destination shares %s with this end, so it is the same host", t.Dir)
	} else if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			os.RemoveAll(path)
		}
	}()
	for _, c := range []channel{memory, disks} {
		socket := t.Dir.socket(header{c, t.secret})
		ln, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
		if err != nil {
			return err
		}
		context.AfterFunc(t.ctx, func() { ln.Close() })
		t.running.Go(func() { t.end(t.accept(ln, c)) })
		if err := os.Chmod(socket, 0o600); err != nil {
			return err
		}
	}
	return os.Chmod(path, 0o711)
}

// accept opens one connection at a time, since QEMU 7.2 takes the first for its main channel.
func (t *Tunnel) accept(ln *net.UnixListener, c channel) error {
	for {
		qemu, err := ln.AcceptUnix()
		if err != nil {
			return err
		}
		server, _, err := t.connect(t.ctx, c)
		if err == nil {
			if err = t.track(qemu); err != nil {
				relay.Reset(server)
			}
		}
		if err != nil {
			t.end(err) // before QEMU fails, and virsh with it
			qemu.Close()
			return err
		}
		// QEMU closes channels abruptly even when all is well, so the verdict is left to libvirt.
		t.running.Go(func() { _ = join(t.ctx, qemu, server, &t.received, &t.sent) })
	}
}
