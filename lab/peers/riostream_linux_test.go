package peers

import (
	"bytes"
	"slices"
	"testing"

	"github.com/weft/weft"
)

func TestRiostream(t *testing.T) {
	t.Run("Map", func(t *testing.T) {
		eachMeeting(t, func(t *testing.T, m meeting) {
			meetRiostream(t, m, load{61, 5, 20}, func(c *weft.Conn, size int) (*weft.Mapping, error) {
				return c.Map(make([]byte, size), 0)
			})
		})
	})
	t.Run("MapNew", func(t *testing.T) {
		eachMeeting(t, func(t *testing.T, m meeting) {
			meetRiostream(t, m, load{300_000, 2, 3}, func(c *weft.Conn, size int) (*weft.Mapping, error) {
				return c.MapNew(size, 0)
			})
		})
	})
}

// In each turn one side overwrites the other's buffer Count times. The last copy
// holds the counter's next bytes, and ends in the number of the turn.
func meetRiostream(t *testing.T, m meeting, l load, offer func(*weft.Conn, int) (*weft.Mapping, error)) {
	c, p := m.stream(t, l.command("riostream", m, "-T v"))
	mapping, err := offer(c, l.Size)
	must(t, err)
	r := newRstream(c, m.weDial, false, l)
	must(t, r.sync())

	out, in := newCounter(l.Size), newCounter(l.Size)
	for turn := range 2 * l.Iterations {
		if (turn%2 == 0) != m.weDial {
			// No call on c from here until the bytes are in place.
			want := slices.Concat(in.next(l.Size-1), []byte{byte(turn)})
			p.await("its bytes in our buffer", func() bool { return bytes.Equal(mapping.Bytes(), want) })
			continue
		}
		filler := bytes.Repeat([]byte{byte(turn - 1)}, l.Size)
		for range l.Count - 1 {
			_, err = c.WriteAt(filler, 0)
			must(t, err)
		}
		_, err = c.WriteAt(slices.Concat(out.next(l.Size-1), []byte{byte(turn)}), 0)
		must(t, err)
	}
	wantEOF(t, c)
	must(t, mapping.Unmap())
	must(t, c.Close())
	perMessage(t, p)
}
