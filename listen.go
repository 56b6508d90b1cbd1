package weft

import (
	"context"
	"net"
	"os"
	"runtime"
	"syscall"
	"time"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/rsocket"
	"github.com/weft/weft/internal/transport/accept"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

// ListenConfig holds the options for listening. The zero value works.
type ListenConfig struct {
	// Backlog bounds the connections that are made and not yet accepted: 1024 by
	// default, and at most 65536. Further dialers wait for a place, for up to a minute.
	Backlog int

	// IPv6Only keeps IPv4 peers away from a wildcard address.
	IPv6Only bool

	// NoReuseAddr refuses a port that closed connections still linger on.
	NoReuseAddr bool

	// TypeOfService is as in [rdma.ListenOptions]. It also marks datagrams, and what
	// is sent to plain TCP clients.
	TypeOfService uint8

	// Control, if not nil, is called on the TCP socket that holds the port before it is
	// bound, as in net.ListenConfig. Set SO_REUSEPORT there to share the port with
	// another process. A socket path and the network "verbs" have no such socket.
	// ListenPacket calls it on its UDP socket.
	Control func(network, address string, c syscall.RawConn) error

	// AcceptTCP also lets plain TCP clients in, on the same port. Accept then
	// returns connections that are not a *Conn too, so AcceptConn and TryAccept are
	// refused. A client is told apart by its first bytes: if it waits for the
	// server to speak first, it is accepted only after half a second of silence.
	AcceptTCP bool

	// Admit, if not nil, may turn a peer down before anything is allocated for it.
	// Plain TCP clients do not pass it, so it does not go with AcceptTCP.
	Admit func(peer net.Addr) error

	// Refused, if not nil, is told of each request that was turned down, and why:
	// by Admit, for what the peer sent, or for want of means such as locked memory.
	Refused func(peer net.Addr, err error)

	// KeepAlive, Providers and Options are as in [Dialer].
	KeepAlive time.Duration
	Providers []rdma.Provider
	Options   Options
}

// A Listener accepts connections from every provider that it could listen on. It
// implements net.Listener, and its methods may be called concurrently. One that is
// dropped is closed by the garbage collector.
type Listener struct {
	queue   *accept.Queue[net.Conn]
	mixed   bool // AcceptTCP
	watch   watchSlot
	cleanup runtime.Cleanup
}

var (
	_ net.Listener = (*Listener)(nil)
	_ syscall.Conn = (*Listener)(nil)
)

// Listen listens at address; the package's documentation lists the networks.
func Listen(network, address string) (*Listener, error) {
	return (&ListenConfig{}).Listen(context.Background(), network, address)
}

// Listen listens at address. The context bounds only this call.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (*Listener, error) {
	trace := traceFrom(ctx)
	l, err := lc.listen(ctx, network, address, trace)
	if trace.ListenDone != nil {
		trace.ListenDone(l, err)
	}
	return l, err
}

// ListenOn is Listen on a TCP socket that already listens, such as one inherited from
// an older process or from systemd. It takes tcp over, and closes it on failure. The
// network is "rdma" or "iwarp". IPv6Only, NoReuseAddr and Control do not change the socket.
func (lc *ListenConfig) ListenOn(ctx context.Context, network string, tcp *net.TCPListener) (*Listener, error) {
	if _, err := tcp.SyscallConn(); err != nil {
		return nil, accept.ListenError(network, "", err)
	}
	l, err := lc.Listen(accept.Inherit(ctx, tcp), network, tcp.Addr().String())
	if err != nil {
		tcp.Close()
	}
	return l, err
}

func (lc *ListenConfig) listen(ctx context.Context, network, address string, trace *Trace) (*Listener, error) {
	opt := lc.Options.stream(lc.KeepAlive)
	if err := opt.Validate(); err != nil {
		return nil, accept.ListenError(network, address, err)
	}
	if lc.AcceptTCP && lc.Admit != nil {
		return nil, accept.ListenError(network, address, check.Unsupported("Admit does not go with AcceptTCP"))
	}
	config := accept.Config[net.Conn]{
		ListenConfig: auto.ListenConfig{
			Providers: lc.Providers,
			Options:   rdma.ListenOptions{IPv6Only: lc.IPv6Only, NoReuseAddr: lc.NoReuseAddr, TypeOfService: lc.TypeOfService, Control: lc.Control},
		},
		Backlog: lc.Backlog,
		Admit:   lc.Admit,
		Refused: lc.Refused,
		Handshake: func(ctx context.Context, request rdma.Request) (net.Conn, error) {
			stream, err := rsocket.Accept(ctx, request, &opt)
			if err != nil {
				return nil, err
			}
			return newConn(stream, network, auto.Choice{Provider: request.Provider()}, trace), nil
		},
		Drop: func(c net.Conn) {
			if resettable, ok := c.(interface{ SetLinger(int) error }); ok {
				_ = resettable.SetLinger(0) // fails only if a trace hook has closed it
			}
			c.Close()
		},
	}
	if trace.Accepted != nil {
		config.Made = func(c net.Conn) { trace.Accepted(c.(*Conn)) }
	}
	if lc.AcceptTCP {
		config.PlainTCP = func(c net.Conn) net.Conn { return c }
	}
	queue, err := accept.Listen(ctx, network, address, config)
	if err != nil {
		return nil, err
	}
	l := &Listener{queue: queue, mixed: lc.AcceptTCP}
	l.cleanup = runtime.AddCleanup(l, func(q *accept.Queue[net.Conn]) { go q.Close() }, queue)
	return l, nil
}

func (l *Listener) ok() bool { return l != nil && l.queue != nil }

// Accept implements net.Listener. The connection is a *Conn, unless it came by
// ListenConfig.AcceptTCP.
func (l *Listener) Accept() (net.Conn, error) {
	if !l.ok() {
		return nil, syscall.EINVAL
	}
	defer runtime.KeepAlive(l)
	return l.queue.Accept(context.Background())
}

// onlyConns says why l cannot promise a *Conn, or returns nil.
func (l *Listener) onlyConns() error {
	switch {
	case !l.ok():
		return syscall.EINVAL
	case l.mixed:
		return check.Unsupported("a listener that accepts plain TCP offers only Accept")
	}
	return nil
}

// AcceptConn waits for the next connection, until ctx ends or the deadline passes.
func (l *Listener) AcceptConn(ctx context.Context) (*Conn, error) {
	if err := l.onlyConns(); err != nil {
		return nil, err
	}
	defer runtime.KeepAlive(l)
	return asConn(l.queue.Accept(ctx))
}

// TryAccept returns a connection that is waiting, or [ErrWouldBlock].
func (l *Listener) TryAccept() (*Conn, error) {
	if err := l.onlyConns(); err != nil {
		return nil, err
	}
	defer runtime.KeepAlive(l)
	return asConn(l.queue.Try())
}

func asConn(conn net.Conn, err error) (*Conn, error) {
	c, _ := conn.(*Conn)
	return c, err
}

// SetDeadline bounds waiting for connections. The zero time removes the bound.
func (l *Listener) SetDeadline(t time.Time) error {
	if !l.ok() {
		return syscall.EINVAL
	}
	defer runtime.KeepAlive(l)
	return l.queue.SetDeadline(t)
}

// Addr returns the address listened on, of the types that [Conn.LocalAddr] has.
func (l *Listener) Addr() net.Addr {
	if !l.ok() {
		return nil
	}
	return l.queue.Addr()
}

// Providers returns the names of the providers that listen, fastest first, and
// why the others do not.
func (l *Listener) Providers() (listening []string, skipped []auto.Skip) {
	if !l.ok() {
		return nil, nil
	}
	return l.queue.Providers()
}

// File returns a copy of the TCP socket that holds the port, for another process to
// give to [ListenConfig.ListenOn]. It works on Unix, where the iwarp provider listens on
// one socket. Elsewhere the error matches errors.ErrUnsupported.
func (l *Listener) File() (*os.File, error) {
	if !l.ok() {
		return nil, syscall.EINVAL
	}
	defer runtime.KeepAlive(l)
	return l.queue.File()
}

// SyscallConn returns the socket that File copies.
func (l *Listener) SyscallConn() (syscall.RawConn, error) {
	if !l.ok() {
		return nil, syscall.EINVAL
	}
	defer runtime.KeepAlive(l)
	return l.queue.SyscallConn()
}

// Close frees the port and blocked callers, and resets the connections that were
// not accepted. Those that were live on. Hooks may call it, and it does not wait for them.
//
// The port is shared if the listener came from ListenOn, has SO_REUSEPORT, or has been
// asked for its File or SyscallConn. Close then leaves new clients to the other process,
// and Accept returns those that had already arrived before it fails. They are reset only
// if none is accepted for 5 seconds.
func (l *Listener) Close() error {
	if !l.ok() {
		return syscall.EINVAL
	}
	l.cleanup.Stop()
	defer runtime.KeepAlive(l)
	return l.queue.Close()
}
