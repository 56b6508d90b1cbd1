package iwarp

import (
	"io"
	"math"
	"net"
	"os"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/race"
	sockets "github.com/weft/weft/internal/transport/socket"
)

// A directSocket makes its own system calls. None of them blocks, so they skip
// the scheduler's bookkeeping, and they skip the file's locks, of which a parked
// waiter holds one.
type directSocket struct {
	*os.File
	fd          uintptr
	endOfRecord uintptr // MSG_EOR or 0
}

// newSocket takes conn over, unless it fails.
func newSocket(conn *net.TCPConn, portable bool) (socket, error) {
	if portable {
		return newPortableSocket(conn), nil
	}
	s, err := newDirectSocket(conn)
	if err != nil {
		return nil, err
	}
	return s, nil
}

// newDirectSocket takes conn over, unless it fails.
func newDirectSocket(conn *net.TCPConn) (*directSocket, error) {
	file, err := conn.File()
	if err != nil {
		return nil, bare(err)
	}
	s := &directSocket{File: file}
	raw, err := file.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { s.fd = fd })
	}
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	_ = conn.Close() // the file is a duplicate
	return s, nil
}

// leastRoundTrip asks the kernel, whose measure leaves out the peer's scheduling.
func leastRoundTrip(conn *net.TCPConn) time.Duration {
	info, err := sockets.TCPInfo(conn)
	if err != nil || info.Min_rtt == math.MaxUint32 {
		return 0
	}
	return time.Duration(info.Min_rtt) * time.Microsecond
}

func (s *directSocket) read(target, tail []byte) (int, error) {
	var n uintptr
	var errno unix.Errno
	if len(target) == 0 {
		n, _, errno = unix.RawSyscall6(unix.SYS_RECVFROM, s.fd, uintptr(unsafe.Pointer(&tail[0])), uintptr(len(tail)), unix.MSG_DONTWAIT, 0, 0)
	} else {
		vectors := [...]unix.Iovec{vector(target), vector(tail)}
		n, errno = s.transfer(unix.SYS_RECVMSG, vectors[:], unix.MSG_DONTWAIT)
	}
	switch {
	case errno == unix.EAGAIN:
		return 0, nil
	case errno != 0:
		return 0, os.NewSyscallError("read", errno)
	}
	noteRead()
	if n == 0 {
		return 0, io.EOF
	}
	return int(n), nil
}

const sendFlags = unix.MSG_DONTWAIT | unix.MSG_NOSIGNAL

func (s *directSocket) write(vectors [][]byte) (int, error) {
	noteWrite()
	var n uintptr
	var errno unix.Errno
	if only := vectors[0]; len(vectors) == 1 {
		n, _, errno = unix.RawSyscall6(unix.SYS_SENDTO, s.fd, uintptr(unsafe.Pointer(&only[0])), uintptr(len(only)), sendFlags|s.endOfRecord, 0, 0)
	} else {
		n, errno = s.writeMany(vectors)
	}
	switch errno {
	case 0:
		return int(n), nil
	case unix.EAGAIN:
		return 0, nil
	}
	return 0, os.NewSyscallError("write", errno)
}

// writeMany is apart so that only its callers' stacks grow to hold the array.
func (s *directSocket) writeMany(vectors [][]byte) (uintptr, unix.Errno) {
	var array [maxVectors]unix.Iovec
	for i, v := range vectors {
		array[i] = vector(v)
	}
	return s.transfer(unix.SYS_SENDMSG, array[:len(vectors)], sendFlags|s.endOfRecord)
}

func (s *directSocket) transfer(call uintptr, vectors []unix.Iovec, flags uintptr) (uintptr, unix.Errno) {
	header := unix.Msghdr{Iov: &vectors[0]}
	header.SetIovlen(len(vectors))
	n, _, errno := unix.RawSyscall(call, s.fd, uintptr(unsafe.Pointer(&header)), flags)
	return n, errno
}

func vector(b []byte) unix.Iovec {
	v := unix.Iovec{Base: unsafe.SliceData(b)}
	v.SetLen(len(b))
	return v
}

// segmentSize asks each time, because the size follows the path's MTU and the peer's window.
func (s *directSocket) segmentSize() int {
	size, length := int32(0), uint32(4)
	_, _, _ = unix.RawSyscall6(unix.SYS_GETSOCKOPT, s.fd, unix.IPPROTO_TCP, unix.TCP_MAXSEG, uintptr(unsafe.Pointer(&size)), uintptr(unsafe.Pointer(&length)), 0)
	return int(size)
}

func (s *directSocket) separateWrites(on bool) {
	s.endOfRecord = 0
	if on {
		s.endOfRecord = unix.MSG_EOR
	}
}

func (s *directSocket) closeWrite() {
	noteWrite()
	_ = unix.Shutdown(int(s.fd), unix.SHUT_WR) // the reader learns of a dead socket
}

// poll returns which of the events hold now, along with any hang-up or error.
func (s *directSocket) poll(events int16) int16 {
	fds, now := [1]unix.PollFd{{Fd: int32(s.fd), Events: events}}, unix.Timespec{}
	for errno := unix.EINTR; errno == unix.EINTR; {
		_, _, errno = unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&fds)), 1, uintptr(unsafe.Pointer(&now)), 0, 0, 0)
	}
	return fds[0].Revents
}

func (s *directSocket) awaitInput(limit time.Duration) {
	if raw, err := s.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // any failure only shortens the wait
			timeout := unix.NsecToTimespec(int64(limit))
			_, _ = unix.Ppoll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, &timeout, nil)
		})
	}
}

// suppressWakeups raises the low-water mark, which stops wake-ups but does not affect
// a non-blocking read. A FIN or a reset still wakes.
func (s *directSocket) suppressWakeups(on bool) {
	mark := 1
	if on {
		mark = 1 << 20
	}
	_ = unix.SetsockoptInt(int(s.fd), unix.SOL_SOCKET, unix.SO_RCVLOWAT, mark) // fails only on a closed socket
}

// acknowledged does not wait for the FIN's own acknowledgement, which counts as
// one byte and is often delayed. The FIN must have left, though.
func (s *directSocket) acknowledged() bool {
	unacknowledged, err := unix.IoctlGetUint32(int(s.fd), unix.SIOCOUTQ)
	if err != nil || unacknowledged > 1 {
		return false
	}
	unsent, err := unix.IoctlGetUint32(int(s.fd), unix.SIOCOUTQNSD)
	return err == nil && unsent == 0
}

// Raw system calls hide from the race detector that a write happens before the
// read that gets its bytes. Like package syscall, we tell it through one variable.
var socketOrder atomic.Uint32

func noteWrite() {
	if race.Enabled {
		socketOrder.Add(1)
	}
}

func noteRead() {
	if race.Enabled {
		socketOrder.Load()
	}
}
