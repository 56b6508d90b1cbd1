//go:build unix

package iwarp

import (
	"syscall"

	"golang.org/x/sys/unix"

	sockets "github.com/weft/weft/internal/transport/socket"
)

func allowReuse(raw syscall.RawConn) error {
	return sockets.SetOption(sockets.Raw{RawConn: raw}, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
}

func segmentSize(conn syscall.Conn) int {
	return sockets.Option(conn, unix.IPPROTO_TCP, unix.TCP_MAXSEG)
}

// withErrno has nothing to add here.
func withErrno(err error) error { return err }
