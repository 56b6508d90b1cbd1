package auto

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"

	"github.com/weft/weft/internal/addrs"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/internal/handshake"
)

// listenBeside is for a device provider that needs the TCP port itself, as verbs
// does where a kernel iWARP device serves the address. It goes first. On a
// wildcard the device takes only its own interface, so the provider that would
// have held the port listens on each of the others.
func listenBeside(ctx context.Context, providers []rdma.Provider, device int, addr rdma.Addr, opt rdma.ListenOptions) (*layout, error) {
	first, err := providers[device].Listen(ctx, addr, opt)
	if err != nil {
		return nil, err
	}
	y := newLayout(providers, addr, opt)
	y.addr, y.device = first.Addr(), providers[device].Name()
	for i, s := range slices.Backward(y.slots) {
		switch {
		case i == device:
			y.add(s, first)
		case isWildcard(addr) && y.opt.PortHolder == nil:
			s.links, s.avoided = make(map[int]link), make(map[string]bool)
			for _, iface := range s.newLinks(interfaces()) {
				ln, err := s.provider.Listen(handshake.OnInterface(ctx, iface.Name), addr, y.opt)
				s.noteLink(iface, y.addBeside(s, iface.Name, ln, err))
			}
		default:
			ln, err := s.provider.Listen(ctx, addr, y.opt)
			y.addBeside(s, addr.IP.String(), ln, err)
		}
	}
	if err := ctx.Err(); err != nil {
		_ = y.close() // the first error is the one to tell
		return nil, err
	}
	return y, nil
}

// addBeside records the outcome of listening at where, and returns nil for a failure.
func (y *layout) addBeside(s *slot, where string, ln rdma.Listener, err error) *member {
	if errors.Is(err, syscall.EADDRINUSE) {
		err = fmt.Errorf("a kernel iWARP device holds the TCP port on %s for %s", where, y.device)
	}
	if err != nil {
		s.errs = slices.Insert(s.errs, 0, err)
		return nil
	}
	return y.add(s, ln)
}

// A link is a provider's listener on one network interface.
type link struct {
	name     string
	listener *member
}

// noteLink takes nil for an interface that cannot be listened on. Its name is then avoided for good, so
// that a device which goes, with or without the interface, finds the port free when it comes back.
func (s *slot) noteLink(iface net.Interface, ln *member) {
	if ln == nil {
		s.avoided[iface.Name] = true
	} else {
		s.links[iface.Index] = link{iface.Name, ln}
	}
}

func interfaces() []net.Interface {
	all, _ := net.Interfaces() // with none, only the device listens
	return all
}

// newLinks returns the interfaces that have addresses and have not been tried. Loopback
// comes first, so that its socket is the PortHolder for shared memory.
func (s *slot) newLinks(all []net.Interface) (found []net.Interface) {
	for _, iface := range all {
		switch _, tried := s.links[iface.Index]; {
		case tried, s.avoided[iface.Name]:
		case iface.Flags&net.FlagLoopback != 0:
			found = slices.Insert(found, 0, iface)
		case len(addrs.OfInterface(&iface)) > 0:
			found = append(found, iface)
		}
	}
	return found
}

// listensOn reports whether a socket is bound to the named interface.
func (y *layout) listensOn(name string) bool {
	for _, s := range y.slots {
		for _, l := range s.links {
			if l.name == name {
				return true
			}
		}
	}
	return false
}

// followLinks does for the sockets of s what the kernel does for one on the wildcard. Only
// the follower uses s.links and s.avoided.
func (f *follower) followLinks(s *slot) {
	all := interfaces()
	for index, l := range s.links {
		if len(all) > 0 && !slices.ContainsFunc(all, func(iface net.Interface) bool { return iface.Index == index }) {
			delete(s.links, index)
			f.retire(s, l.listener)
		}
	}
	for _, iface := range s.newLinks(all) {
		ln, err := s.provider.Listen(handshake.OnInterface(f.taking, iface.Name), f.layout.asked, f.layout.opt)
		if err != nil && !errors.Is(err, syscall.EADDRINUSE) {
			continue // such as a lack of descriptors, so the next look tries again
		}
		f.mu.Lock()
		added := f.layout.addBeside(s, iface.Name, ln, err)
		if added != nil {
			f.forward(added)
		}
		f.mu.Unlock()
		s.noteLink(iface, added)
	}
}

// retire closes ln once it has no more requests. That is no loss of its provider.
func (f *follower) retire(s *slot, ln *member) {
	f.mu.Lock()
	s.listeners = slices.DeleteFunc(slices.Clone(s.listeners), func(other *member) bool { return other == ln })
	f.retired = append(f.retired, ln)
	f.mu.Unlock()
	drainAll([]*member{ln})
}
