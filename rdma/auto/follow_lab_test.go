//go:build !noverbs

package auto_test

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weft/weft/internal/testutil/lab"
	"github.com/weft/weft/internal/testutil/prototest"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

func shell(t *testing.T, format string, args ...any) {
	t.Helper()
	script := fmt.Sprintf(format, args...)
	if output, err := exec.Command("timeout", "60", "sh", "-ec", script).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", script, err, output)
	}
}

func add(t *testing.T, d lab.Device) {
	t.Helper()
	shell(t, "rdma link add %s type %s netdev %[2]s-net", d.Name, d.Name[:3])
}

func remove(t *testing.T, d lab.Device) {
	t.Helper()
	shell(t, "rdma link del %s", d.Name)
}

// withoutDevices takes the lab's devices away until the test is over.
func withoutDevices(t *testing.T) []lab.Device {
	devices := lab.Devices(t)
	// librdmacm keeps a device open that it has used, and only a listener on it hears of its removal.
	hold := func() (held []*auto.Listener) {
		for _, d := range devices {
			if l, err := new(auto.ListenConfig).Listen(t.Context(), "verbs", net.JoinHostPort(d.IP.String(), "0")); err == nil {
				held = append(held, l)
			}
		}
		return held
	}
	for _, l := range hold() {
		defer l.Close()
	}
	for _, d := range devices {
		remove(t, d)
	}
	t.Cleanup(func() {
		for _, d := range devices {
			add(t, d)
		}
	})
	return devices
}

// A followed is a listener and its changes.
type followed struct {
	*auto.Listener
	t       *testing.T
	changes chan auto.Change
}

func follow(t *testing.T, network, address string) followed {
	t.Helper()
	f := followed{t: t, changes: make(chan auto.Change, 64)}
	var err error
	f.Listener, err = new(auto.ListenConfig).Listen(auto.WithObserver(t.Context(), func(c auto.Change) { f.changes <- c }), network, address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { f.Close() })
	return f
}

// await returns the cause of the next loss by verbs, or waits for its next gain.
func (f followed) await(loss bool, device string) string {
	f.t.Helper()
	for timeout := time.After(time.Minute); ; {
		select {
		case c := <-f.changes:
			if c.Provider != "verbs" || loss != (c.Err != nil) {
				continue
			}
			if c.Device != device {
				f.t.Fatalf("got the change %+v, want one to %q", c, device)
			}
			return fmt.Sprint(c.Err)
		case <-timeout:
			listening, skipped := f.Providers()
			f.t.Fatalf("no change came; listening with %v and without %v", listening, skipped)
		}
	}
}

func (f followed) mustServe(network string, ip netip.Addr, want string) {
	f.t.Helper()
	if got := reachedBy(f.t, f.Listener, network, ip); got != want {
		listening, skipped := f.Providers()
		f.t.Fatalf("%v through %s reached %s, want %s; listening with %v and without %v", ip, network, got, want, listening, skipped)
	}
}

// dialOnce returns the dialer's end of a connection over verbs, both of whose ends stay open.
func dialOnce(t *testing.T, l *auto.Listener, ip netip.Addr) rdma.Endpoint {
	accepted := make(chan error, 1)
	go func() {
		request, err := l.Next(t.Context())
		if err == nil {
			var ep rdma.Endpoint
			if ep, err = request.Open(rdma.Config{}); err == nil {
				t.Cleanup(func() { ep.Close() })
				err = request.Accept(t.Context(), rdma.Params{})
			}
		}
		accepted <- err
	}()
	ep, _, err := new(auto.Dialer).Dial(t.Context(), "verbs", netip.AddrPortFrom(ip, l.Addr().Port).String(), func(ctx context.Context, ep rdma.Outgoing) error {
		_, err := ep.Connect(ctx, rdma.Params{})
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { ep.Close() })
	if err := <-accepted; err != nil {
		t.Fatal(err)
	}
	return ep
}

const loss, gain = true, false

func TestDevicesComeAndGo(t *testing.T) {
	devices := withoutDevices(t)
	for _, d := range devices {
		t.Run(d.Name, func(t *testing.T) {
			listeners := []followed{follow(t, "rdma", ":0"), follow(t, "rdma", net.JoinHostPort(d.IP.String(), "0"))}
			for round := range 2 {
				add(t, d)
				for _, l := range listeners {
					l.await(gain, "")
					l.mustServe("verbs", d.IP, "verbs")
				}
				listeners[0].mustServe("shm", netip.MustParseAddr("127.0.0.1"), "shm")
				listeners[0].mustServe("iwarp", devices[0].IP, "iwarp")
				if round == 0 {
					listeners = append(listeners, follow(t, "verbs", ":0"))
				}
				remove(t, d)
				for _, l := range listeners {
					l.await(loss, "")
					if listening, _ := l.Providers(); slices.Contains(listening, "verbs") {
						t.Errorf("with no device, %v listens with %v", l.Addr(), listening)
					}
				}
			}
		})
	}

	t.Run("OneOfTwo", func(t *testing.T) {
		rxe, siw := devices[0], devices[1]
		add(t, siw)
		l := follow(t, "rdma", ":0")
		for range 2 {
			add(t, rxe)
			l.await(gain, rxe.Name)
			l.mustServe("verbs", rxe.IP, "verbs")
			remove(t, rxe)
			l.await(loss, rxe.Name)
			l.mustServe("verbs", siw.IP, "verbs")
		}
		remove(t, siw)
	})

	t.Run("SoftIWARPComesSecond", func(t *testing.T) {
		rxe, siw := devices[0], devices[1]
		add(t, rxe)
		l := follow(t, "rdma", ":0")
		add(t, siw)
		if got := l.await(loss, siw.Name); !strings.Contains(got, "add the device anew") {
			t.Errorf("the cause is %q", got)
		}
		if other, err := new(auto.ListenConfig).Listen(t.Context(), "verbs", net.JoinHostPort(siw.IP.String(), "0")); err == nil {
			other.Close()
			t.Error("the kernel has taken the device after all")
		}
		l.mustServe("verbs", rxe.IP, "verbs")
		remove(t, siw)
		remove(t, rxe)
	})

	t.Run("AddressGoesFirst", func(t *testing.T) {
		d := devices[0]
		add(t, d)
		l := follow(t, "verbs", net.JoinHostPort(d.IP.String(), "0"))
		shell(t, "ip addr del %v/28 dev rxe-net", d.IP)
		l.await(loss, "")
		remove(t, d) // which must not wait for us
		add(t, d)
		shell(t, "ip addr add %v/28 dev rxe-net", d.IP)
		l.await(gain, "")
		l.mustServe("verbs", d.IP, "verbs")
		remove(t, d)
	})

	// The bond has a device under each link, as with two cards.
	for mode, cause := range map[string]string{"active": "failed over", "none": "moved to port 1 of link"} {
		t.Run("BondWithFailOverMAC="+mode, func(t *testing.T) {
			ip := netip.MustParseAddr("198.51.100.1")
			shell(t, `ip link add bond type bond mode active-backup miimon 100 fail_over_mac %s
				for link in link0 link1; do
					ip link add $link type dummy; ip link set $link master bond; rdma link add $link type rxe netdev $link
				done
				ip addr add %v/28 dev bond; ip link set bond up`, mode, ip)
			l := follow(t, "rdma", net.JoinHostPort(ip.String(), "0"))
			defer shell(t, "rdma link del link0; rdma link del link1; for link in bond link0 link1; do ip link del $link; done")
			if listening, _ := l.Providers(); !slices.Contains(listening, "verbs") {
				l.await(gain, "") // the kernel adds GIDs in the background
			}
			l.mustServe("verbs", ip, "verbs")
			conn := dialOnce(t, l.Listener, ip)
			shell(t, "ip link set bond type bond active_slave link1")
			if mode == "active" { // which changes the hardware address that the peer sends to
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
				defer cancel()
				if _, err := rdma.Await(ctx, conn, make([]rdma.Completion, 1)); ctx.Err() != nil {
					t.Errorf("a connection outlived the failover: %v", err)
				}
			}
			if got := l.await(loss, ""); !strings.Contains(got, cause) {
				t.Errorf("the cause is %q, want %q", got, cause)
			}
			l.await(gain, "")
			l.mustServe("verbs", ip, "verbs")
		})
	}
}

// Beside Soft-iWARP the wildcard is a socket on each interface.
func TestInterfacesComeAndGo(t *testing.T) {
	lab.Devices(t)
	l, ip := follow(t, "rdma", ":0"), netip.MustParseAddr("198.51.100.17")
	awaitSockets := func(want int) {
		t.Helper()
		prototest.Eventually(t, fmt.Sprint(want, " listening sockets"), func() bool { return listeningAt(t, l.Addr().Port) == want })
	}
	before := listeningAt(t, l.Addr().Port)
	for range 2 {
		shell(t, "ip link add late up type dummy; ip addr add %v/28 dev late", ip)
		awaitSockets(before + 1)
		l.mustServe("iwarp", ip, "iwarp")
		shell(t, "ip link del late")
		awaitSockets(before)
	}
	l.mustServe("iwarp", netip.MustParseAddr("127.0.0.1"), "iwarp")
	if len(l.changes) > 0 {
		t.Errorf("the listener reported %+v", <-l.changes)
	}
}

func TestAnInterfaceThatComesBackIsLeftToItsDevice(t *testing.T) {
	lab.Devices(t)
	ip := netip.MustParseAddr("198.51.100.17")
	plug := func() { shell(t, "ip link add again up type dummy; ip addr add %v/28 dev again", ip) }
	const addDevice, unplug = "rdma link add again type siw netdev again", "rdma link del again; ip link del again"
	plug()
	shell(t, addDevice)
	l := follow(t, "rdma", ":0")
	shell(t, unplug)
	l.await(loss, "again")
	plug()
	shell(t, "ip link add later up type dummy; ip addr add 198.51.100.33/28 dev later")
	defer shell(t, "ip link del later")
	prototest.Eventually(t, "the listener to see both", func() bool {
		conn, err := net.Dial("tcp", fmt.Sprint("198.51.100.33:", l.Addr().Port))
		return err == nil && conn.Close() == nil
	})
	shell(t, addDevice)
	defer shell(t, unplug)
	l.await(gain, "again")
}

func listeningAt(t *testing.T, port uint16) (sockets int) {
	for _, table := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		text, err := os.ReadFile(table)
		prototest.Must(t, err)
		sockets += len(regexp.MustCompile(fmt.Sprintf(`:%04X 0+:0000 0A `, port)).FindAll(text, -1))
	}
	return sockets
}
