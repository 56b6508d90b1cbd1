package beegfs

import (
	"cmp"
	"context"
	"fmt"
	"net"

	"github.com/weft/weft/internal/accept"
	"github.com/weft/weft/internal/beegfswire"
	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

// backlog is low because each waiting connection holds its buffers.
const backlog = 32

// ListenConfig holds the options for listening. The zero value works.
type ListenConfig struct {
	Timeouts Timeouts

	// MaxBufferMemory is the most that a client may ask for as the product of the
	// count and size of its buffers. The default, and the most, is 128 MiB.
	MaxBufferMemory int

	// Providers is as in [auto.ListenConfig].
	Providers []rdma.Provider

	// Admit, if not nil, may turn a peer down before anything is allocated for it.
	Admit func(peer net.Addr) error

	// Refused, if not nil, is told of each request that was turned down, and why.
	// The wire has no way to tell the peer.
	Refused func(peer net.Addr, err error)
}

// A Listener accepts clients. It implements net.Listener.
type Listener struct{ queue *accept.Queue[*Conn] }

var _ net.Listener = (*Listener)(nil)

// Listen listens at address. Package auto lists the networks and addresses. The
// context bounds only this call.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (*Listener, error) {
	timeouts, err := lc.Timeouts.resolve()
	limit := cmp.Or(lc.MaxBufferMemory, beegfswire.MaxMemory)
	if least := beegfswire.MinBuffers * beegfswire.MinBufferSize; limit < least || limit > beegfswire.MaxMemory {
		err = check.Invalid("MaxBufferMemory is %d, but must be from %d to %d", limit, least, beegfswire.MaxMemory)
	}
	if err != nil {
		return nil, accept.ListenError(network, address, err)
	}
	queue, err := accept.Listen(ctx, network, address, accept.Config[*Conn]{
		ListenConfig: auto.ListenConfig{Providers: lc.Providers},
		Backlog:      backlog, Admit: lc.Admit, Refused: lc.Refused,
		Handshake: func(ctx context.Context, request rdma.Request) (*Conn, error) {
			return acceptRequest(ctx, request, timeouts, limit)
		},
		Drop: func(c *Conn) { c.Close() },
	})
	if err != nil {
		return nil, err
	}
	return &Listener{queue}, nil
}

func acceptRequest(ctx context.Context, request rdma.Request, timeouts Timeouts, limit int) (*Conn, error) {
	theirs, err := beegfswire.ParseHello(request.Params().PrivateData)
	if err == nil {
		err = beegfswire.CheckBuffers(int64(theirs.Buffers), int64(theirs.BufferSize), int64(limit))
	}
	if err != nil {
		_ = request.Reject(nil) // the dialler may have left already
		return nil, fmt.Errorf("%w: %w", rdma.ErrProtocol, err)
	}
	buffers := Buffers{Count: int(theirs.Buffers), Size: int(theirs.BufferSize)}
	ep, err := request.Open(linkConfig(buffers, timeouts).Endpoint())
	if err != nil {
		_ = request.Reject(nil) // likewise
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, timeouts.Connect)
	defer cancel()
	c, err := open(ep, buffers, timeouts)
	if err == nil {
		err = request.Accept(ctx, c.params(theirs.EmptyFlow))
	}
	if err != nil {
		ep.Close()
		return nil, err
	}
	c.choice = auto.Choice{Provider: request.Provider()}
	c.start(theirs, request.Params())
	return c, nil
}

// AcceptConn waits for the next client, or until ctx ends.
func (l *Listener) AcceptConn(ctx context.Context) (*Conn, error) { return l.queue.Accept(ctx) }

// Accept waits for the next client.
func (l *Listener) Accept() (net.Conn, error) {
	c, err := l.AcceptConn(context.Background())
	if err != nil {
		return nil, err
	}
	return c, nil
}

// Addr returns the address listened on.
func (l *Listener) Addr() net.Addr { return l.queue.Addr() }

// Providers returns the names of the providers that listen, fastest first, and why
// the others do not.
func (l *Listener) Providers() (listening []string, skipped []auto.Skip) { return l.queue.Providers() }

// Close frees the port. Connections that were accepted live on.
func (l *Listener) Close() error { return l.queue.Close() }
