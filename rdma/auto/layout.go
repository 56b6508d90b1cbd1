package auto

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/transport/devices"
	"github.com/weft/weft/internal/transport/socket"
	"github.com/weft/weft/rdma"
)

var errPortAwaited = fmt.Errorf("waiting for another process, or a kernel iWARP device, to let go of the port: %w", syscall.EADDRINUSE)

// A layout is how the providers share one port.
type layout struct {
	addr   rdma.Addr          // as the first listener has it
	asked  rdma.Addr          // as it was given, with that port
	opt    rdma.ListenOptions // for the next provider to join
	holder syscall.Conn       // the TCP socket at addr, if any
	device string             // the provider that needs the TCP port itself, if any
	slots  []*slot            // fastest first
}

// A slot is one provider's part in a layout.
type slot struct {
	provider  rdma.Provider
	listeners []*member       // several only if there is one for each interface
	links     map[int]link    // those interfaces, by index; otherwise nil
	avoided   map[string]bool // the names of the others
	errs      []error         // why there are not more
	awaited   bool            // it has none, and may be able to listen later
	returning bool            // it is awaited, and has listened before
}

// A member gives a provider's listener an identity, since its own type may not be comparable.
type member struct{ rdma.Listener }

func newLayout(providers []rdma.Provider, addr rdma.Addr, opt rdma.ListenOptions) *layout {
	y := &layout{addr: addr, asked: addr, opt: opt}
	for _, p := range providers {
		y.slots = append(y.slots, &slot{provider: p})
	}
	return y
}

// listenAll starts with the slowest provider, which is the one that needs the TCP port for
// itself and can then vouch for it. If patient, the others wait for a port that is taken.
func listenAll(ctx context.Context, providers []rdma.Provider, addr rdma.Addr, opt rdma.ListenOptions, patient bool) (*layout, error) {
	y, first := newLayout(providers, addr, opt), true
	for i, s := range slices.Backward(y.slots) {
		ln, err := s.provider.Listen(ctx, y.asked, y.opt)
		taken := errors.Is(err, syscall.EADDRINUSE)
		switch {
		case err == nil:
			if first {
				y.addr, y.asked.Port, first = ln.Addr(), ln.Addr().Port, false
			}
			y.add(s, ln)
		case taken && y.holder != nil && (patient || y.shared()):
			s.await(errPortAwaited)
		case taken && y.holder != nil && opt.PortHolder == nil:
			_ = y.close() // our own TCP socket may be what is in the way
			return listenBeside(ctx, providers, i, y.asked, opt)
		case inapplicable(err), !first && !taken && ctx.Err() == nil:
			s.await(err)
		default:
			_ = y.close() // the first error is the one to tell
			return nil, err
		}
	}
	if first {
		_, skips := y.providers()
		return nil, newFailure(skips)
	}
	return y, nil
}

func (s *slot) await(why error) { s.errs, s.awaited = []error{why}, true }

// add takes ln in, and makes it the holder of the port if it is the first that can be.
func (y *layout) add(s *slot, ln rdma.Listener) *member {
	if holder, ok := ln.(syscall.Conn); ok && y.holder == nil {
		y.holder = holder
		if y.opt.PortHolder == nil {
			y.opt.PortHolder = holder
		}
	}
	m := &member{ln}
	s.listeners = append(s.listeners, m)
	return m
}

// perInterface reports whether the holder is one of several sockets, each on an interface.
func (y *layout) perInterface() bool {
	return slices.ContainsFunc(y.slots, func(s *slot) bool { return s.links != nil })
}

// shared reports whether another process may listen at the holder's port.
func (y *layout) shared() bool { return y.opt.TCPListener != nil || socket.ReusesPort(y.holder) }

// obstructs says why a device that has just come cannot be served. Linux 6.12's cma_add_one
// gives up on a device if a wildcard listener cannot be put on it.
func (y *layout) obstructs(device string) error {
	link, soft := devices.SoftIWARP(os.DirFS("/"), device)
	if soft && y.holder != nil && (!y.perInterface() || y.listensOn(link)) {
		return check.Unavailable("Soft-iWARP needs the TCP port that this listener holds, so Linux lets no program use %s; "+
			"stop the listener, add the device anew, and listen again", device)
	}
	return nil
}

func (y *layout) providers() (listening []string, skipped []Skip) {
	for _, s := range y.slots {
		if len(s.listeners) > 0 {
			listening = append(listening, s.provider.Name())
		}
		for _, err := range s.errs {
			skipped = append(skipped, Skip{Provider: s.provider.Name(), Err: err})
		}
	}
	return listening, skipped
}

// listeners has the holder last, which is the order to close them in.
func (y *layout) listeners() (all []*member) {
	for _, s := range y.slots {
		for _, ln := range slices.Backward(s.listeners) {
			all = append(all, ln)
		}
	}
	return all
}

func (y *layout) close() error { return closeAll(y.listeners()) }

func closeAll(listeners []*member) error {
	var errs []error
	for _, ln := range listeners {
		errs = append(errs, ln.Close())
	}
	return errors.Join(errs...)
}

func isWildcard(addr rdma.Addr) bool {
	return addr.Path == "" && (!addr.IP.IsValid() || addr.IP.IsUnspecified())
}
