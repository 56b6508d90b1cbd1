package peers

import (
	"bytes"
	"encoding/binary"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/weft/weft"
)

// An rcopyHeader starts each request, and is the whole of each reply.
type rcopyHeader struct {
	Version, Command uint8
	Length           uint16 // with the header, without a file's bytes
	Data             uint32 // a mode or an errno
	ID               uint64
}

const (
	rcopyOpen, rcopyClose, rcopyWrite, rcopyReply = 1, 2, 3, 0x80

	rcopyHeaderSize = 16
)

type rcopyRequest struct {
	command uint8
	mode    uint32
	body    []byte
}

func (r rcopyRequest) header() rcopyHeader {
	return rcopyHeader{Command: r.command, Length: uint16(rcopyHeaderSize + len(r.body)), Data: r.mode}
}

func (r rcopyRequest) reply() rcopyHeader {
	return rcopyHeader{Command: r.command | rcopyReply, Length: rcopyHeaderSize}
}

func wantHeader(t *testing.T, c *weft.Conn, want rcopyHeader) {
	t.Helper()
	var got rcopyHeader
	must(t, binary.Read(c, binary.NativeEndian, &got))
	if got != want {
		t.Fatalf("got the header %+v, want %+v", got, want)
	}
}

// The file goes through io.Copy, and so through ReadFrom and the send buffer.
func TestRcopy(t *testing.T) {
	eachMeeting(t, func(t *testing.T, m meeting) {
		content, dir := noise(1, 3<<20+7), t.TempDir()
		from, to := filepath.Join(dir, "from"), filepath.Join(dir, "to")
		must(t, os.WriteFile(from, content, 0o600))
		requests := []rcopyRequest{
			{rcopyOpen, 0o100600, append([]byte(to), make([]byte, 8-len(to)%8)...)},
			{rcopyWrite, 0, binary.NativeEndian.AppendUint64(nil, uint64(len(content)))},
			{rcopyClose, 0, nil},
		}
		var got []byte
		if m.weDial {
			got = sendToRcopy(t, m, requests, from, to)
		} else {
			got = receiveFromRcopy(t, m, requests, from, to)
		}
		if !bytes.Equal(got, content) {
			t.Errorf("the copy of %d bytes differs from the file of %d", len(got), len(content))
		}
	})
}

func sendToRcopy(t *testing.T, m meeting, requests []rcopyRequest, from, to string) []byte {
	c, p := m.stream(t, command("rcopy -p %d", m.addr.Port()))
	file, err := os.Open(from)
	must(t, err)
	defer file.Close()
	for _, r := range requests {
		must(t, binary.Write(c, binary.NativeEndian, r.header()))
		_, err = c.Write(r.body)
		must(t, err)
		if r.command == rcopyWrite {
			_, err = io.Copy(c, file)
			must(t, err)
		}
		wantHeader(t, c, r.reply())
	}
	must(t, c.Close())
	p.awaitOutput("done\nwaiting for connection") // so it has seen our Close
	got, err := os.ReadFile(to)
	must(t, err)
	return got
}

func receiveFromRcopy(t *testing.T, m meeting, requests []rcopyRequest, from, to string) (content []byte) {
	c, p := m.stream(t, command("rcopy %s %v:%s -p %d", from, m.addr.Addr(), to, m.addr.Port()))
	read := func(n int) []byte {
		b := make([]byte, n)
		_, err := io.ReadFull(c, b)
		must(t, err)
		return b
	}
	for _, r := range requests {
		wantHeader(t, c, r.header())
		if body := read(len(r.body)); !bytes.Equal(body, r.body) {
			t.Fatalf("command %d has the body %q, want %q", r.command, body, r.body)
		}
		if r.command == rcopyWrite {
			content = read(int(binary.NativeEndian.Uint64(r.body)))
		}
		must(t, binary.Write(c, binary.NativeEndian, r.reply()))
	}
	wantEOF(t, c)
	p.succeed()
	return content
}
