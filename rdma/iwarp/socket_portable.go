package iwarp

import (
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/weft/weft/internal/container/ring"
	"github.com/weft/weft/internal/wait/chans"
)

const (
	// The reader keeps its buffer while it blocks, so it takes a large one only when its
	// last read suggests that more is waiting.
	idleRead = 2 << 10
	busyRead = 128 << 10

	readAhead = 4 // reads that may wait to be taken
	writeRoom = 256 << 10
)

// A portableSocket makes a socket out of blocking calls, at the price of a copy
// and a goroutine in each direction.
type portableSocket struct {
	conn               *net.TCPConn
	readable, writable chan struct{} // each buffers one readiness event
	writer             func()
	segment            int

	mu          sync.Mutex
	closed      bool
	interrupted bool // the read deadline has passed

	input    ring.Queue[piece]
	taken    sync.Cond // input has shrunk
	readErr  error
	output   piece // waits for the writer
	writing  bool
	finish   bool // a FIN is to follow the output
	writeErr error
}

func newPortableSocket(conn *net.TCPConn) *portableSocket {
	s := &portableSocket{conn: conn, segment: segmentSize(conn), readable: make(chan struct{}, 1), writable: make(chan struct{}, 1)}
	s.taken.L, s.writer = &s.mu, s.writeLoop
	go s.readLoop()
	return s
}

func (s *portableSocket) segmentSize() int  { return s.segment }
func (*portableSocket) separateWrites(bool) {}

func (s *portableSocket) readLoop() {
	for size, more := idleRead, true; more; {
		p := borrow(size)
		n, err := s.conn.Read(p.data)
		if n == size {
			size = busyRead
		} else {
			size = idleRead
		}
		p.data = p.data[:n]
		more = s.deliver(p, err)
	}
}

// deliver queues the result of a read, and waits until there is room for another.
func (s *portableSocket) deliver(p piece, err error) (more bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(p.data) > 0 {
		s.input.Push(p)
	} else {
		p.release()
	}
	if err != nil {
		s.readErr = bare(err)
	}
	chans.Signal(s.readable)
	for err == nil && !s.closed && s.input.Len() >= readAhead {
		s.taken.Wait()
	}
	return err == nil && !s.closed
}

func (s *portableSocket) read(target, tail []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.input.Len() == 0 {
		// As in endpoint.endInput, the writer may have had the socket's one error.
		if errors.Is(s.readErr, io.EOF) && s.writeErr != nil && !errors.Is(s.writeErr, syscall.EPIPE) {
			return 0, s.writeErr
		}
		return 0, s.readErr
	}
	s.taken.Signal()
	return s.take(target) + s.take(tail), nil
}

func (s *portableSocket) take(dst []byte) int {
	total := 0
	for total < len(dst) && s.input.Len() > 0 {
		p := s.input.At(0)
		n := copy(dst[total:], p.data)
		total += n
		p.skip(n)
		if len(p.data) == 0 {
			s.input.Pop()
		}
	}
	return total
}

func (s *portableSocket) write(vectors [][]byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.writeErr != nil {
		return 0, s.writeErr
	}
	if s.output.pooled == nil {
		s.output = borrow(writeRoom)
		s.output.data = s.output.data[:0]
	}
	pending := s.output.data
	n := gather(pending[len(pending):writeRoom], vectors, 0)
	s.output.data = pending[:len(pending)+n]
	if !s.writing {
		s.writing = true
		go s.writer()
	}
	return n, nil
}

func (s *portableSocket) writeLoop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.output.data) > 0 && s.writeErr == nil {
		p := s.output
		s.output = piece{}
		chans.Signal(s.writable)
		s.mu.Unlock()
		_, err := s.conn.Write(p.data)
		p.release()
		s.mu.Lock()
		if err != nil {
			s.writeErr = bare(err)
			chans.Signal(s.writable)
		}
	}
	s.output.release()
	s.writing = false
	s.wrapUp()
}

// wrapUp does what had to wait for the output to leave.
func (s *portableSocket) wrapUp() {
	switch {
	case s.writing:
	case s.closed:
		_ = s.conn.Close()
	case s.finish:
		_ = s.conn.CloseWrite() // the reader learns of a dead socket
	}
}

func (s *portableSocket) closeWrite() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.finish = true
	s.wrapUp()
}

// acknowledged cannot tell, which leaves the peer's FIN as the only proof.
func (s *portableSocket) acknowledged() bool { return false }

func (s *portableSocket) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	err := s.conn.SetWriteDeadline(time.Now().Add(linger))
	s.wrapUp()
	s.taken.Signal()
	chans.Signal(s.readable)
	chans.Signal(s.writable)
	return err
}

// SetReadDeadline knows only the watcher's two deadlines: none, and long ago.
func (s *portableSocket) SetReadDeadline(t time.Time) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.interrupted = !t.IsZero()
	if s.interrupted {
		chans.Signal(s.readable)
	}
	return nil
}

func (s *portableSocket) SyscallConn() (syscall.RawConn, error) { return portableEdges{s}, nil }

// portableEdges imitates the runtime's poller. It has no descriptor to offer.
type portableEdges struct{ socket *portableSocket }

func (portableEdges) Control(func(uintptr)) error        { return errors.ErrUnsupported }
func (p portableEdges) Read(f func(uintptr) bool) error  { return p.await(p.socket.readable, f) }
func (p portableEdges) Write(f func(uintptr) bool) error { return p.await(p.socket.writable, f) }

func (p portableEdges) await(edge chan struct{}, done func(uintptr) bool) error {
	for s := p.socket; ; <-edge {
		s.mu.Lock()
		closed, interrupted := s.closed, s.interrupted && edge == s.readable
		s.mu.Unlock()
		switch {
		case closed:
			return net.ErrClosed
		case interrupted:
			return os.ErrDeadlineExceeded
		case done(0):
			return nil
		}
	}
}

func (*portableSocket) suppressWakeups(bool) {}

func (s *portableSocket) awaitInput(time.Duration) { runtime.Gosched() }
