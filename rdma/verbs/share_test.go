//go:build linux && (amd64 || arm64) && !noverbs

package verbs

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/testutil/lab"
	"github.com/weft/weft/internal/testutil/seeds"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/verbs/internal/ibv"
)

// resources returns how many of a kind, such as "cq", the guest has.
func resources(t *testing.T, kind string) int {
	out, err := exec.Command("rdma", "resource", "show", kind).Output()
	must(t, err)
	return strings.Count(string(out), "\n")
}

func TestAGroupSharesWhatIsSafe(t *testing.T) {
	lab.Each(t, func(t *testing.T, d lab.Device) {
		const pairs, size = 9, 512
		pair(t, d.IP, rdma.Config{}) // and with it what a device needs once
		for _, localOnly := range []bool{true, false} {
			cfg := rdma.Config{Group: &rdma.Group{Apart: 2, Domain: true, LocalOnly: localOnly, ReceiveSize: size}}
			pds, cqs := resources(t, "pd"), resources(t, "cq")
			var ends []rdma.Endpoint
			for range pairs {
				a, b := pair(t, d.IP, cfg)
				ends = append(ends, a, b)
			}
			want := [2]int{1, 2 + 3} // queues for 4, 4 and 8
			if d.IWARP && !localOnly {
				want[0] = len(ends)
			}
			if got := [2]int{resources(t, "pd") - pds, resources(t, "cq") - cqs}; got != want {
				t.Errorf("LocalOnly %v: %d endpoints have %v domains and completion queues, want %v", localOnly, len(ends), got, want)
			}
			for i, ep := range ends {
				c, shares := ep.Caps(), i >= 2
				if (c.SharedReceive == size) != (shares && !d.IWARP) || (c.Transport == rdma.TransportRoCE) == d.IWARP {
					t.Errorf("endpoint %d has %+v", i, c)
				}
				must(t, ep.Close())
			}
			if resources(t, "pd") != pds || resources(t, "cq") != cqs {
				t.Error("the group outlived its endpoints")
			}
		}
	})
}

// Members get more messages than there are shared buffers, before any of them polls.
func TestAMemberThatIsNotPolledKeepsNoBuffer(t *testing.T) {
	d := lab.Devices(t)[0]
	const queue = 16
	cfg := rdma.Config{ReceiveQueue: queue, Group: &rdma.Group{Domain: true, ReceiveSize: 64}}
	var senders, sleepers []rdma.Endpoint
	for range 2 {
		a, b := pair(t, d.IP, cfg)
		senders, sleepers = append(senders, a, b), append(sleepers, b, a)
	}
	for i, a := range senders { // together twice what the queue has
		must(t, sleepers[i].PostReceive(make([]rdma.Receive, queue)))
		post(t, a, slices.Repeat([]rdma.Work{{Op: rdma.OpSend}}, queue-1)...)
		post(t, a, rdma.Work{Op: rdma.OpSend, Signal: true})
	}
	for _, a := range senders {
		for range queue + 1 {
			_, err := next(bounded(t), a)
			must(t, err)
		}
	}
	post(t, senders[0], rdma.Work{Op: rdma.OpSend})
	_, err := next(bounded(t), sleepers[0])
	mustFail(t, err, rdma.ErrProtocol)
	mustDeliver(t, senders[2], sleepers[2])
}

func TestAWindowEndsWithItsConnection(t *testing.T) {
	a, b := pair(t, lab.Devices(t)[0].IP, rdma.Config{Group: &rdma.Group{Domain: true}})
	domain := b.(rdma.DomainMember).Domain()
	under, err := domain.Register(make([]byte, 4096), 0)
	must(t, err)
	w, err := b.(rdma.WindowBinder).Bind(under.Slice(0, 10), rdma.AccessRemoteRead)
	must(t, errors.Join(err, a.Close()))
	if _, err := next(bounded(t), b); err == nil {
		t.Fatal("the connection did not end")
	}
	_, err = b.(rdma.WindowBinder).Bind(under.Slice(0, 10), rdma.AccessRemoteRead)
	mustFail(t, err, syscall.ECONNRESET)
	must(t, b.Deregister(w))
	mustFail(t, b.Deregister(w), rdma.ErrInvalid)
	must(t, domain.Deregister(under))
}

func TestSoftIWARPTakesAnInlineSendWithInvalidate(t *testing.T) {
	a, b := pair(t, lab.Devices(t)[1].IP, rdma.Config{})
	must(t, b.PostReceive([]rdma.Receive{{Local: alloc(t, b, 4, 0).Slice(0, 4)}}))
	post(t, a, rdma.Work{Op: rdma.OpSendInvalidate, Value: 1, Inline: true, Local: rdma.Buffer{Data: []byte("both")}})
	if c, err := next(bounded(t), b); err != nil || c.Len != 4 {
		t.Errorf("got %+v, %v", c, err)
	}
}

// A model of a shared receive queue whose members leave with a buffer half filled.
func TestSharedBuffersNeverRunOut(t *testing.T) {
	for seed := range seeds.Range(200) {
		rng := rand.New(rand.NewPCG(seed, 0))
		count := 4 + rng.IntN(60)
		l := ledger{postedAt: make([]uint64, count)}
		var posted, members []int // each member's buffer, or -1
		for i := range count {
			l.post(i)
			posted = append(posted, i)
		}
		admitted, crashes := 0, rng.IntN(2) == 0
		for range 5000 {
			switch i := rng.IntN(len(members) + 1); {
			case i == len(members):
				if l.hasRoom(len(members) + 1) {
					members, admitted = append(members, -1), admitted+1
				}
			case (crashes || members[i] < 0) && len(members) > 1 && rng.IntN(10) == 0:
				l.memberLeft()
				members = slices.Delete(members, i, i+1)
			case members[i] < 0:
				members[i], posted = posted[0], posted[1:]
			default:
				l.post(members[i])
				members[i], posted = -1, append(posted, members[i])
			}
			if len(posted) < count/2 {
				t.Fatalf("seed %d: %d of %d buffers are posted", seed, len(posted), count)
			}
		}
		if !crashes && admitted < count {
			t.Fatalf("seed %d: only %d members were admitted, though none lost a buffer", seed, admitted)
		}
	}
}

func TestTheWindowFollowsThePortsSpeed(t *testing.T) {
	for _, test := range []struct {
		name   string
		port   ibv.PortAttr
		window int
	}{
		{"unknown", ibv.PortAttr{}, 2 << 20},
		{"25 Gbit/s", ibv.PortAttr{Width: 1, Speed: 32}, 2 << 20},
		{"100 Gbit/s", ibv.PortAttr{Width: 2, Speed: 32}, 4 << 20},
		{"200 Gbit/s", ibv.PortAttr{Width: 16, Speed: 128}, 8 << 20},
		{"400 Gbit/s", ibv.PortAttr{Width: 2, Speed: 128}, 16 << 20},
		{"1200 Gbit/s", ibv.PortAttr{Width: 8, Speed: 128}, 16 << 20},
	} {
		if got := windowFor(&test.port); got != test.window {
			t.Errorf("%s: a window of %d", test.name, got)
		}
	}
}

func TestMemoryIsPlacedForTheDevice(t *testing.T) {
	h := host{root: t.TempDir()}
	for text, want := range map[string]int{"1\n": 1, "-1\n": noNode, "": noNode} {
		must(t, os.MkdirAll(h.path(sysDevices, "mlx5_0/device"), 0o755))
		must(t, os.WriteFile(filepath.Join(h.path(sysDevices, "mlx5_0/device"), "numa_node"), []byte(text), 0o644))
		if got := h.numaNode("mlx5_0"); got != want {
			t.Errorf("%q gave node %d", text, got)
		}
	}

	lab.Devices(t) // whose kernel has both
	data, err := allocate(2*hugePage, 0)
	must(t, err)
	defer func() { must(t, unix.Munmap(data)) }()
	for file, want := range map[string][2]string{"numa_maps": {"\n", " prefer:0"}, "smaps": {"VmFlags:", " hg"}} {
		_, mapping, _ := strings.Cut(thisHost.read("proc/self", file), fmt.Sprintf("\n%x", address(data)))
		before, after, _ := strings.Cut(mapping, want[0])
		after, _, _ = strings.Cut(after, "\n")
		if !strings.Contains(before+after, want[1]) {
			t.Errorf("%s lacks %q in %q", file, want[1], before+after)
		}
	}
}
