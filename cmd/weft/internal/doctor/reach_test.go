package doctor

import (
	"context"
	"io"
	"log/slog"
	"net/netip"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/rsocket"
	"github.com/weft/weft/internal/testutil/prototest"
	"github.com/weft/weft/internal/transport/accept"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
	"github.com/weft/weft/rdma/iwarp"
)

func newAnswerer() *Answerer {
	return NewAnswerer(func() []netip.Prefix { return nil }, slog.New(slog.DiscardHandler))
}

func listen(t *testing.T, a *Answerer) *weft.Listener {
	ctx := t.Context()
	if a != nil {
		ctx = accept.Divert(ctx, a.Answer)
	}
	ln, err := new(weft.ListenConfig).Listen(ctx, "rdma", "127.0.0.1:0")
	prototest.Must(t, err)
	t.Cleanup(func() { ln.Close() })
	return ln
}

func TestReachMovesDataThatNoProgramSees(t *testing.T) {
	for _, provider := range []string{"iwarp", "shm"} {
		if provider == "shm" && runtime.GOOS != "linux" {
			continue
		}
		ln := listen(t, newAnswerer())
		r := This().Reach(t.Context(), provider, ln.Addr().String())
		if trial := r.Trials[0]; !r.Works || trial.Sent != lentSize || trial.Received != lentSize || len(r.Findings) > 0 {
			t.Errorf("with a daemon: %+v", r)
		}
		if _, err := ln.TryAccept(); err == nil {
			t.Error("the daemon got a client")
		}

		ln = listen(t, nil)
		r = This().Reach(t.Context(), provider, ln.Addr().String())
		if trial := r.Trials[0]; !r.Works || trial.Sent < 4096 || trial.Received != 0 || !strings.Contains(r.Findings[0].Cause, "only towards") {
			t.Errorf("with any other listener: %+v", r)
		}
		c, err := ln.Accept()
		prototest.Must(t, err)
		if got, err := io.ReadAll(c); len(got) > 0 || err != nil {
			t.Errorf("over %s, the listener's program read %d bytes, and then %v", provider, len(got), err)
		}
		c.Close()
	}
}

// A lossy path fails as a device does that is out of retries, at the first op of this size.
type lossy struct {
	iwarp.Provider
	op    rdma.Op
	size  int
	cause error
}

type lossyEndpoint struct {
	rdma.Outgoing
	lossy
	failed atomic.Bool
}

func (p lossy) Resolve(ctx context.Context, route rdma.Route, cfg rdma.Config) (rdma.Outgoing, error) {
	ep, err := p.Provider.Resolve(ctx, route, cfg)
	return &lossyEndpoint{Outgoing: ep, lossy: p}, err
}

func (e *lossyEndpoint) Post(work []rdma.Work) (bool, error) {
	if work[0].Op == e.op && work[0].Len() >= e.size {
		e.failed.Store(true)
		return false, nil
	}
	return e.Outgoing.Post(work)
}

func (e *lossyEndpoint) Poll(dst []rdma.Completion) (int, error) {
	if e.failed.Load() {
		return 0, e.cause
	}
	return e.Outgoing.Poll(dst)
}

func TestWhatVanishesIsNamed(t *testing.T) {
	for _, c := range []struct {
		answerer *Answerer
		path     lossy
		works    bool
		want     string
	}{
		{newAnswerer(), lossy{op: rdma.OpWrite, size: 1500, cause: syscall.ETIMEDOUT}, false, "MTU mismatch: the handshake and 1024 bytes pass, but 2048 bytes to"},
		{newAnswerer(), lossy{op: rdma.OpRead, size: 4000, cause: syscall.ETIMEDOUT}, false, "MTU mismatch: the handshake and 2048 bytes pass, but 4096 bytes from"},
		{newAnswerer(), lossy{op: rdma.OpWrite, size: 20000, cause: syscall.ETIMEDOUT}, false, "a burst of 65536"},
		{newAnswerer(), lossy{op: rdma.OpWrite, cause: syscall.ETIMEDOUT}, false, "not even 64"},
		{nil, lossy{op: rdma.OpWrite, size: 1500, cause: syscall.ETIMEDOUT}, false, "MTU mismatch"},
		{nil, lossy{op: rdma.OpWrite, cause: syscall.ECONNRESET}, true, "hung up"},
	} {
		v := &visit{Trial: Trial{Address: listen(t, c.answerer).Addr().String()}, patience: time.Minute}
		r := v.run(t.Context(), auto.Dialer{Providers: []rdma.Provider{c.path}}, "iwarp")
		if r.Works != c.works || r.Trials[0].HungUp != c.works || len(r.Findings) != 1 || !strings.Contains(r.Findings[0].Cause, c.want) {
			t.Errorf("got %+v, want %q", r, c.want)
		}
	}
}

// fromAfar is a request that seems to come from another host.
type fromAfar struct{ rdma.Request }

func (fromAfar) RemoteAddr() rdma.Addr { return rdma.Addr{IP: netip.MustParseAddr("192.0.2.17")} }

func TestAStrangerIsToldTheCure(t *testing.T) {
	a := newAnswerer()
	ctx := accept.Divert(t.Context(), func(ctx context.Context, r rdma.Request) bool { return a.Answer(ctx, fromAfar{r}) })
	ln, err := new(weft.ListenConfig).Listen(ctx, "rdma", "127.0.0.1:0")
	prototest.Must(t, err)
	defer ln.Close()
	for _, provider := range []string{"iwarp", "shm"} {
		if provider == "shm" && runtime.GOOS != "linux" {
			continue
		}
		if r := This().Reach(t.Context(), provider, ln.Addr().String()); r.Works || len(r.Findings) != 1 || !strings.Contains(r.Findings[0].Cure, "--allow") {
			t.Errorf("got %+v", r)
		}
	}
}

// A knock is a request that cannot be opened.
type knock struct {
	rdma.Request
	from  string
	hello []byte
}

func (k knock) Provider() string                      { return "none" }
func (k knock) LocalAddr() rdma.Addr                  { return rdma.Addr{} }
func (k knock) RemoteAddr() rdma.Addr                 { return rdma.Addr{IP: netip.MustParseAddr(k.from)} }
func (k knock) Params() rdma.Params                   { return rdma.Params{PrivateData: k.hello} }
func (knock) Open(rdma.Config) (rdma.Endpoint, error) { return nil, syscall.ENOMEM }
func (knock) Reject([]byte) error                     { return nil }

func TestWhomAnAnswererServes(t *testing.T) {
	ep, err := iwarp.Provider{}.Resolve(t.Context(), rdma.Route{Remote: rdma.Addr{IP: netip.MustParseAddr("127.0.0.1"), Port: 1}}, rdma.Config{})
	prototest.Must(t, err)
	defer ep.Close()
	visit, err := rsocket.NewVisit(ep, mark)
	prototest.Must(t, err)

	a, hello := NewAnswerer(func() []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix("192.0.2.0/28")} }, slog.New(slog.DiscardHandler)), visit.Hello
	for range 2 * maxVisitors {
		if !a.Answer(t.Context(), knock{from: "192.0.2.1", hello: hello}) {
			t.Fatal("a doctor that is allowed was not served")
		}
	}
	if a.Answer(t.Context(), knock{from: "192.0.2.1", hello: hello[:len(hello)-1]}) {
		t.Error("an ordinary client was served")
	}
	for range maxVisitors {
		a.visitors <- struct{}{}
	}
	if a.Answer(t.Context(), knock{from: "192.0.2.1", hello: hello}) {
		t.Error("one doctor too many was served")
	}
}
