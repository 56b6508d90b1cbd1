package mrpool

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weft/weft/internal/testutil/seeds"
	"github.com/weft/weft/rdma"
)

// locker is an endpoint or a domain that registers, under a limit on all of them.
type locker struct {
	domain byte
	locked *atomic.Int64
	limit  int64
}

func (l locker) Register(buf []byte, _ rdma.Access) (rdma.Region, error) {
	if l.locked.Add(int64(len(buf))) > l.limit {
		l.locked.Add(-int64(len(buf)))
		return rdma.Region{}, syscall.ENOMEM
	}
	return rdma.Region{Data: buf}, nil
}

func (l locker) Deregister(r rdma.Region) error {
	l.locked.Add(-int64(len(r.Data)))
	return nil
}

func TestPoolStaysInBoundsAndShrinks(t *testing.T) {
	for seed := range seeds.Range(20) {
		synctest.Test(t, func(t *testing.T) {
			const limit = 400 << 10
			var (
				p      = New(limit)
				locked atomic.Int64
				users  sync.WaitGroup
			)
			for id := range byte(8) {
				rng := rand.New(rand.NewPCG(seed, uint64(id)))
				user := &User{Memory: locker{domain: id % 3, locked: &locked, limit: limit >> (seed % 2)}}
				users.Go(func() {
					for range 30 {
						n := rng.IntN(1 << rng.IntN(18))
						b, err := p.Get(t.Context(), user, n, true)
						if err != nil || len(b.Data) < n || p.Size() > limit {
							t.Errorf("seed %d: asking for %d bytes of a pool of %d: %v", seed, n, p.Size(), err)
							return
						}
						if bytes.Count(b.Data, []byte{0})+bytes.Count(b.Data, []byte{id + 1}) != len(b.Data) {
							t.Errorf("seed %d: a buffer holds another user's bytes", seed)
						}
						copy(b.Data, bytes.Repeat([]byte{id + 1}, n))
						time.Sleep(time.Duration(rng.IntN(500)) * time.Millisecond)
						b.Release()
					}
				})
			}
			users.Wait()
			time.Sleep(2*idleInterval + time.Second)
			if p.Size() != 0 || locked.Load() != 0 {
				t.Fatalf("seed %d: an idle pool holds %d bytes, %d of them locked", seed, p.Size(), locked.Load())
			}
		})
	}
}

func TestGetGivesUp(t *testing.T) {
	p, done := New(Size(1)), make(chan struct{})
	user := &User{Memory: locker{locked: new(atomic.Int64)}, Done: done}
	want := func(ctx context.Context, n int, register bool, want error) {
		t.Helper()
		if _, err := p.Get(ctx, user, n, register); !errors.Is(err, want) {
			t.Fatalf("got %v, want %v", err, want)
		}
	}
	want(t.Context(), 1<<20, false, syscall.ENOMEM)
	want(t.Context(), 1, true, syscall.ENOMEM)
	want(t.Context(), 1, false, nil)
	short, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	want(short, 1, false, context.DeadlineExceeded)
	close(done)
	want(t.Context(), 1, false, net.ErrClosed)
}

func TestTwoPoolsShareLockedMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first, second := NewPair(1 << 20)
		user := &User{Memory: locker{locked: new(atomic.Int64), limit: int64(Size(1))}}
		get := func(p *Pool) *Buffer {
			t.Helper()
			b, err := p.Get(t.Context(), user, 1, true)
			if err != nil {
				t.Fatal(err)
			}
			return b
		}
		get(first).Release()
		time.AfterFunc(time.Second, get(second).Release)
		b := get(first)
		if _, err := second.Get(t.Context(), user, 1, true); !errors.Is(err, syscall.ENOMEM) {
			t.Fatalf("got %v, but the second must not wait for the first", err)
		}
		b.Release()
	})
}

func TestNoUserTakesItAll(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const n = 1 << 20
		p := New(16 * Size(n))
		// hoard takes buffers until it has to wait.
		hoard := func(user *User) (taken []*Buffer) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			for b, err := p.Get(ctx, user, n, false); err == nil; b, err = p.Get(ctx, user, n, false) {
				taken = append(taken, b)
			}
			return taken
		}
		greedy, waited := new(User), make(chan *Buffer, 1)
		taken := hoard(greedy)
		if len(taken) != 8 {
			t.Fatalf("one user got %d of 16 buffers", len(taken))
		}
		go func() {
			b, _ := p.Get(t.Context(), greedy, n, false)
			waited <- b
		}()
		synctest.Wait()
		for _, want := range []int{4, 2, 1} {
			got := hoard(new(User))
			taken = append(taken, got...)
			if len(got) != want {
				t.Fatalf("a later user got %d buffers, want %d", len(got), want)
			}
		}
		small, err := p.Get(t.Context(), greedy, 1, false)
		if err != nil || len(waited) > 0 {
			t.Fatalf("a small buffer: %v; %d large ones beyond the share", err, len(waited))
		}
		for _, b := range append(taken, small) {
			b.Release()
		}
		(<-waited).Release()
		if got := hoard(&User{Alone: true}); len(got) != 16 || len(p.claims) != 0 || p.claimed != 0 {
			t.Errorf("a user on its own got %d buffers, and %d bytes are still claimed", len(got), p.claimed)
		}
	})
}

func TestSmallClaimsDoNotPassALargeOneForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, user := New(2*Size(1<<20)), new(User)
		get := func(n int) <-chan *Buffer {
			got := make(chan *Buffer, 1)
			go func() {
				b, _ := p.Get(t.Context(), user, n, false)
				got <- b
			}()
			synctest.Wait()
			return got
		}
		first, large, later := <-get(64<<10), get(1<<20), get(64<<10)
		if len(large)+len(later) > 0 {
			t.Fatal("the large claim did not wait, or the later one passed it")
		}
		first.Release()
		(<-large).Release()
		(<-later).Release()
	})
}
