package filecopy

import (
	"cmp"
	"encoding/binary"
	"iter"
	"os"
	"path"

	"github.com/cespare/xxhash/v2"

	"github.com/weft/weft/internal/wire/jsonmsg"
)

// usualBatch is the size from which a batch ends with its directory. Streams that write to one directory wait for its lock.
const usualBatch = 256

// A batcher gathers entries into batches that the receiver takes.
type batcher struct {
	emit  func([]entry) error
	batch []entry
	text  int
}

func (b *batcher) add(e entry) error {
	if n := len(b.batch); n >= usualBatch && path.Dir(e.name) != path.Dir(b.batch[n-1].name) {
		if err := b.finish(nil); err != nil {
			return err
		}
	}
	b.batch, b.text = append(b.batch, e), b.text+e.textSize()
	if len(b.batch) < maxBatch && b.text < batchText && !e.large() {
		return nil
	}
	return b.finish(nil)
}

// finish emits what is left, unless err is a failure.
func (b *batcher) finish(err error) error {
	batch := b.batch
	b.batch, b.text = nil, 0
	if err != nil || len(batch) == 0 {
		return err
	}
	return b.emit(batch)
}

// A stream offers batches on one link.
type stream struct {
	*sending
	*link
	summer
	summed int64 // bytes whose checksums are not yet written
}

func (s *stream) offerAll(entries iter.Seq[entry]) error {
	b := batcher{emit: s.offer}
	for e := range entries {
		if err := b.add(e); err != nil {
			return err
		}
	}
	return b.finish(nil)
}

func (s *stream) offerEach(batches <-chan []entry) error {
	for {
		batch, more, err := await(s.link, batches)
		if !more {
			return err
		}
		if err := s.offer(batch); err != nil {
			return err
		}
	}
}

func (s *stream) offer(batch []entry) error {
	s.out = binary.BigEndian.AppendUint16(s.out, uint16(len(batch)))
	for i := range batch {
		s.out = batch[i].append(s.out)
	}
	answer, err := s.ask()
	if err == nil && len(answer.Compare) == len(batch) {
		if err = s.sendSums(batch, answer.Compare); err == nil {
			answer, err = s.ask()
		}
	}
	if err != nil {
		return err
	}
	if len(answer.Start) != len(batch) {
		return jsonmsg.ErrMalformed
	}
	for i, start := range answer.Start {
		if err := s.send(&batch[i], start); err != nil {
			return err
		}
	}
	return s.flush()
}

func (s *stream) sendSums(batch []entry, sizes []int64) error {
	for i, size := range sizes {
		e := &batch[i]
		if size == 0 {
			continue
		}
		if e.Kind != kindFile || size < 0 || size > e.Size {
			return jsonmsg.ErrMalformed
		}
		if err := s.sendSumsOf(e, size); err != nil {
			return err
		}
	}
	return nil
}

func (s *stream) sendSumsOf(e *entry, size int64) error {
	owed := (size + blockSize - 1) / blockSize
	err := reading(e, func(f *os.File) error {
		for offset := int64(0); offset < size; offset += blockSize {
			sum, err := s.sum(f, offset, e.Size)
			if err != nil {
				return unreadable(e, err)
			}
			s.out, owed = binary.BigEndian.AppendUint64(s.out, sum), owed-1
			s.summed += min(e.Size-offset, blockSize)
			if s.summed >= blockSize { // so that both ends read at once
				s.summed = 0
				if err := s.flush(); err != nil {
					return err
				}
			}
			s.advance(e, 0)
		}
		return nil
	})
	verdict := byte(sumsHold)
	if s.omit(e, err) {
		verdict, err = sumsVoid, s.pad(8*owed)
	}
	s.out = append(s.out, verdict)
	return err
}

// send acts on the receiver's answer to e.
func (s *stream) send(e *entry, start int64) (err error) {
	switch {
	case start < withdrawn || start > e.Size:
		return jsonmsg.ErrMalformed
	case e.Kind != kindFile:
	case start < 0 || s.options.DryRun:
		s.advance(e, e.Size)
	default:
		if start, err = s.sendFile(e, start); err != nil {
			return err
		}
	}
	s.locked(func() {
		s.report.count(e, start)
		if s.options.DryRun && s.watch.Planned != nil && start != same && start != withdrawn {
			s.watch.Planned(e.name, start == differs)
		}
	})
	return nil
}

// sendFile returns start, or withdrawn.
func (s *stream) sendFile(e *entry, start int64) (int64, error) {
	var (
		sum            = xxhash.New()
		done, promised int64 // offsets
	)
	did := func(n int64) {
		done += n
		s.advance(e, n)
	}
	err := reading(e, func(f *os.File) error {
		for data := (extent{start, 0}); ; {
			if data.size == 0 {
				data.size = e.Size - data.offset
				if e.sparse {
					data = nextExtent(f, data.offset, e.Size)
				}
			}
			if data.offset > done {
				did(data.offset - done)
			}
			if data.size == 0 {
				return nil
			}
			// A block at a time, so that a file which changes is given up soon.
			x := extent{data.offset, min(data.size, blockSize)}
			if x.size == blockSize {
				if err := unchanged(e, f); err != nil {
					return err
				}
			}
			s.out, promised, data = x.append(s.out), x.end(), extent{x.end(), data.size - x.size}
			if err := s.copy(e, f, x, sum, did); err != nil {
				return err
			}
		}
	})
	if !s.omit(e, err) {
		s.out = binary.BigEndian.AppendUint64(extent{e.Size, 0}.append(s.out), sum.Sum64()) // it is never written after a failure
		return start, err
	}
	err = s.pad(promised - done)
	s.out = withdrawal.append(s.out)
	did(e.Size - done)
	return withdrawn, err
}

// end returns once all that this stream has sent is synced.
func (s *stream) end() ([]Loss, error) {
	s.out = binary.BigEndian.AppendUint16(s.out, endOfCopy)
	answer, err := s.ask()
	if err != nil || !answer.Done {
		return nil, cmp.Or(err, jsonmsg.ErrMalformed)
	}
	<-s.ended // so that closing does not reset it
	return answer.NotKept, nil
}
