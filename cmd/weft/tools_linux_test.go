package main

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft"
	"github.com/weft/weft/cmd/weft/internal/doctor"
	"github.com/weft/weft/internal/testutil/lab"
	"github.com/weft/weft/internal/testutil/prototest"
)

var noError = prototest.Must

// needProgram skips without it, except in CI.
func needProgram(t testing.TB, name string) {
	if _, err := exec.LookPath(name); err != nil && os.Getenv("CI") == "true" {
		t.Fatal(err)
	} else if err != nil {
		t.Skip("needs", name)
	}
}

func TestVersionAndCompletion(t *testing.T) {
	wantOutput(t, succeed(t, command(t, "version")), "weft ", " go1.")
	wantOutput(t, succeed(t, command(t, "completion", "bash")), "__start_weft")
	choices, err := command(t, "__complete", "cat", "--provider", "").Output()
	noError(t, err)
	wantOutput(t, choices, "iwarp")
}

func TestMistypedAddresses(t *testing.T) {
	for address, want := range map[string]string{
		"7471": "write :7471", "server": "needs a host and a port", "::1:7471": "in brackets", "rdma://server:1": "write server:1",
		"127.0.0.1:74710": "invalid port", "server:": "needs a host and a port",
	} {
		fail(t, command(t, "cat", address), want)
	}
	fail(t, command(t, "proxy", "--listen", ":1", "--to", "tcp://127.0.0.1:1"), "want tcp://HOST:PORT")
	fail(t, command(t, "send", "."), "at least 2")
}

func TestDoctor(t *testing.T) {
	wantOutput(t, succeed(t, command(t, "doctor")), "shm    works", "iwarp  works", "\nverbs ")
	if err := json.Unmarshal(succeed(t, command(t, "devices", "--json")), new([]doctor.Device)); err != nil {
		t.Error(err)
	}
	ln, err := weft.Listen("iwarp", "127.0.0.1:0")
	noError(t, err)
	defer ln.Close()
	wantOutput(t, succeed(t, command(t, "doctor", ln.Addr().String())), "shm    does not work", "does not offer shared memory", "iwarp  works")
	out, err := command(t, "doctor", "--provider", "shm", "--json", ln.Addr().String()).Output()
	wantOutput(t, out, `"works": false`)
	if err == nil {
		t.Error("a provider that was required and does not work is no failure")
	}
}

func TestDoctorSaysWhatAHangUpProves(t *testing.T) {
	hungUp := doctor.Report{Provider: "shm", Works: true, Trials: []doctor.Trial{{Address: "server:1", HungUp: true}}}
	wantOutput(t, []byte(formatReports([]doctor.Report{hungUp})), "shm    connects, but is not proved")
}

func TestCat(t *testing.T) {
	question, answer := make([]byte, 3<<20), make([]byte, 1<<20)
	_, _ = rand.Read(question) // never fails
	_, _ = rand.Read(answer)
	ln, err := weft.Listen("rdma", "127.0.0.1:0")
	noError(t, err)
	defer ln.Close()
	peer := func(act func(*weft.Conn)) {
		go func() {
			if c, err := ln.AcceptConn(t.Context()); err == nil {
				act(c)
				c.Close()
			}
		}()
	}

	peer(func(c *weft.Conn) { // it answers only after the half-close
		if got, _ := io.ReadAll(c); bytes.Equal(got, question) {
			_, _ = c.Write(answer)
		}
	})
	cat := command(t, "cat", ln.Addr().String())
	cat.Stdin = bytes.NewReader(question)
	if !bytes.Equal(succeed(t, cat), answer) {
		t.Error("the answer came wrong")
	}

	silent, keyboard, err := os.Pipe()
	noError(t, err)
	defer keyboard.Close()
	defer silent.Close()
	peer(func(c *weft.Conn) { _, _ = c.Write([]byte("goodbye")) })
	cat = command(t, "cat", ln.Addr().String())
	cat.Stdin = silent
	wantOutput(t, succeed(t, cat), "goodbye")

	peer(func(c *weft.Conn) { _ = c.SetLinger(0) })
	cat = command(t, "cat", ln.Addr().String())
	cat.Stdin = silent
	fail(t, cat, "the peer")

	listener := startDaemon(t, "cat", "--listen", "--verbose", "127.0.0.1:0")
	c, err := weft.Dial("rdma", listener.await(`listening at (\S+)`))
	noError(t, err)
	listener.await("connected to .* over shm")
	_, err = io.ReadAll(c)
	noError(t, errors.Join(err, c.Close()))
	listener.awaitExit()
}

func TestSendAndReceive(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	name := filepath.Join(from, "a file")
	noError(t, os.WriteFile(name, []byte("contents"), 0o600))
	ours, strangers := newCredentials(t).args(), newCredentials(t).args()
	receiver := startDaemon(t, append([]string{"receive", "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", to}, ours...)...)
	metrics, address := receiver.await(`url=(\S+)`), receiver.address()

	fail(t, command(t, append([]string{"send", name, address}, strangers...)...), "certificate")
	fail(t, command(t, "send", name, address), "weft: ")
	wantOutput(t, succeed(t, command(t, append([]string{"send", "--json", name, address}, ours...)...)), `"bytes": 8`, `"provider": "shm"`)
	wantOutput(t, succeed(t, command(t, append([]string{"send", name, address}, ours...)...)), "1 were there already")
	noError(t, os.WriteFile(name, []byte("CONTENTS"), 0o600))
	fail(t, command(t, append([]string{"send", name, address}, ours...)...), "--replace")
	receiver.await("connection ended.*--replace")
	if got, err := os.ReadFile(filepath.Join(to, "a file")); string(got) != "contents" {
		t.Errorf("the file holds %q, %v", got, err)
	}
	wantOutput(t, []byte(get(t, metrics)), "weft_receive_files_total 1\n")

	once := startDaemon(t, "receive", "--once", "--replace", "--listen", "127.0.0.1:0", to)
	wantOutput(t, succeed(t, command(t, "send", "--provider", "iwarp", name, once.address())), "Sent 8B", "over iwarp")
	once.awaitExit()

	// One sender is all its streams.
	tree := smallFiles(t, from, 2001)
	once = startDaemon(t, "receive", "--once", "--listen", "127.0.0.1:0", to)
	wantOutput(t, succeed(t, command(t, "send", "--json", "--streams", "3", "--exclude", "7", tree, once.address())), `"files": 2000`, `"streams": 3`)
	once.awaitExit()
	once = startDaemon(t, "receive", "--once", "--listen", "127.0.0.1:0", to)
	wantOutput(t, succeed(t, command(t, "send", "--dry-run", tree, once.address())), "send    \"tree/d0/7\"\nWould send")
	if next := once.await(`msg=(stored|"client left")`); next == "stored" {
		t.Error("the receiver logs a dry run as stored")
	}
	once.awaitExit()
}

func TestProxyCarriesRedis(t *testing.T) {
	needProgram(t, "redis-server")
	socket := filepath.Join(t.TempDir(), "s")
	redis := exec.Command("redis-server", "--port", "0", "--unixsocket", socket, "--save", "", "--dir", filepath.Dir(socket))
	noError(t, redis.Start())
	defer func() { _, _ = redis.Process.Kill(), redis.Wait() }()
	for start := time.Now(); exec.Command("redis-cli", "-s", socket, "ping").Run() != nil; time.Sleep(10 * time.Millisecond) {
		if time.Since(start) > time.Minute {
			t.Fatal("Redis has not started")
		}
	}

	for _, secure := range [][]string{nil, newCredentials(t).args()} {
		far := startDaemon(t, append([]string{"proxy", "--listen", "rdma://127.0.0.1:0", "--to", "unix://" + socket}, secure...)...)
		near := startDaemon(t, append([]string{"proxy", "--listen", "tcp://127.0.0.1:0", "--to", "rdma://" + far.address()}, secure...)...)
		_, port, _ := net.SplitHostPort(near.address())
		value := strings.Repeat(rand.Text(), 40_000)
		set := exec.Command("redis-cli", "-p", port, "-x", "set", "key")
		set.Stdin = strings.NewReader(value)
		wantOutput(t, succeed(t, set), "OK")
		if got := succeed(t, exec.Command("redis-cli", "-p", port, "get", "key")); string(got) != value+"\n" {
			t.Fatalf("got %d bytes of %d", len(got), len(value))
		}
		wantOutput(t, succeed(t, exec.Command("redis-benchmark", "-p", port, "-n", "2000", "-c", "20", "-P", "4", "-t", "incr", "-q")), "requests per second")
		far.await("client connected.*provider=shm")
	}
	wantOutput(t, succeed(t, exec.Command("redis-cli", "-s", socket, "get", "counter:__rand_int__")), "4000")
}

func TestLabDoctor(t *testing.T) {
	devices := lab.Devices(t)
	wantOutput(t, succeed(t, command(t, "doctor", "--provider", "verbs")), "verbs  works",
		fmt.Sprintf("connected to %v on rxe0", devices[0].IP), fmt.Sprintf("connected to %v on siw0", devices[1].IP))
	wantOutput(t, succeed(t, command(t, "devices")), "rxe0: RoCE", "siw0: iWARP", "port 1: ACTIVE", "::ffff:"+devices[0].IP.String(), "RoCE v2")
	for _, test := range []struct{ sabotage, repair, cause, cure string }{
		{"mount -t tmpfs none /dev/infiniband", "", "rdma_cm is missing", "modprobe rdma_ucm"},
		{"mount --bind /dev/null $(readlink -f /usr/lib/*/librdmacm.so.1)", "", "librdmacm", "install"},
		{"chmod 0 /dev/infiniband/uverbs*", "chmod a+rw /dev/infiniband/uverbs*", "uverbs0 cannot be opened", "chmod a+rw"},
		{"ulimit -l 16", "", "limited to 16 KiB", "ulimit -l unlimited"},
		{"ip link set rxe-net down; ip link set siw-net down", "ip link set rxe-net up; ip link set siw-net up", "port 1 of rxe0 is down", "up, and check the cable"},
	} {
		cmd := exec.Command("unshare", "-m", "bash", "-c",
			test.sabotage+`; setpriv --bounding-set=-all --inh-caps=-all "$0" doctor --provider verbs; status=$?; `+test.repair+"\nexit $status", os.Args[0])
		cmd.Env = command(t).Env
		out, err := cmd.CombinedOutput()
		wantOutput(t, out, "verbs  does not work", test.cause, test.cure)
		if err == nil {
			t.Errorf("after %q the doctor succeeds", test.sabotage)
		}
	}
}

func TestLabSendToAFullDisk(t *testing.T) {
	lab.Devices(t)
	from, to := t.TempDir(), t.TempDir()
	noError(t, unix.Mount("small", to, "tmpfs", 0, "size=1m"))
	t.Cleanup(func() { noError(t, unix.Unmount(to, unix.MNT_DETACH)) })
	noError(t, errors.Join(os.WriteFile(from+"/f", make([]byte, 8<<20), 0o600), os.WriteFile(to+"/f", []byte("precious"), 0o600)))
	receiver := startDaemon(t, "receive", "--replace", "--listen", "127.0.0.1:0", to)
	fail(t, command(t, "send", from+"/f", receiver.address()), "no space left")
	receiver.await("no space left")
	entries, _ := os.ReadDir(to)
	if got, _ := os.ReadFile(to + "/f"); string(got) != "precious" || len(entries) != 1 {
		t.Fatalf("the directory has %v, and the file %d bytes", entries, len(got))
	}
}
