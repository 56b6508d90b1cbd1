package beegfs

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/weft/weft/internal/addrs"
)

// InterfaceStats describes a pool's use of one of PoolConfig.Interfaces.
type InterfaceStats struct {
	Name       string
	Open, Idle int    // connections now, with those being made among the open
	Uses       uint64 // how often one was taken from the pool
	Failures   uint64 // attempts to connect that failed
	LastError  error  // of the last of them
}

// A localInterface is guarded by its pool, but for its name.
type localInterface struct {
	stats  InterfaceStats
	chosen uint64    // Pool.choices when it was last chosen
	blamed time.Time // when it failed where another worked
}

// dialInterfaces tries r from each interface in order of merit.
func (p *Pool) dialInterfaces(ctx context.Context, r Route) (c *PoolConn, skips []Skip) {
	var failed []*localInterface
	for len(failed) < len(p.interfaces) && ctx.Err() == nil {
		via := p.choose(failed)
		name := via.stats.Name
		source, err := sourceAddr(name, r.Addr.Addr().Unmap())
		if err == nil {
			d := p.cfg.Dialer
			d.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(source, 0))
			c, err = p.connect(ctx, r, d)
		}
		p.mu.Lock()
		if err == nil {
			// Only now are the failures known not to be the peer's.
			for _, other := range failed {
				other.blamed = time.Now()
			}
			via.blamed, c.via, c.path.Interface = time.Time{}, via, name
			p.mu.Unlock()
			break
		}
		via.stats.Open--
		via.stats.Failures++
		via.stats.LastError = err
		p.mu.Unlock()
		failed, skips = append(failed, via), append(skips, Skip{Route: r, Interface: name, Err: err})
	}
	return c, skips
}

// choose counts a connection on the best interface that has not been tried. The one
// with the fewest wins, so none passes its share while another works.
func (p *Pool) choose(tried []*localInterface) *localInterface {
	p.mu.Lock()
	defer p.mu.Unlock()
	penalty := func(via *localInterface) int {
		switch expiry := p.cfg.FallbackExpiry; {
		case slices.Contains(tried, via):
			return 2
		case !via.blamed.IsZero() && (expiry < 0 || time.Since(via.blamed) < expiry):
			return 1
		}
		return 0
	}
	best := slices.MinFunc(p.interfaces, func(a, b *localInterface) int {
		return cmp.Or(penalty(a)-penalty(b), a.stats.Open-b.stats.Open, cmp.Compare(a.chosen, b.chosen))
	})
	p.choices++
	best.chosen = p.choices
	best.stats.Open++
	return best
}

// sourceAddr returns the address to reach peer from on the named interface. It is
// looked up for each connection, since interfaces come and go.
func sourceAddr(name string, peer netip.Addr) (netip.Addr, error) {
	if ip, err := netip.ParseAddr(name); err == nil {
		return ip, nil
	}
	iface, err := net.InterfaceByName(name)
	if err != nil {
		return netip.Addr{}, err
	}
	if iface.Flags&net.FlagUp == 0 || iface.Flags&net.FlagRunning == 0 {
		return netip.Addr{}, errors.New("the interface is down")
	}
	var best netip.Addr
	for _, prefix := range addrs.OfInterface(iface) {
		ip := prefix.Addr()
		if ip.Is4() != peer.Is4() || ip.IsLinkLocalUnicast() != peer.IsLinkLocalUnicast() {
			continue
		}
		if !best.IsValid() || prefix.Contains(peer.WithZone("")) {
			best = ip
		}
	}
	if !best.IsValid() {
		return best, errors.New("the interface has no address of the peer's family")
	}
	if best.IsLinkLocalUnicast() {
		best = best.WithZone(name)
	}
	return best, nil
}
