package smbdirect

import (
	"errors"
	"io"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/weft/weft/rdma/rdmatest"
)

// A channelSource is told how much is ready, and fails once it is closed.
type channelSource chan int

func (s channelSource) Await(int) (int, error) {
	if n, ok := <-s; ok {
		return n, nil
	}
	return 0, io.ErrUnexpectedEOF
}

func TestAStalledSourceStillGrantsCredit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := pair(t, "rdma", newFake(t, rdmatest.FakeConfig{}), Options{Credits: 4}, Options{Credits: 4})
		message, source, written := noise(2*earlyStep), make(channelSource), make(chan error)
		go func() { written <- relayView{a}.WriteFrom(patient(t), message, source) }()
		source <- earlyStep + defaultFragmentSize
		m, n, err := relayView{b}.ReadStart(patient(t))
		must(t, err)
		if n < earlyStep || n == len(message) || string(m.Bytes()[:n]) != string(message[:n]) {
			t.Fatalf("the first %d bytes differ, or are too many or too few", n)
		}
		for range 20 {
			must(t, b.Write(patient(t), []byte("more than the credits")))
			must(t, expect(patient(t), a, []byte("more than the credits")))
		}
		close(source)
		wantError(t, <-written, io.ErrUnexpectedEOF)
		if _, err := (relayView{b}).ReadMore(patient(t), m); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("the reader got %v", err)
		}
	})
}
