// Package mrpool is a bounded pool of large, registered buffers that connections
// share. It grows on demand and shrinks when idle.
//
// No user can take it all. A user that has a buffer gets another only if it would then have no
// more than is left free. So one gets half at most, and the next half of the rest.
//
// A buffer stays registered where it was last used. It passes freely among the users of one
// domain, and to any other user only when the pool is at its limit.
package mrpool

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/weft/weft/internal/wait/chans"
	"github.com/weft/weft/internal/wait/timer"
	"github.com/weft/weft/rdma"
)

const (
	// A buffer's size is a power of two, plus this much for headers.
	headroom = 12 << 10
	minPower = 12

	// A buffer is freed when it has been idle for between one and two of these.
	idleInterval = 2 * time.Second
)

// Size returns how much of a pool a buffer of n bytes takes.
func Size(n int) int { return 1<<max(bits.Len(uint(max(n-headroom, 1)-1)), minPower) + headroom }

// A Pool bounds the memory of its buffers, idle ones included.
type Pool struct {
	limit   int
	hints   rdma.Access   // those that suit what its buffers are for
	getLock chan struct{} // a lock that serves callers of Get in order, so that none starves
	freed   chan struct{} // tells the holder of that lock of a Release

	// The two of a pair compete for the memory that the process may lock.
	sibling         *Pool
	waitsForSibling bool

	mu           sync.Mutex
	size         int
	lent         int            // buffers
	claims       map[*User]int  // the bytes that count toward each share, lent or waited for
	claiming     map[*User]bool // the users whose claim is waiting
	claimed      int            // the sum of claims
	claimChanged chan struct{}  // closed at the next change of a claim; nil if nobody waits
	idle         []*Buffer      // longest idle first
	stale        int            // how many of them were idle at the last sweep
	sweeper      timer.Timer
	sweeping     bool
}

// New returns an empty pool.
func New(limit int) *Pool {
	p := &Pool{limit: limit, hints: rdma.AccessRelaxed, claims: make(map[*User]int), claiming: make(map[*User]bool), getLock: make(chan struct{}, 1), freed: make(chan struct{}, 1)}
	p.sweeper.Func = p.sweep
	return p
}

// NewPair returns a pool for requests, which a server Reads, and one for replies. Each has this
// limit, and they free each other's idle buffers when no more memory can be locked. The first
// then also waits for the second's buffers. To avoid deadlock, a caller that has one of those
// must not ask the first for a registered buffer.
func NewPair(limit int) (first, second *Pool) {
	first, second = New(limit), New(limit)
	first.sibling, second.sibling, first.waitsForSibling = second, first, true
	first.hints |= rdma.AccessReadTarget
	return first, second
}

// Size returns the bytes in p's buffers, idle or lent.
func (p *Pool) Size() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.size
}

// Get waits for a buffer of n bytes, and registers it for local use if
// asked. Callers are served in order of arrival.
func (p *Pool) Get(ctx context.Context, user *User, n int, register bool) (*Buffer, error) {
	size := Size(n)
	if size > p.limit {
		return nil, fmt.Errorf("a buffer of %d bytes exceeds the memory limit of %d: %w", size, p.limit, syscall.ENOMEM)
	}
	if err := p.claim(ctx, user, size); err != nil {
		return nil, err
	}
	select {
	case p.getLock <- struct{}{}:
	default:
		if err := await(ctx, user, p.getLock, nil); err != nil {
			p.cancelClaim(user, size)
			return nil, err
		}
	}
	defer func() { <-p.getLock }()

	b := p.take(user, size)
	for ; b == nil; b = p.take(user, size) {
		if err := await(ctx, user, nil, p.freed); err != nil {
			p.cancelClaim(user, size)
			return nil, err
		}
	}
	b.Data, b.used = b.memory[:n:n], max(b.used, n)
	for register && b.region.Data == nil {
		err := b.register(user.Hints & p.hints)
		if errors.Is(err, syscall.ENOMEM) {
			err = p.awaitLockedMemory(ctx, user, err)
		}
		if err != nil {
			b.Release()
			return nil, err
		}
	}
	return b, nil
}

func await(ctx context.Context, user *User, send chan<- struct{}, receive <-chan struct{}) error {
	select {
	case send <- struct{}{}:
	case <-receive:
	case <-user.Done:
		return net.ErrClosed
	case <-ctx.Done():
		return ctx.Err()
	}
	return nil
}

// awaitLockedMemory frees idle buffers, or waits for one. If the caller's is the
// only buffer there is, it returns cause.
func (p *Pool) awaitLockedMemory(ctx context.Context, user *User, cause error) error {
	freed, lent := p.freeIdle()
	if !freed && p.sibling != nil {
		var theirs int
		freed, theirs = p.sibling.freeIdle()
		if p.waitsForSibling {
			lent += theirs
		}
	}
	switch {
	case freed:
		return nil
	case lent > 1:
		return await(ctx, user, nil, p.freed)
	}
	return cause
}

func (p *Pool) freeIdleOfBoth() bool {
	freed, _ := p.freeIdle()
	if p.sibling != nil {
		theirs, _ := p.sibling.freeIdle()
		freed = freed || theirs
	}
	return freed
}

// freeIdle reports whether there were idle buffers, and how many others were out.
func (p *Pool) freeIdle() (freed bool, lent int) {
	p.mu.Lock()
	victims, lent := p.evict(len(p.idle)), p.lent
	p.mu.Unlock()
	discard(victims)
	return len(victims) > 0, lent
}

// take returns nil if the pool is at its limit.
func (p *Pool) take(user *User, size int) *Buffer {
	p.mu.Lock()
	b, victims := p.choose(user, size)
	if b != nil {
		p.lent++
	}
	p.mu.Unlock()
	discard(victims)
	switch {
	case b == nil || b.user == user:
		return b
	case b.memory == nil:
		b.memory = make([]byte, size)
	case b.user.Memory == user.Memory:
		clear(b.memory[:b.used])
	default: // an iWARP card's peer could write to all of it
		b.deregister()
		clear(b.memory)
	}
	b.user, b.used = user, 0
	return b
}

func (p *Pool) choose(user *User, size int) (b *Buffer, victims []*Buffer) {
	other, neighbour := -1, -1
	for i, b := range slices.Backward(p.idle) {
		switch {
		case len(b.memory) != size:
		case b.user == user:
			return p.remove(i), nil
		case b.user.Memory == user.Memory:
			neighbour = i
		default:
			other = i
		}
	}
	if neighbour >= 0 {
		return p.remove(neighbour), nil
	}
	if other >= 0 && (p.size+size > p.limit || p.idle[other].user.gone()) {
		return p.remove(other), nil
	}
	for p.size+size > p.limit && len(p.idle) > 0 {
		victims = append(victims, p.evict(1)...)
	}
	if p.size+size > p.limit {
		return nil, victims
	}
	p.size += size
	return &Buffer{pool: p}, victims
}

func (p *Pool) remove(i int) *Buffer {
	b := p.idle[i]
	p.idle = slices.Delete(p.idle, i, i+1)
	if i < p.stale {
		p.stale--
	}
	return b
}

// evict takes the n longest idle buffers out of the pool, to be passed to discard.
func (p *Pool) evict(n int) []*Buffer {
	victims := slices.Clone(p.idle[:n])
	p.idle, p.stale = slices.Delete(p.idle, 0, n), max(p.stale-n, 0)
	for _, b := range victims {
		p.size -= len(b.memory)
	}
	return victims
}

func discard(victims []*Buffer) {
	for _, b := range victims {
		b.deregister()
	}
}

// Release gives b back. It does not block, and no work request may still be using b.
func (b *Buffer) Release() {
	p := b.pool
	p.mu.Lock()
	p.lent--
	p.unclaim(b.user, len(b.memory))
	p.idle = append(p.idle, b)
	if !p.sweeping {
		p.scheduleSweep()
	}
	p.mu.Unlock()
	p.wake()
	if p.sibling != nil && p.sibling.waitsForSibling {
		p.sibling.wake()
	}
}

func (p *Pool) wake() { chans.Signal(p.freed) }

func (p *Pool) scheduleSweep() {
	p.sweeping = true
	p.sweeper.Reset(idleInterval)
}

func (p *Pool) sweep() {
	p.mu.Lock()
	victims := p.evict(p.stale)
	p.stale, p.sweeping = len(p.idle), false
	if p.stale > 0 {
		p.scheduleSweep()
	}
	p.mu.Unlock()
	discard(victims)
}

// From reports whether b belongs to p.
func (b *Buffer) From(p *Pool) bool { return b.pool == p }

// Lent returns how many buffers are out.
func (p *Pool) Lent() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.lent
}
