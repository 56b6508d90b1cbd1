package filecopy

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"
)

// These are about what a copy finds in the directory, from an earlier one or from one that is at work.

// between is an empty reader, which acts when a script gets to it.
type between func()

func (b between) Read([]byte) (int, error) { b(); return 0, io.EOF }

// receiveAround calls fn when the receiver has had all of a file but its last byte.
func receiveAround(t *testing.T, dir string, file item, fn func()) error {
	const trailer = 1 + 16 + 8
	v := versions[1]
	stream := slices.Concat(v.opening, v.encode(file), v.end)
	at := len(stream) - len(v.end) - trailer
	_, err := receiverIn(t, dir, false).Receive(&script{in: io.MultiReader(bytes.NewReader(stream[:at]), between(fn), bytes.NewReader(stream[at:]))})
	return err
}

// A stream that broke off names its files after a sync, by which time the next try may be sending them.
func TestANameThatIsTakenMeanwhile(t *testing.T) {
	for _, data := range []string{"small", noise(large)} {
		for _, other := range []string{data, "?" + data[1:], data + "?", "-> twin"} {
			to := tree{"twin": data}.create(t, tempDir(t))
			err := receiveAround(t, to, item{kindFile, "f", data}, func() { tree{"f": other}.create(t, to) })
			tree{"f": other, "twin": data}.check(t, to)
			if (err == nil) != (other == data) || err != nil && !errors.Is(err, errExists) {
				t.Errorf("%.10q in place of %.10q: got %v", other, data, err)
			}
		}
	}
}

func TestAnotherReceiversPartialGetsNoName(t *testing.T) {
	to := tempDir(t)
	err := receiveAround(t, to, item{kindFile, "image", noise(large)}, func() {
		must(t, os.Remove(to+"/"+partialOfImage))
		tree{partialOfImage: "the start"}.create(t, to)
	})
	tree{}.check(t, to)
	if !errors.Is(err, errBusy) {
		t.Errorf("got %v", err)
	}
}

func TestAPartialOnAFailingDiskIsNotKept(t *testing.T) {
	for failure, left := range map[error]tree{syscall.EIO: {}, syscall.ENOSPC: {}, errCutShort: {partialOfImage: ""}} {
		to := tempDir(t)
		s := store{Receiver: receiverIn(t, to, false), session: new(session)}
		o := &offer{entry: entry{name: "image"}, partial: &partial{part: partialOfImage, unclaim: func() {}}}
		if err := s.storeLarge(o, func(*os.File) error { return failure }); !errors.Is(err, failure) {
			t.Errorf("got %v", err)
		}
		o.partial.release()
		must(t, s.close())
		left.check(t, to)
	}
}

func TestASecondCopyGivesTheTrueReasons(t *testing.T) {
	withUmask(t, usualUmask)
	from, to := tree{"f": "x"}.create(t, tempDir(t)), tempDir(t)
	must(t, os.Chmod(from+"/f", 0o755|fs.ModeSetuid))
	for range 2 {
		if c := copyWith(t, receiverIn(t, to, false), Options{}, from+"/f"); !strings.Contains(fmt.Sprint(c.report.NotKept), "--owners") {
			t.Errorf("got %v", c.report.NotKept)
		}
	}
}

func TestALinkThatIsThereIsBroughtUpToDate(t *testing.T) {
	withUmask(t, usualUmask)
	links := tree{"d": "dir", "d/l": "-> f"}
	from, to := links.create(t, tempDir(t)), links.create(t, tempDir(t))
	must(t, errors.Join(os.Chmod(from+"/d", 0o755), os.Chmod(to+"/d", 0o755)))
	touch(t, from+"/d/l", year(2000))
	copyWith(t, receiverIn(t, to, true), Options{DryRun: true}, from+"/d")
	copyWith(t, receiverIn(t, to, false), Options{}, from+"/d").wantLosses(t, "the time d/l")
	copyWith(t, receiverIn(t, to, true), Options{}, from+"/d").wantLosses(t)
	copyWith(t, receiverIn(t, to, false), Options{}, from+"/d").wantLosses(t)
}

func TestADirectoryChangesHandsOnlyOnRequest(t *testing.T) {
	withUmask(t, usualUmask)
	from, to := tree{"d": "dir"}.create(t, tempDir(t)), tree{"d": "dir"}.create(t, tempDir(t))
	must(t, errors.Join(os.Chmod(from+"/d", 0o755), os.Chmod(to+"/d", 0o755)))
	if err := os.Chown(from+"/d", 12, 34); err != nil {
		t.Skipf("needs root: %v", err)
	}
	for _, replace := range []bool{false, true} {
		r := receiverIn(t, to, replace)
		r.Privileged = true
		c := copyWith(t, r, Options{Owners: true}, from+"/d")
		if owner := statusOf(stat(t, to+"/d")).uid; (owner == 12) != replace || (len(c.report.NotKept) == 0) != replace {
			t.Errorf("replace is %t: the owner is %d, and the losses are %v", replace, owner, c.report.NotKept)
		}
	}
}

func TestAnOlderSenderLeavesADirectorysMode(t *testing.T) {
	to, v := tree{"d": "dir"}.create(t, tempDir(t)), versions[0]
	must(t, os.Chmod(to+"/d", 0o550))
	_, err := receiverIn(t, to, true).Receive(&script{in: bytes.NewReader(slices.Concat(v.opening, v.encode(item{kindDirectory, "d", ""}), v.end))})
	if mode := stat(t, to+"/d").Mode().Perm(); err != nil || mode != 0o550 {
		t.Errorf("got %v, %v", mode, err)
	}
}

// unprivileged has modes bind this goroutine even if it is root's.
func unprivileged(t *testing.T, fn func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var had [2]unix.CapUserData
	if err := unix.Capget(&header, &had[0]); err != nil {
		t.Error(err)
	}
	none := had
	none[0].Effective, none[1].Effective = 0, 0
	dropped := unix.Capset(&header, &none[0])
	fn()
	if err := errors.Join(dropped, unix.Capset(&header, &had[0])); err != nil {
		t.Error(err)
	}
}

func TestAReceiverThatModesBind(t *testing.T) {
	withUmask(t, usualUmask)
	want := tree{"d": "dir", "d/e": "dir", "d/e/f": "new", "d/g": "x"}
	from, to := want.create(t, tempDir(t)), tempDir(t)
	_ = unix.Setxattr(from+"/d/g", "user.a", []byte("b"), 0) // where the file system has them
	must(t, errors.Join(os.Chmod(from+"/d/g", 0o444), os.Chmod(from+"/d/e", 0o500), os.Chmod(from+"/d", 0o555)))
	r := receiverIn(t, to, true)
	for range 2 {
		c := (&trial{Options: Options{Attributes: true}, receive: func(conn net.Conn) (stored Summary, err error) {
			unprivileged(t, func() { stored, err = r.Receive(conn) })
			return stored, err
		}}).run(t.Context(), t, from+"/d")
		must(t, errors.Join(c.sendErr, c.receiveErr))
		c.wantLosses(t)
		want.check(t, to)

		// What it cannot read, it cannot take for the same.
		must(t, errors.Join(os.WriteFile(to+"/d/e/f", []byte("old"), 0), os.Chmod(to+"/d/e/f", 0)))
		touch(t, to+"/d/e/f", stat(t, from+"/d/e/f").ModTime())
	}
}

func TestLookingOverATreeCanBeInterrupted(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	interrupt()
	if _, err := NewPlan(ctx, []string{t.TempDir()}, Options{}); !strings.Contains(fmt.Sprint(err), "interrupted") {
		t.Errorf("got %v", err)
	}
}

func TestWhosePartialIsContinued(t *testing.T) {
	const root, user, nobody = 0, 1000, 65534
	for _, c := range []struct {
		has         status
		receiver    int
		onNFS, ours bool
	}{
		{status{links: 1, uid: user}, user, false, true},
		{status{links: 2, uid: user}, user, false, false},
		{status{links: 1, uid: user}, root, true, false},
		{status{links: 1, uid: nobody}, root, true, true},
		{status{links: 1, uid: nobody}, root, false, false},
		{status{links: 1, uid: nobody}, user, true, false},
	} {
		if isOursAlone(c.has, c.receiver, c.onNFS) != c.ours {
			t.Errorf("%+v: got the opposite", c)
		}
	}
}

func TestAFailedWriteEndsALargeFile(t *testing.T) {
	readOnly, err := os.Open(tree{"f": ""}.create(t, tempDir(t)) + "/f")
	must(t, err)
	defer readOnly.Close()
	for _, size := range []int64{1, large} { // it fails after the last read, or before
		w := newWriteBehind(readOnly)
		err := w.copy(bytes.NewReader(make([]byte, size)), extent{0, size}, xxhash.New())
		if closeErr := w.close(); !errors.Is(closeErr, syscall.EBADF) || size == large && err == nil {
			t.Errorf("%d bytes: got %v and %v", size, err, closeErr)
		}
	}
}

func TestALargeFileNeedsNoSlot(t *testing.T) {
	for w := newWriteBehind(nil); w != nil; w = newWriteBehind(nil) {
		defer w.close()
	}
	want, to := tree{"image": noise(large)}, tempDir(t)
	copyWith(t, receiverIn(t, to, false), Options{}, want.create(t, tempDir(t))+"/image")
	want.check(t, to)
}
