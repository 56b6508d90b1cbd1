// Package qemu live-migrates the guest of an unmodified QEMU over weft.
//
// A [Receiver] runs beside a QEMU that was started with "-incoming defer", and a
// [Sender] beside the QEMU that has the guest. Each drives its QEMU through a QMP
// socket of its own, and relays the migration between Unix sockets and weft
// connections. They must run as QEMU's user and see the same temporary directory.
//
// # One guest, in one place
//
// The destination never starts by itself. The Receiver starts it when the Sender
// commits, which the Sender does only once the source has stopped and the
// destination holds the guest's state. A failure before that leaves the source
// running. After it, the source is started again only on the Receiver's word that
// the destination never ran. An [Error] tells where the guest is.
//
// QEMU exits when an incoming precopy breaks off, so a second try needs a new
// destination. A broken postcopy leaves both QEMUs waiting, and sending again
// resumes it.
package qemu

import "time"

const (
	// Port is the usual port of a Receiver.
	Port = 4444

	// MaxChannels bounds Sender.Channels.
	MaxChannels = 16

	// DefaultTimeout is the default for Sender.Timeout and Receiver.Timeout.
	DefaultTimeout = 10 * time.Second
)
