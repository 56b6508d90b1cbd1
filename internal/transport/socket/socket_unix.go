//go:build unix

package socket

import (
	"errors"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// SetOption sets an option that is a number.
func SetOption(s syscall.Conn, level, option, value int) error {
	return Control(s, func(fd int) error {
		return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, level, option, value))
	})
}

// Option returns such an option, or 0 if s is closed or has none.
func Option(s syscall.Conn, level, option int) (value int) {
	_ = Control(s, func(fd int) (err error) {
		value, err = unix.GetsockoptInt(fd, level, option)
		return err
	})
	return value
}

// ReusesPort reports whether other sockets may listen on the same port as s.
func ReusesPort(s syscall.Conn) bool { return Option(s, unix.SOL_SOCKET, unix.SO_REUSEPORT) != 0 }

// IPv6Only reports whether s is an IPv6 socket that keeps IPv4 peers away.
func IPv6Only(s syscall.Conn) bool { return Option(s, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY) != 0 }

// Readable reports whether bytes, or their end, wait on a connected socket that does not block.
func Readable(s syscall.Conn) (readable bool) {
	_ = Control(s, func(fd int) error { // a closed socket fails its next use
		_, _, err := unix.Recvfrom(fd, make([]byte, 1), unix.MSG_PEEK)
		readable = !errors.Is(err, unix.EAGAIN)
		return nil
	})
	return readable
}

// PeerOf tells what has become of the peer. It takes neither bytes nor the error from s.
func PeerOf(s syscall.Conn) Presence {
	polled := make([]unix.PollFd, 1)
	_ = Control(s, func(fd int) (err error) { // a failure shows no events
		polled[0].Fd = int32(fd)
		_, err = unix.Poll(polled, 0)
		return err
	})
	switch {
	case polled[0].Revents&unix.POLLERR != 0:
		return Lost
	case polled[0].Revents&unix.POLLHUP != 0:
		return Left
	}
	return Present
}

// File returns a copy of the socket. Passing package net's copy to a child would make
// the socket block, for us too, and an accept that blocks cannot be interrupted.
func File(raw syscall.RawConn, name string) (file *os.File, err error) {
	err = Control(Raw{raw}, func(fd int) error {
		duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		if err == nil {
			file = os.NewFile(uintptr(duplicate), name)
		}
		return os.NewSyscallError("fcntl", err)
	})
	return file, err
}
