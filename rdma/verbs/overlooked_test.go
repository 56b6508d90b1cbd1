//go:build linux && (amd64 || arm64) && !noverbs

package verbs

import (
	"io"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/weft/weft/internal/testutil/lab"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/internal/sockdiag"
	"github.com/weft/weft/rdma/verbs/internal/ibv"
)

const (
	mpaRequest = "MPA ID Req Frame\x10\x02\x00\x04\x00\x01\x00\x01" // revision 2, one Read each way
	firstSend  = "\x00\x16\x41\x43\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x01\x00\x00\x00\x00call\x00\x00\x00\x00"
)

// requestByHand starts a handshake with Soft-iWARP from a plain TCP socket.
func requestByHand(t *testing.T, listen, ip netip.Addr) (net.Conn, rdma.Request, *endpoint) {
	t.Helper()
	l := listenAt(t, rdma.Addr{IP: listen}, rdma.ListenOptions{})
	peer, err := net.Dial("tcp", netip.AddrPortFrom(ip, l.Addr().Port).String())
	must(t, err)
	t.Cleanup(func() { _ = peer.Close() })
	must(t, peer.SetDeadline(time.Now().Add(patience)))
	_, err = io.WriteString(peer, mpaRequest)
	must(t, err)
	r, err := l.Next(bounded(t))
	must(t, err)
	ep, err := r.Open(rdma.Config{})
	must(t, err)
	t.Cleanup(func() { _ = ep.Close() })
	return peer, r, ep.(*endpoint)
}

// A frame sent before the accept is in the same state as one that loses the race with it.
func TestAFirstFrameThatSoftIWARPOverlooksIsDelivered(t *testing.T) {
	d := lab.Devices(t)[1]
	for name, c := range map[string]struct{ listen, dial netip.Addr }{
		"IPv4": {d.IP, d.IP}, "IPv6": {d.IP6, d.IP6}, "wildcard": {dial: d.IP},
	} {
		t.Run(name, func(t *testing.T) {
			peer, r, e := requestByHand(t, c.listen, c.dial)
			to := alloc(t, e, 4, 0)
			must(t, e.PostReceive([]rdma.Receive{{Local: to.Slice(0, 4)}}))
			_, err := io.WriteString(peer, firstSend)
			must(t, err)
			for ctx, got := bounded(t), (sockdiag.Socket{}); int(got.Arrived) != len(mpaRequest+firstSend) || int(got.Unread) != len(firstSend); {
				got, err = sockdiag.Connection(e.local.AddrPort(), e.remote.AddrPort())
				must(t, err)
				must(t, ctx.Err())
			}
			must(t, r.Accept(bounded(t), reads))

			const readRequestSize = 52
			sent := make([]byte, len(mpaRequest)+readRequestSize)
			_, err = io.ReadFull(peer, sent)
			must(t, err)
			read := sent[len(mpaRequest):]
			if read[3] != 0x41 || [4]byte(read[32:]) != [4]byte{} {
				t.Fatalf("%x is not an empty Read", read)
			}
			if n, err := e.Poll(make([]rdma.Completion, 1)); n != 0 || err != nil {
				t.Fatalf("the driver did not overlook the frame: %d completions, %v", n, err)
			}
			_, err = peer.Write(slices.Concat([]byte{0, 14, 0xc1, 0x42}, read[20:32], make([]byte, 4)))
			must(t, err)
			if got, err := next(bounded(t), e); err != nil || !got.Received || string(to.Data) != "call" {
				t.Fatalf("got %+v with %q, %v", got, to.Data, err)
			}
		})
	}
}

func TestASilentDialerIsSentNothing(t *testing.T) {
	d := lab.Devices(t)[1]
	_, r, e := requestByHand(t, d.IP, d.IP)
	stop := ibv.StartCounting()
	must(t, r.Accept(bounded(t), reads))
	again := (&overlooked{endpoint: e}).look()
	if posted := stop().SendRequests; again || posted != 0 {
		t.Errorf("%d requests were posted, and looking again is %v", posted, again)
	}
}
