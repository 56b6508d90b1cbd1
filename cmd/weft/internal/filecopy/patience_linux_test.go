package filecopy

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// These run on a false clock, over pipes that hold nothing.

// overPipes makes a copy that must succeed. The receiver's end of each stream goes through wrap.
func overPipes(t *testing.T, to, from string, o Options, wrap func(stream int, c net.Conn) net.Conn) {
	plan, err := NewPlan(t.Context(), []string{from}, o)
	must(t, err)
	var (
		r         = receiverIn(t, to, false)
		receivers sync.WaitGroup
		streams   int // these tests have two at most, and the second comes after the first
	)
	_, err = plan.Send(t.Context(), func(context.Context) (net.Conn, error) {
		client, server := net.Pipe()
		streams++
		server = wrap(streams, server)
		receivers.Go(func() {
			defer server.Close()
			if _, err := r.Receive(server); err != nil {
				t.Errorf("the receiver: %v", err)
			}
		})
		return client, nil
	}, Watcher{})
	receivers.Wait()
	must(t, err)
}

func TestAStreamThatWaitsForAnotherIsKept(t *testing.T) {
	want := tree{"t": "dir", "t/a": noise(large), "t/b": "b"}
	from, to := want.create(t, tempDir(t)), tempDir(t)
	synctest.Test(t, func(t *testing.T) {
		overPipes(t, to, from+"/t", Options{Streams: 2}, func(stream int, c net.Conn) net.Conn {
			if stream == 2 {
				time.Sleep(3 * stallTimeout)
			}
			return c
		})
	})
	want.check(t, to)
}

// dawdling takes half a heartbeat over each checksum, once the receiver has asked for them.
type dawdling struct {
	net.Conn
	in    io.Reader
	asked bool
}

func (d *dawdling) Write(p []byte) (int, error) {
	d.asked = d.asked || bytes.Contains(p, []byte(`"compare"`))
	return d.Conn.Write(p)
}

func (d *dawdling) Read(p []byte) (int, error) {
	if d.asked {
		time.Sleep(heartbeat / 2)
		p = p[:8]
	}
	return d.in.Read(p)
}

func TestAReceiverThatComparesForLongIsWaitedFor(t *testing.T) {
	same := tree{"t": "dir"}
	for i := range 5 * stallTimeout / heartbeat {
		same[fmt.Sprint("t/", int(i))] = "x"
	}
	from, to := same.create(t, tempDir(t)), same.create(t, tempDir(t))
	for _, buffered := range []bool{false, true} { // so the sender waits to write, or for the answer
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			overPipes(t, to, from+"/t", Options{}, func(_ int, c net.Conn) net.Conn {
				if buffered {
					return &dawdling{Conn: c, in: bufio.NewReader(c)}
				}
				return &dawdling{Conn: c, in: c}
			})
			if took := time.Since(start); took < 2*stallTimeout {
				t.Errorf("it took only %v", took)
			}
		})
	}
}

func TestASlowSenderDoesNotHoldBackWhatItHasSent(t *testing.T) {
	to, v := tempDir(t), versions[1]
	synctest.Test(t, func(t *testing.T) {
		client, server := net.Pipe()
		defer client.Close()
		r := receiverIn(t, to, false)
		go io.Copy(io.Discard, client) //nolint:errcheck // it ends with the pipe
		go r.Receive(server)           //nolint:errcheck // the directory shows the outcome
		_, err := client.Write(slices.Concat(v.opening, v.encode(item{kindFile, "f", "x"})))
		time.Sleep(maxWait + time.Millisecond)
		tree{"f": "x"}.check(t, to)
		_, endErr := client.Write(v.end)
		must(t, errors.Join(err, endErr))
		synctest.Wait()
	})
}

func TestLongNamesDoNotPileUp(t *testing.T) {
	dir := strings.Repeat(strings.Repeat("d", 250)+"/", 14)
	to := tempDir(t)
	must(t, os.MkdirAll(to+"/"+dir, 0o755))
	s := store{Receiver: receiverIn(t, to, false), session: new(session)}
	for i := range maxPendingText/len(dir) + 1 {
		must(t, s.storeSmall(&entry{name: fmt.Sprint(dir, i)}, func(*os.File) error { return nil }))
	}
	named := s.stored.Files
	must(t, s.close())
	if named == 0 {
		t.Error("all the files were still waiting")
	}
}
