//go:build linux && (amd64 || arm64) && !noverbs

package verbs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/bits"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/ibv"
	"github.com/weft/weft/internal/lobby"
	"github.com/weft/weft/rdma"
)

const (
	resolveTimeout = 2 * time.Second

	// Bytes of private data. An InfiniBand reply has room for more than a
	// rejection, but one limit serves both.
	privateRequest = 56
	privateNative  = 92 // there is no IP header to carry
	privateAnswer  = 148
	privateIWARP   = 251 // the library's 255, less MPA's read depths

	// rejectNoListener is InfiniBand's "invalid service ID".
	rejectNoListener = 8

	// rnrPause encodes 0.64 ms. The connection manager's choice is 655 ms.
	rnrPause = 12

	// Exponents of the wait for an acknowledgement: 67 ms, and RoCE's usual 537 ms.
	minAckTimeout, usualAckTimeout = 14, 17
)

type outgoing struct{ *endpoint }

func resolve(ctx context.Context, route rdma.Route, cfg rdma.Config) (rdma.Outgoing, error) {
	if err := checkRoute(route); err != nil {
		return nil, err
	}
	if err := thisHost.usable(); err != nil {
		return nil, err
	}
	e := newEndpoint()
	var err error
	if e.handle, err = newHandle(e); err != nil {
		return nil, err
	}
	if err := e.resolve(ctx, route, cfg); err != nil {
		_ = e.Close()
		return nil, err
	}
	return outgoing{e}, nil
}

func checkAddr(a rdma.Addr) error {
	switch {
	case a.Path != "":
		return check.Unavailable("RDMA devices do not serve the socket path %q; use the shm provider", a.Path)
	case a.IP.IsLoopback() && !a.Native:
		return check.Unavailable("no RDMA device serves the loopback address %v; use the address of a device's interface", a.IP)
	}
	return nil
}

func checkRoute(route rdma.Route) error {
	remote, local := route.Remote, route.Local
	if err := errors.Join(checkAddr(remote), checkAddr(local)); err != nil {
		return err
	}
	switch {
	case !remote.IP.IsValid() || remote.IP.IsUnspecified():
		return check.Unavailable("no RDMA device serves the wildcard address; dial the address of a device's interface")
	case local.IP.IsValid() && (local.IP.Is4() != remote.IP.Is4() || local.Native != remote.Native):
		return check.Invalid("%v and %v are of different families", local, remote)
	case len(route.PathRecords)%ibv.PathDataSize != 0:
		return check.Invalid("%d bytes of path records, which have %d each", len(route.PathRecords), ibv.PathDataSize)
	}
	return nil
}

func (e *endpoint) resolve(ctx context.Context, route rdma.Route, cfg rdma.Config) error {
	err := e.with(func(id *ibv.ID) error { return resolveAddr(id, route) })
	if err == nil {
		err = e.step(ctx, ibv.EventAddrResolved, route.Remote)
	}
	if err != nil {
		return err
	}

	err = e.with(func(id *ibv.ID) error {
		if err := e.locate(id); err != nil {
			return err
		}
		if len(route.PathRecords) == 0 {
			return thisHost.explainNoRoute(route.Remote, id.ResolveRoute(resolveTimeout))
		}
		if e.device.iwarp {
			return check.Unsupported("%s is an iWARP device, which takes no path records", e.device.name)
		}
		if err := id.SetPath(route.PathRecords); err != nil {
			return check.Invalid("%s refused the path records: %v", e.device.name, err)
		}
		return nil
	})
	if err == nil {
		err = e.step(ctx, ibv.EventRouteResolved, route.Remote)
	}
	if err != nil {
		return err
	}

	return e.with(func(id *ibv.ID) error {
		privateData := privateRequest
		if e.device.iwarp {
			privateData = privateIWARP
		} else if route.Remote.Native {
			privateData = privateNative
		}
		limitRetries(id, cfg.PeerTimeout)
		return e.build(id, cfg, privateData)
	})
}

func resolveAddr(id *ibv.ID, route rdma.Route) error {
	remote, err := ibv.NewSockaddr(route.Remote)
	if err != nil {
		return err
	}
	if route.TypeOfService != 0 {
		if err := id.SetTypeOfService(route.TypeOfService); err != nil {
			return os.NewSyscallError("rdma_set_option", err)
		}
	}
	if source := route.Local; source.IP.IsValid() || source.Port != 0 {
		if !source.IP.IsValid() {
			source.IP, source.Native = netip.IPv6Unspecified(), route.Remote.Native
			if route.Remote.IP.Is4() {
				source.IP = netip.IPv4Unspecified()
			}
		}
		if err := bind(id, source); err != nil {
			return err
		}
	}
	return thisHost.explainNoRoute(route.Remote, id.ResolveAddr(nil, remote, resolveTimeout))
}

func bind(id *ibv.ID, addr rdma.Addr) error {
	local, err := ibv.NewSockaddr(addr)
	if err != nil {
		return err
	}
	return thisHost.explainNoBind(addr, id.Bind(local))
}

// limitRetries shortens the eight tries of a packet to fit timeout.
func limitRetries(id *ibv.ID, timeout time.Duration) {
	const unit = 8 * 4096 * time.Nanosecond
	if exponent := bits.Len64(uint64(timeout/unit)) - 1; timeout > 0 && exponent < usualAckTimeout {
		_ = id.SetAckTimeout(uint8(max(exponent, minAckTimeout))) // old kernels lack the option
	}
}

// step waits for the outcome of resolving.
func (e *endpoint) step(ctx context.Context, want int32, remote rdma.Addr) error {
	ev, err := e.next(ctx)
	if err == nil && ev.Type != want {
		return thisHost.explainNoRoute(remote, statusError(ev))
	}
	return err
}

// next waits for the connection manager's next event.
func (e *endpoint) next(ctx context.Context) (ibv.Event, error) {
	if err := ctx.Err(); err != nil {
		return ibv.Event{}, err
	}
	select {
	case ev := <-e.events:
		return ev, nil
	case <-e.ending.done:
		if len(e.events) > 0 {
			return <-e.events, nil
		}
		return ibv.Event{}, e.refusal()
	case <-ctx.Done():
		return ibv.Event{}, ctx.Err()
	case <-time.After(lobby.Timeout):
		return ibv.Event{Type: ibv.EventUnreachable, Status: -int32(syscall.ETIMEDOUT)}, nil
	}
}

func statusError(ev ibv.Event) error {
	if ev.Status < -1 { // librdmacm gives -1 for a failure of its own
		return syscall.Errno(-ev.Status)
	}
	return fmt.Errorf("connection manager event %d with status %d", ev.Type, ev.Status)
}

func (o outgoing) Connect(ctx context.Context, p rdma.Params) (rdma.Params, error) {
	offer, err := o.offer(p)
	if err != nil {
		return rdma.Params{}, err
	}
	ev, err := o.handshake(ctx, func(id *ibv.ID) error { return id.Connect(offer) })
	if err != nil {
		return rdma.Params{}, err
	}
	if o.device.siw { // its reply, unlike its request, is not turned as InfiniBand's is
		ev.ResponderResources, ev.InitiatorDepth = ev.InitiatorDepth, ev.ResponderResources
	}
	answer := peerParams(ev.Params)
	o.start(offer.InitiatorDepth > 0 && answer.ReadsIn > 0)
	return answer, nil
}

// offer checks and converts what this side will send.
func (e *endpoint) offer(p rdma.Params) (ibv.Params, error) {
	depth := func(wish int) uint8 { return uint8(min(max(wish, 0), e.caps.ReadDepth)) }
	return ibv.Params{
		PrivateData:        bytes.Clone(p.PrivateData),
		ResponderResources: depth(p.ReadsIn),
		InitiatorDepth:     depth(p.ReadsOut),
	}, check.PrivateData(p.PrivateData, e.caps.PrivateData)
}

func peerParams(p ibv.Params) rdma.Params {
	return rdma.Params{PrivateData: p.PrivateData, ReadsIn: int(p.InitiatorDepth), ReadsOut: int(p.ResponderResources)}
}

// handshake calls begin, which may block, and waits until the connection is up.
func (e *endpoint) handshake(ctx context.Context, begin func(*ibv.ID) error) (ibv.Event, error) {
	if err := ctx.Err(); err != nil {
		return ibv.Event{}, err
	}
	if e.begun.Swap(true) {
		return ibv.Event{}, check.Invalid("the endpoint has been connected before")
	}
	e.setInFlight(e.device.iwarp)
	go func() {
		var errno syscall.Errno
		err := e.with(func(id *ibv.ID) error {
			e.unheard = false
			errno, _ = errors.AsType[syscall.Errno](begin(id))
			return nil
		})
		if err != nil {
			e.setInFlight(false)
		} else if errno != 0 {
			e.event(ibv.Event{Type: ibv.EventConnectError, Status: -int32(errno)})
		}
	}()

	ev, err := e.next(ctx)
	if err == nil && ev.Type != ibv.EventEstablished && ev.Type != ibv.EventDisconnected {
		err = e.rejection(ev)
	}
	if err != nil {
		e.note(check.Lost(err))
		go e.stop()
	}
	return ev, err
}

func (e *endpoint) rejection(ev ibv.Event) error {
	switch {
	case ev.Type != ibv.EventRejected:
		return fmt.Errorf("connecting through %s: %w", e.device.name, statusError(ev))
	case !e.device.iwarp && ev.Status == rejectNoListener,
		ev.Status == -int32(syscall.ECONNREFUSED) && len(ev.PrivateData) == 0:
		return syscall.ECONNREFUSED
	case e.device.iwarp: // it has no reasons
		return &rdma.RejectError{Reason: rdma.RejectConsumer, PrivateData: ev.PrivateData}
	}
	return &rdma.RejectError{Reason: rdma.RejectReason(ev.Status), PrivateData: ev.PrivateData}
}

// start opens the send queue.
func (e *endpoint) start(mayRead bool) {
	if !e.device.iwarp {
		// Without it a late receive is only slower.
		_ = e.with(func(*ibv.ID) error { return e.qp.SetRNRTimer(rnrPause) })
	}
	e.send.Lock()
	defer e.send.Unlock()
	e.send.connected, e.send.mayRead = true, mayRead
}
