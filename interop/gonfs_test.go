package interop

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/go-git/go-billy/v5/osfs"
	gonfs "github.com/willscott/go-nfs"
	client "github.com/willscott/go-nfs-client/nfs"
	"github.com/willscott/go-nfs-client/nfs/rpc"
	"github.com/willscott/go-nfs/helpers"

	"github.com/weft/weft/nfs"
	"github.com/weft/weft/rpcrdma"
)

// go-nfs serves an rpcrdma.Listener as it would a TCP one. Its client dials TCP by
// itself, so its bytes are copied, untouched, to what rpcrdma's dialer returns.
func TestGoNFS(t *testing.T) {
	for _, network := range []string{"shm", "iwarp"} {
		if network == "shm" && runtime.GOOS != "linux" {
			continue
		}
		t.Run(network, func(t *testing.T) {
			check := func(err error) {
				t.Helper()
				if err != nil {
					t.Fatal(err)
				}
			}
			dir, config := t.TempDir(), rpcrdma.Options{Binding: nfs.Binding{}}
			ln, err := (&rpcrdma.ListenConfig{Options: config}).Listen(t.Context(), network, "127.0.0.1:0")
			check(err)
			defer ln.Close()
			go gonfs.Serve(ln, helpers.NewCachingHandler(helpers.NewNullAuthHandler(osfs.New(dir)), 4096)) //nolint:errcheck // ends at Close

			conn, err := (&rpcrdma.Dialer{Options: config}).DialConn(t.Context(), network, ln.Addr().String())
			check(err)
			mount := client.Mount{Client: nfsClientOver(t, conn.Stream())}
			target, err := mount.Mount("/", rpc.AuthNull)
			check(err)

			for _, size := range []int{1, 4001, 70_001, 1 << 20} {
				name, data := fmt.Sprint("file", size), make([]byte, size)
				_, _ = rand.NewChaCha8([32]byte{}).Read(data) // never fails
				f, err := target.OpenFile(name, 0o644)
				check(err)
				_, err = f.Write(data)
				check(errors.Join(err, f.Close()))
				f, err = target.Open(name)
				check(err)
				got := make([]byte, size)
				_, err = io.ReadFull(f, got)
				check(err)
				if stored, _ := os.ReadFile(filepath.Join(dir, name)); !bytes.Equal(stored, data) || !bytes.Equal(got, data) {
					t.Fatalf("%d bytes were stored or read wrongly", size)
				}
			}
			for i := range 100 {
				check(os.WriteFile(filepath.Join(dir, fmt.Sprint(strings.Repeat("n", 100), i)), nil, 0o600))
			}
			if entries, err := target.ReadDirPlus("/"); err != nil || len(entries) != 104 {
				t.Fatalf("the directory has %d entries: %v", len(entries), err)
			}
			if s := conn.Stats(); s.ChunkBytesReceived < 1<<20 || s.ChunkBytesSent < 1<<20 || s.Errors > 0 {
				t.Errorf("the counters are %+v", s)
			}
		})
	}
}

func nfsClientOver(t *testing.T, stream net.Conn) *rpc.Client {
	t.Cleanup(func() { stream.Close() })
	bridge, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer bridge.Close()
	c, err := rpc.DialTCP("tcp", bridge.Addr().String(), false)
	for errors.Is(err, syscall.EADDRINUSE) { // it draws its source port at random
		c, err = rpc.DialTCP("tcp", bridge.Addr().String(), false)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	tcp, err := bridge.Accept()
	if err != nil {
		t.Fatal(err)
	}
	go func() { _, _ = io.Copy(stream, tcp); tcp.Close() }()
	go func() { _, _ = io.Copy(tcp, stream); tcp.Close() }()
	return c
}
