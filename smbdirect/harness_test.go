package smbdirect

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"runtime"
	"testing"
	"time"

	"github.com/weft/weft/internal/link"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/rdmatest"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func bounded(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

// noise returns n bytes that differ from those of any other n.
func noise(n int) []byte {
	b, source := make([]byte, n+8), rand.NewPCG(uint64(n), 1)
	for i := 0; i < n; i += 8 {
		le.PutUint64(b[i:], source.Uint64())
	}
	return b[:n:n]
}

func newFake(t *testing.T, cfg rdmatest.FakeConfig) []rdma.Provider {
	fake := rdmatest.NewFake(cfg)
	t.Cleanup(func() { must(t, errors.Join(fake.Misuse(), fake.Leaks())) })
	return []rdma.Provider{fake}
}

// hostNetworks are the providers that need no device.
func hostNetworks() []string {
	if runtime.GOOS == "linux" {
		return []string{"shm", "iwarp"}
	}
	return []string{"iwarp"}
}

func listen(t testing.TB, network string, lc ListenConfig) *Listener {
	ln, err := lc.Listen(bounded(t), network, "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { ln.Close() })
	return ln
}

func pair(t testing.TB, network string, providers []rdma.Provider, dialling, listening Options) (client, server *Conn) {
	t.Helper()
	ln := listen(t, network, ListenConfig{Options: listening, Providers: providers})
	client, err := (&Dialer{Options: dialling, Providers: providers}).DialConn(bounded(t), network, ln.Addr().String())
	must(t, err)
	t.Cleanup(func() { client.Close() })
	server, err = ln.AcceptConn(bounded(t))
	must(t, err)
	t.Cleanup(func() { server.Close() })
	return client, server
}

// A rawPeer sends whatever a test tells it to.
type rawPeer struct {
	link     *link.Link
	received [][]byte
}

var rawConfig = link.Config{Receives: 256, ReceiveSize: 2048, Sends: 16, SendSize: 2048}

func (p *rawPeer) Receive(message []byte, _ uint32) error {
	p.received = append(p.received, append([]byte(nil), message...))
	p.link.Release()
	return nil
}
func (*rawPeer) Settle() {}
func (*rawPeer) Ended()  {}

func openRaw(t *testing.T, ep rdma.Endpoint, connect func() error) *rawPeer {
	l, err := link.Open(ep, rawConfig)
	must(t, err)
	must(t, connect())
	p := &rawPeer{link: l}
	l.Start(p)
	t.Cleanup(p.close)
	return p
}

func dialRaw(t *testing.T, providers []rdma.Provider, ln *Listener) *rawPeer {
	ep, err := providers[0].Resolve(bounded(t), rdma.Route{Remote: addrOf(ln)}, rawConfig.Endpoint())
	must(t, err)
	return openRaw(t, ep, func() error {
		_, err := ep.Connect(bounded(t), rdma.Params{})
		return err
	})
}

func (p *rawPeer) close() {
	p.link.Lock()
	defer p.link.Unlock()
	p.link.Close(time.Second)
}

// send ignores failure, since tests provoke the other side into leaving.
func (p *rawPeer) send(messages ...[]byte) {
	p.link.Lock()
	defer p.link.Unlock()
	for _, b := range messages {
		if p.link.AwaitRoom(context.Background()) == nil {
			_ = p.link.TrySend(&link.Message{Parts: [3][]byte{b}})
		}
	}
}

func (p *rawPeer) next(t *testing.T) (b []byte) {
	t.Helper()
	p.link.Lock()
	defer p.link.Unlock()
	must(t, p.link.Wait(bounded(t), func() bool { return len(p.received) > 0 }))
	b, p.received = p.received[0], p.received[1:]
	return b
}

func (p *rawPeer) nextFragment(t *testing.T) fragment {
	t.Helper()
	f, err := parseFragment(p.next(t))
	must(t, err)
	return f
}

// windows is the offer that the specification gives for Windows.
var windows = offer{minVersion: version, maxVersion: version, requested: 255, preferredSend: 1364, maxReceive: 2048, maxFragmented: 1 << 20}

func rawPair(t *testing.T, opt Options) (*rawPeer, *Conn) {
	providers := newFake(t, rdmatest.FakeConfig{})
	ln := listen(t, "rdma", ListenConfig{Options: opt, Providers: providers})
	p := dialRaw(t, providers, ln)
	p.send(windows.encodeRequest())
	p.next(t)
	c, err := ln.AcceptConn(bounded(t))
	must(t, err)
	t.Cleanup(func() { c.Close() })
	return p, c
}

func addrOf(ln *Listener) rdma.Addr { return rdma.AddrFrom(ln.Addr().(*net.TCPAddr).AddrPort()) }

func (f fragment) encode() []byte { return append(f.header(new([dataOffset]byte)), f.data...) }
