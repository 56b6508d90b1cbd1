package qemu

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"

	"github.com/weft/weft/internal/wait/chans"
)

const retryPause = 500 * time.Millisecond

// A patience says how long to go on trying to reach the receiver.
type patience struct {
	silence, refusal time.Duration
	began, refused   time.Time
}

// wait reports, after a pause, whether another try is due. A link that is down gets the longer
// time. A port that refuses has no receiver, and gets only enough for one to be started again.
func (p *patience) wait(ctx context.Context, err error) bool {
	now := time.Now()
	if p.began.IsZero() {
		p.began = now
	}
	if !errors.Is(err, syscall.ECONNREFUSED) && !errors.Is(err, os.ErrNotExist) {
		p.refused = time.Time{}
	} else if p.refused.IsZero() {
		p.refused = now
	}
	if now.Sub(p.began) >= p.silence || !p.refused.IsZero() && now.Sub(p.refused) >= p.refusal {
		return false
	}
	return chans.Sleep(ctx, retryPause)
}

// unsettled reports whether another try may yet finish the move that failure broke off.
func (d *departure) unsettled(failure *Error) bool {
	var abort *abortError
	if errors.As(failure, &abort) && abort.final || errors.As(failure, new(finalError)) || d.plan.Resume && !d.offered {
		return false
	}
	return failure.State == PostcopyPaused || failure.State == InDoubt && d.committed && d.plan.ID != ""
}

// abandon tells the receiver that the guest stays at the source for good, so that it ends the
// destination, which may hold a copy of the guest and the locks on its disks.
func (d *departure) abandon(ctx context.Context) bool {
	d.abandoned = true
	for p := (patience{silence: min(d.Reconnect, d.timeout)}); ; {
		err := d.tell(ctx, kindAbandon)
		if err == nil {
			return true
		}
		if errors.As(err, new(*abortError)) || !p.wait(ctx, err) {
			return false
		}
	}
}

// tell gives the receiver news of this move, on a connection of its own.
func (d *departure) tell(ctx context.Context, news kind) error {
	conn, _, err := d.open(ctx, message{Kind: news, Plan: plan{ID: d.plan.ID}})
	if err == nil {
		conn.reset()
	}
	return err
}
