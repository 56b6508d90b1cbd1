//go:build !linux

package shm

import (
	"context"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/rdma"
)

var errNotLinux = check.Unavailable("shared memory needs Linux")

// Resolve implements [rdma.Provider].
func (Provider) Resolve(context.Context, rdma.Route, rdma.Config) (rdma.Outgoing, error) {
	return nil, errNotLinux
}

// Listen implements [rdma.Provider].
func (Provider) Listen(context.Context, rdma.Addr, rdma.ListenOptions) (rdma.Listener, error) {
	return nil, errNotLinux
}
