package transfer

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weft/weft/internal/addrs"
	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/transport/accept"
	"github.com/weft/weft/internal/transport/mrpool"
	"github.com/weft/weft/internal/transport/msgconn"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

// Errors that a transfer's error may match. One for a malformed batch matches [rdma.ErrInvalid],
// and one for a peer that stopped answering matches os.ErrDeadlineExceeded.
var (
	// ErrStale means that the token's Engine is gone, as after a restart. Get a new token.
	ErrStale = errors.New("the token's owner has ended or restarted")

	// ErrRevoked means that the owner has closed the region.
	ErrRevoked = errors.New("the owner has closed the region")

	// ErrRange means that a batch reaches outside a region. Nothing has moved.
	ErrRange = errors.New("outside the region")

	// ErrReadOnly means that a batch would write to a region that cannot be written. Nothing has moved.
	ErrReadOnly = errors.New("the region is read-only")
)

// Config holds the options of an Engine. The zero value makes one that only reads and writes
// others' regions.
type Config struct {
	// Listen lists up to 16 addresses, such as "10.0.1.5:0", at which peers reach this Engine's
	// regions. Each is a rail. One with no host stands for an address of each interface.
	Listen []string

	// Providers is as in [auto.Dialer]. Leave out iwarp to forbid falling back to TCP.
	Providers []rdma.Provider

	// TypeOfService is as in [rdma.Route].
	TypeOfService uint8

	// Admit, if not nil, may reject a peer, whether or not it has a token.
	Admit func(peer net.Addr) error

	// RailTimeout is how long a rail may make no progress before its work goes to the
	// others: 2 seconds by default.
	RailTimeout time.Duration

	// PeerTimeout is how long all rails may make none before transfers fail: 30 seconds by default.
	PeerTimeout time.Duration
}

// An Engine owns regions and makes transfers. A process needs only one. Its methods may be
// called concurrently.
type Engine struct {
	cfg       Config
	addresses string             // as in an owner
	doors     [Writable + 1]door // for ReadOnly and for Writable
	listeners []*accept.Queue[*client]
	notices   chan Notice
	bounces   chan *Region // for Views

	dialing rdma.Group // apart from the doors', so that an owner whom it visits cannot reach what it serves
	domains domains

	ctx     context.Context // ends with Close
	stop    context.CancelFunc
	running sync.WaitGroup

	mu      sync.Mutex // taken after a connection's lock, and not with a peer's
	closed  bool
	regions map[secret]*Region
	peers   map[owner]*peer
	clients map[railID]*client
	repeats repeats
}

// A door leads to the regions of one Access. A peer can guess the keys of its domain, so a
// read-only token must not let it into one that has writable regions.
type door struct {
	id    secret
	group rdma.Group
}

// Open starts an Engine. The context bounds only this call.
func Open(ctx context.Context, cfg Config) (*Engine, error) {
	if cfg.RailTimeout < 0 || cfg.PeerTimeout < 0 {
		return nil, check.Invalid("RailTimeout or PeerTimeout is negative")
	}
	cfg.RailTimeout, cfg.PeerTimeout = cmp.Or(cfg.RailTimeout, 2*time.Second), cmp.Or(cfg.PeerTimeout, msgconn.DefaultStall)
	const apart = 16
	e := &Engine{
		cfg: cfg, notices: make(chan Notice, maxUnread), bounces: make(chan *Region, maxBounces),
		dialing: rdma.Group{Apart: apart, Domain: true, LocalOnly: true},
		domains: domains{open: make(map[mrpool.Registrar]*domain)},
		regions: make(map[secret]*Region), peers: make(map[owner]*peer), clients: make(map[railID]*client),
	}
	for access := ReadOnly; access <= Writable; access++ {
		e.doors[access] = door{newSecret(), rdma.Group{Apart: apart, Domain: true, LocalOnly: true, ReceiveSize: headerSize + MaxNotice}}
	}
	e.ctx, e.stop = context.WithCancel(context.Background())
	var rails []string
	for _, address := range cfg.Listen {
		more, err := e.listen(ctx, address)
		rails = append(rails, more...)
		if err == nil && len(rails) > maxRails {
			err = check.Invalid("listening at %d addresses; name at most %d in Config.Listen", len(rails), maxRails)
		}
		if err != nil {
			e.Close()
			return nil, err
		}
	}
	e.addresses = strings.Join(rails, ",")
	return e, nil
}

// listen returns the addresses that peers are to dial.
func (e *Engine) listen(ctx context.Context, address string) ([]string, error) {
	queue, err := accept.Listen(ctx, "rdma", address, accept.Config[*client]{
		ListenConfig: auto.ListenConfig{Providers: e.cfg.Providers, Options: rdma.ListenOptions{TypeOfService: e.cfg.TypeOfService}},
		Admit:        e.cfg.Admit, Handshake: e.welcome, Drop: (*client).drop,
	})
	if err != nil {
		return nil, err
	}
	e.listeners = append(e.listeners, queue)
	e.running.Go(func() { e.acceptClients(queue) })
	at, err := netip.ParseAddrPort(queue.Addr().String())
	if err != nil || at.Addr().Zone() != "" {
		return nil, check.Invalid("a rail needs an IP address with no zone and a port, not %q", address)
	}
	if !at.Addr().IsUnspecified() {
		return []string{at.String()}, nil
	}
	var rails []string
	for _, ip := range hostAddresses(at.Addr().Is4()) {
		rails = append(rails, netip.AddrPortFrom(ip, at.Port()).String())
	}
	return rails, nil
}

// hostAddresses returns one of each interface that is up, or else loopback's.
func hostAddresses(only4 bool) (found []netip.Addr) {
	interfaces, _ := net.Interfaces() // with none, loopback is left
	for _, i := range interfaces {
		var best netip.Addr
		for _, prefix := range addrs.OfInterface(&i) {
			if ip := prefix.Addr(); ip.IsGlobalUnicast() && !best.Is4() && (ip.Is4() || !only4 && !best.IsValid()) {
				best = ip
			}
		}
		if best.IsValid() && i.Flags&net.FlagUp != 0 && len(found) < maxRails {
			found = append(found, best)
		}
	}
	if found == nil {
		return []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1})}
	}
	return found
}

// Close ends every transfer with net.ErrClosed, makes every token stale, and closes every
// region, which frees the memory from Alloc.
func (e *Engine) Close() error {
	e.mu.Lock()
	if e.closed {
		e.mu.Unlock()
		return net.ErrClosed
	}
	e.closed = true
	regions, peers, clients := slices.Collect(maps.Values(e.regions)), slices.Collect(maps.Values(e.peers)), slices.Collect(maps.Values(e.clients))
	e.mu.Unlock()

	e.stop()
	for _, l := range e.listeners {
		_ = l.Close() // the address is free either way
	}
	for _, c := range clients {
		c.abort(net.ErrClosed)
	}
	for _, p := range peers {
		p.close()
	}
	for _, r := range regions {
		_ = r.Close() // fails only if its user has closed it meanwhile
	}
	e.running.Wait()
	e.domains.close()
	return nil
}
