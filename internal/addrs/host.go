package addrs

import (
	"net"
	"net/netip"
	"slices"
)

// OfHost returns the addresses of this network namespace, each with the length of its network.
func OfHost() ([]netip.Prefix, error) {
	all, err := net.InterfaceAddrs()
	return prefixes(all), err
}

// OfInterface is OfHost for one interface. One that has just gone has none.
func OfInterface(link *net.Interface) []netip.Prefix {
	all, _ := link.Addrs()
	return prefixes(all)
}

// IsAssigned reports whether an interface is known to have ip. Trying to bind it would
// not tell, since a host may allow binding any address.
func IsAssigned(ip netip.Addr) bool {
	all, _ := OfHost()
	return slices.ContainsFunc(all, func(p netip.Prefix) bool { return p.Addr() == ip.Unmap().WithZone("") })
}

func prefixes(all []net.Addr) (found []netip.Prefix) {
	for _, a := range all {
		if p, err := netip.ParsePrefix(a.String()); err == nil {
			found = append(found, p)
		}
	}
	return found
}
