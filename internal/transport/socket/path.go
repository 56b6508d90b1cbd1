package socket

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/weft/weft/internal/wait/chans"
)

// ListenPath is net.ListenUnix that replaces a socket which a dead listener left behind.
func ListenPath(network, path string) (*net.UnixListener, error) {
	addr := &net.UnixAddr{Name: path, Net: network}
	ln, err := net.ListenUnix(network, addr)
	if !errors.Is(err, syscall.EADDRINUSE) {
		return ln, err
	}
	if info, statErr := os.Lstat(path); statErr != nil || info.Mode().Type() != fs.ModeSocket {
		return nil, err
	}
	probe, dialErr := net.DialUnix(network, nil, addr)
	if dialErr == nil {
		probe.Close()
	}
	if !errors.Is(dialErr, syscall.ECONNREFUSED) || os.Remove(path) != nil {
		return nil, err
	}
	return net.ListenUnix(network, addr)
}

// DialPath is net.DialUnix that waits for room in the listener's backlog, as TCP would. It calls full each time that it finds none.
func DialPath(ctx context.Context, network, path string, timeout time.Duration, full func()) (*net.UnixConn, error) {
	// A full backlog fails at once, and there is no event to wait for.
	giveUp := time.Now().Add(timeout)
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		conn, err := net.DialUnix(network, nil, &net.UnixAddr{Name: path, Net: network})
		if !errors.Is(err, syscall.EAGAIN) {
			return conn, err
		}
		if time.Now().After(giveUp) {
			return nil, fmt.Errorf("the listener's backlog stays full: %w", os.ErrDeadlineExceeded)
		}
		full()
		if !chans.Sleep(ctx, pause) {
			return nil, ctx.Err()
		}
	}
}
