package filecopy

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"
)

// afterOffer returns a trial that calls fn once the receiver has an offer of name, and before it answers.
func afterOffer(r *Receiver, name string, fn func()) *trial {
	return &trial{Options: Options{Attributes: true}, receive: func(conn net.Conn) (Summary, error) { // not by way of version 1
		return r.Receive(&overhearing{Conn: conn, word: name, fn: fn})
	}}
}

type overhearing struct {
	net.Conn
	word, heard string
	fn          func()
}

func (o *overhearing) Read(p []byte) (int, error) {
	n, err := o.Conn.Read(p)
	if o.fn != nil {
		o.heard += string(p[:n])
		if strings.Contains(o.heard, o.word) {
			o.fn()
			o.fn = nil
		}
	}
	return n, err
}

func TestACopyGoesOnWithoutAFileThatChanges(t *testing.T) {
	for _, data := range []string{"small", noise(large)} {
		for how, change := range map[string]func(string) error{
			"gone":   os.Remove,
			"shrunk": func(path string) error { return os.Truncate(path, 2) },
			"grown":  func(path string) error { return os.Truncate(path, 2*large) },
		} {
			for _, there := range []tree{{"d": "dir"}, {"d": "dir", "d/log": data}} {
				from, to := tree{"d": "dir", "d/a": "a", "d/log": data, "d/z": "z"}.create(t, tempDir(t)), there.create(t, tempDir(t))
				if len(data) < large { // a large one ends its batch, and its second name might be seen after the change
					must(t, os.Link(from+"/d/log", from+"/d/log2"))
				}
				c := afterOffer(receiverIn(t, to, false), "d/log", func() {
					if err := change(from + "/d/log"); err != nil {
						t.Error(err)
					}
				})
				c.run(t.Context(), t, from+"/d").wantErrors(t, "the rest is done", "<nil>")
				if text := c.sendErr.Error(); !strings.Contains(text, "/d/log\"") || c.report.Files != 2 {
					t.Errorf("%s: got %s, and %+v", how, text, c.report)
				}
				if there["d/log"] == "" && len(data) == large {
					must(t, os.Remove(to+"/d/"+partialName("log"))) // it is kept for the next copy
				}
				there["d/a"], there["d/z"] = "a", "z"
				there.check(t, to)
			}
		}
	}
}

func TestADryRunPassesAClosedDirectory(t *testing.T) {
	both := tree{"d": "dir", "d/e": "dir", "d/e/f": "x", "d/e/l": "-> f", "d/e/sub": "dir"}
	from, to := both.create(t, tempDir(t)), both.create(t, tempDir(t))
	must(t, os.Chmod(to+"/d/e", 0))
	r := receiverIn(t, to, false)
	c := (&trial{Options: Options{DryRun: true}, receive: func(conn net.Conn) (stored Summary, err error) {
		unprivileged(t, func() { stored, err = r.Receive(conn) })
		return stored, err
	}}).run(t.Context(), t, from+"/d")
	must(t, errors.Join(c.sendErr, c.receiveErr))
	c.wantLosses(t, "a comparison d/e/sub")
	if mode := stat(t, to+"/d/e").Mode().Perm(); mode != 0 {
		t.Errorf("the dry run has made the mode %v", mode)
	}
}

func TestAHugeDirectoryIsListedWhole(t *testing.T) {
	dir, listed := tree{"f": ""}.create(t, tempDir(t)), map[string]bool{}
	for i := range listRun {
		must(t, os.Link(dir+"/f", fmt.Sprint(dir, "/", i)))
	}
	for child, err := range children(dir) {
		must(t, err)
		listed[child.Name()] = true
	}
	if len(listed) != listRun+1 {
		t.Errorf("it listed %d names", len(listed))
	}

	must(t, os.Chtimes(dir, time.Time{}, time.Unix(1, 0))) // so that even a coarse clock shows a change
	var last error
	change := sync.OnceFunc(func() { must(t, os.Remove(dir+"/f")) })
	for _, last = range children(dir) {
		change()
	}
	if !errors.Is(last, errChanged) {
		t.Errorf("a listing that may have missed a name ended with %v", last)
	}
}

func TestMeasuringDoesNotChangeWhatIsSent(t *testing.T) {
	from := tree{"d": "dir", "d/a": "a", "d/closed": "dir", "d/closed/f": "x"}.create(t, tempDir(t))
	must(t, os.Chmod(from+"/d/closed", 0o444))
	defer func() { must(t, os.Chmod(from+"/d/closed", 0o755)) }()
	for _, measure := range []bool{false, true} {
		var err error
		unprivileged(t, func() { _, err = NewPlan(t.Context(), []string{from + "/d"}, Options{Measure: measure}) })
		if err != nil {
			t.Errorf("with Measure %v, one file stops the copy: %v", measure, err)
		}
	}
}

func TestExcludesAreRsyncs(t *testing.T) {
	if _, err := exec.LookPath("rsync"); err != nil {
		t.Skip("needs rsync")
	}
	from := tree{
		"src": "dir", "src/a.o": "", "src/tmp": "", "src/{a,b}": "", "src/a": "", "src/*": "", "src/.git": "dir", "src/.git/HEAD": "",
		"src/lib": "dir", "src/lib/b.o": "", "src/lib/tmp": "dir", "src/lib/tmp/c": "", "src/lib/tmp/d": "dir", "src/lib/tmp/d/c": "",
	}.create(t, tempDir(t))
	for pattern := range strings.FieldsSeq(`tmp/** tmp/*** tmp/* **.o /src/**.o lib/**c **/tmp/ **/lib/*.o tmp/**/c {a,b} [!a].o [{]* ?.o \* .* /**/c /*/a`) {
		ours, theirs := tempDir(t), tempDir(t)
		copyWith(t, receiverIn(t, ours, false), Options{Exclude: []string{pattern}}, from+"/src")
		must(t, exec.Command("rsync", "-r", "--exclude", pattern, from+"/src", theirs).Run())
		if out, err := exec.Command("diff", "-r", ours, theirs).CombinedOutput(); err != nil {
			t.Errorf("%s: %s", pattern, out)
		}
	}
}

func TestAnExcludeThatWouldMisleadIsRefused(t *testing.T) {
	dir := tree{"photos": "dir"}.create(t, tempDir(t))
	for pattern, text := range map[string]string{
		"/tmp": `write "/photos/tmp"`, "/photos/tmp": "<nil>", "/*/tmp": "<nil>", "./tmp": "leave out the ./", "[[:digit:]]": "[0-9]",
	} {
		if _, err := NewPlan(t.Context(), []string{dir + "/photos/"}, Options{Exclude: []string{pattern}}); !strings.Contains(fmt.Sprint(err), text) {
			t.Errorf("%q: got %v", pattern, err)
		}
	}
}
