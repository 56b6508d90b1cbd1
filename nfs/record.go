package nfs

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/weft/weft/internal/framed"
	"github.com/weft/weft/rpcrdma"
)

const (
	// maxMessage holds the 1 MiB that Linux reads and writes at most, with its headers.
	maxMessage = 1<<20 + 8<<10

	// stallTimeout bounds the time for one record to go out, or to come in once it
	// has begun, since it holds pool memory meanwhile.
	stallTimeout = 30 * time.Second

	dialTimeout = 10 * time.Second

	// RPC takes a port under 1024 as proof of root. These are the ones Linux uses.
	firstUnprivileged = 1024
	firstReserved     = 665
)

var records = framed.Framing{LastBit: 1 << 31, Max: maxMessage}

// A recordConn is a TCP connection that carries RPC records. One goroutine may read
// it, and many write.
type recordConn struct {
	net.Conn
	in      *bufio.Reader
	bounded bool // the read deadline is set

	writing sync.Mutex
	header  [framed.HeaderSize]byte
	vector  [2][]byte
	out     net.Buffers
}

func newRecordConn(conn net.Conn) *recordConn {
	return &recordConn{Conn: conn, in: bufio.NewReaderSize(conn, 8<<10)}
}

// read returns the next record in memory from alloc, with spare bytes after it for
// the caller to cut off.
func (c *recordConn) read(alloc func(size int) (*rpcrdma.Message, error), spare int) (m *rpcrdma.Message, size int, err error) {
	if _, err := c.in.Peek(1); err != nil {
		return nil, 0, err
	}
	defer c.unbound()
	for last := false; !last && err == nil; {
		var n int
		if n, last, err = c.readHeader(size); err == nil && m == nil {
			room := maxMessage // for a record in fragments, whose size is not yet known
			if last {
				room = min(n+spare, maxMessage)
			}
			c.unbound() // the wait for memory is not the peer's doing
			m, err = alloc(room)
		}
		if err == nil {
			err = c.readFull(m.Bytes()[size:][:n])
			size += n
		}
	}
	if err != nil && m != nil {
		m.Release()
	}
	return m, size, err
}

func (c *recordConn) readHeader(before int) (size int, last bool, err error) {
	if c.in.Buffered() < framed.HeaderSize {
		c.bound()
	}
	header, err := c.in.Peek(framed.HeaderSize)
	if err != nil {
		return 0, false, unexpected(err)
	}
	defer c.in.Discard(framed.HeaderSize) //nolint:errcheck // the bytes are there
	return records.Parse([framed.HeaderSize]byte(header), before)
}

func (c *recordConn) readFull(p []byte) error {
	if c.in.Buffered() < len(p) {
		c.bound()
	}
	_, err := io.ReadFull(c.in, p)
	return unexpected(err)
}

// bound sets one read deadline for all the fragments of a record, and unbound clears
// it. A failure to do either shows in the next read.
func (c *recordConn) bound() {
	if !c.bounded {
		c.bounded = true
		_ = c.SetReadDeadline(time.Now().Add(stallTimeout))
	}
}

func (c *recordConn) unbound() {
	if c.bounded {
		c.bounded = false
		_ = c.SetReadDeadline(time.Time{})
	}
}

func unexpected(err error) error {
	if err == io.EOF {
		return io.ErrUnexpectedEOF
	}
	return err
}

func (c *recordConn) write(message []byte) error {
	c.writing.Lock()
	defer c.writing.Unlock()
	if err := c.SetWriteDeadline(time.Now().Add(stallTimeout)); err != nil {
		return err
	}
	c.header = records.Header(len(message))
	c.vector = [2][]byte{c.header[:], message}
	c.out = c.vector[:]
	_, err := c.out.WriteTo(c.Conn)
	return err
}

// dialLike dials from a privileged port only if the client came from one, so that
// the server's check of it still means what it did.
func dialLike[C io.Closer](ctx context.Context, client net.Addr, dial func(ctx context.Context, source net.Addr) (C, error)) (conn C, err error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	from, ok := client.(*net.TCPAddr)
	if !ok || from.Port == 0 || from.Port >= firstUnprivileged {
		return dial(ctx, nil)
	}
	for port := firstUnprivileged - 1; port >= firstReserved; port-- {
		conn, err = dial(ctx, &net.TCPAddr{Port: port})
		if errors.Is(err, syscall.EACCES) { // we may not, so the server gets to decide
			return dial(ctx, nil)
		}
		if !errors.Is(err, syscall.EADDRINUSE) && !errors.Is(err, syscall.EADDRNOTAVAIL) {
			break
		}
	}
	return conn, err
}
