package shm

import (
	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/wait/chans"
)

// A side that is about to sleep sets its asleep word and then polls once more.
// A side that has published something then loads that word. Both use
// sequentially consistent atomics, so one of the two sees the other.

func (e *endpoint) Wait() {
	if e.connected.Load() {
		select {
		case <-e.early:
		default:
			e.watcher.Wait()
		}
		return
	}
	select {
	case <-e.early:
	case <-e.over:
	}
}

func (e *endpoint) Wake() {
	if !e.connected.Load() {
		e.wakeEarly()
		if !e.connected.Load() {
			return
		}
	}
	e.watcher.Wake()
}

func (e *endpoint) wakeEarly() { chans.Signal(e.early) }

// DelegateProgress implements park.Delegator.
func (e *endpoint) DelegateProgress(toOwner bool) { e.watcher.Delegate(toOwner) }

// ready is Wait's callback.
func (e *endpoint) ready(uintptr) bool { return e.progressAndArm(true) }

// serve is the background poller's callback.
func (e *endpoint) serve(uintptr) bool { return e.progressAndArm(false) }

// progressAndArm makes what progress it can and arms the doorbell. It reports true,
// without arming, if the connection is ending or a waiter has cause to poll.
func (e *endpoint) progressAndArm(waiter bool) bool {
	e.rx.Lock()
	defer e.rx.Unlock()
	for armed := false; !e.closed; armed = true {
		leaving := e.peerError() != nil
		if e.tx.busy.Load() {
			e.tx.Lock()
			e.flush()
			e.tx.Unlock()
		}
		if _, more := e.consume(nil); more {
			e.watcher.Retry() // lets others at the lock before the next batch
			return waiter && e.rx.completions.Len() > 0
		}
		if leaving || e.ended.Load() != nil ||
			waiter && (e.rx.completions.Len() > 0 || e.tx.completed.Load()) {
			if armed {
				e.mine.asleep.Store(0)
			}
			return true
		}
		if armed {
			return false
		}
		e.askForDoorbell(asleepForAll)
	}
	return true
}

// madeRoom wakes the peer if it waits for room that was just published.
func (e *endpoint) madeRoom() {
	if e.peer.stalled.Load() != 0 {
		e.peer.stalled.Store(0)
		e.ringDoorbell()
	}
}

// peerHungUp asks the socket whether the peer is gone, leaving any doorbell for the
// goroutine that it is meant to wake. The caller holds either lock.
func (e *endpoint) peerHungUp() bool {
	if e.socket != nil && !e.hungUp.Load() {
		fds := [1]unix.PollFd{{Fd: int32(e.fd), Events: unix.POLLRDHUP}}
		if n, _ := unix.Poll(fds[:], 0); n > 0 {
			e.hungUp.Store(true)
		}
	}
	return e.hungUp.Load()
}
