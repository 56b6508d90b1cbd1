package filecopy

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/weft/weft/internal/wire/jsonmsg"
)

// script is a connection that has all its input ready.
type script struct {
	net.Conn
	in  io.Reader
	out bytes.Buffer
}

func (s *script) Read(p []byte) (int, error)     { return s.in.Read(p) }
func (s *script) Write(p []byte) (int, error)    { return s.out.Write(p) }
func (*script) Close() error                     { return nil }
func (*script) SetDeadline(time.Time) error      { return nil }
func (*script) SetReadDeadline(time.Time) error  { return nil }
func (*script) SetWriteDeadline(time.Time) error { return nil }

// An item is an entry with its bytes, or a link's target.
type item struct {
	kind       kind
	name, data string
}

func (it item) version1() []byte {
	b := header1{Kind: it.kind, Mode: 0o644, Size: uint64(len(it.data))}.append(nil, it.name)
	if it.kind == kindDirectory {
		return b
	}
	return binary.BigEndian.AppendUint64(append(b, it.data...), xxhash.Sum64String(it.data))
}

// version2 returns a batch of one.
func (it item) version2() []byte {
	e := entry{header: header{Kind: it.kind, Mode: 0o644}, name: it.name, target: it.data}
	if it.kind != kindFile {
		return e.append([]byte{0, 1})
	}
	e.Size, e.target = int64(len(it.data)), ""
	b := append(extent{0, e.Size}.append(e.append([]byte{0, 1})), it.data...)
	return binary.BigEndian.AppendUint64(extent{e.Size, 0}.append(b), xxhash.Sum64String(it.data))
}

var versions = []struct {
	opening, end []byte
	encode       func(item) []byte
}{
	{[]byte(magic1), header1{}.append(nil, ""), item.version1},
	{jsonmsg.Append([]byte(magic), hello{}), []byte{0, endOfCopy}, item.version2},
}

// receiveScript checks that nothing outside the directory changes, whatever comes.
func receiveScript(t testing.TB, replace bool, stream []byte) (in string, err error) {
	around := tree{"in": "dir", "victim": "safe"}
	base := around.create(t, tempDir(t))
	in = base + "/in"
	conn := &script{in: bytes.NewReader(stream)}
	_, err = receiverIn(t, in, replace).Receive(conn)
	sender := link{conn: &script{in: &conn.out}, greeted: make(chan struct{}), replies: make(chan reply, len(stream)+1)}
	if told := sender.read(context.Background()); (told == nil) != (err == nil) || strings.ContainsAny(fmt.Sprint(err, told), "\x1b\x00") {
		t.Fatalf("the outcome is %q, and the sender is told %q", err, told)
	}
	moved := tempDir(t) + "/in"
	must(t, errors.Join(os.Rename(in, moved), os.Mkdir(in, 0o755)))
	around.check(t, base)
	return moved, err
}

func TestNothingIsWrittenOutside(t *testing.T) {
	up := item{kindLink, "up", ".."}
	for _, v := range versions {
		stream := func(items ...item) (b []byte) {
			for _, it := range items {
				b = append(b, v.encode(it)...)
			}
			return b
		}
		corrupt := bytes.Replace(stream(item{kindFile, "f", "data"}), []byte("data"), []byte("date"), 1)
		for i, test := range []struct {
			stream []byte
			left   tree
		}{
			{stream(item{kindFile, "../victim", "x"}), tree{}},
			{stream(item{kindFile, "/victim", "x"}), tree{}},
			{stream(item{kindFile, "a/../../victim", "x"}), tree{}},
			{stream(item{kindFile, "", "x"}), tree{}},
			{stream(item{kindFile, "nul\x00\x1b", "x"}), tree{}},
			{stream(item{kindFile, "no\x1bparent/f", "x"}), tree{}},
			{stream(item{kindLink, partialOfImage, "other"}), tree{}},
			{stream(up, item{kindFile, "up/victim", "x"}), tree{"up": "-> .."}},
			{stream(up, item{kindDirectory, "up/new", ""}), tree{"up": "-> .."}},
			{stream(up, item{kindDirectory, "up", ""}), tree{"up": "-> .."}},
			{stream(up, item{kindSeal, "up", ""}), tree{"up": "-> .."}},
			{stream(item{kindHardLink, "h", "../victim"}), tree{}},
			{stream(item{kindFile, "f", "x"}, item{kindHardLink, "h", "f"}), tree{"f": "x"}}, // which was not sent as having links
			{stream(item{kindDirectory, "d", ""}, item{kindFile, "d", "x"}), tree{"d": "dir"}},
			{stream(item{kindLink, "l", strings.Repeat("x", maxName+1)}), tree{}},
			{stream(item{9, "f", ""}), tree{}},
			{corrupt, tree{}},
			{stream(item{kindFile, "whole", "x"}, item{kindFile, "cut", noise(1000)})[:500], tree{"whole": "x"}},
		} {
			for _, replace := range []bool{false, true} {
				dir, err := receiveScript(t, replace, slices.Concat(v.opening, test.stream, v.end))
				test.left.check(t, dir)
				if err == nil {
					t.Errorf("%q: stream %d was taken", v.opening, i)
				}
			}
		}
		// A file replaces a link, and is not written through it.
		dir, err := receiveScript(t, true, slices.Concat(v.opening, stream(item{kindLink, "l", "../victim"}, item{kindFile, "l", "x"}), v.end))
		must(t, err)
		tree{"l": "x"}.check(t, dir)
	}
}

func FuzzReceive(f *testing.F) {
	for _, v := range versions {
		f.Add(slices.Concat(v.opening, v.encode(item{kindDirectory, "d", ""}), v.encode(item{kindLink, "d/l", "../.."}),
			v.encode(item{kindFile, "d/f", "x"}), v.encode(item{kindFile, "d/l/victim", "x"}), v.end), true)
	}
	f.Fuzz(func(t *testing.T, stream []byte, replace bool) {
		_, _ = receiveScript(t, replace, stream) // it checks what must hold either way
	})
}

// Whatever a receiver says, the sender ends, and repeats it only as text.
func FuzzSend(f *testing.F) {
	plan, err := NewPlan(f.Context(), []string{tree{"f": "x"}.create(f, tempDir(f)) + "/f"}, Options{Attributes: true})
	must(f, err)
	opening := append([]byte(magic), make([]byte, nonceSize)...)
	for _, r := range []reply{{Token: "t"}, {Compare: []int64{1}}, {Start: []int64{0}}, {Done: true, NotKept: []Loss{{What: "\x1b"}}}} {
		opening = jsonmsg.Append(opening, r)
		f.Add(opening)
	}
	f.Add(appendVerdict1(nil, errors.New("\x1b")))
	f.Fuzz(func(t *testing.T, said []byte) {
		report, err := plan.Send(t.Context(), func(context.Context) (net.Conn, error) { return &script{in: bytes.NewReader(said)}, nil }, Watcher{})
		if text := fmt.Sprint(report.NotKept, err); strings.ContainsAny(text, "\x1b\x00") {
			t.Fatalf("the sender prints %q", text)
		}
	})
}

// asTheFirstRelease receives as that does, which knows nothing of the mark.
func asTheFirstRelease(r *Receiver) func(net.Conn) (Summary, error) {
	return func(conn net.Conn) (Summary, error) {
		head := make([]byte, len(magic1)+4)
		if _, err := io.ReadFull(conn, head); err != nil {
			return Summary{}, err
		}
		head[len(head)-1] &^= knowsBetter >> 8
		if string(head[:len(magic1)]) != magic1 {
			head[0] = 0
		}
		return r.Receive(&rewound{conn, io.MultiReader(bytes.NewReader(head), conn)})
	}
}

type rewound struct {
	net.Conn
	in io.Reader
}

func (c *rewound) Read(p []byte) (int, error) { return c.in.Read(p) }

func TestAnOlderReceiverGetsWhatItKnows(t *testing.T) {
	want := tree{"d": "dir", "d/a": noise(1 << 20), "d/l": "-> a"}
	from, to := want.create(t, tempDir(t)), tempDir(t)
	must(t, os.Link(from+"/d/a", from+"/d/b"))
	want["d/b"] = want["d/a"]
	older := asTheFirstRelease(receiverIn(t, to, false))
	(&trial{Options: Options{DryRun: true}, receive: older}).run(t.Context(), t, from+"/d").wantErrors(t, "older weft", "")
	c := (&trial{receive: older}).run(t.Context(), t, from+"/d")
	must(t, errors.Join(c.sendErr, c.receiveErr))
	want.check(t, to)
	c.wantLosses(t, "the time d", "the hard link d/b")
	if text := fmt.Sprint(c.report.NotKept); !strings.Contains(text, `the time of "d" and 1 more`) {
		t.Errorf("the link's time is missing from %s", text)
	}
	(&trial{receive: older}).run(t.Context(), t, from+"/d").wantErrors(t, "--replace", "--replace")
}
