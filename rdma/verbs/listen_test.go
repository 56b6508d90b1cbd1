//go:build linux && (amd64 || arm64) && !noverbs

package verbs

import (
	"net/netip"
	"testing"

	"github.com/weft/weft/rdma"
)

func TestAClaimToBeLoopbackIsNotBelieved(t *testing.T) {
	for source, want := range map[string]bool{"127.0.0.2": true, "::1": true, "::ffff:127.0.0.1": true, "192.0.2.1": false} {
		addr := rdma.Addr{IP: netip.MustParseAddr(source)}
		if got := claimsLoopback(addr, false); got != want || claimsLoopback(addr, true) {
			t.Errorf("%s: got %v", source, got)
		}
	}
}
