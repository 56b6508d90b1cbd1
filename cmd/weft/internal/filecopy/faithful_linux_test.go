package filecopy

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/testutil/leak"
)

func withUmask(t *testing.T, mask uint16) {
	before := umask
	umask = mask
	t.Cleanup(func() { umask = before })
}

func touch(t *testing.T, path string, when time.Time) {
	at := unix.Timespec{Sec: when.Unix(), Nsec: int64(when.Nanosecond())}
	must(t, unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW))
}

func year(y int) time.Time { return time.Date(y, 1, 1, 0, 0, 0, 5, time.UTC) }

func TestTreesArriveAsTheyAre(t *testing.T) {
	leak.Check(t)
	withUmask(t, usualUmask)
	want := tree{
		"top": "dir", "top/empty": "", "top/with spaces.txt": "a", "top/日本語": "dir", "top/日本語/קובץ\n\x1b[2J\xff": noise(large + 1),
		"top/hollow": "dir", "top/out": "-> /etc/passwd", "top/dangling": "-> ../nowhere", "alone": "b",
	}
	from, to := want.create(t, tempDir(t)), tempDir(t)
	for name, mode := range map[string]fs.FileMode{"top/empty": 0o666, "alone": 0o500, "top/hollow": 0o777 | fs.ModeSticky, "top/日本語": 0o550 | fs.ModeSetgid} {
		must(t, os.Chmod(from+"/"+name, mode))
	}
	for name, y := range map[string]int{"top": 2001, "top/empty": 1955, "alone": 2300, "top/out": 2040, "top/日本語": 1970} {
		touch(t, from+"/"+name, year(y))
	}
	for _, skipped := range []int{0, 6} {
		c := copyWith(t, receiverIn(t, to, false), Options{}, from+"/top/", from+"/alone")
		want.check(t, to)
		c.wantLosses(t)
		for name := range want {
			if a, b := stat(t, from+"/"+name), stat(t, to+"/"+name); a.Mode() != b.Mode() || !a.ModTime().Equal(b.ModTime()) {
				t.Errorf("%q has %v and %v, want %v and %v", name, b.Mode(), b.ModTime(), a.Mode(), a.ModTime())
			}
		}
		if r := c.report; r.Skipped != skipped || r.Files+r.Links != 6-skipped || r.Directories != 3 {
			t.Errorf("got %+v", r)
		}
	}
}

func TestHolesStayHoles(t *testing.T) {
	from, to := tempDir(t), tempDir(t)
	for name, at := range map[string][]int64{"none": nil, "ends": {0, 1<<30 - 4}, "middle": {5 << 20, 77 << 20}} {
		f, err := os.Create(from + "/" + name)
		must(t, errors.Join(err, f.Truncate(1<<30)))
		for _, offset := range at {
			_, err = f.WriteAt([]byte("data"), offset)
			must(t, err)
		}
		must(t, f.Close())
		copyWith(t, receiverIn(t, to, false), Options{}, f.Name())
		if info := stat(t, to+"/"+name); info.Size() != 1<<30 || info.Sys().(*syscall.Stat_t).Blocks > 16<<10 {
			t.Errorf("%s: %+v", name, info.Sys())
		}
		if c := copyWith(t, receiverIn(t, to, false), Options{}, f.Name()); c.report.Skipped != 1 {
			t.Errorf("%s differs", name)
		}
	}
}

func TestHardLinksStayLinked(t *testing.T) {
	from, to := tree{"d": "dir", "d/a": "one", "d/sub": "dir"}.create(t, tempDir(t)), tempDir(t)
	must(t, errors.Join(os.Link(from+"/d/a", from+"/d/b"), os.Link(from+"/d/a", from+"/d/sub/c")))
	linked := func() bool {
		return os.SameFile(stat(t, to+"/d/a"), stat(t, to+"/d/b")) && os.SameFile(stat(t, to+"/d/a"), stat(t, to+"/d/sub/c"))
	}
	if c := copyWith(t, receiverIn(t, to, false), Options{}, from+"/d"); c.report.HardLinks != 2 || c.report.Files != 1 || !linked() {
		t.Fatalf("got %+v", c.report)
	}
	must(t, errors.Join(os.Remove(to+"/d/b"), os.WriteFile(to+"/d/b", []byte("one"), 0o644)))
	copyWith(t, receiverIn(t, to, false), Options{}, from+"/d").wantLosses(t, "the hard link d/b")
	copyWith(t, receiverIn(t, to, true), Options{}, from+"/d")
	if !linked() {
		t.Error("a copy was left in place of a link")
	}

	// No name may lead to the wrong bytes.
	must(t, errors.Join(os.Remove(to+"/d/b"), os.WriteFile(to+"/d/a", []byte("two"), 0o644)))
	(&trial{receive: receiverIn(t, to, false).Receive}).run(t.Context(), t, from+"/d").wantErrors(t, "2 more", "--replace")
	tree{"d": "dir", "d/a": "two", "d/sub": "dir", "d/sub/c": "two"}.check(t, to)
}

func TestWhatIsNotKeptIsReported(t *testing.T) {
	withUmask(t, usualUmask)
	leftover := "d/" + newPartName()
	from := tree{"d": "dir", "d/f": "x", leftover: ""}.create(t, tempDir(t))
	must(t, errors.Join(os.Chmod(from+"/d/f", 0o755|fs.ModeSetuid), os.Chmod(from+"/d", 0o755)))
	to := tempDir(t)
	copyWith(t, receiverIn(t, to, false), Options{}, from+"/d").wantLosses(t, "the mode d/f", "all "+leftover)
	if mode := stat(t, to+"/d/f").Mode(); mode != 0o755 {
		t.Errorf("the file has the mode %v", mode)
	}

	// What was there stays as its owner has it, unless it may be replaced.
	must(t, errors.Join(os.Remove(from+"/"+leftover), os.Chmod(from+"/d/f", 0o755), os.Chmod(to+"/d", 0o700)))
	touch(t, to+"/d/f", year(2000))
	copyWith(t, receiverIn(t, to, false), Options{}, from+"/d").wantLosses(t, "the mode d", "the time d/f")
	if mode := stat(t, to+"/d").Mode(); mode.Perm() != 0o700 {
		t.Errorf("a private directory has become %v", mode)
	}
	copyWith(t, receiverIn(t, to, true), Options{}, from+"/d").wantLosses(t)
	if stat(t, to+"/d").Mode().Perm() != 0o755 || !stat(t, to+"/d/f").ModTime().Equal(stat(t, from+"/d/f").ModTime()) {
		t.Error("--replace has not brought them up to date")
	}

	withUmask(t, 0o077)
	to = tempDir(t)
	c := copyWith(t, receiverIn(t, to, false), Options{}, from+"/d")
	if text := fmt.Sprint(c.report.NotKept); stat(t, to+"/d").Mode().Perm() != 0o700 || stat(t, to+"/d/f").Mode() != 0o700 || !strings.Contains(text, "and 1 more: the receiver's umask") {
		t.Errorf("under a strict umask: %s", text)
	}
}

func TestOwnersAndAttributesGoOnRequest(t *testing.T) {
	withUmask(t, usualUmask)
	from := tree{"d": "dir", "d/f": "x", "d/l": "-> f"}.create(t, t.TempDir())
	if err := errors.Join(unix.Setxattr(from+"/d/f", "user.a", []byte("\x00\xff"), 0), unix.Setxattr(from+"/d/f", "trusted.b", []byte("b"), 0),
		unix.Setxattr(from+"/d", "user.c", nil, 0), os.Chown(from+"/d/f", 12, 34), os.Chown(from+"/d", 56, 78), os.Lchown(from+"/d/l", 9, 9)); err != nil {
		t.Skipf("needs root, and a file system with extended attributes: %v", err)
	}
	must(t, os.Chmod(from+"/d/f", 0o555|fs.ModeSetuid))
	describe := func(dir string) (text string) {
		for _, name := range []string{"/d", "/d/f", "/d/l"} {
			list, err := attributesOf(dir + name)
			must(t, err)
			list = slices.DeleteFunc(list, func(a attribute) bool { return strings.HasPrefix(string(a.Name), "security.") })
			slices.SortFunc(list, func(a, b attribute) int { return slices.Compare(a.Name, b.Name) })
			info := stat(t, dir+name)
			text += fmt.Sprintf("%d:%d %v %q; ", statusOf(info).uid, statusOf(info).gid, info.Mode(), list)
		}
		return text
	}
	to, both := t.TempDir(), Options{Owners: true, Attributes: true}
	r := receiverIn(t, to, false)
	(&trial{Options: both, receive: r.Receive}).run(t.Context(), t, from+"/d").wantErrors(t, "--privileged", "--privileged")
	copyWith(t, r, Options{Attributes: true}, from+"/d").wantLosses(t, "the mode d/f", "an extended attribute d/f")
	if got := describe(to); !strings.Contains(got, "user.a") || strings.Contains(got, "trusted") || strings.Contains(got, "12:") {
		t.Errorf("an unprivileged receiver has made %s", got)
	}

	to = t.TempDir()
	r = receiverIn(t, to, false)
	r.Privileged = true
	for range 2 {
		copyWith(t, r, both, from+"/d").wantLosses(t)
		if describe(to) != describe(from) {
			t.Errorf("got %s\nwant %s", describe(to), describe(from))
		}
	}
}

func TestExcludes(t *testing.T) {
	all := tree{"src": "dir", "src/a.o": "", "src/tmp": "", "src/lib": "dir", "src/lib/b.o": "", "src/lib/tmp": "dir", "src/lib/tmp/c": ""}
	from := all.create(t, tempDir(t))
	for pattern, gone := range map[string]string{
		"*.o": "a.o lib/b.o", "tmp": "tmp lib/tmp lib/tmp/c", "tmp/": "lib/tmp lib/tmp/c", "/src/*.o": "a.o", "/*.o": "",
		"lib/*.o": "lib/b.o", "/src/**/c": "lib/tmp/c",
	} {
		want, to := tree{}, tempDir(t)
		for name, content := range all {
			if !slices.Contains(strings.Fields(gone), strings.TrimPrefix(name, "src/")) {
				want[name] = content
			}
		}
		copyWith(t, receiverIn(t, to, false), Options{Exclude: []string{pattern}}, from+"/src")
		want.check(t, to)
	}
}

func TestWhatCannotBeSentIsKnownBeforehand(t *testing.T) {
	dir := tree{"a": "dir", "a/same": "", "same": ""}.create(t, t.TempDir())
	must(t, syscall.Mkfifo(dir+"/a/pipe", 0o600))
	for text, paths := range map[string][]string{
		"no such file": {dir + "/missing"}, "same name": {dir + "/same", dir + "/a/same"}, "not a file": {dir + "/a"}, "no name": {"/"},
	} {
		if _, err := NewPlan(t.Context(), paths, Options{}); !strings.Contains(fmt.Sprint(err), text) {
			t.Errorf("%q: got %v", paths, err)
		}
	}
	for pattern, text := range map[string]string{"pipe": "<nil>", "[": "not a pattern", "": "not a pattern", "a": "all is excluded"} {
		if _, err := NewPlan(t.Context(), []string{dir + "/a"}, Options{Exclude: []string{pattern}}); !strings.Contains(fmt.Sprint(err), text) {
			t.Errorf("without %q: got %v", pattern, err)
		}
	}
}

func TestAHardLinkThatFailsBecomesACopy(t *testing.T) {
	defer func(was func(*os.Root, string, string) error) { hardLink = was }(hardLink)
	hardLink = func(*os.Root, string, string) error { return syscall.EMLINK }
	from, to := tree{"d": "dir", "d/a": "one"}.create(t, tempDir(t)), tempDir(t)
	must(t, errors.Join(os.Truncate(from+"/d/a", large), os.Link(from+"/d/a", from+"/d/b")))
	c := (&trial{receive: receiverIn(t, to, false).Receive}).run(t.Context(), t, from+"/d")
	must(t, errors.Join(c.sendErr, c.receiveErr))
	c.wantLosses(t, "the hard link d/b")
	data := "one" + strings.Repeat("\x00", large-3)
	tree{"d": "dir", "d/a": data, "d/b": data}.check(t, to)
	if !statusOf(stat(t, to+"/d/b")).sparse {
		t.Error("the copy has lost its hole")
	}
}

func TestASymbolicLinksOtherNamesAreReported(t *testing.T) {
	from := tree{"d": "dir", "d/a": "-> x"}.create(t, tempDir(t))
	must(t, os.Link(from+"/d/a", from+"/d/b"))
	copyWith(t, receiverIn(t, tempDir(t), true), Options{}, from+"/d").wantLosses(t, "the other names d/a")
}

func TestThePlanMeasuresOnRequest(t *testing.T) {
	from := tree{"d": "dir", "d/a": "one", "d/b": "three"}.create(t, tempDir(t))
	must(t, os.Link(from+"/d/a", from+"/d/c"))
	plan, err := NewPlan(t.Context(), []string{from + "/d"}, Options{Measure: true})
	must(t, err)
	if plan.Bytes != 8 {
		t.Errorf("it found %d bytes", plan.Bytes)
	}
}
