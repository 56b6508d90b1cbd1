package iwarp

import (
	"math/bits"
	"sync"
)

// A piece is bytes on their way, in memory that may be borrowed from the pools.
type piece struct {
	data []byte
	loan *[]byte
}

// pools[i] holds buffers of 1<<i bytes, so that idle connections need hold none.
var pools [21]sync.Pool

const _ = uint(1<<(len(pools)-1) - maxInline) // any inline buffer fits

// borrow returns a piece of size bytes, with whatever they last held.
func borrow(size int) piece {
	class := bits.Len(uint(max(size, 64) - 1))
	loan, _ := pools[class].Get().(*[]byte)
	if loan == nil {
		loan = new(make([]byte, 1<<class))
	}
	return piece{data: (*loan)[:size], loan: loan}
}

// release empties p and gives back what it borrowed.
func (p *piece) release() {
	if p.loan != nil {
		pools[bits.Len(uint(len(*p.loan)-1))].Put(p.loan)
	}
	*p = piece{}
}

// skip drops the first n bytes, and releases p if they were the last.
func (p *piece) skip(n int) {
	if p.data = p.data[n:]; len(p.data) == 0 {
		p.release()
	}
}
