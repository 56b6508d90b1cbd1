package qemu

import (
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"time"

	"github.com/weft/weft/internal/wait/chans"
)

// What a Receiver does with each visit of a sender, and how long it waits for the next.

func (h *host) offered(ctx context.Context, conn peerConn, p plan) error {
	if err := p.check(); err != nil {
		return finalError{err}
	}
	release, err := h.take(ctx)
	if err != nil {
		return err
	}
	defer release()
	if ours := h.receiving(p.ID); h.caller.Err() != nil && (!ours || !p.Rest) {
		if ours { // only its own sender can say that no tail follows
			h.letGo()
		}
		return errors.New("the receiver is ending")
	}
	attempt, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if !p.Rest { // which is short, and the only chance of those pages
		defer context.AfterFunc(h.caller, func() { cancel(context.Cause(h.caller)) })()
	}
	a := newArrival(h, p)
	err = a.run(attempt, conn)
	v := a.outcome(context.WithoutCancel(ctx), err)
	if !a.begun && !a.loaded && v.wait > 0 && h.caller.Err() == nil { // nothing has changed
		return v.err
	}
	// The sender may have the last pages, or need an end to a destination that has locked the disks.
	awaited := h.held != nil || p.ID != "" && a.begun && h.status.now() == statusPaused
	h.lingering = awaited && h.caller.Err() != nil && errors.Is(err, context.Cause(h.caller))
	h.conclude(a.result, v)
	if v.wait > 0 && v.err == nil {
		return fmt.Errorf("%w; the guest has arrived, but the sender may not know", err)
	} else if v.wait > 0 {
		return v.err
	}
	return nil
}

func (h *host) abandoned(ctx context.Context, conn peerConn, id string) error {
	release, err := h.take(ctx)
	if err != nil {
		return err
	}
	defer release()
	if !h.receiving(id) || h.left.Owned {
		return errNoSuchMigration
	}
	h.release()
	if _, guest, _ := h.destination.look(ctx); guest == guestRunning {
		return errors.New("something else started the destination")
	}
	err = h.endDestination(ctx, errors.New("the sender gave the migration up"))
	_ = writeMessage(conn, message{Kind: kindOK}) // it only hastens the source's restart
	h.conclude(Result{}, verdict{err: err})
	return nil
}

func (h *host) paused(ctx context.Context, conn peerConn, id string) error {
	release, err := h.take(ctx)
	if err != nil {
		return err
	}
	defer release()
	if !h.receiving(id) {
		return errNoSuchMigration
	}
	_ = writeMessage(conn, message{Kind: kindOK}) // the sender does not depend on it
	h.letGo()
	return nil
}

var errNoSuchMigration = errors.New("no such migration")

func (h *host) receiving(id string) bool {
	return id != "" && subtle.ConstantTimeCompare([]byte(id), []byte(h.left.Receiving)) == 1
}

// conclude sets what Receive returns, now or once the sender's time to come back is over.
func (h *host) conclude(result Result, v verdict) {
	h.concluded, h.err = true, v.err
	if v.err != nil {
		h.result = Result{}
	} else if h.result == (Result{}) {
		h.result = result
	}
	switch ending := h.caller.Err() != nil; {
	case v.wait == 0, ending && !h.lingering && !h.lacksPages():
		h.finish()
	case ending:
		h.patience.Reset(min(v.wait, h.timeout))
	default:
		h.patience.Reset(v.wait)
	}
}

func (h *host) finish() {
	h.finished = true
	h.stop()
}

// letGo ends the wait for the rest of a stream, so that the destination pauses.
func (h *host) letGo() {
	h.lingering = false
	if a := h.held; a != nil {
		h.release()
		h.conclude(a.result, a.outcome(h.serving, a.failure))
	} else if h.caller.Err() != nil {
		h.finish()
	}
}

// lacksPages reports whether closing the destination's socket might lose the guest.
func (h *host) lacksPages() bool {
	return h.held != nil && h.status.now() == statusPostcopy && !chans.Closed(h.gone)
}

// leave follows the end of the caller's context, and of the attempt which that has ended. The sender
// of a postcopy that had broken off before gets one more timeout to bring the last pages.
func (h *host) leave() {
	for until := time.Now().Add(h.timeout); ; {
		select {
		case h.lock <- struct{}{}:
		case <-h.serving.Done():
			return
		}
		settled := h.finished || h.lingering
		if !settled && (!h.lacksPages() || time.Now().After(until)) {
			h.letGo()
		}
		<-h.lock
		if settled {
			return
		}
		if !chans.Sleep(h.serving, pollInterval) {
			return
		}
	}
}

// giveUp ends the wait for a sender, unless it has just come back.
func (h *host) giveUp() {
	select {
	case h.lock <- struct{}{}:
		defer func() { <-h.lock }()
		if h.held != nil && !h.finished {
			h.letGo()
		} else {
			h.finish()
		}
	default:
		if h.serving.Err() == nil {
			h.patience.Reset(h.timeout)
		}
	}
}
