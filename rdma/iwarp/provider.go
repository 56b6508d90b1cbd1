// Package iwarp is the iWARP provider: RDMA over an ordinary TCP connection.
package iwarp

import (
	"context"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/rdma"
)

// Provider implements rdma.Provider. The zero value works.
type Provider struct {
	CRC       bool
	MaxFPDU   int
	Revision1 bool
}

// Name returns "iwarp".
func (Provider) Name() string { return "iwarp" }

// Resolve implements rdma.Provider.
func (Provider) Resolve(context.Context, rdma.Route, rdma.Config) (rdma.Outgoing, error) {
	return nil, check.Unavailable("iwarp: not yet implemented")
}

// Listen implements rdma.Provider.
func (Provider) Listen(context.Context, rdma.Addr, rdma.ListenOptions) (rdma.Listener, error) {
	return nil, check.Unavailable("iwarp: not yet implemented")
}
