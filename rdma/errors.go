package rdma

import (
	"errors"
	"strconv"
	"syscall"
)

// Providers wrap these errors, so test for them with errors.Is. A connection
// that was lost, for whatever reason, also matches syscall.ECONNRESET.
var (
	// ErrUnavailable means that a provider cannot work on this machine or
	// cannot reach that address. The wrapping error names the cause and the cure.
	ErrUnavailable = errors.New("provider unavailable")

	// ErrInvalid means that the caller asked for something malformed, out of range
	// or beyond the endpoint's Caps. Nothing was done and the connection is unharmed. It
	// also matches syscall.EINVAL.
	ErrInvalid error = invalid{}

	// ErrQueueFull means that a batch did not fit its queue. Nothing was posted.
	ErrQueueFull = errors.New("queue is full")

	// ErrAccess means that a Write, Read or invalidation named a wrong key, left
	// its region or lacked the right. The other side may see only a lost connection.
	ErrAccess = errors.New("remote access violation")

	// ErrProtocol means that the peer broke the rules of the wire.
	ErrProtocol = errors.New("protocol violation")
)

type invalid struct{}

func (invalid) Error() string { return "invalid argument" }
func (invalid) Unwrap() error { return syscall.EINVAL }

// A RejectReason says who refused a connection request. The values are the
// InfiniBand connection manager's, and others than those named here may occur.
type RejectReason int

// The reasons that protocols act on.
const (
	RejectStale    RejectReason = 10 // the peer still holds an old connection; try again
	RejectConsumer RejectReason = 28 // the listening program called Reject
)

// A RejectError reports that the peer answered a request by refusing it. It
// matches syscall.ECONNREFUSED. A port with no listener gives the bare errno.
type RejectError struct {
	Reason      RejectReason
	PrivateData []byte
}

func (e *RejectError) Error() string {
	switch e.Reason {
	case RejectConsumer:
		return "connection rejected by the listener"
	case RejectStale:
		return "connection rejected: the peer holds a stale connection"
	}
	return "connection rejected with reason " + strconv.Itoa(int(e.Reason))
}

// Unwrap returns syscall.ECONNREFUSED.
func (e *RejectError) Unwrap() error { return syscall.ECONNREFUSED }
