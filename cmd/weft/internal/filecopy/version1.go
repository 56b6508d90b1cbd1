package filecopy

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"os"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/weft/weft/internal/wait/chans"
)

// In version 1 the sender writes a magic string and then entries, parents before children. Each is a
// header and a name; a file or a link goes on with its bytes and their XXH64. The receiver answers
// once, at the end or at its first failure, with a text that is empty for success.
//
// So a sender cannot ask such a receiver what it is, and one with --once takes no second connection.
// The sender therefore begins in version 1, and marks its first entry with a bit that the first release
// ignores. A later receiver greets it with a nonce, and drops all that comes until that is echoed.

const (
	magic1      = "weftcp\x00\x01"
	knowsBetter = 1 << 15 // in the first entry's mode
)

type header1 struct {
	Kind     kind // or 0, for the end
	NameSize uint16
	Mode     uint16 // the nine permission bits
	Modified int64  // in nanoseconds since 1970
	Size     uint64
}

func (h header1) append(b []byte, name string) []byte {
	h.NameSize = uint16(len(name))
	b, _ = binary.Append(b, binary.BigEndian, h) // cannot fail for a struct of fixed size
	return append(b, name...)
}

func readEntry1(r io.Reader) (e entry, err error) {
	var h header1
	if err := binary.Read(r, binary.BigEndian, &h); err != nil || h.Kind == 0 {
		return e, cutShort(err)
	}
	if h.Kind > kindLink || h.NameSize > maxName || h.Size > math.MaxInt64 ||
		h.Kind == kindLink && h.Size > maxName || h.Kind == kindDirectory && h.Size > 0 {
		return e, errMalformed
	}
	e.Kind, e.Mode, e.Size = h.Kind, h.Mode&(knowsBetter|0o777), int64(h.Size)
	e.setModified(time.Unix(0, h.Modified))
	if e.name, err = readText(r, int(h.NameSize)); err != nil {
		return e, err
	}
	return e, checkName(e.name)
}

func appendVerdict1(b []byte, failure error) []byte {
	text := verdict(failure)
	return append(binary.BigEndian.AppendUint16(append(b, magic1...), uint16(len(text))), text...)
}

// readVerdict1 reads what follows the magic.
func readVerdict1(r io.Reader) error {
	var size uint16
	if err := binary.Read(r, binary.BigEndian, &size); err != nil {
		return silence{err}
	}
	if size > maxVerdict {
		return errNoReceiver
	}
	text := make([]byte, size)
	if _, err := io.ReadFull(r, text); err != nil || size == 0 {
		return err
	}
	return refusal(text)
}

var (
	errGreeted = errors.New("the receiver knows version 2")
	errOlder   = errors.New("the receiver is an older weft")
)

// tryVersion1 makes the copy in version 1, or returns errGreeted once the link is ready for a hello.
func (s *sending) tryVersion1(l *link) error {
	var lost losses
	l.trying, l.out = true, append(l.out, magic1...)
	err := s.sendVersion1(l, &lost)
	patience := stallTimeout
	if err != nil { // version 2 may get past it
		patience = handshakeTimeout
	}
	if l.written > 0 {
		select {
		case <-l.greeted:
		case <-l.ended:
			err = cmp.Or(err, l.err)
		case <-time.After(patience):
			err = cmp.Or(err, errStalled)
		}
	}
	if !chans.Closed(l.greeted) {
		s.report.NotKept = lost.all()
		return err
	}
	l.trying, l.out, s.report.Summary, s.done = false, append(l.out[:0], l.nonce[:]...), Summary{}, 0
	return errGreeted
}

func (s *sending) sendVersion1(l *link, lost *losses) error {
	send := func(e entry) error {
		if chans.Closed(l.greeted) {
			return errGreeted
		}
		h := header1{Kind: e.Kind, Mode: e.Mode & 0o777, Modified: e.modified().UnixNano(), Size: uint64(e.Size)}
		for what, lacks := range map[string]bool{
			"the time":      e.Kind == kindDirectory || e.Kind == kindLink || !time.Unix(0, h.Modified).Equal(e.modified()),
			"the hard link": e.Kind == kindHardLink, "the holes": e.sparse, "the mode": h.Mode != e.Mode,
		} {
			if lacks {
				lost.note(what, e.name, errOlder)
			}
		}
		switch e.Kind {
		case kindHardLink:
			e.Kind, h.Kind = kindFile, kindFile
		case kindLink:
			h.Size = uint64(len(e.target))
		default:
		}
		first := l.written == 0
		if first {
			h.Mode |= knowsBetter
		}
		l.out = h.append(l.out, e.name)
		if first || len(l.out) > bufferSize/2 {
			if err := l.flush(); err != nil {
				return err
			}
		}
		s.report.count(&e, 0)
		return s.sendBody1(l, &e)
	}
	for _, e := range s.directories {
		if err := send(e); err != nil {
			return err
		}
	}
	if err := s.walk(false, send, unreadable); err != nil {
		return err
	}
	l.out = header1{}.append(l.out, "")
	return l.flush()
}

func (s *sending) sendBody1(l *link, e *entry) (err error) {
	switch e.Kind {
	case kindLink:
		l.out = binary.BigEndian.AppendUint64(append(l.out, e.target...), xxhash.Sum64String(e.target))
	case kindFile:
		sum := xxhash.New()
		err = reading(e, func(f *os.File) error { return l.copy(e, f, extent{0, e.Size}, sum, func(n int64) { s.advance(e, n) }) })
		l.out = binary.BigEndian.AppendUint64(l.out, sum.Sum64())
	default:
	}
	return err
}

// receiveVersion1 stores e, which is the first entry, and those that follow.
func (in *intake) receiveVersion1(e entry) (err error) {
	for err == nil && e.Kind != 0 {
		e.Mode &^= umask | knowsBetter
		if err = about(e.name, in.store1(&offer{entry: e})); err == nil {
			e, err = readEntry1(in.in)
		}
	}
	return err
}

func (in *intake) store1(o *offer) (err error) {
	if err := in.look(o); err != nil {
		return err
	}
	switch {
	case o.Kind == kindDirectory:
		if o.there == nil { // no seal would give another its mode back
			err = in.makeDirectory(o)
		}
	case o.there != nil && !in.Replace:
		return errExists
	case o.Kind == kindLink:
		if o.target, err = readText(in.in, int(o.Size)); err == nil {
			err = in.checkSum(xxhash.Sum64String(o.target))
		}
		if err == nil {
			err = in.makeLink(o)
		}
	default:
		return in.storeSmall(&o.entry, func(f *os.File) error {
			sum := xxhash.New()
			if err := in.copyTo(f, extent{0, o.Size}, sum); err != nil {
				return err
			}
			return in.checkSum(sum.Sum64())
		})
	}
	if err == nil {
		in.stored.count(&o.entry, 0)
	}
	return err
}

// skipTo drops what comes up to the end of nonce.
func skipTo(r *bufio.Reader, nonce []byte) error {
	for {
		if _, err := r.Peek(len(nonce)); err != nil {
			return cutShort(err)
		}
		come, _ := r.Peek(r.Buffered()) // these, and the discards below, are in the buffer
		if at := bytes.Index(come, nonce); at >= 0 {
			_, _ = r.Discard(at + len(nonce))
			return nil
		}
		_, _ = r.Discard(len(come) - len(nonce) + 1)
	}
}
