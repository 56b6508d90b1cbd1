package qemu_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"

	"github.com/weft/weft/qemu"
)

// Beside a QEMU that was started with "-incoming defer".
func ExampleReceiver() {
	ctx := context.Background()
	receiver := &qemu.Receiver{QMP: "/run/vm.qmp", Allow: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}}
	ln, err := receiver.Listen(ctx, "rdma", ":4444")
	if err != nil {
		log.Fatal(err)
	}
	result, err := receiver.Receive(ctx, ln)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("the guest arrived over", result.Provider)
}

// There is no QEMU at this path, so the example shows a failure.
func ExampleSender() {
	sender := &qemu.Sender{
		QMP: "testdata/vm.qmp", Channels: 4,
		Progress: func(p qemu.Progress) { fmt.Println(p.Remaining, "bytes left") },
	}
	result, err := sender.Send(context.Background(), "rdma", "localhost:4444")
	var failure *qemu.Error
	if errors.As(err, &failure) {
		fmt.Println("not migrated:", failure.State)
		return
	}
	fmt.Println("the guest was stopped for", result.Downtime)
	// Output: not migrated: the state of the source is unknown
}
