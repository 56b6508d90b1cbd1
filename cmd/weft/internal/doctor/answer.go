package doctor

import (
	"context"
	"encoding/binary"
	"log/slog"
	"net/netip"
	"time"

	"github.com/weft/weft/internal/addrs"
	"github.com/weft/weft/internal/rsocket"
	"github.com/weft/weft/rdma"
)

const (
	// mark follows a doctor's hello, and opens the answer of a listener that knows it.
	// The address and key of a buffer of lentSize bytes come next.
	mark       = "doctor/1"
	answerSize = len(mark) + 8 + 4
	lentSize   = 256 << 10

	// stranger is the private data with which a doctor is rejected whose host is not allowed.
	stranger = mark + " not allowed"

	maxVisitors = 4
	visitTime   = time.Minute
)

// An Answerer lends memory to other hosts' doctors, which write to it and read it back.
type Answerer struct {
	allow    func() []netip.Prefix
	log      *slog.Logger
	visitors chan struct{} // a token for each
}

// NewAnswerer returns one that serves loopback and the networks that allow returns.
func NewAnswerer(allow func() []netip.Prefix, log *slog.Logger) *Answerer {
	return &Answerer{allow: allow, log: log, visitors: make(chan struct{}, maxVisitors)}
}

// Answer serves a doctor's request to its end, or tells it that its host is not allowed.
// Any other is left to the listener's protocol.
func (a *Answerer) Answer(ctx context.Context, request rdma.Request) (taken bool) {
	peer := addrs.Net(request.RemoteAddr())
	if !rsocket.Marked(request, mark) {
		return false
	}
	log := a.log.With("client", peer.String(), "provider", request.Provider())
	if err := addrs.Admit(a.allow(), peer); err != nil {
		log.Warn("doctor refused", "error", err)
		_ = request.Reject([]byte(stranger)) // the dialer may have left already
		return true
	}
	select {
	case a.visitors <- struct{}{}:
		defer func() { <-a.visitors }()
	default:
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, visitTime)
	defer cancel()
	if err := lend(ctx, request); err != nil {
		log.Warn("doctor not answered", "error", err)
	} else {
		log.Info("doctor answered")
	}
	return true
}

func lend(ctx context.Context, request rdma.Request) error {
	ep, err := request.Open(rdma.Config{SendQueue: 4, ReceiveQueue: 4})
	if err != nil {
		_ = request.Reject(nil) // the dialer may have left already
		return err
	}
	defer ep.Close()
	lent, err := ep.Alloc(lentSize, rdma.AccessRemoteWrite|rdma.AccessRemoteRead)
	if err != nil {
		return err
	}
	answer := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64([]byte(mark), lent.Remote.Addr), lent.Remote.Key)
	if err := request.Accept(ctx, rdma.Params{PrivateData: answer, ReadsIn: 1}); err != nil {
		return err
	}
	_, _ = rdma.Await(ctx, ep, make([]rdma.Completion, 1)) // nothing is posted, so this is the end, which is the doctor's to judge
	return nil
}

// parseAnswer returns the buffer that an Answerer has lent.
func parseAnswer(b []byte) (_ rdma.Remote, ok bool) {
	if len(b) < answerSize || string(b[:len(mark)]) != mark {
		return rdma.Remote{}, false
	}
	b = b[len(mark):]
	return rdma.Remote{Addr: binary.BigEndian.Uint64(b), Key: binary.BigEndian.Uint32(b[8:])}, true
}
