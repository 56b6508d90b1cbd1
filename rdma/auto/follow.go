package auto

import (
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/transport/devices"
	"github.com/weft/weft/rdma/verbs"
)

const (
	// lookPause is the time between looks at the devices. The kernel's notices of them
	// do not reach a container, and do not cover device nodes or libraries.
	lookPause = time.Second

	// portPause takes its place while another process has the port. Processes can share a
	// TCP port but not a device's, so after a restart the old process has that for a while.
	portPause = 100 * time.Millisecond

	// A device's node, address and GID arrive after it does. So for eagerTime after a change, an
	// absent provider is tried at every look. Then it gets a hundredth of the time, within these pauses.
	eagerTime                    = 30 * time.Second
	minRetryPause, maxRetryPause = 5 * time.Second, time.Minute
)

// presentDevices is a variable for the tests.
var presentDevices = devices.Present

var errDeviceRemoved = check.Unavailable("the RDMA device was removed: %w", syscall.ENODEV)

// A follower keeps a listener on the devices as they come and go.
type follower struct {
	*Listener
	observe func(Change) // may be nil

	devices    []devices.Device
	eagerUntil time.Time
	nextRetry  time.Time
	rearranged bool // since the devices last changed

	stopAttending func() // of the last listener that was dropped
}

func (f *follower) run() {
	f.stopAttending = func() {}
	defer func() { f.stopAttending() }()
	for {
		pause := lookPause
		if f.awaitsPort() {
			pause = portPause
		} else if !f.following {
			return
		}
		select {
		case <-f.taking.Done():
			return
		case <-f.lost:
			f.eagerUntil = time.Now().Add(eagerTime)
		case <-time.After(pause):
		}
		f.look()
		f.mu.Lock()
		changes := f.changes
		f.changes = nil
		f.mu.Unlock()
		for _, change := range changes {
			if f.observe != nil && f.taking.Err() == nil {
				f.observe(change)
			}
		}
	}
}

func (s *slot) awaitsPort() bool { return s.awaited && errors.Is(s.errs[0], errPortAwaited) }

func (l *Listener) awaitsPort() bool {
	return slices.ContainsFunc(l.snapshot(), func(s slot) bool { return s.awaitsPort() })
}

// snapshot copies the slots, so that providers can be called without the lock.
func (l *Listener) snapshot() (slots []slot) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, s := range l.layout.slots {
		slots = append(slots, *s)
	}
	return slots
}

func (f *follower) look() {
	f.looking.Lock()
	defer f.looking.Unlock()
	if f.taking.Err() != nil {
		return
	}
	start := time.Now()
	if f.following {
		f.compareDevices()
		f.dropDeaf()
		for _, s := range slices.Backward(f.layout.slots) {
			if s.links != nil {
				f.followLinks(s)
			}
		}
	}
	due := len(f.devices) > 0 && (start.Before(f.eagerUntil) || !start.Before(f.nextRetry))
	for i, s := range slices.Backward(f.snapshot()) {
		if s.awaited && (due || s.awaitsPort()) && errors.Is(f.retry(i), syscall.EADDRINUSE) && f.rearrange() {
			break
		}
	}
	if due {
		f.nextRetry = time.Now().Add(min(max(100*time.Since(start), minRetryPause), maxRetryPause))
	}
}

// compareDevices only reports, since the kernel puts a wildcard listener on each new device.
func (f *follower) compareDevices() {
	before := f.devices
	f.devices = presentDevices()
	if slices.Equal(before, f.devices) {
		return
	}
	f.eagerUntil, f.rearranged = time.Now().Add(eagerTime), false

	f.mu.Lock()
	defer f.mu.Unlock()
	onDevices := slices.ContainsFunc(f.layout.listeners(), func(ln *member) bool {
		_, ok := ln.Listener.(devices.Listener)
		return ok
	})
	if !onDevices || !isWildcard(f.addr) || len(f.devices) == 0 { // with none left, the provider is lost
		return
	}
	report := func(these, butNot []devices.Device, why func(device string) error) {
		for _, d := range these {
			if !slices.Contains(butNot, d) {
				f.changes = append(f.changes, Change{Provider: verbs.Provider{}.Name(), Device: d.Name, Err: why(d.Name)})
			}
		}
	}
	report(before, f.devices, func(string) error { return errDeviceRemoved })
	report(f.devices, before, f.layout.obstructs)
}

// dropDeaf closes the listeners that their device or their address has left.
func (f *follower) dropDeaf() {
	for _, s := range f.snapshot() {
		for _, ln := range s.listeners {
			onDevice, ok := ln.Listener.(devices.Listener)
			if !ok {
				continue
			}
			if err := onDevice.CheckDevice(); err != nil {
				stop := onDevice.Attend()
				f.stopAttending()
				f.stopAttending = stop
				f.lose(ln, err)
				f.eagerUntil = time.Now().Add(eagerTime)
			}
		}
	}
}

// retry listens with the i-th provider. Only the follower replaces the layout, so it may read it unlocked.
func (f *follower) retry(i int) error {
	y := f.layout
	s := y.slots[i]
	ln, err := s.provider.Listen(f.taking, y.asked, y.opt)
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case err == nil:
		s.errs, s.awaited, s.returning = nil, false, false
		f.forward(y.add(s, ln))
		f.changes = append(f.changes, Change{Provider: s.provider.Name()})
	case f.taking.Err() == nil && (!s.awaitsPort() || !errors.Is(err, syscall.EADDRINUSE)):
		s.await(err)
	}
	return err
}

// rearrange lets go of the port and listens anew, for a kernel iWARP device that has come and
// needs what our own TCP socket holds. It does nothing if that socket could not be replaced.
func (f *follower) rearrange() (done bool) {
	f.mu.Lock()
	old, opt := f.layout, f.options
	if f.rearranged || f.lent || old.holder == nil || old.shared() || opt.PortHolder != nil || opt.PlainTCP != nil || opt.NoReuseAddr {
		f.mu.Unlock()
		return false
	}
	f.rearranged = true
	before, _ := old.providers()
	retired := old.listeners()
	f.retired = append(f.retired, retired...)
	f.forwarding++ // or the end of the last of them would end the listener
	f.mu.Unlock()

	drainAll(retired)
	y, err := listenAll(f.taking, f.providers, old.asked, opt, false)
	if err != nil { // it was another process that had the device's port
		y, err = listenAll(f.taking, f.providers, old.asked, opt, true)
	}

	f.mu.Lock()
	defer f.mu.Unlock()
	defer f.forwarded(err)
	if err != nil {
		f.layout = newLayout(nil, f.addr, opt)
		return true
	}
	f.adopt(y)
	after, _ := y.providers()
	for _, s := range y.slots {
		name := s.provider.Name()
		if was, is := slices.Contains(before, name), slices.Contains(after, name); is && !was {
			f.changes = append(f.changes, Change{Provider: name})
		} else if was && !is {
			f.changes = append(f.changes, Change{Provider: name, Err: errors.Join(s.errs...)})
		}
	}
	return true
}
