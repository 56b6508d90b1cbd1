//go:build unix && !race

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
)

// This provokes the library's own data race, so the race detector cannot run it.
func TestEventsOverwriteAnAnswer(t *testing.T) {
	dir, err := os.MkdirTemp("", "qmp")
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	ln, err := net.Listen("unix", filepath.Join(dir, "s"))
	if err != nil {
		t.Fatal(err)
	}
	defer ln.Close()
	text := strings.Repeat("x", 1200)
	go func() {
		for conn, err := ln.Accept(); err == nil; conn, err = ln.Accept() {
			fmt.Fprintln(conn, `{"QMP": {}}`)
			var request struct{ ID string }
			for requests := json.NewDecoder(conn); requests.Decode(&request) == nil; {
				fmt.Fprintf(conn, "{\"return\": %q, \"id\": %q}\n", text, request.ID)
				for i := 0; request.ID != "" && i < 12; i++ {
					fmt.Fprintln(conn, `{"timestamp": {"seconds": 1700000000, "microseconds": 300000}, "event": "MIGRATION_PASS", "data": {"pass": 3}}`)
				}
			}
			conn.Close()
		}
	}()
	m := New(ln.Addr().String(), time.Minute)
	defer m.Close()
	for range 3000 {
		if _, err := Call[string](t.Context(), m, "query", None{}); err != nil && !errors.Is(err, ErrOutOfStep) {
			t.Fatal(err)
		}
	}
}
