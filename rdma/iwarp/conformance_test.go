package iwarp

import (
	"net/netip"
	"testing"

	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/rdmatest"
)

func TestConformance(t *testing.T) {
	for name, p := range map[string]Provider{
		"default":    {},
		"CRC":        {CRC: true},
		"revision 1": {Revision1: true},
		"small FPDU": {MaxFPDU: 1021},
		"portable":   {portable: true},
	} {
		t.Run(name, func(t *testing.T) { rdmatest.TestProvider(t, p, loopback) })
	}
	t.Run("IPv6", func(t *testing.T) {
		addr := rdma.Addr{IP: netip.IPv6Loopback()}
		needIPv6(t)
		rdmatest.TestProvider(t, Provider{}, addr)
	})
}

func needIPv6(t *testing.T) {
	l, err := Provider{}.Listen(t.Context(), rdma.Addr{IP: netip.IPv6Loopback()}, rdma.ListenOptions{})
	if err != nil {
		t.Skipf("this machine has no IPv6 loopback: %v", err)
	}
	must(t, l.Close())
}
