package verbs_test

import (
	"errors"
	"fmt"

	"github.com/weft/weft"
	"github.com/weft/weft/rdma"
)

// The network "verbs" insists on a device, where "rdma" would move on to the next
// provider. No device serves a loopback address: use that of its interface.
func Example() {
	_, err := weft.Dial("verbs", "127.0.0.1:7471")
	fmt.Println(errors.Is(err, rdma.ErrUnavailable)) // and err says what to do
	// Output: true
}
