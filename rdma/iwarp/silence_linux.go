package iwarp

import (
	"fmt"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/check"
	sockets "github.com/weft/weft/internal/transport/socket"
)

const (
	// silenceChecks is how often the kernel is asked within one PeerTimeout.
	silenceChecks    = 8
	minSilencePeriod = 10 * time.Millisecond

	// lostProbes is how many probes in a row must go unanswered. Those of a closed window come
	// up to two minutes apart, so time alone would take one lost packet for a dead host.
	lostProbes = 3
)

// A silence follows how long the peer's host has owed an answer. TCP_USER_TIMEOUT cannot
// do that: it also ends a connection whose window stays closed, though every probe is answered.
type silence struct {
	since time.Time // zero while nothing is owed
}

// observe returns how long the host has surely been silent, given the socket's state now.
func (s *silence) observe(info *unix.TCPInfo, now time.Time) time.Duration {
	// Bytes sent again into a closed window are answered without being acknowledged.
	owed := info.Probes > 0 || info.Unacked > 0 && info.Last_data_sent <= info.Last_ack_recv
	answered := now.Add(-time.Duration(info.Last_ack_recv) * time.Millisecond)
	switch {
	case !owed:
		s.since = time.Time{}
	case s.since.IsZero() || answered.After(s.since):
		s.since = now
	case info.Retransmits > 0 || info.Probes >= lostProbes:
		return now.Sub(s.since)
	}
	return 0
}

// watchSilence enforces the peer timeout until the connection ends. It needs e.mu.
func (e *endpoint) watchSilence() {
	var conn syscall.Conn = e.socket
	if portable, ok := e.socket.(*portableSocket); ok {
		conn = portable.conn
	}
	raw, _ := conn.SyscallConn() // fails only for a nil file
	period := max(e.peerTimeout/silenceChecks, minSilencePeriod)
	var s silence
	e.silenceTimer.Func = func() {
		info, err := sockets.TCPInfo(sockets.Raw{RawConn: raw})
		if err != nil {
			return // the kernel's own bounds remain
		}
		e.mu.Lock()
		switch {
		case e.err != nil:
		case s.observe(info, time.Now()) < e.peerTimeout:
			e.silenceTimer.Reset(period)
		default:
			_ = raw.Control(disconnect) // fails only if it is closed
			e.endLocked(check.Lost(fmt.Errorf("the peer's host has not answered for %v: %w", e.peerTimeout, syscall.ETIMEDOUT)), nil)
		}
		e.mu.Unlock()
		e.tx.flushIfDue()
	}
	e.silenceTimer.Reset(period)
}

// disconnect resets a TCP connection and leaves its descriptor open, so that a host that
// comes back does not find an orderly end.
func disconnect(fd uintptr) {
	nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	_, _, _ = unix.Syscall(unix.SYS_CONNECT, fd, uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
}
