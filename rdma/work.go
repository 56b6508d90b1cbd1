package rdma

import "strconv"

// An Op is a kind of work.
type Op uint8

// The kinds of work. Sends and OpWriteImmediate each use up one of the peer's
// receives; OpWrite and OpRead pass unnoticed.
const (
	OpSend           Op = iota + 1 // copy Local into the peer's next receive
	OpSendInvalidate               // OpSend, ending remote access through the peer's key Value
	OpWrite                        // copy Local to Remote
	OpWriteImmediate               // OpWrite, then hand Value to the peer's next receive
	OpRead                         // copy Remote to Local
)

func (o Op) String() string {
	switch o {
	case OpSend:
		return "Send"
	case OpSendInvalidate:
		return "Send with Invalidate"
	case OpWrite:
		return "Write"
	case OpWriteImmediate:
		return "Write with Immediate"
	case OpRead:
		return "Read"
	}
	return "Op(" + strconv.Itoa(int(o)) + ")"
}

// Work is one request to the send queue. Unless it is Inline, its buffers belong
// to the endpoint until it is finished.
type Work struct {
	ID uint64 // returned in the completion
	Op Op

	// Signal asks for a completion.
	Signal bool

	// Inline has the buffers consumed during Post, so that they need no
	// registration and are free at once. Reads cannot be inline.
	Inline bool

	// Value is the immediate data, or the key to invalidate.
	Value uint32

	Local  Buffer
	More   []Buffer // gathered after Local; not for Reads
	Remote Remote
}

// Len returns the number of bytes that w moves.
func (w *Work) Len() int {
	n := len(w.Local.Data)
	for i := range w.More {
		n += len(w.More[i].Data)
	}
	return n
}

// A Receive is room for one incoming message. A Send that does not fit ends the
// connection. A Write with Immediate needs no buffer.
type Receive struct {
	ID    uint64 // returned in the completion
	Local Buffer
}

// A Completion reports finished work or a filled receive.
type Completion struct {
	ID uint64

	// Len is the number of bytes that the peer sent or wrote, if Received.
	Len int

	// Value is the immediate data or the invalidated key, if Received.
	Value uint32

	// Op is the work that this side posted or, if Received, that the peer did.
	Op       Op
	Received bool
}
