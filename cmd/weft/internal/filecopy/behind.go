package filecopy

import (
	"io"
	"os"

	"github.com/cespare/xxhash/v2"
)

const (
	behindBuffers = 4
	behindSize    = 512 << 10
)

type behindMemory [behindBuffers][behindSize]byte

// behindSlots bounds the memory. Further files at once keep enough threads writing without it.
var behindSlots = func() chan *behindMemory {
	slots := make(chan *behindMemory, 4)
	for range cap(slots) {
		slots <- nil // until it is needed
	}
	return slots
}()

// A writeBehind writes a large file while its next bytes are received and summed. The kernel lets
// only one thread write to a file's cache at a time, so that thread should do nothing else.
type writeBehind struct {
	memory *behindMemory
	free   chan []byte
	full   chan piece
	ended  chan struct{}
	err    error // once ended is closed
}

type piece struct {
	data   []byte
	offset int64
}

// newWriteBehind returns nil if every slot is taken.
func newWriteBehind(f *os.File) *writeBehind {
	w := &writeBehind{free: make(chan []byte, behindBuffers), full: make(chan piece, behindBuffers), ended: make(chan struct{})}
	select {
	case w.memory = <-behindSlots:
	default:
		return nil
	}
	if w.memory == nil {
		w.memory = new(behindMemory)
	}
	for i := range w.memory {
		w.free <- w.memory[i][:]
	}
	go func() {
		defer close(w.ended)
		for p := range w.full {
			_, w.err = f.WriteAt(p.data, p.offset)
			if w.err != nil {
				return
			}
			w.free <- p.data[:behindSize]
		}
	}()
	return w
}

// copy reads the bytes of x from r, and has them written.
func (w *writeBehind) copy(r io.Reader, x extent, sum *xxhash.Digest) error {
	for x.size > 0 {
		select {
		case <-w.ended:
			return w.err
		case buf := <-w.free:
			n, err := io.ReadFull(r, buf[:min(x.size, behindSize)])
			_, _ = sum.Write(buf[:n]) // never fails
			w.full <- piece{buf[:n], x.offset}
			if err != nil {
				return cutShort(err)
			}
			x = extent{x.offset + int64(n), x.size - int64(n)}
		}
	}
	return nil
}

// close returns once nothing more will be written.
func (w *writeBehind) close() error {
	close(w.full)
	<-w.ended
	behindSlots <- w.memory
	return w.err
}
