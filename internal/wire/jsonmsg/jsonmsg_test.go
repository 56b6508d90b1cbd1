package jsonmsg

import (
	"bytes"
	"errors"
	"strings"
	"testing"
)

func TestRead(t *testing.T) {
	r := bytes.NewBuffer(append(Append(nil, 123), "rest"...))
	if r.String() != "\x00\x00\x00\x03123rest" {
		t.Errorf("wrote %q", r)
	}
	if n, err := Read[int](r, 3); n != 123 || err != nil || r.String() != "rest" {
		t.Errorf("read %d, %v, and left %q", n, err, r)
	}
	for _, bad := range []string{"\x00\x00\x00\x041234", "\x00\x00\x00\x02{}", "\xff\xff\xff\xff"} {
		if _, err := Read[int](strings.NewReader(bad), 3); !errors.Is(err, ErrMalformed) {
			t.Errorf("%q: %v", bad, err)
		}
	}
}

func FuzzRead(f *testing.F) {
	f.Add(Append(nil, "text"))
	f.Fuzz(func(t *testing.T, data []byte) {
		text, err := Read[string](bytes.NewReader(data), 64)
		if err != nil {
			return
		}
		if again, err := Read[string](bytes.NewReader(Append(nil, text)), 1024); again != text || err != nil {
			t.Errorf("%q came back as %q, %v", text, again, err)
		}
	})
}
