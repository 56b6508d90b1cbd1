package peers

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

// Netcat's output is piped to its input, which makes it an echo. Our end has no
// way to speak plain TCP, so librspreload cannot have fallen back to that.
func TestNetcatUnderPreload(t *testing.T) {
	eachMeeting(t, func(t *testing.T, m meeting) {
		library, _ := filepath.Glob("/usr/lib/*/rsocket/librspreload.so")
		if len(library) == 0 {
			t.Fatal("librspreload.so is not installed")
		}
		cmd := command("nc.traditional -n %s %v %s %d", m.theirs("-l -s", ""), m.addr.Addr(), m.theirs("-p", ""), m.addr.Port())
		cmd.Env = append(os.Environ(), "LD_PRELOAD="+library[0])
		r, w, err := os.Pipe()
		must(t, err)
		defer r.Close()
		defer w.Close()
		cmd.Stdin, cmd.Stdout = r, w
		c, p := m.stream(t, cmd)

		// Each piece fits in the pipe, where netcat would otherwise block itself.
		const piece = 30_011
		got := make([]byte, piece)
		for sent := range slices.Chunk(noise(2, 32*piece), piece) {
			_, err = c.Write(sent)
			must(t, err)
			_, err = io.ReadFull(c, got)
			must(t, err)
			if !bytes.Equal(got, sent) {
				t.Fatal("the echo differs")
			}
		}
		must(t, c.CloseWrite())
		wantEOF(t, c)
		if complaint := p.succeed(); complaint != "" {
			t.Error(complaint)
		}
	})
}
