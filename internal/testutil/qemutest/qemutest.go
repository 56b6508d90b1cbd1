// Package qemutest runs QEMUs for tests, with a guest that keeps rewriting and
// checking its memory.
package qemutest

import (
	"bytes"
	"cmp"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weft/weft/internal/testutil/lab"
	"github.com/weft/weft/internal/testutil/prototest"
	"github.com/weft/weft/internal/wait/chans"
	"github.com/weft/weft/internal/wire/qmp"
)

const patience = time.Minute

// program returns the QEMU that the variable names, or else the one of $WEFT_QEMU or the system.
func program(variable string) string {
	return cmp.Or(os.Getenv(variable), os.Getenv("WEFT_QEMU"), "qemu-system-x86_64")
}

// A Guest describes both ends of a migration.
type Guest struct {
	MiB    int  // of memory that it writes to
	Once   bool // it fills that and halts
	Paused bool // it is never started

	disk string
}

// A VM is a QEMU process, which ends with the test.
type VM struct {
	QMP     string       // a monitor for the code under test
	Monitor *qmp.Monitor // and one for the test
	Process *os.Process

	t      testing.TB
	dir    string
	exited chan struct{}
}

// Source starts a QEMU, and waits until its guest has filled its memory.
func (g Guest) Source(t testing.TB) *VM {
	t.Helper()
	if g.Paused {
		return g.start(t, program("WEFT_QEMU_SOURCE"), "-S")
	}
	vm := g.start(t, program("WEFT_QEMU_SOURCE"))
	Eventually(t, "the guest's first pass", func() bool { return vm.Passes() > 0 })
	return vm
}

// Destination starts a QEMU that waits for the guest.
func (g Guest) Destination(t testing.TB) *VM {
	t.Helper()
	return g.start(t, program("WEFT_QEMU"), "-incoming", "defer")
}

// memory returns the size to give QEMU. Under TCG, QEMU 7.2 can miss writes during a
// migration if that is a multiple of 256 KiB, with or without a relay.
func (g Guest) memory() string {
	kib := (g.MiB + 1) << 10
	if !g.Once {
		kib += 8
	}
	return strconv.Itoa(kib) + "k"
}

func (g Guest) start(t testing.TB, program string, args ...string) *VM {
	t.Helper()
	if _, err := exec.LookPath(program); err != nil || runtime.GOOS != "linux" {
		if os.Getenv("CI") == "true" || lab.Inside() {
			t.Fatalf("this test needs %s on Linux", program)
		}
		t.Skipf("this test needs %s on Linux", program)
	}
	dir, err := os.MkdirTemp("", "qemu") // a test's own may be too long for a socket
	check(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	vm := &VM{QMP: filepath.Join(dir, "qmp"), t: t, dir: dir, exited: make(chan struct{})}
	check(t, os.WriteFile(filepath.Join(dir, "rom"), g.Firmware(), 0o600))
	if g.disk != "" {
		args = append(args, "-drive", "if=ide,format=qcow2,cache=unsafe,file="+g.disk)
	}
	cmd := exec.Command(program, append([]string{
		"-nodefaults", "-no-user-config", "-nic", "none", "-display", "none", "-accel", "tcg", "-machine", "pc-i440fx-7.2",
		"-m", g.memory(), "-bios", filepath.Join(dir, "rom"), "-debugcon", "file:" + filepath.Join(dir, "port"),
		"-qmp", "unix:" + vm.QMP + ",server=on,wait=off", "-qmp", "unix:" + vm.QMP + "2,server=on,wait=off",
	}, args...)...)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	check(t, cmd.Start())
	vm.Process, vm.Monitor = cmd.Process, qmp.New(vm.QMP+"2", patience)
	go func() {
		defer close(vm.exited)
		_ = cmd.Wait() // it is killed
	}()
	t.Cleanup(func() {
		vm.Kill()
		if t.Failed() {
			t.Logf("QEMU %v: %v\n%s", args, cmd.ProcessState, &stderr)
		}
	})
	Eventually(t, "QEMU's monitor", func() bool { return vm.Status() != "" || vm.Exited() })
	if vm.Exited() {
		t.Fatal("QEMU did not start")
	}
	return vm
}

// Kill ends QEMU and waits for that.
func (vm *VM) Kill() {
	_ = vm.Process.Kill() // it may have exited
	<-vm.exited
	vm.Monitor.Close()
}

// Exited reports whether QEMU has ended.
func (vm *VM) Exited() bool { return chans.Closed(vm.exited) }

// Status returns the guest's run state, or nothing if QEMU does not answer.
func (vm *VM) Status() string { return vm.status("query-status") }

// Migration is like Status, for the migration.
func (vm *VM) Migration() string { return vm.status("query-migrate") }

func (vm *VM) status(query string) string {
	answer, _ := qmp.Call[struct{ Status string }](context.Background(), vm.Monitor, query, qmp.None{})
	return answer.Status
}

// Do runs a command, with arguments in JSON.
func (vm *VM) Do(command, args string) {
	vm.t.Helper()
	check(vm.t, vm.Try(command, args))
}

// Try is Do for a command that may fail.
func (vm *VM) Try(command, args string) error {
	return qmp.Do(context.Background(), vm.Monitor, command, literal(args))
}

type literal string

func (l literal) MarshalJSON() ([]byte, error) { return []byte(l), nil }

// NeedPostcopy skips the test if the kernel denies this destination userfaultfd.
func (vm *VM) NeedPostcopy() {
	vm.t.Helper()
	const on = `{"capabilities": [{"capability": "postcopy-ram", "state": true}]}`
	err := vm.Try("migrate-set-capabilities", on)
	if qmp.Refused(err) && strings.Contains(err.Error(), "Postcopy is not supported") && !haveUserfaultfd() {
		vm.t.Skipf("the kernel denies userfaultfd: %v", err)
	}
	check(vm.t, err)
	vm.Do("migrate-set-capabilities", `{"capabilities": [{"capability": "postcopy-ram", "state": false}]}`)
}

func (vm *VM) port() []byte {
	vm.t.Helper()
	port, err := os.ReadFile(filepath.Join(vm.dir, "port"))
	check(vm.t, err)
	return port
}

// Passes counts the guest's passes in this QEMU. A mismatch fails the test.
func (vm *VM) Passes() int {
	vm.t.Helper()
	port := vm.port()
	if bytes.IndexByte(port, mismatch) >= 0 {
		vm.t.Fatal("the guest found its memory or its disk corrupted")
	}
	return bytes.Count(port, []byte{passed})
}

// CheckRuns waits until the guest has checked all of its memory again.
func (vm *VM) CheckRuns() {
	vm.t.Helper()
	before := vm.Passes()
	Eventually(vm.t, "two passes of the guest", func() bool { return vm.Passes() >= before+2 })
}

// CheckNeverRan fails the test if a destination has run the guest.
func (vm *VM) CheckNeverRan() {
	vm.t.Helper()
	// With multifd, a QEMU whose migration broke off may hang instead of exiting.
	vm.Monitor.Timeout = time.Second
	defer func() { vm.Monitor.Timeout = patience }()
	if status := vm.Status(); status == "running" || len(vm.port()) > 0 {
		vm.t.Fatalf("the destination is %q, and its guest wrote %q", status, vm.port())
	}
}

// CheckMoved checks that the guest carries on at the destination alone.
func CheckMoved(source, destination *VM) {
	t := source.t
	t.Helper()
	before := source.Passes()
	destination.CheckRuns()
	if bytes.IndexByte(destination.port(), booted) >= 0 {
		t.Fatal("the guest booted again")
	}
	if status := source.Status(); status != "postmigrate" && status != "finish-migrate" || source.Passes() != before {
		t.Fatalf("the source is %q, and made %d more passes", status, source.Passes()-before)
	}
}

// Has reports whether QEMU knows a capability of migration.
func (vm *VM) Has(capability string) bool {
	known, err := qmp.Call[[]struct{ Capability string }](context.Background(), vm.Monitor, "query-migrate-capabilities", qmp.None{})
	check(vm.t, err)
	return slices.Contains(known, struct{ Capability string }{capability})
}

// Eventually waits for done.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

var check = prototest.Must
