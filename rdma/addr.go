package rdma

import (
	"net/netip"
	"strconv"
)

// An Addr is the address of an endpoint or a listener: an IP address and port,
// a native InfiniBand address and port, or the path of a socket.
type Addr struct {
	// IP is never an IPv4-mapped address. To a listener, the zero IP means
	// every address of both families.
	IP   netip.Addr
	Port uint16

	// Native says that IP holds an InfiniBand GID (AF_IB).
	Native bool

	// Path, if set, stands for all of the above. It lets processes that share
	// a file system but no network meet for shared memory.
	Path string
}

// AddrFrom converts an IP address and port.
func AddrFrom(ap netip.AddrPort) Addr {
	return Addr{IP: ap.Addr().Unmap(), Port: ap.Port()}
}

// AddrPort returns the IP address and port.
func (a Addr) AddrPort() netip.AddrPort { return netip.AddrPortFrom(a.IP, a.Port) }

// Network implements net.Addr.
func (a Addr) Network() string { return "rdma" }

// String returns "host:port", "gid:[GID]:port" or the path.
func (a Addr) String() string {
	switch {
	case a.Path != "":
		return a.Path
	case !a.IP.IsValid():
		return ":" + strconv.Itoa(int(a.Port))
	case a.Native:
		return "gid:" + a.AddrPort().String()
	}
	return a.AddrPort().String()
}
