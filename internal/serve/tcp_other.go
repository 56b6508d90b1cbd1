//go:build !linux

package serve

import "io"

func atRisk(io.Closer) bool { return false }
