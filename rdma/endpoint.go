package rdma

import (
	"context"
	"time"
)

// An Endpoint is one end of a reliable connection: a queue pair, its completion
// queue and the memory registered for it. Its methods may be called
// concurrently, except that only one goroutine at a time may be in Wait. Post,
// PostReceive, Poll, Wait and Wake do not allocate in the steady state.
type Endpoint interface {
	Caps() Caps

	// LocalAddr may be incomplete until the endpoint is connected.
	LocalAddr() Addr
	RemoteAddr() Addr

	// Alloc returns size bytes of zeroed, registered memory, aligned to at
	// least 8 bytes and placed where the provider reaches it fastest. The
	// memory must not be touched after Deregister or Close: it may be unmapped.
	Alloc(size int, access Access) (Region, error)

	// Register makes the caller's memory usable in work, and by this
	// endpoint's peer alone as far as access allows. The endpoint keeps buf
	// alive and in place until Deregister or Close. Registrations may overlap,
	// and may lie within memory from Alloc.
	Register(buf []byte, access Access) (Region, error)

	// Deregister ends all access to r, and frees it if it came from Alloc. No
	// outstanding work may name it. An invalidated region needs it too.
	Deregister(r Region) error

	// Post starts work on a connected endpoint, without blocking on the peer.
	// It posts all of the batch or, with an error, none. It keeps neither the
	// slice nor any Work.More. If the connection has ended, the error says so,
	// but Poll may still have completions and its error is the true cause.
	//
	// Work occupies a slot in the send queue until Poll returns its completion
	// or that of later work, so some work must ask for a Signal. Idle is a
	// shortcut that software providers offer: it reports that all work so far
	// is finished, its buffers are free and the send queue is empty.
	Post(work []Work) (idle bool, err error)

	// PostReceive adds to the receive queue, all of the batch or none. It may
	// be called before the endpoint is connected. Receives posted after the
	// connection ended are accepted and never complete.
	PostReceive(receives []Receive) error

	// Poll stores completions in dst, which must not be empty, and returns how
	// many, without blocking. It returns an error only with a count of zero,
	// once the connection has ended and every completion has been returned.
	Poll(dst []Completion) (int, error)

	// Wait parks the goroutine, not a thread, until Poll may have something
	// to return or Wake is called. It returns at once if that is already so,
	// and may return for no reason.
	Wait()

	// Wake makes the current call of Wait return, or else the next one.
	Wake()

	// Shutdown finishes the posted work and disconnects, so that the peer gets
	// everything even if this process then exits. It gives up when ctx ends.
	// Memory stays valid, and Poll ends with net.ErrClosed unless the
	// connection had ended already.
	Shutdown(ctx context.Context) error

	// Close drops the connection without waiting for the peer, wakes Wait and
	// frees every region. Afterwards calls fail with net.ErrClosed, and Close
	// itself does nothing.
	Close() error
}

// Caps describes what an endpoint can do.
type Caps struct {
	Transport Transport

	SendQueue    int // work that may be outstanding
	ReceiveQueue int // receives that may be outstanding
	Gather       int // buffers in one Send or Write; at least 1
	MaxTransfer  int // bytes in one piece of work
	ReadDepth    int // upper bound for Params.ReadsIn and Params.ReadsOut
	PrivateData  int // bytes of private data that this side may send
	MTU          int // payload bytes in one packet; 0 if the path has no packets

	// Inline is the most that work marked Inline may carry. Devices allow tens
	// of bytes. Software providers allow so much that a protocol need never
	// copy into registered memory.
	Inline int

	// Stride and Window are advice: cut long transfers into pieces of Stride
	// bytes so that both sides work at once, and expect Window bytes in flight
	// to keep the path busy.
	Stride, Window int

	// RoundTrip is the least time that the path was seen to take when the
	// endpoint connected. It is 0 before that, and where the provider cannot tell.
	RoundTrip time.Duration

	// Lockable is the most memory that this process may have registered on all
	// its endpoints together, or 0 if registration is not so limited.
	Lockable int

	// Immediate reports that OpWriteImmediate exists. iWARP lacks it.
	Immediate bool

	// Invalidate reports that AccessRemoteInvalidate can be granted, and
	// SendInvalidate that OpSendInvalidate can be posted.
	Invalidate, SendInvalidate bool

	// WaitsForReceive reports that a message which finds no receive posted
	// waits for one, delaying all behind it, and does not end the connection.
	WaitsForReceive bool

	// Windows reports that the endpoint is a [WindowBinder] whose Bind works.
	Windows bool

	// SharedReceive, if not 0, reports that messages arrive in buffers that the Group
	// shares, and are copied from there. Receives then need no registered memory or
	// key, and a longer message than this may end the connection.
	SharedReceive int
}

// Await is Poll that waits: it returns at least one completion, or the error
// that ended the connection, or the context's. It calls Wait, so only one
// goroutine at a time may use it on an endpoint.
func Await(ctx context.Context, ep Endpoint, dst []Completion) (int, error) {
	if n, err := ep.Poll(dst); n > 0 || err != nil {
		return n, err
	}
	if ctx.Done() != nil {
		defer context.AfterFunc(ctx, ep.Wake)()
	}
	for ctx.Err() == nil {
		ep.Wait()
		if n, err := ep.Poll(dst); n > 0 || err != nil {
			return n, err
		}
	}
	return 0, ctx.Err()
}
