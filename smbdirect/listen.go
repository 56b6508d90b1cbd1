package smbdirect

import (
	"context"
	"net"

	"github.com/weft/weft/internal/accept"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

// backlog is low because each waiting connection holds its receive buffers.
const backlog = 64

// ListenConfig holds the options for listening. The zero value works.
type ListenConfig struct {
	Config Config

	// Providers is as in [auto.ListenConfig].
	Providers []rdma.Provider

	// Admit, if not nil, may turn a peer down before anything is allocated for it.
	Admit func(peer net.Addr) error

	// Refused, if not nil, is told of each request that was turned down, and why.
	Refused func(peer net.Addr, err error)
}

// A Listener accepts clients. It implements net.Listener.
type Listener struct{ queue *accept.Queue[*Conn] }

var _ net.Listener = (*Listener)(nil)

// Listen listens at address. Package auto lists the networks and addresses, and the
// port may be left out. The context bounds only this call.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (*Listener, error) {
	cfg, err := lc.Config.resolve()
	if err != nil {
		return nil, accept.ListenError(network, address, err)
	}
	at := place{network, address, lc.Providers}.forListening()
	queue, err := accept.Listen(ctx, at.network, at.address, accept.Config[*Conn]{
		ListenConfig: auto.ListenConfig{Providers: at.providers},
		Backlog:      backlog, Admit: lc.Admit, Refused: lc.Refused,
		Handshake: func(ctx context.Context, request rdma.Request) (*Conn, error) {
			return acceptRequest(ctx, request, cfg)
		},
		Drop: func(c *Conn) { c.Close() },
	})
	if err != nil {
		return nil, err
	}
	return &Listener{queue}, nil
}

// AcceptConn waits for the next client, or until ctx ends.
func (l *Listener) AcceptConn(ctx context.Context) (*Conn, error) { return l.queue.Accept(ctx) }

// Accept is AcceptConn and then [Conn.Stream].
func (l *Listener) Accept() (net.Conn, error) {
	c, err := l.AcceptConn(context.Background())
	if err != nil {
		return nil, err
	}
	return c.Stream(), nil
}

// Addr returns the address listened on.
func (l *Listener) Addr() net.Addr { return l.queue.Addr() }

// Providers returns the names of the providers that listen, fastest first, and why
// the others do not.
func (l *Listener) Providers() (listening []string, skipped []auto.Skip) { return l.queue.Providers() }

// Close frees the port. Connections that were accepted live on.
func (l *Listener) Close() error { return l.queue.Close() }

func acceptRequest(ctx context.Context, request rdma.Request, cfg Config) (*Conn, error) {
	ep, err := request.Open(cfg.link().Endpoint())
	if err != nil {
		_ = request.Reject(nil) // the dialler may have left already
		return nil, err
	}
	theirs, depth := request.Params(), ep.Caps().ReadDepth
	mine := rdma.Params{ReadsIn: min(theirs.ReadsOut, depth), ReadsOut: min(theirs.ReadsIn, depth)}
	if isIWARP(ep.Caps()) && len(theirs.PrivateData) > 0 {
		mine.PrivateData = readDepths(mine.ReadsIn, mine.ReadsOut)
	}
	c, err := open(ep, cfg)
	if err == nil {
		err = request.Accept(ctx, mine)
	}
	if err != nil {
		ep.Close()
		return nil, err
	}
	c.choice = auto.Choice{Provider: request.Provider()}
	c.start(theirs)
	if err := c.negotiate(ctx, min(cfg.Timeout, negotiateTimeout), c.respond); err != nil {
		return nil, err
	}
	return c, nil
}
