package shm

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/check"
)

const (
	// spareNames is how many more processes with the same TCP socket can offer shared memory.
	spareNames = 3

	// movePause is the time between tries for the main name.
	movePause = 50 * time.Millisecond
)

// socketName returns where the holder's process listens for shared memory.
// Abstract names belong to a network namespace, as ports do.
func (h portHolder) socketName() string { return "@weft/shm/" + strconv.FormatUint(h.inode, 10) }

// socketNames returns the main name, and then the spare ones.
func (h portHolder) socketNames() []string {
	names := []string{h.socketName()}
	for i := range spareNames {
		names = append(names, names[0]+"/"+strconv.Itoa(i+1))
	}
	return names
}

// A rendezvous is the Unix socket at which dialers arrive. A process that inherits a
// TCP socket finds its name taken by the old one. It listens under a spare name, so that
// there is no gap, and moves to the main one, which every version knows, once it is free.
type rendezvous struct {
	mu     sync.Mutex
	socket *net.UnixListener
	mover  *time.Timer
	closed bool
}

func (r *rendezvous) listen(holder portHolder, inherited bool) (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i, name := range holder.socketNames() {
		if r.socket, err = listenSocket(name); err == nil && i > 0 {
			r.mover = time.AfterFunc(movePause, func() { r.move(holder.socketName()) })
		}
		if !inherited || !errors.Is(err, unix.EADDRINUSE) {
			break
		}
	}
	return err
}

func (r *rendezvous) move(name string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return
	}
	socket, err := listenSocket(name)
	if err != nil {
		r.mover.Reset(movePause)
		return
	}
	r.socket.Close() // those in its queue dial again
	r.socket = socket
}

func (r *rendezvous) current() *net.UnixListener {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.socket
}

func (r *rendezvous) accept() (*net.UnixConn, error) {
	for {
		socket := r.current()
		conn, err := socket.AcceptUnix()
		if err == nil || r.current() == socket {
			return conn, err
		}
	}
}

func (r *rendezvous) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	r.socket.Close()
	if r.mover != nil {
		r.mover.Stop()
	}
}

// dialPort connects to a process that holds a local TCP address.
func dialPort(ctx context.Context, addr netip.AddrPort) (*net.UnixConn, portHolder, error) {
	holder, err := findHolder(addr)
	if err != nil {
		return nil, holder, err
	}
	conn, err := dialHolder(ctx, holder)
	if !errors.Is(err, unix.ECONNREFUSED) {
		return conn, holder, err
	}
	// Where sockets share the port, this one's process may be starting or stopping.
	for _, other := range holder.others() {
		if conn, err = dialHolder(ctx, other); !errors.Is(err, unix.ECONNREFUSED) {
			return conn, other, err
		}
	}
	return nil, holder, check.Unavailable("the listener on that port does not offer shared memory")
}

func dialHolder(ctx context.Context, holder portHolder) (conn *net.UnixConn, err error) {
	// The main name comes last as well, since a listener may move there meanwhile.
	for _, name := range append(holder.socketNames(), holder.socketName()) {
		if conn, err = dialSocket(ctx, name); !errors.Is(err, unix.ECONNREFUSED) {
			break
		}
	}
	return conn, err
}
