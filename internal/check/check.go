// Package check holds the checks and error shapes that all providers share.
package check

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/weft/weft/rdma"
)

// Work reports whether caps allow w, and returns its length.
func Work(w *rdma.Work, caps *rdma.Caps) (int, error) {
	n := w.Len()
	switch {
	case w.Op < rdma.OpSend || w.Op > rdma.OpRead:
		return 0, Invalid("unknown operation %d", uint8(w.Op))
	case w.Op == rdma.OpWriteImmediate && !caps.Immediate,
		w.Op == rdma.OpSendInvalidate && !caps.SendInvalidate:
		return 0, Invalid("this path has no %v", w.Op)
	case w.Op == rdma.OpRead && (w.Inline || len(w.More) > 0):
		return 0, Invalid("a Read takes one registered buffer")
	case len(w.More) >= caps.Gather:
		return 0, Invalid("%d buffers, but the limit is %d", len(w.More)+1, caps.Gather)
	case n > caps.MaxTransfer:
		return 0, Invalid("%d bytes, but the limit is %d", n, caps.MaxTransfer)
	case w.Inline && n > caps.Inline:
		return 0, Invalid("%d bytes inline, but the limit is %d", n, caps.Inline)
	}
	return n, nil
}

// PrivateData reports whether data fits in limit bytes.
func PrivateData(data []byte, limit int) error {
	if len(data) > limit {
		return Invalid("%d bytes of private data, but the limit is %d", len(data), limit)
	}
	return nil
}

// Size returns the queue size to grant for a wish, which is zero for the default.
func Size(wish, fallback, limit int) int {
	if wish <= 0 {
		wish = fallback
	}
	return min(wish, limit)
}

// Invalid returns an error that matches rdma.ErrInvalid.
func Invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", rdma.ErrInvalid, fmt.Sprintf(format, args...))
}

// Violation returns the error that ends a connection whose peer broke the rules.
func Violation(format string, args ...any) error {
	return Lost(fmt.Errorf("%w: %s", rdma.ErrProtocol, fmt.Sprintf(format, args...)))
}

// Unavailable returns an error that reads as given and matches rdma.ErrUnavailable.
func Unavailable(format string, args ...any) error {
	return also{fmt.Errorf(format, args...), rdma.ErrUnavailable}
}

// Unsupported returns an error that reads as given and matches errors.ErrUnsupported.
func Unsupported(format string, args ...any) error {
	return also{fmt.Errorf(format, args...), errors.ErrUnsupported}
}

// Lost returns an error that reads as cause and also matches ECONNRESET.
func Lost(cause error) error {
	if errors.Is(cause, syscall.ECONNRESET) {
		return cause
	}
	return also{cause, syscall.ECONNRESET}
}

// also gives an error a second identity without lengthening its text.
type also struct{ cause, kind error }

func (e also) Error() string   { return e.cause.Error() }
func (e also) Unwrap() []error { return []error{e.cause, e.kind} }
