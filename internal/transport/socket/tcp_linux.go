package socket

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// Unacknowledged returns how many written bytes the peer's host does not yet have.
func Unacknowledged(s syscall.Conn) (bytes int) {
	if raw, err := s.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // a closed socket has none
			bytes, _ = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ) // fails only for a listener
		})
	}
	return bytes
}
