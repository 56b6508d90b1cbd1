package smb

import (
	"bytes"
	"context"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"
)

var everyone = []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0")}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// noise returns n bytes that differ from those of any other n.
func noise(n int) []byte {
	b, source := make([]byte, n+8), rand.NewPCG(uint64(n), 1)
	for i := 0; i < n; i += 8 {
		le.PutUint64(b[i:], source.Uint64())
	}
	return b[:n:n]
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// A journal is a log that is shown if the test fails.
type journal struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (j *journal) Write(b []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.text.Write(b)
}

func (j *journal) await(t testing.TB, text string) {
	t.Helper()
	eventually(t, "the log to say "+text, func() bool {
		j.mu.Lock()
		defer j.mu.Unlock()
		return strings.Contains(j.text.String(), text)
	})
}

// A daemon is a running Gateway or Connector.
type daemon struct {
	journal
	address string
	stop    func()
}

func (d *daemon) run(t testing.TB, serve func(context.Context) error) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- serve(ctx) }()
	d.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(func() {
		if d.stop(); t.Failed() {
			t.Log(d.text.String())
		}
	})
}

func startGateway(t testing.TB, g *Gateway, network, address string) *daemon {
	t.Helper()
	d := new(daemon)
	g.Options.Log = slog.New(slog.NewTextHandler(d, nil))
	ln, err := g.Listen(context.Background(), network, address)
	must(t, err)
	d.address = ln.Addr().String()
	d.run(t, func(ctx context.Context) error { return g.Serve(ctx, ln) })
	return d
}

func startConnector(t testing.TB, c *Connector) *daemon {
	t.Helper()
	d := new(daemon)
	c.Options.Log = slog.New(slog.NewTextHandler(d, nil))
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	d.address = ln.Addr().String()
	d.run(t, func(ctx context.Context) error { return c.Serve(ctx, ln) })
	return d
}
