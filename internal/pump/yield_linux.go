package pump

import "golang.org/x/sys/unix"

// yieldThread lets a peer run that the kernel has queued behind us on this core.
func yieldThread() { _, _ = unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0) }
