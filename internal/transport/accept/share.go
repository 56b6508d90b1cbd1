package accept

import (
	"context"
	"net"
	"os"
	"syscall"

	"github.com/weft/weft/internal/transport/socket"
	"github.com/weft/weft/rdma"
)

type inheritedKey struct{}

// Inherit makes any protocol's Listen take tcp over, in place of the address that it is given.
func Inherit(ctx context.Context, tcp *net.TCPListener) context.Context {
	return context.WithValue(ctx, inheritedKey{}, tcp)
}

// watchSharing passes an inherited socket on, and finds out whether the port is shared
// through that or through SO_REUSEPORT.
func (q *Queue[C]) watchSharing(ctx context.Context, opt *rdma.ListenOptions) {
	opt.TCPListener, _ = ctx.Value(inheritedKey{}).(*net.TCPListener)
	q.shared.Store(opt.TCPListener != nil)
	if control := opt.Control; control != nil {
		opt.Control = func(network, address string, raw syscall.RawConn) error {
			err := control(network, address, raw)
			if socket.ReusesPort(socket.Raw{RawConn: raw}) {
				q.shared.Store(true)
			}
			return err
		}
	}
}

// SyscallConn returns the TCP socket that holds the port, which counts as shared from now on.
func (q *Queue[C]) SyscallConn() (syscall.RawConn, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return nil, q.wrap("file", net.ErrClosed)
	}
	raw, err := q.requests.SyscallConn()
	if err == nil {
		q.shared.Store(true)
	}
	return raw, q.wrap("file", err)
}

// File returns a copy of that socket.
func (q *Queue[C]) File() (*os.File, error) {
	raw, err := q.SyscallConn()
	if err != nil {
		return nil, err
	}
	file, err := socket.File(raw, "tcp:"+q.addr.String())
	return file, q.wrap("file", err)
}
