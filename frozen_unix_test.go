//go:build unix

package weft_test

import (
	"errors"
	"os"
	"syscall"
	"testing"
	"time"
)

func TestStreamCloseIsBoundedWhenThePeerHasStopped(t *testing.T) {
	onRealPaths(t, func(t *testing.T, p path) {
		peer := p.spawn(t, "write-hang")
		must(t, expect(peer.conn, []byte("last words")))
		data := make([]byte, 64<<20)
		must(t, write(peer.conn, data[:200_000])) // makes the peer's window grow
		must(t, peer.Process.Signal(syscall.SIGSTOP))

		must(t, errors.Join(peer.conn.SetLinger(1), peer.conn.SetDeadline(time.Now().Add(200*time.Millisecond))))
		wantError(t, write(peer.conn, data), os.ErrDeadlineExceeded)
		if err := background(t, peer.conn.Close)(); err != nil {
			wantError(t, err, os.ErrDeadlineExceeded)
		}
	})
}
