//go:build !linux

package socket

import "syscall"

// Unacknowledged is 0, as only Linux is asked.
func Unacknowledged(syscall.Conn) int { return 0 }
