// Package relayview gives the gateways what only a relay needs of rpcrdma and smbdirect,
// so that those packages need not export it and keep it for ever.
//
// They import this package, which therefore cannot name their types: M is their *Message.
package relayview

import (
	"context"
	"io"

	"github.com/weft/weft/rdma"
)

// An RPC is a relay's view of an *rpcrdma.Conn.
type RPC[M any] interface {
	io.Closer

	// BeginMessage is ReadMessage, but may return a large call whose data is still on its
	// way. Only as much of it may be used as Await says.
	BeginMessage(ctx context.Context) (M, error)

	// Await waits until more than n bytes of m have arrived, or all, and returns how many have.
	// Only the end of the connection interrupts it. With a negative n it does not wait.
	Await(m M, n int) (int, error)

	// WriteAhead says that the first n bytes of m, a reply from NewMessage, are final. A server then
	// starts to place the data among them. The client takes no notice until m is written.
	WriteAhead(m M, n int)

	// MaxMessage returns the size of the longest call or reply that the connection carries.
	MaxMessage() int

	// PeerSeesPort reports whether the server is weft, which tells its program the port that a
	// client comes from. Linux's server takes every client's for a privileged one.
	PeerSeesPort() bool

	// Probe sends the peer something that its program does not see, so that a connection which
	// the peer has given up ends now. A server waits for the answer, if its client serves RDMA
	// Reads. Otherwise Probe may return as soon as it has sent.
	Probe(ctx context.Context) error
}

// An SMB is a relay's view of an *smbdirect.Conn.
type SMB[M any] interface {
	io.Closer

	// ReadStart is ReadMessage, but may return a long message while the rest is coming. Only its
	// first n bytes may be touched, which is all or at least 128 KiB. Until ReadMore has
	// returned all, do not release m or read another message.
	ReadStart(ctx context.Context) (m M, n int, err error)

	// ReadMore waits until more of the message from ReadStart has arrived, and returns how much.
	ReadMore(ctx context.Context, m M) (n int, err error)

	// WriteFrom is Write for a message that is still being filled, and sends each part as soon as
	// source has it. A message cannot be taken back, so if source fails, the connection ends.
	WriteFrom(ctx context.Context, message []byte, source Source) error

	// Binder returns nil unless the connection has memory windows, which grant access to a part of
	// a region far faster than Register does. Give them to Deregister afterwards.
	Binder() rdma.WindowBinder
}

// A Source tells how much of a message is ready to be sent.
type Source interface {
	// Await waits until at least the first n bytes are, and returns how many.
	Await(n int) (int, error)
}

// These turn a connection into its view. Each is set when its package is initialised.
var (
	OfRPC func(conn io.Closer) io.Closer
	OfSMB func(conn io.Closer) io.Closer
)

type agreeKey struct{}

// AgreeMaxMessage makes a dial of rpcrdma ask for the server's MaxMessage, and both then keep to the
// lower of the two. A server that does not say, such as Linux's, is taken to have the default.
func AgreeMaxMessage(ctx context.Context) context.Context {
	return context.WithValue(ctx, agreeKey{}, true)
}

// AgreesMaxMessage reports whether ctx came from AgreeMaxMessage.
func AgreesMaxMessage(ctx context.Context) bool { return ctx.Value(agreeKey{}) != nil }
