package weft

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"weak"

	"github.com/weft/weft/internal/addrs"
	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/rsocket/datagram"
	"github.com/weft/weft/internal/transport/socket"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

const (
	// datagramCost is what each datagram counts for against a buffer size.
	datagramCost = 2048

	defaultDatagramQueue    = 512
	defaultDatagramReceives = 128 // on each queue pair, in locked memory
	defaultDatagramSends    = 32
	maxDatagramSlots        = 4096 // in a queue pair's queue, when a buffer size is all that asks for more

	// maxQueuePairs bounds the addresses that a wildcard socket serves with one.
	maxQueuePairs = 8
)

var errNoDatagrams = check.Unsupported("it has no datagram queue pairs")

// ListenPacket opens a datagram socket at "host:port". The networks "rdma", "udp",
// "udp4" and "udp6" use queue pairs if they can, and "verbs" fails without one.
func ListenPacket(network, address string) (*PacketConn, error) {
	return (&ListenConfig{}).ListenPacket(context.Background(), network, address)
}

// DialPacket is like [ListenPacket], but the socket talks to address alone.
func DialPacket(network, address string) (*PacketConn, error) {
	return (&Dialer{}).DialPacket(context.Background(), network, address)
}

// ListenPacket is the function [ListenPacket] with options. Those that mean nothing
// for datagrams are refused. The context bounds only this call.
func (lc *ListenConfig) ListenPacket(ctx context.Context, network, address string) (*PacketConn, error) {
	o := packetOpener{network: network, providers: lc.Providers, options: lc.Options, tos: lc.TypeOfService, trace: traceFrom(ctx)}
	o.refuse("Backlog", lc.Backlog != 0)
	o.refuse("AcceptTCP", lc.AcceptTCP)
	o.refuse("Admit", lc.Admit != nil)
	o.refuse("Refused", lc.Refused != nil)
	o.refuse("KeepAlive", lc.KeepAlive > 0)
	c, err := o.open(func() (net.Conn, error) {
		host, _, _ := net.SplitHostPort(address) // package net reports the error
		if ip, _ := netip.ParseAddr(host); lc.IPv6Only && o.udp == "udp" && (host == "" || ip == netip.IPv6Unspecified()) {
			o.udp = "udp6"
		}
		udp, err := (&net.ListenConfig{Control: lc.Control}).ListenPacket(ctx, o.udp, address)
		if err != nil {
			return nil, err
		}
		return udp.(*net.UDPConn), nil
	})
	if err != nil {
		err = &net.OpError{Op: "listen", Net: network, Addr: addrs.Given{Net: network, Address: address}, Err: err}
	}
	return o.done(c, err)
}

// DialPacket is the function [DialPacket] with options. Those that mean nothing for
// datagrams are refused. LocalAddr may be a *net.UDPAddr. Nothing is sent.
func (d *Dialer) DialPacket(ctx context.Context, network, address string) (*PacketConn, error) {
	o := packetOpener{network: network, providers: d.Providers, options: d.Options, tos: d.TypeOfService, trace: traceFrom(ctx)}
	if o.trace.DialStart != nil {
		o.trace.DialStart(network, address)
	}
	o.refuse("KeepAlive", d.KeepAlive > 0)
	o.refuse("FallbackTCP", d.FallbackTCP)
	o.refuse("PathRecords", len(d.PathRecords) > 0)
	c, err := o.open(func() (net.Conn, error) {
		local, err := udpSource(d.LocalAddr)
		if err != nil {
			return nil, err
		}
		dialer := net.Dialer{Deadline: d.deadline(), LocalAddr: local, Resolver: d.Resolver}
		return dialer.DialContext(ctx, o.udp, address)
	})
	if err != nil {
		err = &net.OpError{Op: "dial", Net: network, Source: d.LocalAddr, Addr: addrs.Given{Net: network, Address: address}, Err: err}
	}
	return o.done(c, err)
}

func udpSource(addr net.Addr) (net.Addr, error) {
	if _, ok := addr.(*net.UDPAddr); ok || addr == nil {
		return addr, nil
	}
	source, err := addrs.Source(addr)
	if source.Native || source.Path != "" {
		err = check.Unsupported("the LocalAddr of a datagram socket must be an IP address")
	}
	return net.UDPAddrFromAddrPort(source.AddrPort()), err
}

// A packetOpener is what listening and dialing share.
type packetOpener struct {
	network   string
	providers []rdma.Provider
	options   Options
	tos       uint8
	trace     *Trace

	refused  []string
	udp      string // the network for package net
	required bool   // the network names a provider
}

func (o *packetOpener) refuse(field string, set bool) {
	if set {
		o.refused = append(o.refused, field)
	}
}

func (o *packetOpener) done(c *PacketConn, err error) (*PacketConn, error) {
	if err == nil && o.trace.Chose != nil {
		o.trace.Chose(c.choice)
	}
	if o.trace.PacketOpened != nil {
		o.trace.PacketOpened(c, err)
	}
	return c, err
}

func (o *packetOpener) validate() error {
	o.refuse("MapSlots", o.options.MapSlots > 0)
	o.refuse("MaxSegment", o.options.MaxSegment != 0)
	o.refuse("Linger", o.options.Linger != 0)
	if len(o.refused) > 0 {
		return check.Unsupported("a datagram socket does not take %s", strings.Join(o.refused, " or "))
	}
	engine := o.options.stream(0)
	if err := engine.Validate(); err != nil {
		return err
	}
	if len(o.providers) == 0 {
		o.providers = auto.Providers()
	}
	o.udp = "udp"
	switch o.network {
	case "rdma", "udp":
	case "udp4", "udp6":
		o.udp = o.network
	default:
		i := slices.IndexFunc(o.providers, func(p rdma.Provider) bool { return p.Name() == o.network })
		if i < 0 {
			return fmt.Errorf("%w; use one of rdma, udp, udp4, udp6, verbs", net.UnknownNetworkError(o.network))
		}
		o.providers, o.required = o.providers[i:i+1], true
	}
	return nil
}

func (o *packetOpener) open(bind func() (net.Conn, error)) (_ *PacketConn, err error) {
	if err := o.validate(); err != nil {
		return nil, err
	}
	bound, err := bind()
	if err != nil {
		return nil, datagram.Cause(err)
	}
	udp := bound.(*net.UDPConn)
	c := &PacketConn{network: o.network, local: udp.LocalAddr(), remote: udp.RemoteAddr(), trace: o.trace}
	opt := o.options
	config := datagram.Config{Queue: datagramSlots(opt.ReceiveQueue, opt.ReadBuffer, defaultDatagramQueue), Spin: opt.Spin}
	defer func() {
		if err != nil {
			udp.Close()
			for _, qp := range config.QueuePairs {
				qp.Endpoint.Close()
			}
		}
	}()

	raw, err := udp.SyscallConn()
	if err == nil {
		err = socket.Mark(raw, o.tos)
	}
	if opt.ReadBuffer > 0 {
		err = errors.Join(err, udp.SetReadBuffer(opt.ReadBuffer))
	}
	if opt.WriteBuffer > 0 {
		err = errors.Join(err, udp.SetWriteBuffer(opt.WriteBuffer))
	}
	if err != nil {
		return nil, err
	}
	config.QueuePairs, c.choice = o.choose(c.local.(*net.UDPAddr).AddrPort().Addr().Unmap())
	if err := o.honoured(config.QueuePairs, c.choice); err != nil {
		return nil, err
	}
	opened := make(chan struct{})
	defer close(opened)
	if o.trace.PacketFailure != nil {
		owner := weak.Make(c)
		config.OnFailure = func(err error) {
			<-opened
			if c := owner.Value(); c != nil {
				c.trace.PacketFailure(c, err)
			}
		}
	}
	if c.socket, err = datagram.New(udp, config); err != nil {
		return nil, err
	}
	c.cleanup = runtime.AddCleanup(c, closeDropped, io.Closer(c.socket))
	return c, nil
}

// datagramSlots returns the lower of two bounds, either of which may be unset.
func datagramSlots(count, bytes, fallback int) int {
	if count == 0 && bytes == 0 {
		return fallback
	}
	return min(cmp.Or(count, math.MaxInt), cmp.Or(bytes/datagramCost, math.MaxInt))
}

// choose opens the queue pairs of the first provider that has any for local.
func (o *packetOpener) choose(local netip.Addr) ([]datagram.QueuePair, auto.Choice) {
	opt := o.options
	cfg := rdma.Config{
		SendQueue:    min(datagramSlots(opt.SendQueue, opt.WriteBuffer, defaultDatagramSends), cmp.Or(opt.SendQueue, maxDatagramSlots)),
		ReceiveQueue: min(datagramSlots(opt.ReceiveQueue, opt.ReadBuffer, defaultDatagramReceives), cmp.Or(opt.ReceiveQueue, maxDatagramSlots)),
		Inline:       opt.Inline,

		DatagramTypeOfService: o.tos,
	}
	var skips []auto.Skip
	for _, p := range o.providers {
		why := errNoDatagrams
		if provider, ok := p.(rdma.DatagramProvider); ok {
			var pairs []datagram.QueuePair
			pairs, why = o.openPairs(provider, local, cfg)
			if len(pairs) > 0 {
				return pairs, auto.Choice{Provider: p.Name(), PassedOver: skips}
			}
		}
		skips = append(skips, auto.Skip{Provider: p.Name(), Err: why})
	}
	return nil, auto.Choice{Provider: onUDP, PassedOver: skips}
}

// openPairs also returns the first reason that an address got none.
func (o *packetOpener) openPairs(p rdma.DatagramProvider, local netip.Addr, cfg rdma.Config) (pairs []datagram.QueuePair, why error) {
	ips := []netip.Addr{local}
	if local.IsUnspecified() {
		ips, why = hostAddresses(o.udp != "udp6", local.Is6())
	}
	for _, ip := range ips {
		ep, err := p.OpenDatagram(ip, cfg)
		if err != nil {
			why = cmp.Or(why, err)
			continue
		}
		pairs = append(pairs, datagram.QueuePair{IP: ip, Endpoint: ep})
		if len(pairs) == maxQueuePairs {
			break
		}
	}
	return pairs, cmp.Or(why, check.Unavailable("this host has no address of that family"))
}

// hostAddresses leaves out the link-local ones, which every interface has and few
// programs use, and puts loopback last.
func hostAddresses(ipv4, ipv6 bool) ([]netip.Addr, error) {
	assigned, err := addrs.OfHost()
	var routable, loopback []netip.Addr
	for _, prefix := range assigned {
		switch ip := prefix.Addr().Unmap(); {
		case ip.Is4() && !ipv4, ip.Is6() && !ipv6:
		case ip.IsGlobalUnicast():
			routable = append(routable, ip)
		case ip.IsLoopback():
			loopback = append(loopback, ip)
		}
	}
	return append(routable, loopback...), err
}

// honoured reports what was asked for and is not there.
func (o *packetOpener) honoured(pairs []datagram.QueuePair, choice auto.Choice) error {
	opt := o.options
	if len(pairs) == 0 {
		switch {
		case o.required:
			return fmt.Errorf("%s: %w", o.network, choice.PassedOver[0].Err)
		case opt.SendQueue > 0:
			return check.Unsupported("SendQueue needs a queue pair, but the socket is on %v", choice)
		case opt.Inline > 0:
			return check.Unsupported("Inline needs a queue pair, but the socket is on %v", choice)
		}
	}
	for _, qp := range pairs {
		switch caps := qp.Endpoint.Caps(); {
		case opt.SendQueue > 0 && datagramSlots(opt.SendQueue, opt.WriteBuffer, 0) > caps.SendQueue:
			return check.Unsupported("SendQueue must be %d, but this path allows only %d", opt.SendQueue, caps.SendQueue)
		case opt.Inline > caps.Inline:
			return check.Unsupported("Inline must be %d, but this path allows only %d", opt.Inline, caps.Inline)
		}
	}
	return nil
}
