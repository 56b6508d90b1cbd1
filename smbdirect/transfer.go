package smbdirect

import (
	"math"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/transport/workqueue"
	"github.com/weft/weft/rdma"
)

// Register makes buf usable in ReadRemote and WriteRemote and, as far as access
// allows, by this peer alone; see [Describe]. It lasts until Deregister or the
// connection's end.
func (c *Conn) Register(buf []byte, access rdma.Access) (rdma.Region, error) {
	if int64(len(buf)) > math.MaxUint32 {
		return rdma.Region{}, c.transport.Wrap("register", check.Invalid("%d bytes do not fit a descriptor", len(buf)))
	}
	r, err := c.transport.Register(buf, access)
	return r, c.transport.Wrap("register", err)
}

// Domain returns the domain that Options.Group asked for, or nil. Memory that is registered
// there is usable in ReadRemote and WriteRemote too.
func (c *Conn) Domain() rdma.Domain { return c.transport.Domain() }

// Deregister ends all access to r. No ReadRemote or WriteRemote may be using it.
func (c *Conn) Deregister(r rdma.Region) error {
	return c.transport.Wrap("deregister", c.transport.Deregister(r))
}

// ReadRemote fills dst, which is registered, from the peer's memory by RDMA Read.
// The descriptors may be of any lengths, and may cover more than dst. Only the end
// of the connection interrupts it, and a descriptor that the peer did not grant ends
// the connection.
func (c *Conn) ReadRemote(dst rdma.Buffer, from []Descriptor) error {
	if !c.mayRead {
		return c.transport.Wrap("read", check.Unsupported("the peer did not agree to serve RDMA Reads"))
	}
	return c.transport.Wrap("read", c.move(rdma.OpRead, dst, from, &c.stats.RemoteBytesRead))
}

// WriteRemote is the reverse of ReadRemote. The peer has the data before any message
// that is written afterwards.
func (c *Conn) WriteRemote(src rdma.Buffer, to []Descriptor) error {
	return c.transport.Wrap("write", c.move(rdma.OpWrite, src, to, &c.stats.RemoteBytesWritten))
}

func (c *Conn) move(op rdma.Op, local rdma.Buffer, remote []Descriptor, count *uint64) (err error) {
	var room uint64
	for _, d := range remote {
		room += uint64(d.Length)
	}
	rest := local.Data
	switch {
	case len(rest) > c.limits.Transfer:
		return check.Invalid("a transfer of %d bytes, above the negotiated %d", len(rest), c.limits.Transfer)
	case uint64(len(rest)) > room:
		return check.Invalid("a transfer of %d bytes, but its descriptors cover %d", len(rest), room)
	}
	c.transport.Lock()
	defer c.transport.Unlock()
	if err := c.sendErr(); err != nil {
		return err
	}
	var last workqueue.Ticket
	for ; len(rest) > 0; remote = remote[1:] {
		d := remote[0]
		n := int(min(uint32(len(rest)), d.Length))
		if n == 0 {
			continue
		}
		piece := rdma.Buffer{Data: rest[:n], Key: local.Key}
		rest = rest[n:]
		if last, err = c.transport.Move(op, piece, rdma.Remote{Addr: d.Offset, Key: d.Token}, len(rest) == 0); err != nil {
			return err
		}
	}
	if err = c.transport.Finish(last); err == nil {
		*count += uint64(len(local.Data))
	}
	return err
}
