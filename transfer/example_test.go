package transfer_test

import (
	"context"
	"fmt"
	"log"

	"github.com/weft/weft/transfer"
)

// An owner offers some memory, and a client writes to a part of it and says so.
// The two would normally be separate processes.
func Example() {
	ctx := context.Background()
	owner, err := transfer.Open(ctx, transfer.Config{Listen: []string{"127.0.0.1:0"}})
	if err != nil {
		log.Panic(err)
	}
	defer owner.Close()
	shared, err := owner.Alloc(1<<20, transfer.Writable)
	if err != nil {
		log.Panic(err)
	}
	token := shared.Token() // between processes, send its String and call ParseToken

	client, err := transfer.Open(ctx, transfer.Config{})
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()
	local, err := client.Register([]byte("hello"), transfer.Private)
	if err != nil {
		log.Panic(err)
	}
	err = client.Write(ctx, transfer.Batch{
		Local: local, Remote: token,
		Ranges: []transfer.Range{{Local: 0, Remote: 4096, Length: 5}},
		Notice: []byte("done"),
	})
	if err != nil {
		log.Panic(err)
	}

	notice, err := owner.Notice(ctx)
	if err != nil {
		log.Panic(err)
	}
	fmt.Printf("%s: %s\n", notice.Data, shared.Bytes()[4096:][:5])
	// Output: done: hello
}
