// Package addrs converts between the seam's addresses and package net's, lists
// this host's, and decides which peers are let in.
package addrs

import (
	"errors"
	"net"
	"net/netip"
	"slices"

	"github.com/weft/weft/rdma"
)

// Net returns a in the types that programs written for package net assert.
func Net(a rdma.Addr) net.Addr {
	switch {
	case a.Path != "":
		return &net.UnixAddr{Net: "shm", Name: a.Path}
	case a.Native:
		return a
	}
	return net.TCPAddrFromAddrPort(a.AddrPort())
}

// Source converts the source address of a dialer, which may be nil.
func Source(addr net.Addr) (rdma.Addr, error) {
	switch a := addr.(type) {
	case nil:
		return rdma.Addr{}, nil
	case rdma.Addr:
		return a, nil
	case *net.TCPAddr:
		return rdma.AddrFrom(a.AddrPort()), nil
	case *net.IPAddr:
		if a == nil {
			return rdma.Addr{}, nil
		}
		return Source(&net.TCPAddr{IP: a.IP, Zone: a.Zone})
	}
	return rdma.Addr{}, &net.AddrError{Err: "mismatched local address type", Addr: addr.String()}
}

// Given puts an address into an error as the caller wrote it.
type Given struct{ Net, Address string }

// Network implements net.Addr.
func (a Given) Network() string { return a.Net }
func (a Given) String() string  { return a.Address }

var errNotAllowed = errors.New("the address is not allowed; add its network with --allow")

// Admit returns nil if peer is on loopback, came through a socket path, or lies
// in one of the allowed networks.
func Admit(allowed []netip.Prefix, peer net.Addr) error {
	if _, ok := peer.(*net.UnixAddr); ok {
		return nil
	}
	addr, err := Source(peer)
	ip := addr.IP.WithZone("")
	if err == nil && (ip.IsLoopback() && !addr.Native ||
		slices.ContainsFunc(allowed, func(p netip.Prefix) bool { return p.Contains(ip) })) {
		return nil
	}
	return errNotAllowed
}
