//go:build linux && (amd64 || arm64) && !noverbs

package verbs

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/weft/weft/internal/addrs"
	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/verbs/internal/ibv"
)

var errNeedsTCPPort = check.Unsupported("an iWARP device needs the TCP port")

// A spread stands in for a wildcard that must leave the TCP port alone. The kernel puts a wildcard
// on every device or on none, and only its own users can leave iWARP out. So the listener binds
// each address of the other devices instead.
type spread struct {
	ipv4, ipv6 bool
	places     map[netip.Addr]place
}

func (h host) hasIWARP() bool { return slices.ContainsFunc(h.list(sysDevices), h.isIWARP) }

func (h host) isIWARP(device string) bool {
	return strings.HasSuffix(h.read(sysDevices, device, "node_type"), "RNIC")
}

// openSpread needs the listener's lock.
func (l *listener) openSpread(opt rdma.ListenOptions) (err error) {
	l.spread = &spread{ipv4: l.addr.IP.Is4() || !opt.IPv6Only, ipv6: l.addr.IP.Is6()}
	if l.spread.places, err = l.spread.locate(); err != nil {
		return err
	}
	if len(l.spread.places) == 0 {
		return errNeedsTCPPort
	}
	for ip := range l.spread.places {
		if err := l.openAt(ip, opt); err != nil {
			return err
		}
	}
	return nil
}

// locate asks the kernel which of the host's addresses are on InfiniBand or RoCE, and where.
func (s *spread) locate() (map[netip.Addr]place, error) {
	assigned, err := addrs.OfHost()
	if err != nil {
		return nil, err
	}
	places := make(map[netip.Addr]place)
	for _, prefix := range assigned {
		ip := prefix.Addr()
		if !ip.IsGlobalUnicast() || ip.Is4() && !s.ipv4 || ip.Is6() && !s.ipv6 {
			continue
		}
		h, err := newHandle(bystander{})
		if err != nil {
			return nil, err
		}
		if local, err := ibv.NewSockaddr(rdma.Addr{IP: ip}); err == nil && h.id.Bind(local) == nil && h.id.Context != nil {
			if d, err := h.attach(); err == nil && !d.iwarp {
				places[ip] = place{h.id.Context, h.id.Port}
			}
		}
		h.close()
	}
	return places, nil
}

// check passes over a want of descriptors or memory, which says nothing about the listener.
func (s *spread) check() error {
	if now, err := s.locate(); err == nil && !maps.Equal(now, s.places) {
		return check.Unavailable("the addresses of the InfiniBand and RoCE devices have changed")
	}
	return nil
}
