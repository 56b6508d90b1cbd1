package iwarp

import (
	"net/netip"
	"testing"

	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/rdmatest"
)

var loopback = rdma.Addr{IP: netip.AddrFrom4([4]byte{127, 0, 0, 1})}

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
}
