package socket

import (
	"cmp"
	"syscall"
)

// Control runs call on the descriptor of s, and returns its error or why there is no descriptor.
func Control(s syscall.Conn, call func(fd int) error) error {
	raw, err := s.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) { err = call(int(fd)) })
	return cmp.Or(closed, err)
}

// Raw makes a syscall.Conn of what a dialer's or a listener's Control is given.
type Raw struct{ syscall.RawConn }

// SyscallConn implements syscall.Conn.
func (r Raw) SyscallConn() (syscall.RawConn, error) { return r.RawConn, nil }
