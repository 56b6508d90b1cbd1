//go:build unix

package qmp

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weft/weft/internal/leak"
)

// script serves a monitor whose commands are named for what it does with them.
func script(conn net.Conn) {
	defer conn.Close()
	fmt.Fprintln(conn, `{"QMP": {}}`)
	for requests := json.NewDecoder(conn); ; {
		var request struct{ Execute, ID string }
		if requests.Decode(&request) != nil {
			return
		}
		switch request.Execute {
		case "freeze":
		case "die":
			return
		case "refuse":
			fmt.Fprintln(conn, `{"error": {"desc": "no"}}`)
		case "stale":
			fmt.Fprintln(conn, `{"return": 1, "id": "0"}`)
		case "stop":
			fmt.Fprintln(conn, `{"event": "STOP", "timestamp": {"seconds": 2, "microseconds": 3}}`)
			fallthrough
		default:
			fmt.Fprintf(conn, "{\"return\": 7, \"id\": %q}\n", request.ID)
		}
	}
}

func TestMonitorOutlivesEveryFailure(t *testing.T) {
	leak.Check(t)
	dir, err := os.MkdirTemp("", "qmp") // a test's own may be too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	ln, err := net.Listen("unix", filepath.Join(dir, "s"))
	if err != nil {
		t.Fatal(err)
	}
	defer ln.Close()
	go func() {
		for conn, err := ln.Accept(); err == nil; conn, err = ln.Accept() {
			script(conn)
		}
	}()
	m := New(ln.Addr().String(), time.Minute)
	defer m.Close()
	for _, c := range [][2]string{{"refuse", `refused refuse: "no"`}, {"freeze", "did not answer"}, {"die", "has exited"}, {"stale", "does not fit"}} {
		if c[0] == "freeze" {
			m.Timeout = 50 * time.Millisecond
		}
		var refusal *Refusal
		if _, err := Call[int](t.Context(), m, c[0], None{}); err == nil || !strings.Contains(err.Error(), c[1]) || errors.As(err, &refusal) != (c[0] == "refuse") {
			t.Errorf("%s: got %v, want %q", c[0], err, c[1])
		}
		m.Timeout = time.Minute
		if n, err := Call[int](t.Context(), m, "stop", None{}); n != 7 || err != nil {
			t.Errorf("after %s: got %d, %v", c[0], n, err)
		}
	}
	if <-m.Events(); !m.Stopped().Equal(time.Unix(2, 3000)) {
		t.Errorf("the guest stopped at %v", m.Stopped())
	}
}
