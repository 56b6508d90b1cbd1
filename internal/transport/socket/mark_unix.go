//go:build unix

package socket

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Mark sets the type of service of an IP socket's packets, unless tos is 0. The
// connections that a listening socket accepts inherit it.
func Mark(raw syscall.RawConn, tos uint8) error {
	if tos == 0 {
		return nil
	}
	return Control(Raw{raw}, func(fd int) error {
		// An IPv6 socket needs both options, as it may have IPv4 peers. Not every system lets it.
		err := unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_TOS, int(tos))
		local, _ := unix.Getsockname(fd) // a failure leaves err as it is
		if _, ipv6 := local.(*unix.SockaddrInet6); ipv6 {
			err = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_TCLASS, int(tos))
		}
		return os.NewSyscallError("setsockopt", err)
	})
}
