package handshake

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/weft/weft/internal/wait/attempt"
	"github.com/weft/weft/internal/wait/chans"
)

// WithDescriptor repeats a step of the listener's while it fails for want of a
// descriptor. The dialer has its answer by then, and waits as it would in TCP's backlog.
func WithDescriptor(ctx context.Context, step func() error) error {
	for start := time.Now(); ; {
		err := step()
		if !errors.Is(err, syscall.EMFILE) && !errors.Is(err, syscall.ENFILE) || time.Since(start) > attempt.Patience {
			return err
		}
		if !chans.Sleep(ctx, acceptPause) {
			return ctx.Err()
		}
	}
}
