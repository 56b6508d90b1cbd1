package weft_test

import (
	"bytes"
	"fmt"
	"os"
	"runtime/debug"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/race"
)

func residentBytes(t *testing.T) int {
	statm, err := os.ReadFile("/proc/self/statm")
	must(t, err)
	var size, resident int
	_, err = fmt.Fscan(bytes.NewReader(statm), &size, &resident)
	must(t, err)
	return resident * os.Getpagesize()
}

func TestMemoryGoesBackAfterABurstWithoutTheCollector(t *testing.T) {
	if race.Enabled {
		t.Skip("the race detector's shadow memory stays")
	}
	onRealPaths(t, func(t *testing.T, p path) {
		const connections, window = 16, 4 << 20
		data, got := randomBytes(1, 4*window), make([]byte, 1<<20)
		ln := p.listener(t, weft.ListenConfig{Options: weft.Options{ReadBuffer: window}})
		debug.FreeOSMemory()
		defer debug.SetGCPercent(debug.SetGCPercent(-1))
		before, grown := residentBytes(t), 0
		for range connections {
			start := residentBytes(t)
			client, server := p.connect(t, ln, weft.Options{WriteBuffer: 64 << 10})
			written := background(t, func() error { return write(client, data) })
			for left := len(data); left > 0; {
				n, err := server.Read(got)
				must(t, err)
				left -= n
			}
			must(t, written())
			grown += max(residentBytes(t)-start, 0)
		}
		eventually(t, func() error {
			if kept := residentBytes(t) - before; kept > max(grown, connections*window)/4 {
				return fmt.Errorf("of %d bytes taken, %d are kept", grown, kept)
			}
			return nil
		})
	})
}
