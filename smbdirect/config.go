package smbdirect

import (
	"cmp"
	"fmt"
	"syscall"
	"time"

	"github.com/weft/weft/internal/link"
)

const (
	defaultCredits      = 128
	minCredits          = 2 // with one, each grant would call for another
	maxCredits          = 4096
	defaultFragmentSize = 8 << 10
	maxFragmentSize     = 1 << 20
	defaultMaxTransfer  = 8 << 20
	maxMaxTransfer      = 1 << 30
	defaultMaxMessage   = defaultMaxTransfer + 8<<10
	maxMaxMessage       = 1<<24 - 1 // what SMB's TCP framing can say
	defaultKeepAlive    = 120 * time.Second

	// negotiateTimeout is how long a listener waits for a new peer to speak.
	negotiateTimeout = 5 * time.Second
	linger           = 5 * time.Second
	sendBuffers      = 32
)

// Config tunes a connection. The zero value works.
type Config struct {
	// Credits is how many fragments the peer may have on their way: from 2 to 4096,
	// and 128 by default. A device's queues may lower it.
	Credits int

	// FragmentSize is the longest Send in either direction, if the peer agrees:
	// from 128 bytes to 1 MiB, and 8 KiB by default.
	FragmentSize int

	// MaxMessage bounds the messages received: at least 128 KiB and below 16 MiB.
	// The default is 8 MiB and 8 KiB, which holds Samba's largest.
	MaxMessage int

	// MaxTransfer bounds one RDMA Read or Write: 8 MiB by default.
	MaxTransfer int

	// KeepAlive is how long the peer may be silent before it is asked for a sign
	// of life: 120 seconds by default.
	KeepAlive time.Duration

	// Timeout is how long the peer may take to negotiate, to give that sign, to
	// grant credit that a message waits for, or to get on with a transfer: 30 seconds
	// by default. The connection ends within twice that. A listener waits at most
	// 5 seconds for negotiation.
	Timeout time.Duration
}

// Validate reports a field that is out of range, as dialling and listening would.
func (c Config) Validate() error {
	_, err := c.resolve()
	return err
}

func (c Config) resolve() (Config, error) {
	for _, f := range []struct {
		name                string
		value               *int
		fallback, low, high int
	}{
		{"Credits", &c.Credits, defaultCredits, minCredits, maxCredits},
		{"FragmentSize", &c.FragmentSize, defaultFragmentSize, minReceiveSize, maxFragmentSize},
		{"MaxMessage", &c.MaxMessage, defaultMaxMessage, minFragmentedSize, maxMaxMessage},
		{"MaxTransfer", &c.MaxTransfer, defaultMaxTransfer, 1, maxMaxTransfer},
	} {
		if *f.value = cmp.Or(*f.value, f.fallback); *f.value < f.low || *f.value > f.high {
			return c, fmt.Errorf("%s is %d, but must be from %d to %d: %w", f.name, *f.value, f.low, f.high, syscall.EINVAL)
		}
	}
	if c.KeepAlive < 0 || c.Timeout < 0 {
		return c, fmt.Errorf("a negative KeepAlive or Timeout: %w", syscall.EINVAL)
	}
	c.KeepAlive, c.Timeout = cmp.Or(c.KeepAlive, defaultKeepAlive), cmp.Or(c.Timeout, link.DefaultStall)
	return c, nil
}

// link asks for one receive beyond Credits, so that the last send credit always has
// a grant to carry.
func (c Config) link() link.Config {
	return link.Config{
		Receives: c.Credits + 1, ReceiveSize: c.FragmentSize,
		Sends: sendBuffers, SendSize: c.FragmentSize, Stall: c.Timeout,
	}
}

// Limits is what the two sides of a connection agreed.
type Limits struct {
	// SendMessage and ReceiveMessage bound whole messages. The first is the peer's
	// choice, and about 170 KiB with Linux.
	SendMessage, ReceiveMessage int

	// SendFragment and ReceiveFragment bound each Send, header included.
	SendFragment, ReceiveFragment int

	// Transfer bounds one RDMA Read or Write.
	Transfer int

	// Invalidate reports that Register can grant rdma.AccessRemoteInvalidate.
	Invalidate bool
}
