package main

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/weft/weft"

	"github.com/weft/weft/internal/addrs"
)

// firstPort is below the ports that the kernel hands out, so that no other socket
// takes a listener's while it is dead.
const firstPort = 17471

// A path is a way between two peers.
type path struct {
	provider  string
	link      bool       // the peers are in different namespaces
	device    netip.Addr // if valid, both are in this process's namespace, at this address
	datagrams bool
}

// findPaths returns the paths of the providers, or with none given, all that there are.
func findPaths(providers []string) (paths []path, _ error) {
	shm, iwarp := path{provider: "shm"}, path{provider: "iwarp", link: true, datagrams: true}
	if len(providers) == 0 {
		return append([]path{shm, iwarp}, devicePaths()...), nil
	}
	for _, name := range providers {
		switch name {
		case "shm":
			paths = append(paths, shm)
		case "iwarp":
			paths = append(paths, iwarp)
		case "verbs":
			devices := devicePaths()
			if len(devices) == 0 {
				return nil, errors.New("no RDMA device has an IPv4 address")
			}
			paths = slices.Concat(paths, devices)
		default:
			return nil, fmt.Errorf("no provider %q: there are shm, iwarp and verbs", name)
		}
	}
	return paths, nil
}

// devicePaths returns a path for each IPv4 address of this machine that a device serves.
func devicePaths() (paths []path) {
	assigned, _ := addrs.OfHost() // with none, there is no path
	for _, prefix := range assigned {
		if !prefix.Addr().Is4() || prefix.Addr().IsLoopback() {
			continue
		}
		address := netip.AddrPortFrom(prefix.Addr(), 0).String()
		ln, err := weft.Listen("verbs", address)
		if err != nil {
			continue
		}
		ln.Close()
		packets, err := weft.ListenPacket("verbs", address)
		if err == nil {
			packets.Close()
		}
		paths = append(paths, path{provider: "verbs", device: prefix.Addr(), datagrams: err == nil})
	}
	return paths
}
