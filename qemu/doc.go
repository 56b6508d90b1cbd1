// Package qemu live-migrates the guest of an unmodified QEMU over weft.
//
// A [Receiver] runs beside a QEMU that was started with "-incoming defer":
//
//	receiver := &qemu.Receiver{QMP: "/run/vm.qmp", Allow: sources}
//	ln, err := receiver.Listen(ctx, "rdma", ":4444")
//	result, err := receiver.Receive(ctx, ln)
//
// and a [Sender] beside the QEMU that has the guest:
//
//	sender := &qemu.Sender{QMP: "/run/vm.qmp", Channels: 4}
//	result, err := sender.Send(ctx, "rdma", "destination:4444")
//
// Each drives its QEMU through a QMP socket of its own, and relays the migration
// between Unix sockets and weft connections. They must run as QEMU's user and see
// the same temporary directory. The Sender chooses how to migrate, and the Receiver
// follows. Disks are not copied, and nothing is encrypted unless both set TLS.
//
// # One guest, in one place
//
// The destination never starts by itself. The Receiver starts it when the Sender
// commits, which the Sender does only once the source has stopped and the
// destination holds the guest's state. A failure before that leaves the source
// running. After it, the source is started again only on the Receiver's word that
// the destination never ran. After a move the source's QEMU stays, with the guest
// stopped, and is the caller's to end.
//
// # Failures
//
// Send fails with an [*Error], whose [State] says where the guest is and so what to
// do next. The destination of a precopy that breaks off ends, so a second try needs a
// new one. A break during the hand-over, or in postcopy after it, leaves both QEMUs
// waiting. Sending again finishes the move, and [Sender.Reconnect] does that by itself.
//
// As in package weft, the cause matches rdma.ErrInvalid for an option that is out of
// range, os.ErrDeadlineExceeded for a stall, and rdma.ErrProtocol for a peer that
// breaks the rules. A failed dial is a *net.OpError.
package qemu

// Port is the usual port of a Receiver.
const Port = 4444
