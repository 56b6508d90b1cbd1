package filecopy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"

	"github.com/weft/weft/internal/wait/chans"
	"github.com/weft/weft/internal/wire/jsonmsg"
)

// A Watcher hears how a copy goes, from one goroutine at a time. Either function may be nil.
type Watcher struct {
	// Progress gets how many bytes of Plan.Bytes are dealt with, and a name that is on its way.
	Progress func(done int64, name string)

	// Planned gets, in a dry run, each name that would be sent, or that differs and would fail the copy.
	Planned func(name string, differs bool)
}

// A Report is the outcome of a copy.
type Report struct {
	Summary
	Streams int    `json:"streams"`
	NotKept []Loss `json:"not_kept"`
}

// A sending is one call of Send.
type sending struct {
	*Plan
	dial func(context.Context) (net.Conn, error)

	mu      sync.Mutex // guards the rest
	watch   Watcher
	report  Report
	done    int64
	omitted omissions
}

// Send returns nil once the receiver has confirmed everything.
func (p *Plan) Send(ctx context.Context, dial func(context.Context) (net.Conn, error), watch Watcher) (Report, error) {
	s := &sending{Plan: p, dial: dial, watch: watch, report: Report{Streams: 1}}
	conn, err := dial(ctx)
	if err != nil {
		return Report{}, err
	}
	l := newLink(ctx, conn)
	err = s.run(ctx, l)
	l.close()
	s.report.NotKept = append(append([]Loss{}, p.lost.all()...), s.report.NotKept...)

	// A receiver that turns a host down resets it, which takes no more than the buffers hold.
	const buffered = 32 << 20
	switch _, silent := errors.AsType[silence](err); {
	case err != nil && ctx.Err() != nil:
		err = errors.New("interrupted; the same command goes on from here")
	case silent && chans.Closed(l.greeted):
		err = fmt.Errorf("%w; the same command goes on from here", err)
	case silent && l.written < buffered:
		err = fmt.Errorf("%w (does its --allow name this host, and does it want --cert?)", err)
	}
	return s.report, s.omitted.explain(err)
}

func (s *sending) run(ctx context.Context, l *link) error {
	o := s.options
	if o.DryRun || o.Owners || o.Attributes { // of which version 1 has none
		l.out = append(l.out, magic...)
	} else if err := s.tryVersion1(l); !errors.Is(err, errGreeted) {
		return err
	}
	l.out = jsonmsg.Append(l.out, hello{DryRun: o.DryRun, Quick: o.Quick, Owners: o.Owners})
	welcome, err := l.ask()
	if _, refused := errors.AsType[refusal](err); refused && !chans.Closed(l.greeted) {
		return errors.New("the receiver is an older weft, which has no --dry-run, --owners or --xattrs")
	} else if err != nil {
		return err
	}
	main := &stream{sending: s, link: l}
	if err := main.offerAll(slices.Values(s.directories)); err != nil {
		return err
	}
	hardLinks, err := s.spread(ctx, main, welcome.Token)
	if err != nil {
		return err
	}
	hardLinks = slices.DeleteFunc(hardLinks, func(e entry) bool { return s.omitted.linked[e.target] && s.omit(&e, s.omitted.first) })
	if err := main.offerAll(slices.Values(hardLinks)); err != nil {
		return err
	}
	if err := main.offerAll(s.seals); err != nil {
		return err
	}
	s.report.NotKept, err = main.end()
	return err
}

// seals yields children first, since a sealed directory may be closed to the receiver.
func (s *sending) seals(yield func(entry) bool) {
	for _, e := range slices.Backward(s.directories) {
		e.Kind = kindSeal
		if !yield(e) {
			return
		}
	}
}

// spread sends the files and symbolic links on all streams, and returns the hard links.
func (s *sending) spread(ctx context.Context, main *stream, token string) (hardLinks []entry, err error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	defer context.AfterFunc(ctx, main.stop)()
	var (
		others  sync.WaitGroup
		batches = make(chan []entry, 1)
		idle    = make(chan struct{})
	)
	others.Go(func() {
		defer close(batches)
		emitted := 0
		b := batcher{emit: func(batch []entry) error {
			emitted++
			if emitted > 1 && emitted <= s.options.Streams {
				others.Go(func() { s.join(ctx, fail, token, batches) })
			}
			select {
			case batches <- batch:
				return nil
			case <-ctx.Done():
				return ctx.Err()
			}
		}}
		if err := b.finish(s.walk(false, func(e entry) error {
			if e.Kind == kindHardLink {
				hardLinks = append(hardLinks, e)
				return ctx.Err()
			}
			return b.add(e)
		}, func(e *entry, err error) error {
			s.omit(e, unreadable(e, err))
			return nil
		})); err != nil {
			fail(err)
		}
	})
	go func() {
		others.Wait()
		close(idle)
	}()
	if err = main.offerEach(batches); err == nil {
		_, _, err = await(main.link, idle)
	}
	if err != nil {
		fail(err)
	}
	<-idle
	return hardLinks, context.Cause(ctx)
}

// join runs a further stream. If the receiver has no room for it, the others do its work.
func (s *sending) join(ctx context.Context, fail context.CancelCauseFunc, token string, batches <-chan []entry) {
	conn, err := s.dial(ctx)
	if err != nil {
		return
	}
	st := &stream{sending: s, link: newLink(ctx, conn)}
	defer st.close()
	st.out = jsonmsg.Append(append(st.out, magic...), hello{Join: token})
	if _, err := st.ask(); err != nil {
		return
	}
	s.locked(func() { s.report.Streams++ })
	if err = st.offerEach(batches); err == nil {
		_, err = st.end()
	}
	if err != nil {
		fail(err)
	}
}

func (s *sending) locked(fn func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	fn()
}

// advance notes that more bytes of e are dealt with.
func (s *sending) advance(e *entry, bytes int64) {
	s.locked(func() {
		s.done += bytes
		if s.watch.Progress != nil {
			s.watch.Progress(s.done, e.name)
		}
	})
}
