package weft

import (
	"cmp"
	"syscall"
	"time"

	"github.com/weft/weft/internal/rsocket"
)

// Options tunes a connection. The zero value suits most programs. A field that is
// set either takes effect or makes the connection fail: with [rdma.ErrInvalid] if it
// is out of range, and with errors.ErrUnsupported if the path cannot honour it.
type Options struct {
	// ReadBuffer bounds the bytes that may arrive ahead of Read, and WriteBuffer
	// those that Write takes beyond them. Each is from 8 KiB to 1 GiB, and defaults to
	// what keeps the provider busy. Memory is taken as traffic calls for it, and given
	// back when idle. As with TCP, the medium may cap them.
	//
	// On a device, Write buffers for a peer that is paused only if WriteBuffer is set,
	// because those bytes are lost if the process exits without Close.
	ReadBuffer, WriteBuffer int

	// Setting SendQueue, ReceiveQueue or Inline makes a connection use rsocket's queues
	// even where two wefts would do without them, and so behave as one on a device.
	//
	// SendQueue bounds outstanding work requests. It is at least 8, and by default
	// 128 or what a device offers.
	SendQueue int

	// ReceiveQueue is how many messages the peer may have in flight: by default
	// 232, or fewer on a device that is short of locked memory.
	ReceiveQueue int

	// Inline is the longest write that is handed to the provider directly. Longer
	// ones are first copied to registered memory. The default is 60 bytes or more
	// on a device, and every write elsewhere. Negative means none.
	Inline int

	// MapSlots is how many buffers the peer may offer with [Conn.Map] at once:
	// 16 by default, at most 32512, and none if negative. Counts over 128 are
	// rounded up to a multiple of 256. Over 1024, a connection behaves as one on
	// a device does; see docs/differences.md.
	MapSlots int

	// MaxSegment is the most that one message carries. The default is the size
	// at which the provider's two ends overlap their work best.
	MaxSegment int

	// Spin bounds how long a call polls before it sleeps. If it is negative, calls never poll.
	// The default is 80 µs, and up to 2 ms where polls are slow. Only a connection in
	// constant use spins, and it stops while spinning does not pay.
	Spin time.Duration

	// Linger, if positive, makes Close wait until the peer's host has all that was written.
	// After this long it resets the connection and returns an error. If negative, Close
	// resets the connection at once. [Conn.Close] describes the default.
	Linger time.Duration
}

func (o Options) stream(keepAlive time.Duration) rsocket.Options {
	return rsocket.Options{
		ReceiveBuffer: o.ReadBuffer, SendBuffer: o.WriteBuffer,
		SendQueue: o.SendQueue, ReceiveQueue: o.ReceiveQueue,
		Inline: o.Inline, MapSlots: o.MapSlots, MaxSegment: o.MaxSegment,
		Spin: o.Spin, Linger: o.Linger, KeepAlive: keepAlive,
	}
}

// Options returns the options in force, with the defaults filled in.
func (c *Conn) Options() Options {
	if c == nil {
		return Options{}
	}
	o := c.stream.Settings()
	noneIfZero := func(n int) int {
		if n == 0 {
			return -1
		}
		return n
	}
	return Options{
		ReadBuffer: o.ReceiveBuffer, WriteBuffer: o.SendBuffer,
		SendQueue: o.SendQueue, ReceiveQueue: o.ReceiveQueue,
		Inline: noneIfZero(o.Inline), MapSlots: noneIfZero(o.MapSlots), MaxSegment: o.MaxSegment,
		Spin: o.Spin, Linger: o.Linger,
	}
}

// MTU returns the payload of one packet on the path, or 0 if it has no packets.
func (c *Conn) MTU() int {
	if c == nil {
		return 0
	}
	return c.stream.Endpoint().Caps().MTU
}

func (c *Conn) change(change func(*rsocket.Options)) error {
	if c == nil {
		return syscall.EINVAL
	}
	return c.wrap("set", c.stream.Change(change))
}

func clampBuffer(bytes int) int { return min(max(bytes, rsocket.MinBuffer), rsocket.MaxBuffer) }

// SetReadBuffer changes Options.ReadBuffer, to the nearest size that is in range.
func (c *Conn) SetReadBuffer(bytes int) error {
	return c.change(func(o *rsocket.Options) { o.ReceiveBuffer = clampBuffer(bytes) })
}

// SetWriteBuffer changes Options.WriteBuffer, to the nearest size that is in range.
func (c *Conn) SetWriteBuffer(bytes int) error {
	return c.change(func(o *rsocket.Options) { o.SendBuffer = clampBuffer(bytes) })
}

// SetLinger changes Options.Linger. As for a net.TCPConn, 0 makes Close reset the connection,
// a negative value restores the default, and a positive one bounds the time for delivery.
func (c *Conn) SetLinger(seconds int) error {
	const year = 365 * 24 * 60 * 60
	linger := time.Duration(min(max(seconds, 0), year)) * time.Second
	if seconds == 0 {
		linger = -1
	}
	return c.change(func(o *rsocket.Options) { o.Linger = linger })
}

// SetKeepAlive turns keepalive on or off; see Dialer.KeepAlive.
func (c *Conn) SetKeepAlive(on bool) error {
	return c.change(func(o *rsocket.Options) {
		if on != (o.KeepAlive >= 0) {
			o.KeepAlive = -cmp.Or(o.KeepAlive, 1) // keeps the period for when it is turned on again
		}
		if on && o.KeepAlive < time.Millisecond {
			o.KeepAlive = 0
		}
	})
}

// SetKeepAlivePeriod turns keepalive on with this period, which means what
// Dialer.KeepAlive does.
func (c *Conn) SetKeepAlivePeriod(period time.Duration) error {
	return c.change(func(o *rsocket.Options) { o.KeepAlive = period })
}

// SetNoDelay with false lets small writes wait for each other, so that they share messages.
// The default is true, as in package net: every Write sends its own bytes before it returns.
//
// Between two wefts on iWARP, false turns on TCP's own Nagle algorithm, and shared memory
// has no need of it. On a device, a burst of small writes is gathered in this process, and
// leaves some microseconds after the writer pauses. Exiting without Close loses those bytes.
func (c *Conn) SetNoDelay(noDelay bool) error {
	return c.change(func(o *rsocket.Options) { o.Delay = !noDelay })
}
