package verbs

import (
	"net/netip"

	"github.com/weft/weft/rdma"
)

var _ rdma.DatagramProvider = Provider{}

// OpenDatagram implements rdma.DatagramProvider. InfiniBand and RoCE have
// datagrams; iWARP does not.
func (Provider) OpenDatagram(local netip.Addr, cfg rdma.Config) (rdma.DatagramEndpoint, error) {
	return openDatagram(local, cfg)
}
