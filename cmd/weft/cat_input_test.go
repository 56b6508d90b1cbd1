package main

import (
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"
)

func TestCatGivesUpOnlyIdleInput(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, feed := io.Pipe()
		peer, conn := io.Pipe()
		in, sent, finished := &input{source: source}, make(chan error, 1), make(chan error, 1)
		go func() {
			_, err := io.Copy(conn, in.reader())
			sent <- err
		}()
		go func() { finished <- in.finish(t.Context(), sent) }()
		for range 5 {
			time.Sleep(idleInput / 2)
			_, _ = io.WriteString(feed, "x") // the copy reports a failure
			time.Sleep(time.Minute)          // the peer is slow to take it
			if len(finished) > 0 {
				t.Error("the input was given up with a byte unsent")
				break
			}
			_, _ = peer.Read(make([]byte, 1))
		}
		if err := errors.Join(<-finished, in.loss()); err != nil {
			t.Error(err)
		}
		peer.Close()
		go io.WriteString(feed, "late") //nolint:errcheck // the loss shows it
		<-sent
		source.Close()
		if !errors.Is(in.loss(), errLateInput) {
			t.Error("late input was lost in silence")
		}
	})
}
