package filecopy

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weft/weft/internal/testutil/leak"
	"github.com/weft/weft/internal/testutil/seeds"
)

// partialOfImage is what format 1 calls the partial of a file named "image". It must never change.
const partialOfImage = ".weft-MEC5NTDWV5AAGJPJJVMIZZIRXZ.partial"

func TestALargeFileIsContinued(t *testing.T) {
	image := noise(3*blockSize + 5)
	from := tree{"image": image}.create(t, tempDir(t))
	for name, c := range map[string]struct {
		left string
		sent int
	}{
		"sound":    {image[:2*blockSize+100], blockSize + 5},
		"whole":    {image, 5},
		"too long": {image + image, 5},
		"damaged":  {image[:blockSize+1] + strings.Repeat("\x00", 2*blockSize), 2*blockSize + 5},
		"another":  {image[1:], len(image)},
		"a link":   {"-> other", len(image)},
	} {
		to := tree{partialOfImage: c.left, "other": image}.create(t, tempDir(t))
		copied := copyWith(t, receiverIn(t, to, false), Options{}, from+"/image")
		tree{"image": image, "other": image}.check(t, to)
		if copied.report.Bytes != int64(c.sent) {
			t.Errorf("%s: sent %d bytes, want %d", name, copied.report.Bytes, c.sent)
		}
	}
}

// However often and wherever the link breaks, no name leads to less than a whole file, and no file is written twice.
func TestPropertyTheSameCommandFinishesTheCopy(t *testing.T) {
	leak.Check(t)
	bytes := noise(large + 3<<20)
	for seed := range seeds.Range(6) {
		random := rand.New(rand.NewPCG(seed, 0))
		want, dirs, total := tree{"t": "dir"}, []string{"t"}, 0
		for i := range 1 + random.IntN(900) {
			name := fmt.Sprint(dirs[random.IntN(len(dirs))], "/", i)
			switch n := random.IntN(400); {
			case n < 10:
				want[name], dirs = "dir", append(dirs, name)
			case n < 20:
				want[name] = "-> " + name
			case n == 20:
				want[name] = bytes[random.IntN(3<<20):]
			default:
				want[name] = bytes[i:][:random.IntN(1<<random.IntN(15))]
			}
			total += len(want[name]) + 100
		}
		from, to := want.create(t, tempDir(t)), tempDir(t)
		r, options, arrived := receiverIn(t, to, random.IntN(2) == 0), Options{Streams: 1 + random.IntN(4)}, map[string]fs.FileInfo{}
		check := func() {
			for name, content := range want {
				info, err := os.Lstat(to + "/" + name)
				if before := arrived[name]; before != nil && (err != nil || !os.SameFile(before, info)) {
					t.Fatalf("seed %d: %s was written again", seed, name)
				} else if before == nil && err == nil && info.Mode().IsRegular() {
					if got, _ := os.ReadFile(to + "/" + name); string(got) != content {
						t.Fatalf("seed %d: %s has %d bytes of %d", seed, name, len(got), len(content))
					}
					arrived[name] = info
				}
			}
		}
		for range 3 {
			c := (&trial{Options: options, receive: r.Receive, cutAt: 1 + random.Int64N(int64(total))}).run(t.Context(), t, from+"/t")
			if c.sendErr == nil {
				want.check(t, to)
			}
			check()
		}
		copyWith(t, r, options, from+"/t")
		check()
		want.check(t, to)
	}
}

func TestManyFilesUseSeveralStreams(t *testing.T) {
	want := tree{"t": "dir"}
	for i := range 4 * usualBatch {
		dir := fmt.Sprint("t/", i/usualBatch)
		want[dir], want[fmt.Sprint(dir, "/", i)] = "dir", fmt.Sprint(i)
	}
	from := want.create(t, tempDir(t))
	for _, room := range []int{1, 3} {
		to, taken := tempDir(t), make(chan struct{}, room)
		r := receiverIn(t, to, false)
		c := (&trial{Options: Options{Streams: 3}, receive: func(conn net.Conn) (Summary, error) {
			select {
			case taken <- struct{}{}:
				return r.Receive(conn)
			default:
				return Summary{}, nil
			}
		}}).run(t.Context(), t, from+"/t")
		must(t, errors.Join(c.sendErr, c.receiveErr))
		want.check(t, to)
		if c.report.Streams != room {
			t.Errorf("with room for %d, it used %d streams", room, c.report.Streams)
		}
	}
}

func TestWhatDiffersIsReplacedOnlyOnRequest(t *testing.T) {
	before := tree{"d": "dir", "d/file": noise(2*large + 1)[1:], "d/link": "-> old", "d/sly": "old"}
	after := tree{"d": "dir", "d/file": noise(2 * large), "d/link": "-> new", "d/sly": "new", "d/z": "z"}
	from, to := after.create(t, tempDir(t)), before.create(t, tempDir(t))
	touch(t, to+"/d/sly", stat(t, from+"/d/sly").ModTime())
	touch(t, to+"/d/file", year(2000))
	var planned []string
	dry := &trial{Options: Options{DryRun: true}, receive: receiverIn(t, to, false).Receive}
	dry.Planned = func(name string, differs bool) { planned = append(planned, fmt.Sprint(name, " ", differs)) }
	dry.run(t.Context(), t, from+"/d").wantErrors(t, "--replace", "--replace")
	before.check(t, to)
	if want := []string{"d/file true", "d/link true", "d/sly true", "d/z false"}; !slices.Equal(planned, want) {
		t.Errorf("the dry run lists %q", planned)
	}
	(&trial{receive: receiverIn(t, to, false).Receive}).run(t.Context(), t, from+"/d").wantErrors(t, "and 2 more are there", "--replace")
	before["d/z"] = "z"
	before.check(t, to)

	copyWith(t, receiverIn(t, to, true), Options{Quick: true}, from+"/d")
	if got, _ := os.ReadFile(to + "/d/sly"); string(got) != "old" {
		t.Error("a quick copy has read a file of the same size and time")
	}
	copyWith(t, receiverIn(t, to, true), Options{}, from+"/d")
	after.check(t, to)
}

func TestADryRunChangesNothing(t *testing.T) {
	from, to := tree{"d": "dir", "d/e": "dir", "d/e/f": noise(large), "d/e/l": "-> f"}.create(t, tempDir(t)), tempDir(t)
	must(t, os.Link(from+"/d/e/f", from+"/d/e/g"))
	c := copyWith(t, receiverIn(t, to, true), Options{DryRun: true}, from+"/d")
	tree{}.check(t, to)
	if want := (Summary{Files: 1, Directories: 2, Links: 1, HardLinks: 1, Bytes: large}); c.report.Summary != want {
		t.Errorf("got %+v", c.report)
	}
}

// whileSending returns a trial that calls fn once, when the receiver has begun on the bytes of a large file.
func whileSending(r *Receiver, dir string, fn func()) *trial {
	c, once := &trial{receive: r.Receive}, sync.OnceFunc(fn)
	c.Progress = func(int64, string) {
		if info, err := os.Stat(filepath.Join(dir, partialOfImage)); err == nil && info.Size() > blockSize {
			once()
		}
	}
	return c
}

// beyondBuffers is a size of which much is left when the receiver has a block.
const beyondBuffers = 48 << 20

func TestAFailureInsideAFileHarmsNothing(t *testing.T) {
	from, to := tree{"image": noise(beyondBuffers)}.create(t, tempDir(t)), tree{"image": "old"}.create(t, tempDir(t))
	r := receiverIn(t, to, true)
	ctx, interrupt := context.WithCancel(t.Context())
	ended := make(chan struct{})
	c := whileSending(r, to, func() { interrupt(); <-ended })
	c.receive = func(conn net.Conn) (Summary, error) {
		defer close(ended)
		return r.Receive(conn)
	}
	c.run(ctx, t, from+"/image").wantErrors(t, "interrupted", `"image"`)
	must(t, os.Remove(to+"/"+partialOfImage))

	whileSending(r, to, func() { _ = os.Truncate(from+"/image", 1) }).run(t.Context(), t, from+"/image").wantErrors(t, "changed while", "<nil>")
	must(t, os.Remove(to+"/"+partialOfImage))
	tree{"image": "old"}.check(t, to)
}

// The receiver has not noticed that the first sender has gone.
func TestASecondTryTakesAFileOver(t *testing.T) {
	want := tree{"image": noise(beyondBuffers)}
	from, to := want.create(t, tempDir(t)), tempDir(t)
	r := receiverIn(t, to, false)
	first := whileSending(r, to, func() {
		if c := copyWith(t, r, Options{}, from+"/image"); c.report.Bytes > beyondBuffers-blockSize {
			t.Errorf("the second try sent %d bytes", c.report.Bytes)
		}
	}).run(t.Context(), t, from+"/image")
	want.check(t, to)
	if text := fmt.Sprint(first.sendErr); !strings.Contains(text, "without confirming") || strings.Contains(text, "--allow") {
		t.Errorf("the first sender says %s", text)
	}
}

func TestLeftoversAreCleared(t *testing.T) {
	const old = ".weft-AAAAAAAAAAAAAAAAAAAAAAAAAA.part"
	stays := tree{"d": "dir", "d/f": "x", "g": "y", "d/.weft-mine.part": "", "d/" + newPartName(): "", partialOfImage: "another copy's"}
	from, to := tree{"d": "dir", "d/f": "x", "g": "y"}.create(t, tempDir(t)), stays.create(t, tempDir(t))
	tree{old: "", "d/" + old: "", "d/" + partialOfImage: "its source has gone"}.create(t, to)
	defer func(was time.Time) { started = was }(started)
	started = time.Now().Add(time.Hour)
	copyWith(t, receiverIn(t, to, false), Options{}, from+"/d", from+"/g")
	stays.check(t, to)

	started, stays[old] = year(2000), "" // so another receiver is at work on it
	tree{old: ""}.create(t, to)
	copyWith(t, receiverIn(t, to, false), Options{}, from+"/g")
	stays.check(t, to)
}

func TestAHintFitsOnlyAReceiverThatNeverSpoke(t *testing.T) {
	from := tree{"f": "x"}.create(t, tempDir(t))
	(&trial{receive: func(net.Conn) (Summary, error) { return Summary{}, nil }}).run(t.Context(), t, from+"/f").wantErrors(t, "--allow", "")
}
