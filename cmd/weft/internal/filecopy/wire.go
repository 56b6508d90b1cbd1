package filecopy

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"
)

const (
	magic     = "weftcp\x00\x02" // the last byte is the version
	nonceSize = 16               // follows the receiver's magic

	// A batch is a count of two bytes, and that many entries. Two counts have other meanings.
	maxBatch  = 2048
	endOfCopy = 0
	stillHere = 0xffff

	// batchText ends a batch early, once its names and attributes are that long.
	batchText = 256 << 10

	maxMessage = 64 << 10
	maxVerdict = 1024
	bufferSize = 256 << 10

	// MaxStreams is the most connections of one copy.
	MaxStreams = 16

	// stallTimeout bounds each read and write. It is long, since the receiver may
	// be syncing a large file.
	stallTimeout = 10 * time.Minute

	// heartbeat is how often an end that keeps the other waiting says so.
	heartbeat = time.Minute

	// handshakeTimeout bounds the wait for a client's first bytes.
	handshakeTimeout = 10 * time.Second
)

// A hello opens each stream.
type hello struct {
	Join   string `json:"join,omitzero"` // the token of a copy that has begun, whose options then hold
	DryRun bool   `json:"dry_run,omitzero"`
	Quick  bool   `json:"quick,omitzero"`
	Owners bool   `json:"owners,omitzero"`
}

// A reply is any message of the receiver.
type reply struct {
	Token   string  `json:"token,omitzero"`    // to a hello
	Compare []int64 `json:"compare,omitempty"` // to a batch: for each entry, how many of its bytes to send checksums of
	Start   []int64 `json:"start,omitempty"`   // to a batch, or to those checksums: where each entry's bytes are to start
	NotKept []Loss  `json:"not_kept,omitempty"`
	Done    bool    `json:"done,omitzero"` // to the end: all of this stream is synced
	Busy    bool    `json:"busy,omitzero"`
	Failure string  `json:"failure,omitzero"` // at any time
}

// These are in place of a start.
const (
	same      = -1 // the receiver has it
	differs   = -2 // it has something else under that name, and may not replace that
	withdrawn = -3 // the sender has said that its checksums are void
)

// One of these bytes follows the checksums of each file.
const (
	sumsHold = iota
	sumsVoid
)

// An extent is followed by its bytes. A file is extents in order, between which are holes, then one
// of size 0, and the XXH64 of all the bytes. Or it ends early, with a withdrawal and no checksum.
type extent struct{ offset, size int64 }

var (
	withdrawal   = extent{withdrawn, 0}
	errWithdrawn = errors.New("the sender could not read it")
)

func (x extent) end() int64 { return x.offset + x.size }

func (x extent) append(b []byte) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(b, uint64(x.offset)), uint64(x.size))
}

func readExtent(r *bufio.Reader) (extent, error) {
	offset, err := readUint64(r)
	if err != nil {
		return extent{}, err
	}
	size, err := readUint64(r)
	return extent{int64(offset), int64(size)}, err
}

func readUint64(r *bufio.Reader) (uint64, error) {
	b, err := r.Peek(8)
	if err != nil {
		return 0, cutShort(err)
	}
	_, _ = r.Discard(8) // they are there
	return binary.BigEndian.Uint64(b), nil
}

var errCutShort = errors.New("the sender stopped before the end")

func cutShort(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errCutShort
	}
	return err
}

// verdict words a failure for the sender.
func verdict(failure error) string {
	if failure == nil {
		return ""
	}
	text := failure.Error()
	return text[max(len(text)-maxVerdict, 0):] // the cause comes last
}

// A refusal is the receiver's account of its failure.
type refusal string

func (r refusal) Error() string { return fmt.Sprintf("the receiver says %q", string(r)) }
