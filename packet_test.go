package weft_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/race"
	"github.com/weft/weft/internal/testutil/lab"
	"github.com/weft/weft/internal/testutil/leak"
	"github.com/weft/weft/internal/testutil/udfake"
	"github.com/weft/weft/rdma"
)

// A packetPath is a way to open datagram sockets.
type packetPath struct {
	host      string
	fabric    *udfake.Fabric
	queuePair bool // traffic is to move to one
}

func onFabric(t testing.TB, f *udfake.Fabric) packetPath {
	t.Cleanup(func() { must(t, f.Leaks()) })
	return packetPath{host: "127.0.0.1", fabric: f, queuePair: true}
}

// onPacketPaths runs test on the lab's devices if it is there, and else on the paths that need none.
func onPacketPaths(t *testing.T, test func(*testing.T, packetPath)) {
	paths := map[string]packetPath{
		"udp4": {host: "127.0.0.1"}, "udp6": {host: "::1"},
		"fake4": {host: "127.0.0.1", queuePair: true}, "fake6": {host: "::1", queuePair: true},
	}
	if lab.Inside() {
		d := lab.Devices(t)
		paths = map[string]packetPath{
			"rxe4": {host: d[0].IP.String(), queuePair: true}, "rxe6": {host: d[0].IP6.String(), queuePair: true},
			"siw": {host: d[1].IP.String()},
		}
	}
	for name, p := range paths {
		t.Run(name, func(t *testing.T) {
			leak.Check(t)
			if p.queuePair && !lab.Inside() {
				p.fabric = onFabric(t, new(udfake.Fabric)).fabric
			}
			if p.host == "::1" {
				probe, err := net.ListenPacket("udp", "[::1]:0")
				if err != nil {
					t.Skip("needs IPv6: ", err)
				}
				probe.Close()
			}
			test(t, p)
		})
	}
}

func (p packetPath) providers() []rdma.Provider {
	if p.fabric == nil {
		return nil
	}
	return []rdma.Provider{p.fabric}
}

func (p packetPath) at(port uint16) string { return net.JoinHostPort(p.host, strconv.Itoa(int(port))) }

func (p packetPath) listen(t testing.TB, address string, opt weft.Options) *weft.PacketConn {
	t.Helper()
	c, err := (&weft.ListenConfig{Providers: p.providers(), Options: opt}).ListenPacket(t.Context(), "rdma", address)
	must(t, err)
	t.Cleanup(func() { c.Close() })
	must(t, c.SetDeadline(time.Now().Add(3*patience)))
	return c
}

func (p packetPath) dial(t testing.TB, address string, opt weft.Options) *weft.PacketConn {
	t.Helper()
	c, err := (&weft.Dialer{Providers: p.providers(), Options: opt}).DialPacket(t.Context(), "rdma", address)
	must(t, err)
	t.Cleanup(func() { c.Close() })
	must(t, c.SetDeadline(time.Now().Add(3*patience)))
	return c
}

// pair returns sockets whose traffic has moved, if it is going to.
func (p packetPath) pair(t testing.TB, opt weft.Options) (client, server *weft.PacketConn) {
	t.Helper()
	server = p.listen(t, p.at(0), opt)
	client = p.dial(t, server.LocalAddr().String(), opt)
	p.warmUp(t, client, server)
	return client, server
}

func (p packetPath) warmUp(t testing.TB, client, server *weft.PacketConn) {
	t.Helper()
	eventually(t, func() error {
		roundTrip(t, client, server, []byte("warmUp"))
		if s := client.Stats().QueuePair; p.queuePair && (s.DatagramsSent == 0 || s.DatagramsReceived == 0) {
			return fmt.Errorf("still on %v and %v", client.ChoiceFor(udpAddr(client.RemoteAddr())), server.ChoiceFor(udpAddr(client.LocalAddr())))
		}
		return nil
	})
}

func udpAddr(a net.Addr) netip.AddrPort { return a.(*net.UDPAddr).AddrPort() }

func roundTrip(t testing.TB, client, server *weft.PacketConn, message []byte) {
	t.Helper()
	buffer := make([]byte, 2048)
	must(t, write(client, message))
	n, from, err := server.ReadFrom(buffer)
	must(t, err)
	if from.String() != client.LocalAddr().String() {
		t.Fatalf("from %v, want %v", from, client.LocalAddr())
	}
	_, err = server.WriteTo(buffer[:n], from)
	must(t, err)
	clear(buffer)
	n, err = client.Read(buffer)
	must(t, err)
	if !bytes.Equal(buffer[:n], message) {
		t.Fatalf("%d bytes came back as %d others", len(message), n)
	}
}

func awaitStats(t testing.TB, c *weft.PacketConn, met func(weft.PacketStats) bool) {
	t.Helper()
	eventually(t, func() error {
		if s := c.Stats(); !met(s) {
			return fmt.Errorf("the counters are %+v", s)
		}
		return nil
	})
}

// rawPeer returns a plain UDP socket that talks to c.
func rawPeer(t testing.TB, c *weft.PacketConn) *net.UDPConn {
	t.Helper()
	raw, err := net.DialUDP("udp", nil, c.LocalAddr().(*net.UDPAddr))
	must(t, err)
	t.Cleanup(func() { raw.Close() })
	must(t, raw.SetDeadline(time.Now().Add(patience)))
	return raw
}

// overUDP encodes a packet from 127.0.0.1.
func overUDP(op, qpn byte, payload string) []byte {
	return append([]byte{0x55, 0x55, 0x55, 0x55, 4, op, 16, 0, 0, 0, 0, qpn, 127, 0, 0, 1}, payload...)
}

func TestPacketSizes(t *testing.T) {
	onPacketPaths(t, func(t *testing.T, p packetPath) {
		client, server := p.pair(t, weft.Options{})
		limit := weft.MaxDatagram6
		if netip.MustParseAddr(p.host).Is4() {
			limit = weft.MaxDatagram4
		}
		for _, size := range []int{0, 1, 39, 40, 41, 55, 56, 57, 1023, limit - 1, limit} {
			roundTrip(t, client, server, randomBytes(1, size))
		}
		wantError(t, write(client, make([]byte, limit+1)), syscall.EMSGSIZE)
		roundTrip(t, client, server, []byte("unharmed"))
		if choice := client.Choice(); (choice.Provider != "udp") != p.queuePair || !p.queuePair && len(choice.PassedOver) == 0 {
			t.Errorf("the choice is %v", choice)
		}
	})
}

func TestPacketWildcard(t *testing.T) {
	onPacketPaths(t, func(t *testing.T, p packetPath) {
		server := p.listen(t, ":0", weft.Options{})
		p.warmUp(t, p.dial(t, p.at(udpAddr(server.LocalAddr()).Port()), weft.Options{}), server)
	})
}

func TestPacketPeekTryAndPoll(t *testing.T) {
	onPacketPaths(t, func(t *testing.T, p packetPath) {
		client, server := p.pair(t, weft.Options{})
		buffer := make([]byte, 4)
		_, _, err := server.TryRead(buffer)
		wantError(t, err, weft.ErrWouldBlock)
		var poller weft.Poller
		defer poller.Close()
		wantEvents := func(want weft.Events) {
			t.Helper()
			var ready [1]weft.Ready
			_, err := poller.Wait(patient(t), ready[:])
			must(t, err)
			if ready[0] != (weft.Ready{Source: server, Events: want}) {
				t.Fatalf("got %v, want %v", ready[0].Events, want)
			}
		}
		must(t, poller.Add(server, weft.Readable))
		_, err = client.TryWrite([]byte("truncated"))
		must(t, err)
		wantEvents(weft.Readable)
		for _, read := range []func([]byte) (int, netip.AddrPort, error){server.Peek, server.TryPeek, server.TryRead} {
			n, from, err := read(buffer)
			must(t, err)
			if string(buffer[:n]) != "trun" || from != udpAddr(client.LocalAddr()) {
				t.Fatalf("got %q from %v", buffer[:n], from)
			}
		}
		_, _, err = server.TryPeek(buffer)
		wantError(t, err, weft.ErrWouldBlock)

		_, err = server.TryWriteTo([]byte("back"), udpAddr(client.LocalAddr()))
		must(t, err)
		eventually(t, func() error { _, _, err := client.TryRead(buffer); return err })
		server.Close()
		wantEvents(weft.Readable | weft.HungUp)
	})
}

func wantTimeout(t *testing.T, op string, err error) {
	t.Helper()
	wantError(t, err, os.ErrDeadlineExceeded)
	if opErr := (*net.OpError)(nil); !errors.As(err, &opErr) || !opErr.Timeout() || opErr.Op != op {
		t.Fatalf("got %#v", err)
	}
}

func TestPacketDeadlinesAndClose(t *testing.T) {
	onPacketPaths(t, func(t *testing.T, p packetPath) {
		client, server := p.pair(t, weft.Options{})
		blockReaders := func() (waits []func() error) {
			before := server.Stats().Parks
			for range 3 {
				waits = append(waits, background(t, func() error { return readError(server) }))
			}
			awaitStats(t, server, func(s weft.PacketStats) bool { return s.Parks >= before+3 })
			return waits
		}
		for _, in := range []time.Duration{-time.Second, 10 * time.Millisecond} {
			waits := blockReaders()
			must(t, server.SetReadDeadline(time.Now().Add(in)))
			for _, wait := range waits {
				wantTimeout(t, "read", wait())
			}
			must(t, server.SetReadDeadline(time.Time{}))
		}
		must(t, client.SetWriteDeadline(time.Unix(1, 0)))
		wantTimeout(t, "write", write(client, []byte("late")))
		must(t, client.SetWriteDeadline(time.Time{}))
		roundTrip(t, client, server, []byte("in time"))

		must(t, write(client, []byte("last")))
		must(t, client.Close())
		must(t, expect(server, []byte("last")))
		waits := blockReaders()
		must(t, server.Close())
		for _, wait := range waits {
			wantError(t, wait(), net.ErrClosed)
		}
		for _, err := range []error{client.Close(), write(client, []byte("x")), client.SetReadDeadline(time.Time{}), client.SetWriteDeadline(time.Time{})} {
			wantError(t, err, net.ErrClosed)
		}
	})
}

func TestPacketMethodsRaceWithClose(t *testing.T) {
	onPacketPaths(t, func(t *testing.T, p packetPath) {
		client, server := p.pair(t, weft.Options{})
		var callers sync.WaitGroup
		for _, call := range []func() error{
			func() error { return write(client, []byte("racing")) },
			func() error { return readError(server) },
			func() error { return readError(client) },
			func() error { _, err := server.WriteTo(nil, client.LocalAddr()); return err },
			func() error { return server.SetDeadline(time.Now().Add(100 * time.Microsecond)) },
		} {
			callers.Go(func() {
				for !errors.Is(call(), net.ErrClosed) {
					runtime.Gosched()
				}
			})
		}
		awaitStats(t, server, func(s weft.PacketStats) bool { return s.UDP.DatagramsReceived+s.QueuePair.DatagramsReceived > 200 })
		must(t, errors.Join(server.Close(), client.Close()))
		must(t, background(t, func() error { callers.Wait(); return nil })())
	})
}

func TestPacketWrongAddresses(t *testing.T) {
	client, server := packetPath{host: "127.0.0.1"}.pair(t, weft.Options{})
	_, err := client.WriteTo(nil, server.LocalAddr())
	wantError(t, err, net.ErrWriteToConnected)
	_, err = server.Write(nil)
	wantError(t, err, syscall.EDESTADDRREQ)
	_, err = server.WriteTo(nil, &net.TCPAddr{})
	wantError(t, err, syscall.EINVAL)
	_, err = server.WriteTo(nil, (*net.UDPAddr)(nil))
	wantError(t, err, syscall.EDESTADDRREQ)
	if runtime.GOOS == "linux" {
		_, err = weft.ListenPacket("udp", server.LocalAddr().String())
		wantError(t, err, syscall.EADDRINUSE)
		server.Close()
		must(t, write(client, []byte("anyone?")))
		wantError(t, readError(client), syscall.ECONNREFUSED)
	}
}

func TestPacketOptionsAreRefusedByName(t *testing.T) {
	for name, lc := range map[string]weft.ListenConfig{
		"Backlog": {Backlog: 1}, "KeepAlive": {KeepAlive: 1},
		"MapSlots": {Options: weft.Options{MapSlots: 1}}, "MaxSegment": {Options: weft.Options{MaxSegment: 1}},
		"Linger": {Options: weft.Options{Linger: 1}}, "Inline": {Options: weft.Options{Inline: 1}},
		"SendQueue":      {Options: weft.Options{SendQueue: 8}},
		"SendQueue must": {Options: weft.Options{SendQueue: 1000}, Providers: onFabric(t, new(udfake.Fabric)).providers()},
	} {
		_, err := lc.ListenPacket(t.Context(), "rdma", "127.0.0.1:0")
		wantError(t, err, errors.ErrUnsupported)
		wantText(t, err, name)
	}
	for name, d := range map[string]weft.Dialer{
		"KeepAlive": {KeepAlive: 1}, "PathRecords": {PathRecords: []byte{1}},
		"LocalAddr": {LocalAddr: rdma.Addr{Path: "/x"}},
	} {
		_, err := d.DialPacket(t.Context(), "rdma", "127.0.0.1:9")
		wantError(t, err, errors.ErrUnsupported)
		wantText(t, err, name)
	}
	for network, want := range map[string]error{"verbs": rdma.ErrUnavailable, "shm": errors.ErrUnsupported, "tcp": net.UnknownNetworkError("tcp")} {
		_, err := weft.ListenPacket(network, "127.0.0.1:0")
		wantError(t, err, want)
	}
}

func TestListenPacketCallsControl(t *testing.T) {
	refusal := errors.New("refused by Control")
	lc := weft.ListenConfig{Control: func(string, string, syscall.RawConn) error { return refusal }}
	_, err := lc.ListenPacket(t.Context(), "rdma", "127.0.0.1:0")
	wantError(t, err, refusal)
}

func TestPacketIPv6OnlyLeavesTheIPv4Port(t *testing.T) {
	c, err := (&weft.ListenConfig{IPv6Only: true}).ListenPacket(t.Context(), "rdma", ":0")
	if err != nil {
		t.Skip("needs IPv6: ", err)
	}
	defer c.Close()
	if _, err := c.WriteToAddrPort(nil, netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), udpAddr(c.LocalAddr()).Port())); err == nil {
		t.Error("it reaches IPv4")
	}
}

func TestPacketQueueIsBounded(t *testing.T) {
	for _, opt := range []weft.Options{{ReceiveQueue: 8}, {ReadBuffer: 16 << 10}} {
		p := packetPath{host: "127.0.0.1"}
		client, server := p.pair(t, opt)
		before := server.Stats().UDP.DatagramsReceived
		for i := range 11 {
			must(t, write(client, []byte{byte(i)}))
		}
		awaitStats(t, server, func(s weft.PacketStats) bool { return s.Overflow == 3 && s.UDP.DatagramsReceived == before+8 })
		for i := range 8 {
			must(t, expect(server, []byte{byte(i)}))
		}
	}
}

func TestPacketMalformedIsDroppedAndCounted(t *testing.T) {
	for _, p := range []packetPath{{host: "127.0.0.1"}, onFabric(t, new(udfake.Fabric))} {
		server := p.listen(t, p.at(0), weft.Options{})
		raw := rawPeer(t, server)
		bad := [][]byte{{}, []byte("plain UDP, with no header"), overUDP(0, 0, "")[:15], overUDP(3, 0, ""), overUDP(0, 0, string(make([]byte, 2033)))}
		for _, at := range []int{0, 4, 6} {
			packet := overUDP(0, 0, "long enough for the other header")
			packet[at] += 2
			bad = append(bad, packet)
		}
		for _, packet := range bad {
			must(t, write(raw, packet))
		}
		want := len(bad)
		if p.fabric != nil {
			p.fabric.Inject([]byte{4, 8, 0})
			p.fabric.Inject(append([]byte{4, 24}, make([]byte, 30)...))
			p.fabric.Inject(append([]byte{4, 8}, make([]byte, 2047)...))
			want += 3
		}
		must(t, write(raw, overUDP(0, 0, "good")))
		must(t, expect(server, []byte("good")))
		awaitStats(t, server, func(s weft.PacketStats) bool { return s.Malformed == uint64(want) && s.Destinations == 0 })
	}
}

func TestPacketDialedSocketHearsOnlyItsPeer(t *testing.T) {
	p := onFabric(t, new(udfake.Fabric))
	client, _ := p.pair(t, weft.Options{})
	p.fabric.Inject([]byte{4, 8, 0, 9, 127, 0, 0, 1, 'x'})
	awaitStats(t, client, func(s weft.PacketStats) bool { return s.Foreign == 1 })
	_, _, err := client.TryRead(nil)
	wantError(t, err, weft.ErrWouldBlock)
}

func TestPacketAnswersWithItsNumberWhileNobodyReads(t *testing.T) {
	p := onFabric(t, new(udfake.Fabric))
	server := p.listen(t, p.at(0), weft.Options{})
	raw := rawPeer(t, server)
	must(t, write(raw, overUDP(0, 99, "hello")))
	must(t, expect(raw, overUDP(7, 2, "")))
	if n := p.fabric.Paths(); n != 0 {
		t.Errorf("a peer that was not answered caused %d resolutions", n)
	}
}

func TestPacketResolutionIsBounded(t *testing.T) {
	started := make(chan struct{}, 100)
	p := onFabric(t, &udfake.Fabric{BeforeResolve: func(ctx context.Context) error {
		started <- struct{}{}
		<-ctx.Done()
		return ctx.Err()
	}})
	server := p.listen(t, p.at(0), weft.Options{})
	for range 20 {
		raw := rawPeer(t, server)
		must(t, write(raw, overUDP(0, 99, "")))
		must(t, expect(raw, overUDP(7, 2, "")))
		_, err := server.WriteTo([]byte("meanwhile"), raw.LocalAddr())
		must(t, err)
		must(t, expect(raw, overUDP(0, 2, "meanwhile")))
	}
	must(t, server.Close())
	if len(started) == 0 || len(started) > 4 {
		t.Errorf("%d resolutions ran at once", len(started))
	}
}

func TestPacketStaysOnUDPWithoutAPath(t *testing.T) {
	errNoRoute := errors.New("no route on this fabric")
	p := onFabric(t, &udfake.Fabric{BeforeResolve: func(context.Context) error { return errNoRoute }})
	p.queuePair = false
	client, server := p.pair(t, weft.Options{})
	eventually(t, func() error {
		roundTrip(t, client, server, []byte("by UDP"))
		if choice := client.ChoiceFor(udpAddr(server.LocalAddr())); choice.Provider != "udp" || !errors.Is(choice.PassedOver[0].Err, errNoRoute) {
			return fmt.Errorf("the choice is %v", choice)
		}
		return nil
	})
}

func TestPacketLongerThanThePathGoesByUDP(t *testing.T) {
	client, server := onFabric(t, &udfake.Fabric{MTU: 1024}).pair(t, weft.Options{})
	before := client.Stats().QueuePair
	roundTrip(t, client, server, randomBytes(1, 1024-8+1))
	if client.Stats().QueuePair != before {
		t.Error("it went by the queue pair")
	}
	eventually(t, func() error {
		roundTrip(t, client, server, randomBytes(1, 1024-8))
		if client.Stats().QueuePair == before {
			return errors.New("one that fits went by UDP")
		}
		return nil
	})
}

func TestPacketFindsARestartedPeer(t *testing.T) {
	p := packetPath{host: "127.0.0.1", queuePair: true}
	if lab.Inside() {
		p.host = lab.Devices(t)[0].IP.String()
	} else {
		p = onFabric(t, new(udfake.Fabric))
	}
	client, server := p.pair(t, weft.Options{})
	must(t, server.Close())
	server = p.listen(t, server.LocalAddr().String(), weft.Options{})
	eventually(t, func() error {
		must(t, write(client, []byte("still there?")))
		if server.Stats().QueuePair.DatagramsReceived == 0 {
			return fmt.Errorf("the counters are %+v", server.Stats())
		}
		return nil
	})
}

func TestPacketWriterWaitsForRoom(t *testing.T) {
	leak.Check(t)
	p := onFabric(t, new(udfake.Fabric))
	client, _ := p.pair(t, weft.Options{SendQueue: 8})
	p.fabric.Stall(true)
	eventually(t, func() error {
		if _, err := client.TryWrite(nil); !errors.Is(err, weft.ErrWouldBlock) {
			return errors.New("there is still room")
		}
		return nil
	})
	block := func() func() error {
		before := client.Stats().Parks
		wait := background(t, func() (err error) {
			for sent := client.Stats().QueuePair; err == nil && client.Stats().QueuePair == sent; {
				_, err = client.Write(nil) // one that renews the lease does not wait
			}
			return err
		})
		awaitStats(t, client, func(s weft.PacketStats) bool { return s.Parks > before })
		return wait
	}
	wait := block()
	must(t, client.SetWriteDeadline(time.Now()))
	wantTimeout(t, "write", wait())
	must(t, client.SetWriteDeadline(time.Time{}))
	wait = block()
	p.fabric.Stall(false)
	must(t, wait())
}

func TestPacketOutlivesItsQueuePair(t *testing.T) {
	leak.Check(t)
	p := onFabric(t, new(udfake.Fabric))
	calls := make(chan string, 10)
	ctx := weft.WithTrace(t.Context(), &weft.Trace{
		PacketOpened:  func(_ *weft.PacketConn, err error) { calls <- fmt.Sprint("opened ", err) },
		PacketFailure: func(c *weft.PacketConn, _ error) { calls <- "failed to " + c.Choice().Provider },
		PacketClosed:  func(_ *weft.PacketConn, err error) { calls <- fmt.Sprint("closed ", err) },
	})
	wantCall := func(want string) {
		t.Helper()
		must(t, background(t, func() error {
			if got := <-calls; got != want {
				return fmt.Errorf("got %q, want %q", got, want)
			}
			return nil
		})())
	}
	server, err := (&weft.ListenConfig{Providers: p.providers()}).ListenPacket(ctx, "fake", p.at(0))
	must(t, err)
	defer server.Close()
	wantCall("opened <nil>")
	client := p.dial(t, server.LocalAddr().String(), weft.Options{})
	p.warmUp(t, client, server)

	wait := background(t, func() error { return expect(server, []byte("after")) })
	p.fabric.Fail(syscall.ENODEV)
	must(t, write(client, []byte("after")))
	must(t, wait())
	roundTrip(t, client, server, []byte("by UDP"))
	wantCall("failed to udp")
	wantError(t, server.Choice().PassedOver[0].Err, syscall.ENODEV)
	server.Close()
	wantCall("closed <nil>")
}

// Whatever is lost or reordered, what arrives is whole, new and from its sender.
func TestPacketProperty(t *testing.T) {
	forSeeds(t, func(t *testing.T, seed uint64, random *rand.Rand) {
		p := onFabric(t, &udfake.Fabric{Seed: seed, Loss: 0.1, Reorder: 0.3, MTU: 512 << (seed % 4)})
		type message struct {
			from, to int
			data     []byte
		}
		var sockets []*weft.PacketConn
		for range 3 {
			sockets = append(sockets, p.listen(t, p.at(0), weft.Options{ReceiveQueue: 1 + random.IntN(32), SendQueue: 8}))
		}
		underWay, buffer := make(map[uint64]message), make([]byte, 2048)
		moved := func() bool { return sockets[0].Stats().QueuePair.DatagramsReceived > 5 }
		for id, start := uint64(0), time.Now(); id < 200 || !moved(); id++ {
			if time.Since(start) > 3*patience {
				t.Fatalf("seed %d: the counters are %+v", seed, sockets[0].Stats())
			}
			here := random.IntN(3)
			if random.IntN(5) < 2 {
				m := message{here, random.IntN(3), randomBytes(id, 8+random.IntN(weft.MaxDatagram4-7))}
				binary.BigEndian.PutUint64(m.data, id)
				underWay[id] = m
				_, err := sockets[here].WriteTo(m.data, sockets[m.to].LocalAddr())
				must(t, err)
			} else if n, from, err := sockets[here].TryRead(buffer); !errors.Is(err, weft.ErrWouldBlock) {
				must(t, err)
				sent := binary.BigEndian.Uint64(buffer)
				m, ok := underWay[sent]
				if !ok || m.to != here || from != udpAddr(sockets[m.from].LocalAddr()) || !bytes.Equal(buffer[:n], m.data) {
					t.Fatalf("seed %d: datagram %d is repeated, misdirected or changed", seed, sent)
				}
				delete(underWay, sent)
			}
		}
	})
}

func TestPacketAllocatesNothing(t *testing.T) {
	if race.Enabled {
		t.Skip("the race detector empties pools")
	}
	onPacketPaths(t, func(t *testing.T, p packetPath) {
		client, server := p.pair(t, weft.Options{})
		buffer := make([]byte, 64)
		if n := testing.AllocsPerRun(500, func() { must(t, pingPong(client, server, buffer)) }); n > 0 {
			t.Errorf("%v allocations in a round trip", n)
		}
	})
}

func pingPong(client, server *weft.PacketConn, buffer []byte) error {
	_, err1 := client.Write(buffer)
	_, from, err2 := server.ReadFromAddrPort(buffer)
	_, err3 := server.WriteToAddrPort(buffer, from)
	_, err4 := client.Read(buffer)
	return errors.Join(err1, err2, err3, err4)
}

// BenchmarkPacketRoundTrip compares a socket that stays on UDP with package net's.
func BenchmarkPacketRoundTrip(b *testing.B) {
	run := func(b *testing.B, client net.Conn, server net.PacketConn) {
		go func() {
			for buffer := make([]byte, 64); ; {
				n, from, err := server.ReadFrom(buffer)
				if err != nil {
					return
				}
				_, _ = server.WriteTo(buffer[:n], from) // the client's deadline reports a failure
			}
		}()
		for buffer := make([]byte, 64); b.Loop(); {
			must(b, write(client, buffer))
			_, err := client.Read(buffer)
			must(b, err)
		}
	}
	b.Run("weft", func(b *testing.B) {
		client, server := packetPath{host: "127.0.0.1"}.pair(b, weft.Options{})
		run(b, client, server)
	})
	b.Run("net", func(b *testing.B) {
		server, err := net.ListenPacket("udp", "127.0.0.1:0")
		must(b, err)
		defer server.Close()
		client, err := net.Dial("udp", server.LocalAddr().String())
		must(b, err)
		defer client.Close()
		must(b, client.SetDeadline(time.Now().Add(3*patience)))
		run(b, client, server)
	})
}
