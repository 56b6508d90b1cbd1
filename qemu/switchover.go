package qemu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weft/weft/internal/qmp"
)

const pollInterval = 100 * time.Millisecond

// follow watches the source until the guest and all its memory have left.
func (d *departure) follow(ctx context.Context) error {
	var (
		carried  int64
		moved    = time.Now()
		resuming = d.plan.Resume
	)
	for ; ; d.source.pause(ctx, pollInterval) {
		now, guest, err := d.source.look(ctx)
		if err != nil {
			return err
		}
		d.noteGuest(guest)
		if d.Progress != nil && now.RAM.Total > 0 {
			d.Progress(now.progress())
		}
		resuming = resuming && now.Status == statusPaused
		switch {
		case now.Status == statusActive && d.Postcopy && !d.switching && d.result.Running && now.RAM.Passes > 1:
			d.switching = true
			err = d.source.do(ctx, "migrate-start-postcopy")
		case (now.Status == statusDone || now.Status == statusPostcopy) && taken(guest):
			if !d.handedOver {
				d.result.Postcopy = d.result.Postcopy || now.Status == statusPostcopy
				err = d.handOver(ctx)
			}
			if now.Status == statusDone {
				return err
			}
		case now.Status == statusDone:
			err = errors.New("something else restarted the source")
		case now.over(), now.Status == statusPaused && !resuming:
			err = d.explain(ctx, now)
		}
		if err != nil {
			return err
		}
		if written, _ := d.relay.carried(); written != carried {
			carried, moved = written, time.Now()
		} else if time.Since(moved) > d.timeout {
			return stall("the migration has stalled: no byte moved for %v", d.timeout)
		}
	}
}

// noteGuest follows the guest's owner, who may pause or start it until the commit.
func (d *departure) noteGuest(guest string) {
	if !d.committed {
		d.result.Running = d.history.shouldRun(guest)
	}
}

// explain prefers the receiver's reason to the broken pipe that the source saw.
func (d *departure) explain(ctx context.Context, now migration) error {
	if now.Status == statusCanceled {
		return errors.New("something else ended the source's migration")
	}
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(2 * heartbeat):
		return fmt.Errorf("the source's migration broke off: %q", cmp.Or(now.Error, now.Status))
	}
}

// handOver gives the stopped source's guest to the destination.
func (d *departure) handOver(ctx context.Context) error {
	if err := d.control.ask(ctx, message{Kind: kindPrepare}); err != nil {
		return err
	}
	// Looking again also keeps a commit from going to a link that is known to be dead.
	_, guest, err := d.source.look(ctx)
	if err != nil {
		return err
	}
	if d.noteGuest(guest); !taken(guest) {
		return errors.New("something else restarted the source")
	}
	d.committed = true
	commit := message{Kind: kindCommit, Run: d.result.Running, Postcopy: d.result.Postcopy}
	if err := d.control.ask(context.WithoutCancel(ctx), commit); err != nil {
		d.committed = d.plan.Resume || !neverRan(err)
		return err
	}
	d.handedOver = true
	d.relay.release()
	if at := d.history.stoppedAt(); d.result.Running && !at.IsZero() {
		d.result.Downtime = time.Since(at)
	}
	return nil
}

// arrived is the state of a postcopy that ended just as it was given up.
const arrived State = -1

// cancel ends the source's migration. QEMU shuts its socket before it marks a postcopy
// as cancelled, and a write that fails in between leaves it stuck for good. So it is
// first slowed to a page in each of its ticks, twice since entering postcopy may undo that.
func (d *departure) cancel(ctx context.Context) error {
	if d.switching {
		const crawl = 1 << 10 // bytes a second
		limit := func(bandwidth int64) {
			// A QEMU that fails this is still to be cancelled.
			_ = qmp.Do(ctx, d.source.Monitor, "migrate-set-parameters", parameters{PostcopyBandwidth: &bandwidth})
		}
		defer limit(d.Bandwidth)
		for range 2 {
			limit(crawl)
			time.Sleep(pollInterval / 3)
		}
	}
	return d.source.do(ctx, "migrate_cancel")
}

// settle brings the source to rest after a failure, and restarts the guest if the
// destination cannot have.
func (d *departure) settle(ctx context.Context) (State, error) {
	defer d.relay.close()
	if !d.begun {
		return d.found, nil
	}
	// A postcopy that finds its socket closed pauses, and can then only be resumed.
	// One that is cancelled first can only be undone, which is right until the commit.
	// With multifd, a channel that fails can leave QEMU waiting for it for good.
	if d.relay.held != nil && !d.committed {
		d.relay.cut()
	} else {
		d.relay.close()
	}
	var (
		state     State
		cancelled bool
	)
	err := d.source.windUp(ctx, func(now migration, guest string) (bool, error) {
		switch d.noteGuest(guest); {
		case now.Status == statusPaused:
			state = PostcopyPaused
		case !now.over():
			if !d.committed && !cancelled {
				cancelled = true
				return false, d.cancel(ctx)
			}
		case d.handedOver && now.Status == statusDone:
			state = arrived
		case d.committed:
			state = InDoubt
		case guest == guestRunning:
			state = SourceRunning
		case guest == guestLeft && d.result.Running:
			return false, d.source.do(ctx, "cont")
		case guest != guestLeaving:
			state = SourceStopped
		}
		return state != Unknown, nil
	})
	return state, err
}
