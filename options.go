package weft

import (
	"time"

	"github.com/weft/weft/internal/rsocket"
)

// Options tunes a connection. The zero value suits most programs. A field that is
// set either takes effect or makes the connection fail: with [rdma.ErrInvalid] if it
// is out of range, and with errors.ErrUnsupported if the path cannot honour it.
type Options struct {
	// ReadBuffer bounds the bytes that may arrive ahead of Read, and
	// WriteBuffer those that are written and not yet on their way. Each is from
	// 8 KiB to 1 GiB, and defaults to what keeps the provider busy: on a long
	// path, up to 32 MiB. Memory is taken as traffic calls for it, and given back when idle.
	ReadBuffer, WriteBuffer int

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
	// rounded up to a multiple of 256.
	MapSlots int

	// MaxSegment is the most that one message carries. The default is the size
	// at which the provider's two ends overlap their work best.
	MaxSegment int

	// Spin bounds how long a call polls before it sleeps: 80 µs by default, or
	// longer where polls are slow, and never if negative. A connection stops
	// spinning while it does not pay.
	Spin time.Duration

	// Linger bounds how long Close waits for written bytes to leave: 5 seconds
	// by default. If negative, Close resets the connection at once.
	Linger time.Duration
}

func (o Options) engine(keepAlive time.Duration) rsocket.Options {
	return rsocket.Options{
		ReceiveBuffer: o.ReadBuffer, SendBuffer: o.WriteBuffer,
		SendQueue: o.SendQueue, ReceiveQueue: o.ReceiveQueue,
		Inline: o.Inline, MapSlots: o.MapSlots, MaxSegment: o.MaxSegment,
		Spin: o.Spin, Linger: o.Linger, KeepAlive: keepAlive,
	}
}

// Options returns the options in force, with the defaults filled in.
func (c *Conn) Options() Options {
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
func (c *Conn) MTU() int { return c.stream.Endpoint().Caps().MTU }

// SetReadBuffer changes Options.ReadBuffer. Buffers that the peer already has are
// filled first.
func (c *Conn) SetReadBuffer(bytes int) error { return c.wrap("set", c.stream.SetReceiveBuffer(bytes)) }

// SetWriteBuffer changes Options.WriteBuffer.
func (c *Conn) SetWriteBuffer(bytes int) error { return c.wrap("set", c.stream.SetSendBuffer(bytes)) }

// SetLinger changes Options.Linger, with the meaning it has for a net.TCPConn: 0
// makes Close reset the connection, and a negative value restores the default.
func (c *Conn) SetLinger(seconds int) error {
	const year = 365 * 24 * 60 * 60
	linger := time.Duration(min(max(seconds, 0), year)) * time.Second
	if seconds == 0 {
		linger = -1
	}
	return c.wrap("set", c.stream.SetLinger(linger))
}

// SetKeepAlive turns keepalive on or off; see Dialer.KeepAlive.
func (c *Conn) SetKeepAlive(on bool) error {
	period := c.stream.Settings().KeepAlive
	if on != (period > 0) {
		period = -period // keeps the period for when it is turned on again
	}
	if on && period < time.Millisecond {
		period = 0
	}
	return c.wrap("set", c.stream.SetKeepAlive(period))
}

// SetKeepAlivePeriod turns keepalive on with this period, which means what
// Dialer.KeepAlive does.
func (c *Conn) SetKeepAlivePeriod(period time.Duration) error {
	return c.wrap("set", c.stream.SetKeepAlive(period))
}

// SetNoDelay with true makes every Write post its own bytes before it returns.
//
// By default, and with false, no write waits for a timer or an acknowledgement
// either. But where small writes come much faster than a device or a socket takes
// them, those after the eighth share messages: they leave some microseconds after
// the writer pauses, given a free processor, or with the next call that waits.
// Shared memory never needs that.
func (c *Conn) SetNoDelay(noDelay bool) error { return c.wrap("set", c.stream.SetMerging(!noDelay)) }
