package smb

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/weft/weft/internal/gateway"
	"github.com/weft/weft/internal/transport/mrpool"
	"github.com/weft/weft/internal/transport/relayview"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/smbdirect"
)

// A relay is what the two kinds of connection have in common.
type relay struct {
	rdma     *smbdirect.Conn
	view     relayview.SMB[*smbdirect.Message] // of rdma
	tcp      *tcpConn
	user     mrpool.User
	accounts *accounts
	visit    *gateway.Visit
	pools    *pools

	requests, responses []packet // of the messages in hand

	ledger    ledger
	transfers atomic.Int64 // RDMA requests that are not yet answered
}

// init takes a channel that is closed when the client needs no more memory.
func (r *relay) init(direct *smbdirect.Conn, tcp *tcpConn, a *accounts, done <-chan struct{}) {
	r.rdma, r.tcp, r.accounts, r.pools = direct, tcp, a, a.pools.Load()
	r.view = relayview.OfSMB(direct).(relayview.SMB[*smbdirect.Message])
	r.user = mrpool.User{Endpoint: direct, Memory: direct, Binder: r.view.Binder(), Done: done}
	if domain := direct.Domain(); domain != nil { // a provider with domains knows the hints
		r.user.Memory, r.user.Hints = domain, rdma.AccessReadTarget|rdma.AccessRelaxed
	}
}

// fetchRDMA returns the start of the next message, or all of it if that is a compound.
func (r *relay) fetchRDMA(ctx context.Context) (parcel, error) {
	m, have, err := r.view.ReadStart(ctx)
	if err != nil {
		return parcel{}, err
	}
	p := parcel{data: m.Bytes(), have: have, message: m}
	if !p.whole() && isCompound(p.data) {
		return fetchMore(r.moreRDMA).all(ctx, p)
	}
	return p, nil
}

func (r *relay) moreRDMA(ctx context.Context, p parcel) (int, error) {
	return r.view.ReadMore(ctx, p.message)
}

// fetchTCP is fetchRDMA for the message of size bytes that is next over TCP.
func (r *relay) fetchTCP(ctx context.Context, pool *mrpool.Pool, size int, register bool) (parcel, error) {
	b, err := pool.Get(ctx, &r.user, size, register)
	if err != nil {
		return parcel{}, err
	}
	p := parcel{data: b.Data, buffer: b}
	if p.have, err = r.moreTCP(ctx, p); err != nil {
		b.Release()
		return parcel{}, err
	}
	if !p.whole() && isCompound(p.data) {
		return fetchMore(r.moreTCP).all(ctx, p)
	}
	return p, nil
}

func (r *relay) moreTCP(_ context.Context, p parcel) (int, error) {
	end := nextPiece(p.have, len(p.data))
	r.tcp.Pause() // the time since the last piece was ours
	return end, r.tcp.Fill(p.data[p.have:end])
}

// passRDMA sends p as it arrives.
func (r *relay) passRDMA(ctx context.Context, p *parcel) error {
	if p.whole() {
		return r.rdma.Write(ctx, p.data)
	}
	return r.view.WriteFrom(ctx, p.data, p)
}

// run relays until either side ends, and closes both.
func (r *relay) run(drain, abort context.Context, requests, responses pipeline, clientTCP bool) error {
	r.visit = gateway.VisitOf(abort)
	both := gateway.Relay{
		Requests: requests.run, Responses: responses.run,
		TCP: r.tcp.Conn, RDMA: r.rdma, HalfClose: clientTCP, Finish: r.ledger.drain,
		Linger: func(ctx context.Context) { r.ledger.linger(ctx, func() bool { return r.transfers.Load() > 0 }) },
	}
	return both.Run(drain, abort)
}

// admit splits a message from the client into r.requests, and reports whether to pass it on.
func (r *relay) admit(message []byte) (ok bool, err error) {
	if r.requests, err = split(r.requests[:0], message); err != nil {
		return false, err
	}
	if !r.ledger.admit(len(message), r.requests) {
		return false, nil
	}
	if len(r.requests) == 0 {
		r.visit.Count(len(message), 0)
	}
	for _, p := range r.requests {
		if p.command() == commandCancel {
			r.visit.Count(len(p), 0)
		} else {
			r.visit.Request(p.id(), p.traffic(false))
		}
	}
	return true, nil
}

// answer splits a message from the server into r.responses. The ledger must be told of its delivery.
func (r *relay) answer(message []byte) (err error) {
	if r.responses, err = split(r.responses[:0], message); err != nil {
		return fmt.Errorf("from the server: %w", err)
	}
	r.ledger.answer(r.responses)
	if len(r.responses) == 0 {
		r.visit.Count(0, len(message))
	}
	for _, p := range r.responses {
		if p.settles() { // so the time that a lock or a notification waits is no latency
			r.visit.Response(p.id(), p.traffic(true))
		} else {
			r.visit.Count(0, p.traffic(true))
		}
	}
	return nil
}
