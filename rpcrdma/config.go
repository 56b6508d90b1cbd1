package rpcrdma

import (
	"cmp"
	"fmt"
	"syscall"
	"time"

	"github.com/weft/weft/internal/bulk"
	"github.com/weft/weft/internal/link"
)

const (
	defaultCredits    = 32
	maxCredits        = 1024
	defaultInline     = 4 << 10
	defaultMaxMessage = 1<<20 + 8<<10
	maxMaxMessage     = 1 << 28
	defaultPoolSize   = 128 << 20

	// backCredits is how many backchannel calls may be in flight.
	backCredits = 4

	linger = 5 * time.Second
)

// Config tunes a connection. The zero value works.
type Config struct {
	// Binding lets data be placed directly. Without one, messages that do not fit
	// inline move whole, and a server cannot use a client's Write chunks.
	Binding Binding

	// Credits bounds the calls in flight: 32 by default, and at most 1024. A
	// device's queues may lower it.
	Credits int

	// InlineSize is the most that is sent and received without chunks, if the peer
	// agrees: a multiple of 1 KiB up to 256 KiB, and 4 KiB by default. A connection
	// holds about twice Credits buffers of this size.
	InlineSize int

	// MaxMessage bounds a call or a reply. The default is 1 MiB and 8 KiB.
	MaxMessage int

	// Pool supplies the memory for messages that do not fit inline. By default a
	// listener, or a dialled connection, has one of 128 MiB to itself.
	Pool *Pool

	// Timeout is how long a peer may leave a transfer unfinished: 30 seconds by
	// default. The connection ends within twice that.
	Timeout time.Duration

	maxSegment int // cuts the chunks that a client offers, for tests
}

// Validate reports a field that is out of range, as dialling and listening would.
func (c Config) Validate() error {
	_, err := c.resolve()
	return err
}

func (c Config) resolve() (Config, error) {
	c.Credits = cmp.Or(c.Credits, defaultCredits)
	c.InlineSize = cmp.Or(c.InlineSize, defaultInline)
	c.MaxMessage = cmp.Or(c.MaxMessage, defaultMaxMessage)
	c.maxSegment = cmp.Or(c.maxSegment, maxMaxMessage)
	invalid := func(format string, value, bound int) error {
		return fmt.Errorf("%s: %w", fmt.Sprintf(format, value, bound), syscall.EINVAL)
	}
	switch {
	case c.Credits < 1 || c.Credits > maxCredits:
		return c, invalid("%d credits; the limit is %d", c.Credits, maxCredits)
	case c.InlineSize < inlineUnit || c.InlineSize > maxInline || c.InlineSize%inlineUnit != 0:
		return c, invalid("an inline size of %d; it must be a multiple of 1024 up to %d", c.InlineSize, maxInline)
	case c.MaxMessage < c.InlineSize || c.MaxMessage > maxMaxMessage:
		return c, invalid("a largest message of %d bytes; it must be from the inline size to %d", c.MaxMessage, maxMaxMessage)
	case c.Timeout < 0:
		return c, fmt.Errorf("a negative timeout: %w", syscall.EINVAL)
	}
	need := 2 * bulk.Size(c.MaxMessage)
	if c.Pool == nil {
		c.Pool = NewPool(max(defaultPoolSize, need))
	}
	if c.Pool.limit < need {
		return c, invalid("a memory limit of %d bytes; the largest call and reply need %d", c.Pool.limit, need)
	}
	return c, nil
}

func (c Config) link() link.Config {
	n := c.Credits + backCredits
	return link.Config{Receives: n, ReceiveSize: c.InlineSize, Sends: n, SendSize: c.InlineSize, Stall: c.Timeout}
}

// A Pool bounds the registered memory that connections use for large messages. It
// grows on demand, and gives back what has been idle for a few seconds. At the
// limit, connections wait their turn.
type Pool struct {
	limit int
	// Each has half, so that calls waiting for a server cannot keep out the
	// replies that it is waiting to be rid of.
	calls, replies *bulk.Pool
}

// NewPool returns an empty pool of at most limit bytes.
func NewPool(limit int) *Pool {
	calls, replies := bulk.NewPair(limit / 2)
	return &Pool{limit: limit, calls: calls, replies: replies}
}

// Size returns the bytes that p now holds.
func (p *Pool) Size() int { return p.calls.Size() + p.replies.Size() }
