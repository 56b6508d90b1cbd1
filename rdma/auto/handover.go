package auto

import (
	"net"
	"syscall"

	"github.com/weft/weft/internal/check"
)

// Drain frees the port as Close does, but lets the peers that have reached a provider
// finish. Next returns their requests, and then net.ErrClosed. Close is still needed.
func (l *Listener) Drain() {
	drainAll(l.stopTaking())
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.forwarding == 0 {
		l.close(net.ErrClosed)
	}
}

func drainAll(listeners []*member) {
	for _, ln := range listeners {
		if drainer, ok := ln.Listener.(interface{ Drain() }); ok {
			drainer.Drain()
		} else {
			ln.Close()
		}
	}
}

// stopTaking ends the waits for ports and devices, and returns the listeners, which are then final.
func (l *Listener) stopTaking() []*member {
	l.stop()
	l.looking.Lock()
	defer l.looking.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.layout.listeners()
}

// SyscallConn returns the TCP socket that holds the port. The error matches
// errors.ErrUnsupported if there is none, or one for each network interface.
func (l *Listener) SyscallConn() (syscall.RawConn, error) {
	l.looking.Lock() // the socket may be in the middle of being replaced
	defer l.looking.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.layout.holder == nil || l.layout.perInterface() {
		return nil, check.Unsupported("no one TCP socket holds the address")
	}
	l.lent = true
	return l.layout.holder.SyscallConn()
}
