package rpcrdma

import (
	"context"
	"io"

	"github.com/weft/weft/internal/transport/relayview"
	"github.com/weft/weft/rdma"
)

// A relayView is what package nfs needs of a Conn beyond its methods. [relayview.RPC] has the contract.
type relayView struct{ *Conn }

var _ relayview.RPC[*Message] = relayView{}

func init() {
	relayview.OfRPC = func(conn io.Closer) io.Closer { return relayView{conn.(*Conn)} }
}

func (c relayView) MaxMessage() int { return c.opt.MaxMessage }

func (c relayView) PeerSeesPort() bool {
	// The first release has no mark. But it offers invalidation wherever its provider can,
	// which Linux's svc_rdma_accept never does.
	return c.theirs.weft || c.theirs.invalidate
}

func (c relayView) Probe(ctx context.Context) error {
	t := c.transport
	t.Lock()
	defer t.Unlock()
	if err := t.Wait(ctx, func() bool { return t.Room() > 0 }); err != nil {
		return t.Wrap("write", err)
	}
	op := rdma.OpWrite
	if c.server != nil && c.server.mayRead {
		op = rdma.OpRead
	}
	ticket, err := t.Post([]rdma.Work{{Op: op}})
	if err == nil {
		err = t.Wait(ctx, func() bool { return t.Finished(ticket) })
	}
	return t.Wrap("write", err)
}
