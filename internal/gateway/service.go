package gateway

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/addrs"
	"github.com/weft/weft/internal/wait/chans"
)

// Settings is what may change while a loop runs. A change applies to the clients that come after it.
type Settings struct {
	// Allow names the networks let in besides loopback.
	Allow []netip.Prefix

	// MaxClients and DrainTime are DefaultMaxClients and DrainTime by default.
	MaxClients int
	DrainTime  time.Duration

	Backend Backend
}

// A Service is a loop as its operator sees it: the settings, the clients, and how the
// server behind it fares.
type Service struct {
	// Latency, if not nil, is told how long requests waited for their responses.
	Latency func(time.Duration)

	settings atomic.Pointer[Settings]
	retired  atomic.Bool
	contact  atomic.Pointer[Contact]

	mu     sync.Mutex
	visits map[*Visit]struct{}
	past   Traffic
}

// NewService returns a service with no clients.
func NewService(settings Settings) *Service {
	s := &Service{visits: make(map[*Visit]struct{})}
	s.Configure(settings)
	return s
}

type serviceKey struct{}

// WithService makes a gateway that gets the context run as s, whatever its own fields say.
func WithService(ctx context.Context, s *Service) context.Context {
	return context.WithValue(ctx, serviceKey{}, s)
}

// ServiceOf returns the service of ctx, or else a new one with the given settings.
func ServiceOf(ctx context.Context, otherwise Settings) *Service {
	if s, ok := ctx.Value(serviceKey{}).(*Service); ok {
		return s
	}
	return NewService(otherwise)
}

// Configure replaces the settings.
func (s *Service) Configure(settings Settings) {
	settings.MaxClients, settings.DrainTime = cmp.Or(settings.MaxClients, DefaultMaxClients), cmp.Or(settings.DrainTime, DrainTime)
	s.settings.Store(&settings)
}

// Settings returns the present ones, which must not be changed.
func (s *Service) Settings() *Settings { return s.settings.Load() }

// BackendFor returns the backend of a client that was let in, unless the settings have changed
// since and shut it out. They would have no source for it, and give it the rights of this host.
func (s *Service) BackendFor(client net.Addr) (*Backend, error) {
	settings := s.Settings()
	if err := addrs.Admit(settings.Allow, client); err != nil {
		return nil, err
	}
	return &settings.Backend, nil
}

// Retire precedes closing the listener, to let the clients stay for as long as they like.
func (s *Service) Retire() { s.retired.Store(true) }

// A Contact is the outcome of a try to reach the server.
type Contact struct {
	At  time.Time
	Err error
}

// LastContact returns the zero value before the first try.
func (s *Service) LastContact() Contact { return *cmp.Or(s.contact.Load(), new(Contact)) }

// NoteContact records the outcome of a try to reach the server.
func (s *Service) NoteContact(err error) { s.contact.Store(&Contact{time.Now(), err}) }

// outagePause is how long a client is kept when its server cannot be reached.
const outagePause = time.Second

// Reached is NoteContact for a try on behalf of a file system's client, and returns err a little
// later. Such a client reconnects at once, and would do so in a tight loop while the server is away.
func (s *Service) Reached(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return err
	}
	s.NoteContact(err)
	if err != nil {
		chans.Sleep(ctx, outagePause)
	}
	return err
}

// Visits returns the clients that are connected, oldest first.
func (s *Service) Visits() []*Visit {
	s.mu.Lock()
	defer s.mu.Unlock()
	visits := make([]*Visit, 0, len(s.visits))
	for v := range s.visits {
		visits = append(visits, v)
	}
	slices.SortFunc(visits, func(a, b *Visit) int { return a.Since.Compare(b.Since) })
	return visits
}

// Traffic returns the sum over all clients, past and present.
func (s *Service) Traffic() Traffic {
	s.mu.Lock()
	defer s.mu.Unlock()
	sum := s.past
	for v := range s.visits {
		add(&sum, v.Traffic())
	}
	return sum
}

func (s *Service) enter(v *Visit) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.visits[v] = struct{}{}
}

func (s *Service) leave(v *Visit) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.visits, v)
	add(&s.past, v.Traffic())
}
