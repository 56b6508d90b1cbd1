package mrpool

import (
	"errors"
	"syscall"

	"github.com/weft/weft/internal/wait/chans"
	"github.com/weft/weft/rdma"
)

// A Registrar is an endpoint or a domain.
type Registrar interface {
	Register(buf []byte, access rdma.Access) (rdma.Region, error)
	Deregister(r rdma.Region) error
}

// A User is a connection that borrows from pools.
type User struct {
	Endpoint Registrar
	Memory   Registrar         // where its buffers are registered: its domain, or else Endpoint
	Binder   rdma.WindowBinder // nil if it has no memory windows
	Hints    rdma.Access       // those that its provider knows
	Done     <-chan struct{}   // ends its waits
	Alone    bool              // the pools are its own, so it may take all
}

func (u *User) gone() bool { return chans.Closed(u.Done) }

// A Buffer contains only what its user has put there, or zeros.
type Buffer struct {
	Data   []byte
	memory []byte // Data and what follows it
	pool   *Pool
	user   *User
	used   int         // the bytes beyond this are zeros
	region rdma.Region // Data is nil unless registered
}

// Slice returns a part of Data for use in work. The buffer must be registered.
func (b *Buffer) Slice(part []byte) rdma.Buffer {
	return rdma.Buffer{Data: part, Key: b.region.LocalKey}
}

func (b *Buffer) register(access rdma.Access) (err error) {
	b.region, err = b.user.Memory.Register(b.memory, access)
	return err
}

func (b *Buffer) deregister() {
	if b.region.Data != nil {
		_ = b.user.Memory.Deregister(b.region) // fails only if Close has done it
		b.region = rdma.Region{}
	}
}

// Expose grants the user's peer access to a part of Data, until the result is given to the
// endpoint's Deregister. With memory windows it registers only the first time.
func (b *Buffer) Expose(part []byte, access rdma.Access) (rdma.Region, error) {
	r, err := b.expose(part, access)
	if errors.Is(err, syscall.ENOMEM) && b.pool.freeIdleOfBoth() {
		return b.expose(part, access)
	}
	return r, err
}

func (b *Buffer) expose(part []byte, access rdma.Access) (rdma.Region, error) {
	u := b.user
	// A part may fit under the locked-memory limit where the whole does not.
	if u.Binder != nil && (b.region.Data != nil || b.register(u.Hints&rdma.AccessRelaxed) == nil) {
		return u.Binder.Bind(b.Slice(part), access)
	}
	return u.Endpoint.Register(part, access)
}
