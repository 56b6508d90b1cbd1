package main

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"time"
)

// idleInput is how long cat's input must have had nothing to read before cat ends without its end of file.
const idleInput = 250 * time.Millisecond

var errLateInput = errors.New("more input came as the connection was closed, and was not sent")

// An input is a source that cat may give up, but only while it holds none of its bytes.
type input struct {
	source io.Reader

	mu      sync.Mutex
	since   time.Time // of the Read that is waiting, if one is
	givenUp bool
	lost    error
}

// reader leaves a regular file as it is, since that never waits for more.
func (in *input) reader() io.Reader {
	if f, ok := in.source.(*os.File); ok {
		if info, err := f.Stat(); err == nil && info.Mode().IsRegular() {
			return f
		}
	}
	return in
}

func (in *input) Read(p []byte) (int, error) {
	in.mu.Lock()
	in.since = time.Now()
	in.mu.Unlock()
	n, err := in.source.Read(p)
	in.mu.Lock()
	defer in.mu.Unlock()
	in.since = time.Time{}
	if in.givenUp && n > 0 {
		in.lost = errLateInput
		return 0, in.lost
	}
	return n, err
}

// finish returns the outcome of the sending, or nil once the input is idle and has been given up.
func (in *input) finish(ctx context.Context, sent <-chan error) error {
	for !in.giveUpIfIdle() {
		select {
		case err := <-sent:
			return err
		case <-ctx.Done():
			return errInterrupted
		case <-time.After(idleInput / 5):
		}
	}
	return nil
}

func (in *input) giveUpIfIdle() bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.givenUp = !in.since.IsZero() && time.Since(in.since) >= idleInput
	return in.givenUp
}

// loss reports bytes that were read after the input was given up.
func (in *input) loss() error {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.lost
}
