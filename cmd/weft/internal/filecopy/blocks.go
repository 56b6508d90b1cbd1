package filecopy

import (
	"io"
	"os"
	"sync"

	"github.com/cespare/xxhash/v2"
)

// blockSize is the unit in which files are compared, and so the most that a continued file sends twice.
const blockSize = 4 << 20

var sumOfAHole = sync.OnceValue(func() uint64 { return xxhash.Sum64(make([]byte, blockSize)) })

// A summer checksums the blocks of files.
type summer struct {
	buf     []byte
	working func() // if not nil, it is called for each block
}

func (s *summer) tick() {
	if s.working != nil {
		s.working()
	}
}

// sum returns the checksum of the block at offset, in a file of that size.
func (s *summer) sum(f *os.File, offset, size int64) (uint64, error) {
	s.tick()
	n := min(size-offset, blockSize)
	if n == blockSize && nextExtent(f, offset, size).offset >= offset+n {
		return sumOfAHole(), nil
	}
	if s.buf == nil {
		s.buf = make([]byte, bufferSize)
	}
	sum := xxhash.New()
	_, err := io.CopyBuffer(sum, io.NewSectionReader(f, offset, n), s.buf)
	return sum.Sum64(), err
}

// sameBytes reports whether both names are of files, and one is a copy of the other.
func (s *summer) sameBytes(dir *os.Root, a, b string) bool {
	var (
		files [2]*os.File
		sizes [2]int64
	)
	for i, name := range []string{a, b} {
		info, err := dir.Lstat(name)
		if err != nil || !info.Mode().IsRegular() {
			return false
		}
		if files[i], err = dir.OpenFile(name, os.O_RDONLY|noWait, 0); err != nil {
			return false
		}
		defer files[i].Close()
		sizes[i] = info.Size()
	}
	equal := sizes[0] == sizes[1]
	for offset := int64(0); equal && offset < sizes[0]; offset += blockSize {
		sumA, errA := s.sum(files[0], offset, sizes[0])
		sumB, errB := s.sum(files[1], offset, sizes[0])
		equal = errA == nil && errB == nil && sumA == sumB
	}
	return equal
}
