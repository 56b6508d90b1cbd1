package shm_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/weft/weft"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/shm"
)

// A server that shares memory with user 1001 as well as its own, at a path that a
// container could mount.
func Example() {
	dir, err := os.MkdirTemp("", "weft")
	if err != nil {
		log.Panic(err)
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "app.sock")

	config := weft.ListenConfig{Providers: []rdma.Provider{shm.Provider{Users: []int{1001}}}}
	ln, err := config.Listen(context.Background(), "rdma", path)
	if err != nil {
		log.Panic(err)
	}
	defer ln.Close()

	conn, err := weft.Dial("rdma", path)
	if err != nil {
		log.Panic(err)
	}
	defer conn.Close()
	fmt.Println(conn.Provider())
	// Output: shm
}
