package filecopy

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"errors"
	"io/fs"
	"net"
	"os"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/weft/weft/internal/wire/jsonmsg"
)

// An intake is the receiver's end of one stream.
type intake struct {
	store
	conn  net.Conn
	in    *bufio.Reader // reads through the intake
	limit time.Time     // of all reads, during the handshake
	spoke time.Time
}

// An offer is an entry, and what the receiver makes of it.
type offer struct {
	entry
	there   fs.FileInfo // what has its name, or nil
	alike   bool        // that is a file of the same size, which has not been found to differ
	partial *partial
	compare int64
	start   int64
}

// Read renews the deadline, and keeps a slow sender from holding back the files that it has sent.
func (in *intake) Read(p []byte) (int, error) {
	if len(in.pending) > 0 {
		_ = in.conn.SetReadDeadline(in.due) // a failure shows in the read
		if n, err := in.conn.Read(p); n > 0 || !errors.Is(err, os.ErrDeadlineExceeded) {
			return n, err
		}
		if err := in.commit(); err != nil {
			return 0, err
		}
	}
	_ = in.conn.SetReadDeadline(cmp.Or(in.limit, time.Now().Add(stallTimeout)))
	return in.conn.Read(p)
}

func (in *intake) write(b []byte) error {
	in.spoke = time.Now()
	_ = in.conn.SetWriteDeadline(in.spoke.Add(stallTimeout)) // a failure shows in the write
	_, err := in.conn.Write(b)
	return err
}

func (in *intake) say(r reply) error { return in.write(jsonmsg.Append(nil, r)) }

// sayBusy keeps the sender from taking long work on files for a stall.
func (in *intake) sayBusy() {
	if time.Since(in.spoke) > heartbeat {
		_ = in.say(reply{Busy: true}) // a failure shows in the next answer
	}
}

func (in *intake) receiveBatches(welcome reply) (err error) {
	in.working = in.sayBusy
	defer func() { err = cmp.Or(err, in.close()) }()
	for err = in.say(welcome); err == nil; {
		var count uint16
		switch err = binary.Read(in.in, binary.BigEndian, &count); {
		case err != nil:
			return cutShort(err)
		case count == endOfCopy:
			in.sweepRoot()
			return nil
		case count != stillHere:
			err = in.receiveBatch(int(count))
		}
	}
	return err
}

func (in *intake) readBatch(count int) (batch []offer, err error) {
	if count > maxBatch {
		return nil, errMalformed
	}
	batch = make([]offer, count)
	for i, text := 0, 0; i < count; i++ {
		if text >= batchText || i > 0 && batch[i-1].large() {
			return nil, errMalformed
		}
		if batch[i].entry, err = readEntry(in.in); err != nil {
			return nil, err
		}
		text += batch[i].textSize()
	}
	return batch, nil
}

func (in *intake) receiveBatch(count int) error {
	batch, err := in.readBatch(count)
	if err != nil {
		return err
	}
	defer func() { batch[count-1].partial.release() }() // no other can be large
	each := func(step func(*offer) error) error {
		for i := range batch {
			if err := step(&batch[i]); err != nil {
				return about(batch[i].name, err)
			}
		}
		return nil
	}
	if err := each(in.consider); err != nil {
		return err
	}
	answers, asks := make([]int64, count), false
	for i, o := range batch {
		answers[i], asks = o.compare, asks || o.compare > 0
	}
	if asks {
		if err := in.say(reply{Compare: answers}); err != nil {
			return err
		}
	}
	if err := each(in.decide); err != nil {
		return err
	}
	for i, o := range batch {
		answers[i] = o.start
	}
	if err := in.say(reply{Start: answers}); err != nil || in.DryRun {
		return err
	}
	return each(in.take)
}

// consider makes an entry that has no bytes, and finds what a file is to be compared with.
func (in *intake) consider(o *offer) (err error) {
	if err := in.look(o); err != nil {
		return err
	}
	switch o.Kind {
	case kindDirectory:
		return in.makeDirectory(o)
	case kindLink:
		return in.makeLink(o)
	case kindHardLink:
		return in.makeHardLink(o)
	case kindSeal:
		return in.seal(o)
	default:
	}
	o.alike = o.there != nil && o.there.Mode().IsRegular() && o.there.Size() == o.Size
	if o.alike && in.Quick && o.there.ModTime().Equal(o.modified()) {
		return nil
	}
	if o.alike {
		o.compare = o.Size
	}
	if o.large() && !in.DryRun && (o.there == nil || o.alike || in.Replace) {
		if o.partial, err = in.claimPartial(o.name, in.conn); err != nil {
			return err
		}
		o.compare = max(o.compare, min(o.partial.size, o.Size)/blockSize*blockSize)
	}
	return nil
}

// decide reads the checksums that were asked for, and sets where a file starts.
func (in *intake) decide(o *offer) error {
	if o.Kind == kindFile {
		if err := in.compare(o); err != nil {
			return err
		}
		switch {
		case o.start == withdrawn:
			in.noteWithdrawal(o)
			return nil
		case o.alike:
			o.start = same
		case o.there != nil && !in.Replace:
			o.start = differs
		}
	}
	return in.noteAnswer(o)
}

func (in *intake) compare(o *offer) error {
	if o.compare == 0 {
		return nil
	}
	var whole *os.File
	if o.alike {
		var err error
		if whole, err = in.open(o.name); err == nil {
			defer whole.Close()
		} else if errors.Is(err, fs.ErrPermission) { // its own mode may forbid it
			o.alike = !in.Replace && o.there.ModTime().Equal(o.modified())
		} else {
			return err
		}
	}
	for offset := int64(0); offset < o.compare; offset += blockSize {
		want, err := readUint64(in.in)
		if err != nil {
			return err
		}
		has := func(f *os.File, size int64) bool {
			got, err := in.sum(f, offset, size)
			return err == nil && got == want
		}
		if whole != nil && o.alike {
			o.alike = has(whole, o.Size)
		}
		if p := o.partial; p != nil && o.start == offset && offset+blockSize <= min(p.size, o.Size) && has(p.file, p.size) {
			o.start += blockSize
		}
	}
	verdict, err := in.in.ReadByte()
	if verdict != sumsHold {
		o.start = withdrawn
	}
	return cutShort(err)
}

// take stores a file, or brings one that is there up to date.
func (in *intake) take(o *offer) (err error) {
	switch {
	case o.Kind != kindFile:
		in.stored.count(&o.entry, o.start)
		return nil
	case o.start == differs || o.start == withdrawn:
		return nil
	case o.start == same:
		in.stored.count(&o.entry, same)
		return in.keep(o)
	case o.partial != nil:
		err = in.storeLarge(o, func(f *os.File) error { return in.receiveLarge(f, o) })
	default:
		err = in.storeSmall(&o.entry, func(f *os.File) error { return in.receiveFile(f, o) })
	}
	if errors.Is(err, errWithdrawn) {
		in.noteWithdrawal(o)
		return nil
	}
	return err
}

// unbuffered reads what the intake's buffer holds, and then past it.
type unbuffered struct{ *intake }

func (u unbuffered) Read(p []byte) (int, error) {
	if u.in.Buffered() > 0 {
		return u.in.Read(p)
	}
	return u.intake.Read(p)
}

func (in *intake) receiveFile(f *os.File, o *offer) error {
	return in.receiveExtents(f, o, func(x extent, sum *xxhash.Digest) error { return in.copyTo(f, x, sum) })
}

func (in *intake) receiveLarge(f *os.File, o *offer) error {
	w := newWriteBehind(f)
	if w == nil {
		return in.receiveFile(f, o)
	}
	err := in.receiveExtents(f, o, func(x extent, sum *xxhash.Digest) error { return w.copy(unbuffered{in}, x, sum) })
	return cmp.Or(w.close(), err)
}

// receiveExtents has write take the bytes of each.
func (in *intake) receiveExtents(f *os.File, o *offer, write func(extent, *xxhash.Digest) error) error {
	sum := xxhash.New()
	for end := o.start; ; {
		x, err := readExtent(in.in)
		switch {
		case err != nil:
			return err
		case x == withdrawal:
			return errWithdrawn
		case x.offset < end || x.offset > o.Size || x.size < 0 || x.size > o.Size-x.offset:
			return errMalformed
		case x.size > 0:
			if err := write(x, sum); err != nil {
				return err
			}
			end = x.end()
			continue
		}
		if err := in.checkSum(sum.Sum64()); err != nil || end == o.Size {
			return err
		}
		return f.Truncate(o.Size) // it ends in a hole
	}
}

func (in *intake) copyTo(f *os.File, x extent, sum *xxhash.Digest) error {
	for x.size > 0 {
		if _, err := in.in.Peek(1); err != nil {
			return cutShort(err)
		}
		piece, _ := in.in.Peek(int(min(x.size, int64(in.in.Buffered())))) // it is in the buffer
		_, _ = sum.Write(piece)                                           // never fails
		if _, err := f.WriteAt(piece, x.offset); err != nil {
			return err
		}
		n, _ := in.in.Discard(len(piece))
		x = extent{x.offset + int64(n), x.size - int64(n)}
	}
	return nil
}

var errChecksum = errors.New("the checksum does not match")

func (in *intake) checkSum(got uint64) error {
	want, err := readUint64(in.in)
	if err == nil && got != want {
		return errChecksum
	}
	return err
}
