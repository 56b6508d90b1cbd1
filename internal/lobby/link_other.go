//go:build !linux

package lobby

import (
	"errors"
	"syscall"
)

func bindToLink(syscall.RawConn, string) error { return errors.ErrUnsupported }
