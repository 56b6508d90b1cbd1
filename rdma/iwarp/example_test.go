package iwarp_test

import (
	"context"
	"fmt"
	"log"

	"github.com/weft/weft"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/iwarp"
)

// One side asks for a CRC on every frame, and both directions get it.
func Example() {
	ln, err := weft.Listen("rdma", "127.0.0.1:0")
	if err != nil {
		log.Panic(err)
	}
	defer ln.Close()

	dialer := weft.Dialer{Providers: []rdma.Provider{iwarp.Provider{CRC: true}}}
	conn, err := dialer.DialConn(context.Background(), "rdma", ln.Addr().String())
	if err != nil {
		log.Panic(err)
	}
	defer conn.Close()
	fmt.Println(conn.Provider())
	// Output: iwarp
}
