//go:build !linux

package pump

func yieldThread() {}
