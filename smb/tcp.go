package smb

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/weft/weft/internal/framed"
)

const (
	// stallTimeout bounds the passage of one message over TCP once it has begun,
	// since it holds memory that other clients may be waiting for.
	stallTimeout = time.Minute
	dialTimeout  = 10 * time.Second

	netbiosKeepAlive = 0x85
)

var framing = framed.Framing{Max: maxMessage}

// A tcpConn carries SMB's TCP framing, for one reader and one writer.
type tcpConn struct {
	net.Conn
	reader *bufio.Reader

	header      [framed.HeaderSize]byte
	parts, left net.Buffers
}

func newTCPConn(c net.Conn) *tcpConn { return &tcpConn{Conn: c, reader: bufio.NewReader(c)} }

// next waits for a message and returns its size.
func (c *tcpConn) next() (int, error) {
	for {
		b, err := c.reader.Peek(framed.HeaderSize)
		if err != nil {
			if len(b) > 0 {
				err = cutShort(err)
			}
			return 0, err
		}
		header := [framed.HeaderSize]byte(b)
		_, _ = c.reader.Discard(len(b)) // they are buffered
		if header == [framed.HeaderSize]byte{netbiosKeepAlive} {
			continue
		}
		size, _, err := framing.Parse(header, 0)
		if err == nil && size == 0 {
			err = errors.New("an empty message came over TCP")
		}
		return size, err
	}
}

// fill reads the message that next announced.
func (c *tcpConn) fill(message []byte) error {
	if len(message) > c.reader.Buffered() {
		_ = c.SetReadDeadline(time.Now().Add(stallTimeout)) // the read fails too
		defer func() { _ = c.SetReadDeadline(time.Time{}) }()
	}
	if _, err := io.ReadFull(c.reader, message); err != nil {
		return cutShort(err)
	}
	return nil
}

func cutShort(err error) error {
	if err == io.EOF {
		err = io.ErrUnexpectedEOF
	}
	return fmt.Errorf("in the middle of a message over TCP: %w", err)
}

// write sends the parts as one message.
func (c *tcpConn) write(parts ...[]byte) error {
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	if size >= 1<<24 {
		return fmt.Errorf("a message of %d bytes is more than TCP can frame", size)
	}
	c.header = framing.Header(size)
	c.parts = append(append(c.parts[:0], c.header[:]), parts...)
	c.left = c.parts
	_ = c.SetWriteDeadline(time.Now().Add(stallTimeout)) // the write fails too
	_, err := c.left.WriteTo(c.Conn)
	return err
}
