// Package jsonmsg frames the control messages of weft's own protocols: JSON after its
// length, in four bytes with the high one first.
package jsonmsg

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
)

// ErrMalformed is the error for a message that is too long, or is not the JSON expected.
var ErrMalformed = errors.New("the peer sent a malformed message")

// Append appends m, which must be of a type that always encodes.
func Append[M any](b []byte, m M) []byte {
	text, _ := json.Marshal(m)
	return append(binary.BigEndian.AppendUint32(b, uint32(len(text))), text...)
}

// Read reads one message of at most limit bytes, and nothing behind it.
func Read[M any](r io.Reader, limit uint32) (none M, err error) {
	var size uint32
	if err := binary.Read(r, binary.BigEndian, &size); err != nil {
		return none, err
	}
	if size > limit {
		return none, ErrMalformed
	}
	text := make([]byte, size)
	if _, err := io.ReadFull(r, text); err != nil {
		return none, err
	}
	var m M
	if json.Unmarshal(text, &m) != nil {
		return none, ErrMalformed
	}
	return m, nil
}
