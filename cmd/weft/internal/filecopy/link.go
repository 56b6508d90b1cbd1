package filecopy

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/weft/weft/cmd/weft/internal/relay"
	"github.com/weft/weft/internal/wait/chans"
	"github.com/weft/weft/internal/wire/jsonmsg"
)

// A link is the sender's end of one connection. It reads all the time, since
// the receiver may report a failure in the middle of a file.
type link struct {
	conn    net.Conn
	out     []byte // not yet written
	written int64
	trying  bool   // it speaks version 1 until the receiver greets it
	stop    func() // ends the reading

	nonce   [nonceSize]byte
	greeted chan struct{}
	replies chan reply
	busy    chan struct{} // the receiver is at work
	ended   chan struct{}
	err     error // once ended is closed; nil if the receiver has confirmed
}

func newLink(ctx context.Context, conn net.Conn) *link {
	ctx, stop := context.WithCancel(ctx)
	l := &link{
		conn: conn, out: make([]byte, 0, bufferSize), stop: stop,
		greeted: make(chan struct{}), replies: make(chan reply, 1), busy: make(chan struct{}, 1), ended: make(chan struct{}),
	}
	go func() {
		keep := context.AfterFunc(ctx, func() { relay.Reset(conn) })
		l.err = l.read(ctx)
		keep()
		close(l.ended)
		if l.err != nil {
			relay.Reset(conn) // stops the sending
		}
	}()
	return l
}

// A silence is the end of a connection on which the receiver has not given its verdict.
type silence struct{ error }

func (s silence) Error() string { return "the receiver ended without confirming: " + s.error.Error() }
func (s silence) Unwrap() error { return s.error }

func (l *link) read(ctx context.Context) error {
	opening := make([]byte, len(magic))
	if _, err := io.ReadFull(l.conn, opening); err != nil {
		return silence{err}
	}
	if string(opening) == magic1 {
		return readVerdict1(l.conn)
	} else if string(opening) != magic {
		return errNoReceiver
	}
	if _, err := io.ReadFull(l.conn, l.nonce[:]); err != nil {
		return silence{err}
	}
	close(l.greeted)
	for {
		r, err := jsonmsg.Read[reply](l.conn, maxMessage)
		switch {
		case err != nil:
			return silence{err}
		case r.Failure != "":
			return refusal(r.Failure)
		case r.Busy: // we may be waiting for room to write, or for an answer
			_ = l.conn.SetWriteDeadline(time.Now().Add(stallTimeout)) // a failure shows in the write
			chans.Signal(l.busy)
			continue
		}
		select {
		case l.replies <- r:
		case <-ctx.Done():
			return ctx.Err()
		}
		if r.Done {
			return nil
		}
	}
}

var errNoReceiver = errors.New("the peer is not weft receive")

// close resets the connection, unless the receiver has confirmed.
func (l *link) close() {
	l.stop()
	<-l.ended
	l.conn.Close()
}

func (l *link) flush() error {
	if l.trying && chans.Closed(l.greeted) {
		return errGreeted
	}
	_ = l.conn.SetWriteDeadline(time.Now().Add(stallTimeout)) // a failure shows in the write
	n, err := l.conn.Write(l.out)
	l.out, l.written = l.out[:0], l.written+int64(n)
	if err == nil {
		return nil
	}
	select {
	case <-l.ended: // the receiver may have said why
		if l.err != nil {
			return l.err
		}
	case <-time.After(time.Second):
	}
	return silence{err}
}

var errStalled = fmt.Errorf("the receiver said nothing for %v", stallTimeout)

// ask writes what is waiting, and returns the answer.
func (l *link) ask() (reply, error) {
	if err := l.flush(); err != nil {
		return reply{}, err
	}
	for {
		select {
		case r := <-l.replies:
			return r, nil
		case <-l.ended:
			if len(l.replies) == 0 {
				return reply{}, cmp.Or(l.err, jsonmsg.ErrMalformed)
			}
			return <-l.replies, nil
		case <-l.busy:
		case <-time.After(stallTimeout):
			return reply{}, errStalled
		}
	}
}

// await receives from c, and meanwhile keeps the receiver from taking the stream for stalled.
func await[T any](l *link, c <-chan T) (value T, ok bool, err error) {
	for err == nil {
		select {
		case value, ok = <-c:
			return value, ok, nil
		case <-l.ended:
			err = cmp.Or(l.err, jsonmsg.ErrMalformed)
		case <-time.After(heartbeat):
			l.out = binary.BigEndian.AppendUint16(l.out, stillHere)
			err = l.flush()
		}
	}
	return value, false, err
}

// room returns space for up to n bytes at the end of l.out.
func (l *link) room(n int64) ([]byte, error) {
	if len(l.out) > bufferSize/2 {
		if err := l.flush(); err != nil {
			return nil, err
		}
	}
	return l.out[len(l.out):][:min(n, int64(cap(l.out)-len(l.out)))], nil
}

// copy writes an extent of f, which is the file of e, and tells did of each piece.
func (l *link) copy(e *entry, f *os.File, x extent, sum *xxhash.Digest, did func(bytes int64)) error {
	// A long extent starts the buffer. On AMD the kernel copies four times slower to a place
	// that is just ahead of the source within a page, as one that follows a header is.
	if x.size >= bufferSize && len(l.out) > 0 {
		if err := l.flush(); err != nil {
			return err
		}
	}
	for x.size > 0 {
		piece, err := l.room(x.size)
		if err != nil {
			return err
		}
		if _, err := f.ReadAt(piece, x.offset); err == io.EOF {
			return unreadable(e, errChanged)
		} else if err != nil {
			return unreadable(e, err)
		}
		_, _ = sum.Write(piece) // never fails
		n := int64(len(piece))
		l.out, x = l.out[:len(l.out)+len(piece)], extent{x.offset + n, x.size - n}
		did(n)
	}
	return nil
}

// pad writes zeros in place of bytes that were promised.
func (l *link) pad(n int64) error {
	for n > 0 {
		piece, err := l.room(n)
		if err != nil {
			return err
		}
		clear(piece)
		l.out, n = l.out[:len(l.out)+len(piece)], n-int64(len(piece))
	}
	return nil
}
