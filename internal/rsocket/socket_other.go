//go:build !linux

package rsocket

import "io"

func socketWaiter(io.Reader) func() bool { return nil }
