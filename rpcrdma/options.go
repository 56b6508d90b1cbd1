package rpcrdma

import (
	"cmp"
	"time"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/transport/mrpool"
	"github.com/weft/weft/internal/transport/msgconn"
	"github.com/weft/weft/rdma"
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

	// apart is how many connections keep completion queues of their own.
	apart = 4

	linger = 5 * time.Second
)

// Options tunes a connection. The zero value works. A field that is out of range
// makes a dial or a listen fail with [rdma.ErrInvalid].
type Options struct {
	// Binding lets data be placed directly. Without one, messages that do not fit
	// inline move whole, and a server cannot use a client's Write chunks.
	Binding Binding

	// Credits bounds the calls in flight: 32 by default, and at most 1024. A
	// device's queues may lower it. Where a client's buffers are locked in memory, a server
	// grants 3 until the client shows that it needs more.
	Credits int

	// InlineSize is the most that is sent and received without chunks, if the peer
	// agrees: a multiple of 1 KiB up to 256 KiB, and 4 KiB by default. A connection
	// has about twice Credits buffers of this size.
	InlineSize int

	// MaxMessage bounds a call or a reply. The default is 1 MiB plus 8 KiB.
	MaxMessage int

	// Pool supplies the memory for messages that do not fit inline. By default a
	// listener, or a dialed connection, has one of 128 MiB to itself.
	Pool *Pool

	// PeerTimeout is how long a peer may leave a transfer unfinished: 30 seconds
	// by default. The connection ends within twice that.
	PeerTimeout time.Duration

	maxSegment int         // cuts the chunks that a client offers, for tests
	group      *rdma.Group // a listener's
}

// Validate reports a field that is out of range, as dialing and listening would.
func (o Options) Validate() error {
	_, err := o.resolve()
	return err
}

func (o Options) resolve() (Options, error) {
	o.Credits = cmp.Or(o.Credits, defaultCredits)
	o.InlineSize = cmp.Or(o.InlineSize, defaultInline)
	o.MaxMessage = cmp.Or(o.MaxMessage, defaultMaxMessage)
	o.maxSegment = cmp.Or(o.maxSegment, maxMaxMessage)
	switch {
	case o.Credits < 1 || o.Credits > maxCredits:
		return o, check.Invalid("%d credits; the limit is %d", o.Credits, maxCredits)
	case o.InlineSize < inlineUnit || o.InlineSize > maxInline || o.InlineSize%inlineUnit != 0:
		return o, check.Invalid("an inline size of %d; it must be a multiple of 1024 up to %d", o.InlineSize, maxInline)
	case o.MaxMessage < o.InlineSize || o.MaxMessage > maxMaxMessage:
		return o, check.Invalid("a largest message of %d bytes; it must be from the inline size to %d", o.MaxMessage, maxMaxMessage)
	case o.PeerTimeout < 0:
		return o, check.Invalid("PeerTimeout is negative")
	}
	need := 2 * mrpool.Size(o.MaxMessage)
	if o.Pool == nil {
		o.Pool = NewPool(max(defaultPoolSize, need))
	}
	if o.Pool.limit < need {
		return o, check.Invalid("a memory limit of %d bytes; the largest call and reply need %d", o.Pool.limit, need)
	}
	return o, nil
}

func (o Options) transportConfig() msgconn.Config {
	n := o.Credits + backCredits
	cfg := msgconn.Config{Receives: n, ReceiveSize: o.InlineSize, Sends: n, SendSize: o.InlineSize, Stall: o.PeerTimeout, Group: &o.Pool.dialed}
	if o.group != nil {
		cfg.Group, cfg.FirstReceives = o.group, leanCredits+1 // and one for the backchannel
	}
	return cfg
}

// A Pool bounds the registered memory that connections use for large messages. It
// grows on demand, and gives back what has been idle for a few seconds. At the
// limit, connections wait in order.
//
// Calls and replies have half each. Of either, a connection that has a message
// gets another only if it then has no more than is left for the others.
type Pool struct {
	limit int
	// Each has half, so that calls waiting for a server cannot keep out the
	// replies that it is waiting to be rid of.
	calls, replies *mrpool.Pool

	dialed rdma.Group // of the clients that use the pool, so that its buffers pass among them
}

// NewPool returns an empty pool of at most limit bytes.
func NewPool(limit int) *Pool {
	calls, replies := mrpool.NewPair(limit / 2)
	return &Pool{limit: limit, calls: calls, replies: replies, dialed: rdma.Group{Apart: apart, Domain: true}}
}

// Size returns the bytes in p's buffers.
func (p *Pool) Size() int { return p.calls.Size() + p.replies.Size() }
