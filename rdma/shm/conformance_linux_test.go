package shm_test

import (
	"net/netip"
	"path/filepath"
	"testing"

	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/rdmatest"
	"github.com/weft/weft/rdma/shm"
)

func TestConformance(t *testing.T) {
	t.Run("port", func(t *testing.T) {
		rdmatest.TestProvider(t, shm.Provider{}, rdma.Addr{IP: netip.MustParseAddr("127.0.0.1")})
	})
	t.Run("path", func(t *testing.T) {
		rdmatest.TestProvider(t, shm.Provider{}, rdma.Addr{Path: filepath.Join(t.TempDir(), "s")})
	})
}
