package shm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/transport/memfile"
	"github.com/weft/weft/internal/transport/pipe"
	"github.com/weft/weft/internal/wait/park"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/internal/regions"
)

const (
	defaultQueue = 256
	maxQueue     = 1 << 16
	maxGather    = 4
	maxReads     = 128

	dialer   = 0
	listener = 1
)

// An endpoint is one side of a segment. Sending and receiving have a lock each,
// so that they overlap; rx comes first when both are held. The mapping is
// touched only under one of them, which is what lets Close unmap it.
type endpoint struct {
	caps          rdma.Caps
	domain        rdma.Domain
	local, remote rdma.Addr
	releaseSource func() // frees the dialer's port, on the listener's side
	side          int
	segment       segment
	mine, peer    *header

	pipeAgreed func(peer rdma.Params) bool // nil unless a pipe is on offer
	pipe       pipe.Pipe

	tx    sender
	rx    receiver
	inbox inbox

	// These change only under both locks.
	regions       regions.Table
	arena         arena
	files         map[uint32]*memfile.File // by key; see ownFile
	grants        *[maxGrants][2]grant
	reads         rdma.Params   // the agreed depths
	handshakeConn *net.UnixConn // the socket, until the endpoint is connected
	socket        *os.File      // the socket, afterwards
	fd            uintptr
	closed        bool

	connected atomic.Bool
	hungUp    atomic.Bool           // the socket has reached its end
	ended     atomic.Pointer[error] // why the connection is over
	over      chan struct{}         // closed when ended is set
	early     chan struct{}         // Wait sleeps on this until the endpoint is connected
	watcher   park.Watcher
}

func newEndpoint(conn *net.UnixConn, s segment, side int, cfg rdma.Config) *endpoint {
	e := &endpoint{
		caps: rdma.Caps{
			Transport:       rdma.TransportSharedMemory,
			SendQueue:       check.Size(cfg.SendQueue, defaultQueue, maxQueue),
			ReceiveQueue:    check.Size(cfg.ReceiveQueue, defaultQueue, maxQueue),
			Gather:          maxGather,
			MaxTransfer:     1 << 30,
			ReadDepth:       maxReads,
			PrivateData:     maxPrivateData,
			Inline:          1 << 20,
			Stride:          fragment,
			Window:          1 << 20,
			Immediate:       true,
			Invalidate:      true,
			SendInvalidate:  true,
			WaitsForReceive: true,
			SharedReceive:   check.SharedReceive(cfg.Group),
		},
		side:          side,
		segment:       s,
		mine:          &s.headers[side],
		peer:          &s.headers[1-side],
		arena:         arena{arenaViews: s.arenaViews(side), end: arenaSize},
		grants:        &s.grants,
		handshakeConn: conn,
		over:          make(chan struct{}),
		early:         make(chan struct{}, 1),
	}
	e.domain = domains.Join(&e.regions, cfg.Group, e.awaitCopy)
	e.tx.slots, e.tx.payload = &s.rings[side], &s.payload[side]
	e.tx.peerArena = s.arenaViews(1 - side)
	e.rx.slots, e.rx.payload = &s.rings[1-side], &s.payload[1-side]
	return e
}

func (e *endpoint) Caps() rdma.Caps       { return e.caps }
func (e *endpoint) LocalAddr() rdma.Addr  { return e.local }
func (e *endpoint) RemoteAddr() rdma.Addr { return e.remote }

func (e *endpoint) lockAll()   { e.rx.Lock(); e.tx.Lock() }
func (e *endpoint) unlockAll() { e.tx.Unlock(); e.rx.Unlock() }

// handshakeSocket returns the socket for the handshake, if one can still be made with p.
func (e *endpoint) handshakeSocket(p rdma.Params) (*net.UnixConn, error) {
	e.lockAll()
	defer e.unlockAll()
	switch {
	case e.closed:
		return nil, net.ErrClosed
	case e.handshakeConn == nil:
		return nil, check.Invalid("the endpoint is already connected")
	}
	return e.handshakeConn, check.PrivateData(p.PrivateData, maxPrivateData)
}

// establish turns the handshake's socket into the doorbell.
func (e *endpoint) establish(reads, peer rdma.Params) error {
	e.lockAll()
	defer e.unlockAll()
	if e.closed {
		return net.ErrClosed
	}
	socket, err := e.handshakeConn.File()
	if err != nil {
		return err
	}
	raw, err := socket.SyscallConn()
	if err == nil {
		err = errors.Join(raw.Control(func(fd uintptr) { e.fd = fd }), e.watcher.Init(socket, e.ready, e.serve))
	}
	if err != nil {
		socket.Close()
		return err
	}
	e.handshakeConn.Close()
	e.handshakeConn, e.socket, e.reads = nil, socket, reads
	if e.pipeAgreed != nil && e.pipeAgreed(peer) {
		e.becomePipe()
		return nil
	}
	e.connected.Store(true)
	e.watcher.Touch()
	e.wakeEarly()
	return nil
}

// end records why the connection is over, unless it is over already, and tells
// the peer. The caller holds either lock.
func (e *endpoint) end(state uint32, err error) {
	if !e.ended.CompareAndSwap(nil, &err) {
		return
	}
	close(e.over)
	e.mine.state.Store(state)
	if e.socket != nil {
		_ = unix.Shutdown(int(e.fd), unix.SHUT_RDWR) // wakes both sides' sleepers
	}
}

// fail ends the connection for something that the peer did.
func (e *endpoint) fail(err error) {
	state := uint32(stateBadProtocol)
	if errors.Is(err, rdma.ErrAccess) {
		state = stateBadAccess
	}
	e.end(state, check.Lost(err))
}

var (
	errPeerClosed   = check.Lost(errors.New("the peer dropped the connection"))
	errPeerDied     = check.Lost(errors.New("the peer's process ended"))
	errPeerShutdown = check.Lost(errors.New("the peer has disconnected"))
	errPeerAccess   = check.Lost(fmt.Errorf("the peer reports a %w", rdma.ErrAccess))
	errPeerProtocol = check.Lost(fmt.Errorf("the peer reports a %w", rdma.ErrProtocol))
	errBadState     = check.Violation("corrupt shared memory: unknown state")
)

// peerError returns why the peer has left, or nil. What it published before
// leaving can still be consumed. The caller holds either lock.
func (e *endpoint) peerError() error {
	hungUp := e.hungUp.Load()
	switch e.peer.state.Load() {
	case stateOpen:
		if hungUp {
			return errPeerDied
		}
		return nil
	case stateShutdown:
		return io.EOF
	case stateClosed:
		return errPeerClosed
	case stateBadAccess:
		return errPeerAccess
	case stateBadProtocol:
		return errPeerProtocol
	}
	return errBadState
}

func (e *endpoint) Shutdown(ctx context.Context) error {
	for {
		e.tx.Lock()
		drained, err := e.shutdownIfDrained()
		e.tx.Unlock()
		if drained == nil {
			return err
		}
		e.watcher.Nudge()
		select {
		case <-drained:
		case <-e.over:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// shutdownIfDrained returns either Shutdown's result or a channel to wait on. Whoever
// makes progress, a caller or the background poller, empties the send queue meanwhile.
func (e *endpoint) shutdownIfDrained() (<-chan struct{}, error) {
	switch {
	case e.closed:
		return nil, net.ErrClosed
	case e.socket == nil:
		return nil, errNotConnected
	}
	e.flush()
	if e.tx.jobs.Len() == 0 {
		e.end(stateShutdown, net.ErrClosed)
		return nil, nil
	}
	if err := e.cannotPost(); err != nil {
		return nil, err
	}
	if e.tx.drained == nil {
		e.tx.drained = make(chan struct{})
	}
	return e.tx.drained, nil
}

func (e *endpoint) Close() error {
	e.lockAll()
	if e.closed {
		e.unlockAll()
		return nil
	}
	e.end(stateClosed, net.ErrClosed)
	e.closed = true
	e.segment.unmap()
	e.arena.unmap()
	e.tx.peerArena.unmap()
	e.closeFiles()
	e.regions.Close()()
	e.tx.discard()
	e.rx.discard()
	handshakeConn, socket := e.handshakeConn, e.socket
	e.unlockAll()

	if e.releaseSource != nil {
		e.releaseSource()
	}
	if socket == nil {
		if e.side == listener {
			refuse(handshakeConn, nil)
		}
		return handshakeConn.Close()
	}
	e.watcher.Stop()
	return socket.Close() // waits for a parked callback, which takes the locks
}
