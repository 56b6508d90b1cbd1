//go:build !linux || !(amd64 || arm64) || noverbs

package verbs

import (
	"context"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/rdma"
)

var errAbsent = check.Unavailable("this build cannot use RDMA devices: build for linux/amd64 or linux/arm64 without the noverbs tag")

func resolve(context.Context, rdma.Route, rdma.Config) (rdma.Outgoing, error) {
	return nil, errAbsent
}

func listen(context.Context, rdma.Addr, rdma.ListenOptions) (rdma.Listener, error) {
	return nil, errAbsent
}
