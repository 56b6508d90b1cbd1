package iwarp

import (
	"errors"
	"fmt"
	"syscall"

	"golang.org/x/sys/windows"

	"github.com/weft/weft/internal/check"
)

// allowReuse does nothing: on Windows the option lets others steal the port.
func allowReuse(syscall.RawConn) error { return nil }

func setTypeOfService(syscall.RawConn, bool, uint8) error {
	return check.Unsupported("on Windows the type of service is set by QoS policy, not by programs")
}

// withErrno makes Winsock's errors match the ones that package rdma names.
func withErrno(err error) error {
	switch {
	case errors.Is(err, windows.WSAECONNREFUSED), errors.Is(err, windows.ERROR_CONNECTION_REFUSED):
		return fmt.Errorf("%w: %w", syscall.ECONNREFUSED, err)
	case errors.Is(err, windows.WSAEADDRINUSE):
		return fmt.Errorf("%w: %w", syscall.EADDRINUSE, err)
	}
	return err
}
