package rsocket

import (
	"errors"
	"os"
	"sync/atomic"

	"github.com/weft/weft/rdma"
)

// growthShare is the part of the locked-memory limit that buffers may grow into.
// The rest is kept for connections yet to be made.
const growthShare = 4

// lockedForGrowth is counted for the whole process, as the limit is.
var lockedForGrowth atomic.Int64

var errGrowthLimit = errors.New("buffers have used up their share of locked memory")

// A buffer is a region that may be counted in lockedForGrowth.
type buffer struct {
	rdma.Region
	counted bool
}

// alloc returns registered memory. Growth is memory that we could do without.
func (c *Conn) alloc(size int, access rdma.Access, growth bool) (buffer, error) {
	b := buffer{counted: growth && c.caps.Lockable > 0}
	if b.counted && c.countLocked(pinned(size)) > int64(c.caps.Lockable/growthShare) {
		c.countLocked(-pinned(size))
		return buffer{}, errGrowthLimit
	}
	var err error
	if b.Region, err = c.ep.Alloc(size, access); err != nil && b.counted {
		c.countLocked(-pinned(size))
	}
	return b, err
}

func (c *Conn) free(b buffer) {
	if b.counted {
		c.countLocked(-pinned(len(b.Data)))
	}
	_ = c.ep.Deregister(b.Region) // fails only on a broken connection, whose Close frees it
}

// pinned returns what the limit counts for a region, which is whole pages.
func pinned(size int) int64 {
	page := os.Getpagesize()
	return int64((size + page - 1) / page * page)
}

func (c *Conn) countLocked(delta int64) int64 {
	c.locked.Add(delta)
	return lockedForGrowth.Add(delta)
}

// repay ends a loan of the endpoint's memory. The caller holds neither lock.
func (c *Conn) repay() {
	if c.loans.Add(-1) == 0 {
		c.countLocked(-c.locked.Load())
		c.ep.Close()
	}
}
