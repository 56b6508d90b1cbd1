package nfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/gateway"
	"github.com/weft/weft/internal/transport/relayview"
	"github.com/weft/weft/internal/wait/chans"
	"github.com/weft/weft/internal/wire/xdr"
	"github.com/weft/weft/rpcrdma"
)

// A relay passes messages between an RDMA and a TCP connection. It makes up no
// reply of its own but errors, so nothing is acknowledged that the server has not.
type relay struct {
	rdma       *rpcrdma.Conn
	view       rpcView // of rdma
	tcp        *recordConn
	clientRDMA bool      // which of the two leads to the client
	repair     *repairer // nil unless clientRDMA
	lease      *lease    // likewise
	screen     *screen   // nil if every call may pass
	visit      *gateway.Visit
	log        *slog.Logger
	limiter    *limiter
	warned     bool // of a message that was too long

	first atomic.Pointer[rpcrdma.Message] // read from rdma already

	inFlight atomic.Int64 // the client's calls; only ever too high
	draining atomic.Bool
	drained  chan struct{}
}

type rpcView = relayview.RPC[*rpcrdma.Message]

func viewOf(conn *rpcrdma.Conn) rpcView { return relayview.OfRPC(conn).(rpcView) }

func (r *relay) run(drain, abort context.Context) error {
	r.drained, r.visit = make(chan struct{}, 1), gateway.VisitOf(abort)
	r.view = viewOf(r.rdma)
	r.limiter = newLimiter(r.view.MaxMessage())
	both := gateway.Relay{Requests: r.fromTCP, Responses: r.fromRDMA, TCP: r.tcp.Conn, RDMA: r.rdma, HalfClose: !r.clientRDMA, Finish: r.finish}
	if r.clientRDMA {
		both.Requests, both.Responses = r.fromRDMA, r.fromTCP
	}
	return both.Run(drain, abort)
}

// finish waits until the calls in flight are answered. Later ones are dropped, and
// the client sends them again on its next connection.
func (r *relay) finish(ctx context.Context) {
	r.draining.Store(true)
	if r.inFlight.Load() > 0 {
		select {
		case <-r.drained:
		case <-ctx.Done():
		case <-time.After(stallTimeout):
		}
	}
}

func (r *relay) finishCall() {
	if r.inFlight.Add(-1) <= 0 && r.draining.Load() {
		chans.Signal(r.drained)
	}
}

// pass sends a message on, if it is to go. It may have only the start of its size bytes.
func (r *relay) pass(message []byte, size int, fromClient bool, send func() error) error {
	xid, direction, ok := xdr.Start(message)
	if !ok {
		return fmt.Errorf("the %s sent something that is not RPC", side(fromClient))
	}
	isCall, isReply := fromClient && direction == xdr.Call, !fromClient && direction == xdr.Reply
	if isCall && r.screen.denies(message) {
		return r.tcp.Send(xdr.AppendTooWeak(nil, xid))
	}
	if isCall {
		r.inFlight.Add(1)
		if r.draining.Load() {
			r.finishCall()
			return nil
		}
		r.lease.note(xid)
		r.visit.Request(uint64(xid), size)
		r.limiter.call(message)
	}
	if isReply {
		r.limiter.reply(xid, message)
	}
	switch err := send(); {
	case errors.Is(err, rpcrdma.ErrUnexpectedReply):
	case err != nil:
		return fmt.Errorf("to the %s: %w", side(!fromClient), err)
	case isReply:
		r.visit.Response(uint64(xid), size)
		r.finishCall()
	}
	return nil
}

func side(client bool) string {
	if client {
		return "client"
	}
	return "server"
}

// fromRDMA has two goroutines, so that one call's data is fetched while another's is
// fetched too, or goes out over TCP. RPC needs no order.
func (r *relay) fromRDMA(ctx context.Context, fail func(error)) error {
	other := make(chan error)
	go func() { other <- r.forward(ctx, fail) }()
	return cmp.Or(r.forward(ctx, fail), <-other)
}

func (r *relay) next(ctx context.Context) (*rpcrdma.Message, error) {
	if m := r.first.Swap(nil); m != nil {
		return m, nil
	}
	return r.view.BeginMessage(ctx)
}

func (r *relay) forward(ctx context.Context, fail func(error)) error {
	for {
		m, err := r.next(ctx)
		if err != nil {
			return err
		}
		lost, undelivered := r.toTCP(m)
		m.Release()
		if lost != nil {
			return lost
		}
		if undelivered != nil {
			fail(undelivered)
			return nil
		}
	}
}

// toTCP passes a large call on as it arrives. A server acts only on whole records, so it never
// acts on one whose rest is lost.
func (r *relay) toTCP(m *rpcrdma.Message) (lost, undelivered error) {
	message := m.Bytes()
	have, _ := r.view.Await(m, -1)
	have, lost = r.view.Await(m, have) // until data comes, other calls may go first
	if lost != nil {
		return lost, nil
	}
	more := func(sent int) (have int, _ error) {
		have, lost = r.view.Await(m, sent)
		if have == len(message) {
			r.limiter.call(message)
		}
		return have, lost
	}
	r.repair.noteCall(message[:have])
	undelivered = r.pass(message[:have], len(message), r.clientRDMA, func() error { return r.tcp.SendGrowing(message, have, more) })
	return lost, undelivered
}

func (r *relay) fromTCP(ctx context.Context, fail func(error)) error {
	var undelivered error
	alloc := func(size int) (m *rpcrdma.Message, _ error) {
		m, undelivered = r.rdma.NewMessage(ctx, size)
		return m, undelivered
	}
	grown := func(m *rpcrdma.Message, size int) {
		if !r.repair.willMove(m.Bytes()[:size]) {
			r.view.WriteAhead(m, size)
		}
	}
	for undelivered == nil {
		m, size, err := r.tcp.read(alloc, grown, r.view.MaxMessage(), attributesSize3)
		switch skipped, isOversized := err.(*oversized); { //nolint:errorlint // never wrapped, and this is the data path
		case err == nil:
			undelivered = r.toRDMA(ctx, m, size)
		case isOversized:
			undelivered = r.failCall(ctx, skipped)
		case undelivered == nil:
			return err
		}
	}
	fail(undelivered)
	return nil
}

// toRDMA takes m over, whose first size bytes are a record.
func (r *relay) toRDMA(ctx context.Context, m *rpcrdma.Message, size int) (err error) {
	if size, err = r.repair.fixReply(ctx, m.Bytes(), size); err == nil {
		m.Truncate(size)
		err = r.pass(m.Bytes(), size, !r.clientRDMA, func() error {
			sent := m
			m = nil
			return r.rdma.WriteMessage(ctx, sent)
		})
	}
	if m != nil {
		m.Release()
	}
	return err
}
