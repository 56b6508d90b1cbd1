package filecopy

import (
	"bufio"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/wire/jsonmsg"
)

// A Receiver stores what senders send. Its root keeps every name, and every link
// on the way to one, inside the directory.
type Receiver struct {
	Root *os.Root

	// Replace lets a file or a link take the place of one that is there.
	Replace bool

	// Privileged lets senders set owners, the set-ID bits of files, and extended attributes outside "user.".
	Privileged bool

	mu       sync.Mutex
	sessions map[string]*session // by token
	claims   map[string]*claim   // by the name of a large file
}

// maxLinked bounds the files of one copy that have several names.
const maxLinked = 1 << 22

// A session is what the streams of one copy share.
type session struct {
	hello
	lost       losses
	unfinished atomic.Bool // a large file was withdrawn, and the next copy may continue it

	mu        sync.Mutex
	streams   int                 // is guarded by the Receiver's
	linked    map[uint64]struct{} // hashes of the names that a hard link may point to: only this copy's own files
	seed      maphash.Seed
	conflict  string // the first name that differs
	conflicts int
}

// Receive takes one of a sender's streams, and tells it the outcome. Whatever that is,
// the entries that Summary counts are whole and synced, and no other has appeared.
func (r *Receiver) Receive(conn net.Conn) (Summary, error) { return r.receive(conn, true) }

// Join is Receive that takes only a further stream of a copy that has begun.
func (r *Receiver) Join(conn net.Conn) (Summary, error) { return r.receive(conn, false) }

var errOneSender = errors.New("only one sender is served")

func (r *Receiver) receive(conn net.Conn, mayBegin bool) (Summary, error) {
	in := &intake{conn: conn, store: store{Receiver: r, session: new(session)}, limit: time.Now().Add(handshakeTimeout)}
	in.in = bufio.NewReaderSize(in, bufferSize)
	opening, err := readText(in.in, len(magic))
	if err != nil {
		return Summary{}, err
	}
	var first entry
	if opening == magic1 {
		in.limit = time.Time{}
		first, err = readEntry1(in.in)
	}
	var last []byte
	if opening == magic || err == nil && first.Mode&knowsBetter != 0 {
		err = in.receiveVersion2(opening == magic1, mayBegin)
		last = jsonmsg.Append(nil, reply{Done: true, Failure: verdict(err), NotKept: in.lost.all()})
	} else {
		switch {
		case opening != magic1:
			err = errors.New("the peer is not weft send")
		case !mayBegin:
			err = errOneSender
		case err == nil:
			err = in.receiveVersion1(first)
			err = cmp.Or(err, in.close())
		}
		last = appendVerdict1(nil, err)
	}
	_ = conn.SetDeadline(time.Now().Add(handshakeTimeout)) // a failure shows in the write
	if _, told := conn.Write(last); err == nil {
		return in.stored, told
	}
	_, _ = io.Copy(io.Discard, conn) // closing on unread bytes could destroy the verdict
	return in.stored, err
}

func (in *intake) receiveVersion2(afterVersion1, mayBegin bool) error {
	nonce := make([]byte, nonceSize)
	rand.Read(nonce)
	in.limit = time.Now().Add(heartbeat)
	err := in.write(append([]byte(magic), nonce...))
	if err == nil && afterVersion1 {
		err = skipTo(in.in, nonce)
	}
	if err != nil {
		return err
	}
	h, err := jsonmsg.Read[hello](in.in, maxMessage)
	in.limit = time.Time{}
	switch {
	case err != nil:
		return cutShort(err)
	case h.Join != "":
		if err := in.joinSession(h.Join); err != nil {
			return err
		}
		return in.receiveBatches(reply{})
	case !mayBegin:
		return errOneSender
	case h.Owners && !in.Privileged:
		return errors.New("--owners needs a weft receive that was started with --privileged")
	}
	token, end := in.beginSession(h)
	defer end()
	if err := in.receiveBatches(reply{Token: token}); err != nil {
		return err
	}
	return in.outcome()
}

func (in *intake) beginSession(h hello) (token string, end func()) {
	r, token := in.Receiver, rand.Text()
	in.session = &session{hello: h, streams: 1, linked: make(map[uint64]struct{}), seed: maphash.MakeSeed()}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.sessions == nil {
		r.sessions, r.claims = make(map[string]*session), make(map[string]*claim)
	}
	r.sessions[token] = in.session
	return token, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.sessions, token)
	}
}

func (in *intake) joinSession(token string) error {
	r := in.Receiver
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.sessions[token]
	if s == nil || s.streams == MaxStreams {
		return errors.New("no copy has room for this stream")
	}
	s.streams, in.session = s.streams+1, s
	return nil
}

// noteAnswer remembers what later entries, and the outcome, depend on.
func (s *session) noteAnswer(o *offer) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case o.start == differs:
		s.conflict, s.conflicts = cmp.Or(s.conflict, o.name), s.conflicts+1
	case o.Kind != kindFile || !o.Linked:
	case len(s.linked) == maxLinked:
		return fmt.Errorf("more than %d files have hard links", maxLinked)
	default:
		s.linked[maphash.String(s.seed, o.name)] = struct{}{}
	}
	return nil
}

func (s *session) noteWithdrawal(o *offer) {
	if o.large() {
		s.unfinished.Store(true)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.linked, maphash.String(s.seed, o.name))
}

func (s *session) mayLinkTo(name string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, ok := s.linked[maphash.String(s.seed, name)]
	return ok
}

var errExists = errors.New("it exists already; start weft receive with --replace to overwrite it")

func (s *session) outcome() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	const advice = "start weft receive with --replace to overwrite what differs"
	switch s.conflicts {
	case 0:
		return nil
	case 1:
		return fmt.Errorf("%q is there already and differs; %s", s.conflict, advice)
	}
	return fmt.Errorf("%q and %d more are there already and differ; %s", s.conflict, s.conflicts-1, advice)
}
