package gateway

import (
	"io"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/transport/socket"
)

// atRisk reports whether c is a TCP connection whose peer may send more, and has
// not acknowledged all that was written.
func atRisk(c io.Closer) bool {
	s, ok := c.(syscall.Conn)
	if !ok {
		return false
	}
	info, err := socket.TCPInfo(s)
	return err == nil && info.State == unix.BPF_TCP_ESTABLISHED && (info.Unacked > 0 || info.Notsent_bytes > 0)
}
