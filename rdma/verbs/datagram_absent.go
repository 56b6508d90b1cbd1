//go:build !linux || !(amd64 || arm64) || noverbs

package verbs

import (
	"net/netip"

	"github.com/weft/weft/rdma"
)

func openDatagram(netip.Addr, rdma.Config) (rdma.DatagramEndpoint, error) { return nil, errAbsent }
