//go:build linux && (amd64 || arm64) && !noverbs

package verbs

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/testutil/lab"
	"github.com/weft/weft/rdma"
)

// A test that needs a second process runs itself again, with an address in this variable.
const childVariable = "WEFT_TEST_CHILD"

const nobody = 65534

func inChild() (rdma.Addr, bool) {
	addr, err := netip.ParseAddrPort(os.Getenv(childVariable))
	return rdma.AddrFrom(addr), err == nil
}

func child(t *testing.T, addr rdma.Addr) *exec.Cmd {
	cmd := exec.CommandContext(bounded(t), "/proc/self/exe", "-test.run", "^"+strings.ReplaceAll(t.Name(), "/", "$/^")+"$")
	cmd.Env, cmd.Dir = append(os.Environ(), childVariable+"="+addr.String()), "/"
	return cmd
}

// runQuietly runs the test in a child with no privileges, which must not write to stderr.
func runQuietly(t *testing.T, ip netip.Addr) {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd := child(t, rdma.Addr{IP: ip})
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil || stderr.Len() > 0 {
		t.Errorf("the child ended with %v\nstdout: %s\nstderr: %s", err, &stdout, &stderr)
	}
}

func TestBrokenInstallationsAreExplainedQuietly(t *testing.T) {
	d := lab.Devices(t)[0]
	rename := func(path string) [2]string {
		return [2]string{"for f in " + path + "; do mv $f $f.away; done", "for f in " + path + ".away; do mv $f ${f%.away}; done"}
	}
	forbid := func(path string) [2]string { return [2]string{"chmod 600 " + path, "chmod 666 " + path} }
	for name, c := range map[string]struct {
		harmAndRepair [2]string
		phrase        string
	}{
		"NoLibrary":       {rename("/usr/lib/*/librdmacm.so.1"), "install libibverbs1, librdmacm1"},
		"NoDriverPackage": {rename("/etc/libibverbs.d"), "ibverbs-providers"},
		"NoDriver":        {[2]string{"mount -t tmpfs none /etc/libibverbs.d", "umount /etc/libibverbs.d"}, "ibverbs-providers"},
		"NoManagerNode":   {rename("/dev/infiniband/rdma_cm"), "rdma_cm is missing"},
		"NoDeviceNode":    {rename("/dev/infiniband/uverbs?"), "uverbs0 is missing"},
		"ManagerDenied":   {forbid("/dev/infiniband/rdma_cm"), "rdma_cm: permission denied"},
		"DeviceDenied":    {forbid("/dev/infiniband/uverbs?"), "uverbs0: permission denied"},
		"ManagerFiltered": {[2]string{ // as in a container or a systemd unit; 10 is the major number of the node
			"mkdir /tmp/filter && mount -t cgroup -o devices none /tmp/filter && cd /tmp/filter && mkdir in && echo 'c 10:* rw' >in/devices.deny && echo $PPID >in/cgroup.procs",
			"for p in $PPID $$; do echo $p >/tmp/filter/cgroup.procs; done && rmdir /tmp/filter/in && umount /tmp/filter && rmdir /tmp/filter",
		}, "DeviceAllow"},
	} {
		t.Run(name, func(t *testing.T) {
			if addr, ok := inChild(); ok {
				_, err := dial(bounded(t), rdma.Route{Remote: addr}, rdma.Config{})
				mustFail(t, err, rdma.ErrUnavailable, c.phrase)
				_, err = Provider{}.Listen(bounded(t), addr, rdma.ListenOptions{})
				mustFail(t, err, rdma.ErrUnavailable, c.phrase)
				return
			}
			shell(t, "%s", c.harmAndRepair[0])
			defer shell(t, "%s", c.harmAndRepair[1])
			runQuietly(t, d.IP)
		})
	}
}

func TestLockedMemory(t *testing.T) {
	lab.Each(t, func(t *testing.T, d lab.Device) {
		if _, ok := inChild(); !ok {
			runQuietly(t, d.IP)
			return
		}
		setLimit := func(bytes uint64) {
			must(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: bytes, Max: 8 << 20}))
		}
		setLimit(0)
		_, err := Provider{}.Listen(bounded(t), rdma.Addr{IP: d.IP}, rdma.ListenOptions{})
		mustFail(t, err, syscall.ENOMEM, "ulimit -l")

		// A hundred ends with a stream's queues and first buffers.
		setLimit(8 << 20)
		l := listenAt(t, rdma.Addr{IP: d.IP}, rdma.ListenOptions{})
		var a, b rdma.Endpoint
		for range 50 {
			a, b = connect(t, l, rdma.Route{Remote: l.Addr()}, rdma.Config{SendQueue: 128, ReceiveQueue: 264, Gather: 1, Inline: 64})
			for _, size := range []int{32, 1056, 8 << 10, 8 << 10, 12 << 10} {
				alloc(t, a, size, rdma.AccessRemoteWrite)
				alloc(t, b, size, rdma.AccessRemoteWrite)
			}
		}
		if lockable := a.Caps().Lockable; lockable != 8<<20 {
			t.Errorf("Lockable is %d", lockable)
		}
		_, err = a.Alloc(6<<20, 0)
		mustFail(t, err, syscall.ENOMEM, "needs 6144 KiB", "3600 KiB of the limit of 8192 KiB", "ulimit -l")
		mustDeliver(t, a, b)
	})
}

func TestKilledPeerIsReported(t *testing.T) {
	lab.Each(t, func(t *testing.T, d lab.Device) {
		ctx := bounded(t)
		if addr, ok := inChild(); ok {
			ep, err := dial(ctx, rdma.Route{Remote: addr}, rdma.Config{})
			must(t, err)
			t.Fatal(finalError(ctx, ep))
		}
		l := listenAt(t, rdma.Addr{IP: d.IP}, rdma.ListenOptions{})
		cmd := child(t, l.Addr())
		must(t, cmd.Start())
		ep, err := accept(ctx, l, rdma.Config{}, nil)
		must(t, err)
		defer ep.Close()
		must(t, cmd.Process.Kill())
		_ = cmd.Wait() // it reports the signal
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		if err := finalError(ctx, ep); !errors.Is(err, io.EOF) {
			mustFail(t, err, syscall.ECONNRESET)
		}
	})
}

func TestDataOutlivesAProcessThatExitsAfterShutdown(t *testing.T) {
	const size, messages = 128 << 10, 16
	want := bytes.Repeat([]byte("0123456"), size*messages)[:size*messages]
	lab.Each(t, func(t *testing.T, d lab.Device) {
		ctx := bounded(t)
		if addr, ok := inChild(); ok {
			ep, err := dial(ctx, rdma.Route{Remote: addr}, rdma.Config{})
			must(t, err)
			from, err := ep.Register(want, 0)
			must(t, err)
			for i := range messages {
				post(t, ep, rdma.Work{Op: rdma.OpSend, Local: from.Slice(i*size, (i+1)*size)})
			}
			must(t, ep.Shutdown(ctx))
			syscall.Exit(0)
		}
		l := listenAt(t, rdma.Addr{IP: d.IP}, rdma.ListenOptions{})
		cmd := child(t, l.Addr())
		cmd.Stdout = t.Output()
		must(t, cmd.Start())
		var to rdma.Region
		ep, err := accept(ctx, l, rdma.Config{}, func(ep rdma.Endpoint) {
			to = alloc(t, ep, len(want), 0)
			for i := range messages {
				must(t, ep.PostReceive([]rdma.Receive{{Local: to.Slice(i*size, (i+1)*size)}}))
			}
		})
		must(t, err)
		defer ep.Close()
		must(t, cmd.Wait())
		for range messages {
			_, err := next(ctx, ep)
			must(t, err)
		}
		mustFail(t, finalError(ctx, ep), io.EOF)
		if !bytes.Equal(to.Data, want) {
			t.Error("the bytes differ")
		}
	})
}
