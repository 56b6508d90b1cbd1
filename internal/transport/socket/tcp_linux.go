package socket

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// Unacknowledged returns how many written bytes the peer's host does not yet have.
func Unacknowledged(s syscall.Conn) (bytes int) {
	_ = Control(s, func(fd int) (err error) { // a closed socket has none
		bytes, err = unix.IoctlGetInt(fd, unix.SIOCOUTQ)
		return err
	})
	return bytes
}

// TCPInfo returns what the kernel knows of a TCP connection.
func TCPInfo(s syscall.Conn) (info *unix.TCPInfo, err error) {
	err = Control(s, func(fd int) (err error) {
		info, err = unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		return err
	})
	return info, err
}
