package rpcrdma

import (
	"bytes"
	"testing"

	"github.com/weft/weft/internal/testutil/prototest"
)

// Wherever the pieces and the client's segments end, what Await vouches for is right, and what
// was written ahead is neither lost nor sent twice.
func TestPropertyMessagesInPieces(t *testing.T) {
	prototest.Property(t, 30, 4, func(t *prototest.Trial) {
		ctx := patient(t)
		opt := Options{Binding: testBinding{}, maxSegment: prototest.Pick(t.Rand, 0, 100_004, minPiece, 1<<19+4)}
		p := path{"rdma", t.Providers}
		ln := p.listen(t, opt)
		client, err := (&Dialer{Options: opt, Providers: p.providers}).DialConn(ctx, p.network, ln.Addr().String())
		if !t.OK(err) {
			return
		}
		defer client.Close()
		server := relayView{acceptOne(t, ln)}
		some := func() sizes {
			return sizes{t.IntN(99), 2*minPiece - 2 + t.IntN(prototest.Pick(t.Rand, 5, 1<<19)), t.IntN(99)}
		}
		results := some()
		call, reply := makeCall(1, some(), results), makeReply(1, results)
		if !t.OK(client.Write(ctx, call)) {
			return
		}

		m, err := server.BeginMessage(ctx)
		if !t.OK(err) {
			return
		}
		for have := -1; have < len(call) && err == nil && t.IntN(9) > 0; { // or it is released unfinished
			have, err = server.Await(m, have)
			if !bytes.Equal(m.Bytes()[:have], call[:have]) {
				t.Fatalf("the first %d bytes are wrong", have)
			}
		}
		m.Release()
		if !t.OK(err) {
			return
		}

		begin := func() *Message {
			m, err := server.NewMessage(ctx, len(reply))
			if !t.OK(err) {
				return nil
			}
			have := 0
			for range t.IntN(5) {
				have += copy(m.Bytes()[have:], reply[have:][:t.IntN(min(len(reply)-have, prototest.Pick(t.Rand, 99, 1<<20))+1)])
				server.WriteAhead(m, have)
			}
			copy(m.Bytes()[have:], reply[have:])
			return m
		}
		m = begin()
		if m != nil && t.IntN(3) == 0 {
			m.Release()
			m = begin()
		} else {
			defer func() {
				if sent := server.Stats().ChunkBytesSent; sent > uint64(results[1]) {
					t.Errorf("%d bytes were sent for %d", sent, results[1])
				}
			}()
		}
		if m == nil || !t.OK(server.WriteMessage(ctx, m)) {
			return
		}
		if got, err := read(ctx, client); t.OK(err) && !bytes.Equal(got, reply) {
			t.Error("the reply was changed on the way")
		}
	})
}
