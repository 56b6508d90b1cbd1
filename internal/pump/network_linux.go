package pump

import (
	"os"
	"runtime"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// yieldThread lets a peer run that the kernel has queued behind us on this core.
func yieldThread() { _, _ = unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// keepEvent is how long the descriptor outlives its last use.
const keepEvent = 20 * time.Millisecond

// event is a descriptor that busy goroutines wake themselves through.
var event struct {
	sync.Mutex
	file   *os.File
	raw    syscall.RawConn
	rung   bool
	expiry *time.Timer
}

// parkOnce makes the runtime look at the network, by parking on a descriptor that
// has just become ready. Gosched would not: the runtime prefers runnable goroutines.
func parkOnce() {
	event.Lock()
	defer event.Unlock()
	if event.file == nil && !openEvent() {
		runtime.Gosched()
		return
	}
	event.rung = false
	_ = event.raw.Read(ringOnce) // an error only means that we did not park
	event.expiry.Reset(keepEvent)
}

// ringOnce makes an edge and asks to wait for it. The counter is never read, and
// is too wide to fill.
func ringOnce(fd uintptr) (done bool) {
	if event.rung {
		return true
	}
	event.rung = true
	one := uint64(1)
	_, _, errno := unix.RawSyscall(unix.SYS_WRITE, fd, uintptr(unsafe.Pointer(&one)), unsafe.Sizeof(one))
	return errno != 0
}

func openEvent() bool {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return false
	}
	event.file = os.NewFile(uintptr(fd), "eventfd")
	event.raw, _ = event.file.SyscallConn() // fails only for a nil file
	event.expiry = time.AfterFunc(keepEvent, closeEvent)
	return true
}

func closeEvent() {
	event.Lock()
	defer event.Unlock()
	if event.file != nil {
		event.file.Close()
		event.file = nil
	}
}
