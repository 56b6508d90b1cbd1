// Package iwarp is the iWARP provider: RDMA over an ordinary TCP connection. It
// needs no device and no privilege, works on every operating system, and speaks
// the standard wire (RFC 5040, 5041, 5044 and 6581), as Linux's siw does.
//
// Programs seldom name it, because a dial on the network "rdma" falls back to it where
// neither shared memory nor a device reaches the peer. List a [Provider] yourself to
// ask for a CRC or to suit an unusual peer:
//
//	dialer := weft.Dialer{Providers: []rdma.Provider{iwarp.Provider{CRC: true}}}
//	conn, err := dialer.DialConn(ctx, "rdma", "host:7471")
//
// It runs on the kernel's TCP, so it is about as fast as TCP. The port of an address
// is a real TCP port. Nothing is encrypted. iWARP has no immediate data and does not
// retry, so a Send that finds no receive posted within a second ends the connection.
package iwarp

import (
	"errors"
	"math"
	"net"
	"time"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/iwarp/internal/wire"
)

// Provider implements [rdma.Provider]. The zero value works.
type Provider struct {
	// CRC asks for a CRC32C on every frame, on top of TCP's checksum. It is used
	// in both directions if either side asks, and costs each side a copy.
	CRC bool

	// MaxFPDU is the size of the largest frame to send to any peer, headers
	// included. It must be at least 128, and no more than 64772 is used. By default
	// a frame fits one TCP segment and 16 KiB, as cards need, unless the peer is weft.
	MaxFPDU int

	// Revision1 makes this side know only MPA revision 1, which does not carry
	// the numbers of Reads. It is rarely needed: dialing falls back to
	// revision 1 by itself, and listeners take both.
	Revision1 bool

	// AnswerPortMapper makes a listener also open UDP port 3935 at its address. A
	// host that runs iwpmd asks there before each dial, and waits 10 s if nobody
	// answers. While the port is open, iwpmd cannot start on this host.
	AnswerPortMapper bool

	portable bool // use the portable socket layer even on Linux

	// These, if set, replace the waits for a dialer's RTR and for a port mapper, for tests.
	rtrWait, mapperWait time.Duration
}

var _ rdma.Provider = Provider{}

const (
	name = "iwarp"

	minFPDU      = 128
	defaultQueue = 256
	maxQueue     = 1 << 16
	maxGather    = 32
	maxTransfer  = 1 << 30
	maxInline    = 1 << 20
	readDepth    = 128 // siw's limit too: SIW_MAX_IRD_QP in Linux 6.12
	privateData  = 251 // plus 4 enhanced bytes, the most that Linux 6.12's siw_send_mpareqrep can count
	stride       = 256 << 10
	window       = 4 << 20

	// dialTimeout bounds TCP's own handshake.
	dialTimeout = 15 * time.Second

	// probeSilence is the silence after which a dial that has a fallback tests the server.
	probeSilence = 3 * time.Second
	never        = time.Duration(math.MaxInt64)

	// receivePause is how long a Send may wait for a receive to be posted.
	receivePause = time.Second

	// linger bounds the wait for the peer to close after we have. Closing a
	// socket sooner can draw a reset that destroys what we sent last.
	linger = time.Second
)

// Name returns "iwarp".
func (Provider) Name() string { return name }

// check reports whether p is well formed and can use the addresses.
func (p Provider) check(addrs ...rdma.Addr) error {
	for _, addr := range addrs {
		if addr.Path != "" || addr.Native {
			return check.Unavailable("iwarp needs an IP address and port, not %v", addr)
		}
	}
	if p.MaxFPDU != 0 && p.MaxFPDU < minFPDU {
		return check.Invalid("MaxFPDU is %d, but must be at least %d", p.MaxFPDU, minFPDU)
	}
	return nil
}

func (p Provider) frameSize() int {
	return check.Size(p.MaxFPDU, wire.MaxSentFrame, wire.MaxSentFrame)
}

func grant(cfg rdma.Config) rdma.Caps {
	caps := rdma.Caps{
		Transport:      rdma.TransportIWARP,
		SendQueue:      check.Size(cfg.SendQueue, defaultQueue, maxQueue),
		ReceiveQueue:   check.Size(cfg.ReceiveQueue, defaultQueue, maxQueue),
		Gather:         maxGather,
		MaxTransfer:    maxTransfer,
		ReadDepth:      readDepth,
		PrivateData:    privateData,
		Inline:         maxInline,
		Stride:         stride,
		Window:         window,
		Invalidate:     true,
		SendInvalidate: true,
		SharedReceive:  check.SharedReceive(cfg.Group),
	}
	if cfg.Inline < 0 {
		caps.Inline = 0
	}
	return caps
}

// bare strips package net's account of the operation, which callers give themselves.
func bare(err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err
	}
	return withErrno(err)
}
