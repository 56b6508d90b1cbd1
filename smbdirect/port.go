package smbdirect

import (
	"context"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

// The default ports. iWARP has its own because it shares TCP's, where 445 is taken.
const (
	Port      = 445
	PortIWARP = 5445
)

// A place is what to give package auto.
type place struct {
	network, address string
	providers        []rdma.Provider
}

// withPorts leaves alone a place that needs no port. Otherwise it gives it
// PortIWARP, and puts a twin on Port before each provider that has one.
func (p place) withPorts(hasTwin func(provider string) bool) place {
	_, _, err := net.SplitHostPort(p.address)
	if err == nil || strings.ContainsAny(p.address, "/@") || strings.HasPrefix(p.address, "gid:") {
		return p
	}
	p.address = net.JoinHostPort(strings.Trim(p.address, "[]"), strconv.Itoa(PortIWARP))
	all := p.providers
	if len(all) == 0 {
		all = auto.Providers()
	}
	if i := slices.IndexFunc(all, func(q rdma.Provider) bool { return q.Name() == p.network }); i >= 0 {
		p.network, all = "rdma", all[i:i+1]
	}
	p.providers = nil
	for _, q := range all {
		if hasTwin(q.Name()) {
			p.providers = append(p.providers, onPort445{q})
		}
		p.providers = append(p.providers, q)
	}
	return p
}

func (p place) forDialling() place {
	return p.withPorts(func(name string) bool { return name != "iwarp" })
}

// forListening spares shared memory, which would take the TCP server's port.
func (p place) forListening() place {
	return p.withPorts(func(name string) bool { return name != "iwarp" && name != "shm" })
}

// isIWARP goes by the one thing that iWARP lacks.
func isIWARP(caps rdma.Caps) bool { return !caps.Immediate }

// onPort445 is a provider that uses Port, whatever it is told.
type onPort445 struct{ rdma.Provider }

const twinSuffix = ":445"

// Name differs from the provider's, or package auto would hold a slow failure on one
// port against the other.
func (p onPort445) Name() string { return p.Provider.Name() + twinSuffix }

func (p onPort445) Resolve(ctx context.Context, route rdma.Route, cfg rdma.Config) (rdma.Outgoing, error) {
	route.Remote.Port = Port
	ep, err := p.Provider.Resolve(ctx, route, cfg)
	if err == nil && isIWARP(ep.Caps()) {
		ep.Close()
		return nil, check.Unavailable("port %d is not for iWARP", Port)
	}
	return ep, err
}

func (p onPort445) Listen(ctx context.Context, addr rdma.Addr, opt rdma.ListenOptions) (rdma.Listener, error) {
	addr.Port, opt.PortHolder = Port, nil
	ln, err := p.Provider.Listen(ctx, addr, opt)
	if err != nil {
		return nil, check.Unavailable("on port %d: %s", Port, err.Error()) // unwrapped, lest it pass for the main port's
	}
	return ln, nil
}
