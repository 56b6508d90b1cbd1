package addrs

import (
	"net"
	"net/netip"
	"testing"

	"github.com/weft/weft/rdma"
)

func TestAdmit(t *testing.T) {
	allowed := []netip.Prefix{netip.MustParsePrefix("192.0.2.0/28"), netip.MustParsePrefix("fe80::/64")}
	tcp := func(text string) net.Addr { return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(text)) }
	for _, test := range []struct {
		peer            net.Addr
		always, ifNamed bool
	}{
		{tcp("127.0.0.9:1"), true, true},
		{tcp("[::1]:1"), true, true},
		{&net.UnixAddr{Name: "@"}, true, true},
		{tcp("192.0.2.15:1"), false, true},
		{tcp("[::ffff:192.0.2.1]:1"), false, true},
		{tcp("[fe80::1%eth0]:1"), false, true},
		{tcp("192.0.2.16:1"), false, false},
		{rdma.Addr{IP: netip.IPv6Loopback(), Native: true}, false, false},
		{&net.UDPAddr{IP: net.IPv6loopback}, false, false},
		{nil, false, false},
	} {
		if (Admit(nil, test.peer) == nil) != test.always || (Admit(allowed, test.peer) == nil) != test.ifNamed {
			t.Errorf("%+v is judged wrongly", test)
		}
	}
}
