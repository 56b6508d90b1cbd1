package qemu

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/wire/jsonmsg"
	"github.com/weft/weft/rdma"
)

const (
	version     = 1
	maxMessage  = 4 << 10
	maxChannels = 16
	maxID       = 64
)

// A kind is a step of the protocol. The sender asks, and the receiver answers each
// question with kindOK or gives up.
type kind string

const (
	kindOffer   kind = "offer"   // opens the control connection
	kindJoin    kind = "join"    // opens a data connection, which then carries only QEMU's bytes
	kindStart   kind = "start"   // join the data connections to the destination
	kindPrepare kind = "prepare" // the source has stopped: answer once the destination could run
	kindCommit  kind = "commit"  // the guest is the destination's
	kindDone    kind = "done"    // all memory has arrived; has no answer
	kindAbandon kind = "abandon" // opens a connection, to say that the guest of Plan.ID stays at the source
	kindPaused  kind = "paused"  // opens one, to say that its postcopy has paused, so that no tail follows
	kindOK      kind = "ok"
	kindPing    kind = "ping"
	kindAbort   kind = "abort"
)

// A message is JSON after a big-endian length of four bytes.
type message struct {
	Kind     kind          `json:"kind"`
	Plan     plan          `json:"plan,omitzero"`      // offer
	Token    string        `json:"token,omitzero"`     // the answer to an offer, and join
	Run      bool          `json:"run,omitzero"`       // commit: start the guest
	Postcopy bool          `json:"postcopy,omitzero"`  // commit
	Downtime time.Duration `json:"downtime,omitzero"`  // done
	Reason   string        `json:"reason,omitzero"`    // abort
	NeverRan bool          `json:"never_ran,omitzero"` // abort: the destination has not been started, and will not be
	Final    bool          `json:"final,omitzero"`     // abort: trying again is of no use
	Direct   bool          `json:"direct,omitzero"`    // the answer to an offer: the QEMUs meet in Plan.Directory
	Loaded   bool          `json:"loaded,omitzero"`    // the answer to an offer to resume: only the commit is left to do
	Bytes    int64         `json:"bytes,omitzero"`     // done, if direct; the answer to Plan.Rest: how much has arrived
}

// A plan is what both QEMUs must agree on.
type plan struct {
	Version      int      `json:"version"`
	Channels     int      `json:"channels"`
	Postcopy     bool     `json:"postcopy,omitzero"`
	Resume       bool     `json:"resume,omitzero"`
	Capabilities []string `json:"capabilities,omitempty"` // those of mirrored that the source has on
	Compression  string   `json:"compression,omitzero"`   // of multifd

	// The first release knows none of the rest.
	ID        string        `json:"id,omitzero"`        // a secret that stays the same when the move is resumed
	Reconnect time.Duration `json:"reconnect,omitzero"` // as in Sender
	Directory string        `json:"directory,omitzero"` // for a direct connection, within the temporary one
	Rest      bool          `json:"rest,omitzero"`      // with Resume: the sender has the end of a stream that broke off
}

func (p plan) multifd() bool { return p.Channels > 1 }

// dataConns counts QEMU's connections. Multifd's come on top of the main one.
func (p plan) dataConns() int {
	if p.multifd() {
		return p.Channels + 1
	}
	return 1
}

func (p plan) check() error {
	switch {
	case p.Version != version:
		return fmt.Errorf("the sender speaks version %d of the protocol and the receiver %d: use the same weft at both ends", p.Version, version)
	case p.Channels < 1 || p.Channels > maxChannels:
		return fmt.Errorf("there are %d channels, but must be from 1 to %d: %w", p.Channels, maxChannels, rdma.ErrInvalid)
	case p.multifd() && p.Resume, len(p.ID) > maxID, p.Reconnect < 0:
		return check.Violation("the plan makes no sense")
	}
	for _, name := range p.Capabilities {
		if !slices.Contains(mirrored, name) {
			return check.Violation("the capability %.40q is not the sender's to choose", name)
		}
	}
	return nil
}

func writeMessage(w io.Writer, m message) error {
	m.Reason = fmt.Sprintf("%.600s", m.Reason) // fits even if every character is escaped
	_, err := w.Write(jsonmsg.Append(nil, m))
	return err
}

var errStranger = check.Violation("the peer is not weft migrate, or only one end uses TLS")

// readMessage reads no further than the message.
func readMessage(r io.Reader) (message, error) {
	m, err := jsonmsg.Read[message](r, maxMessage)
	if errors.Is(err, jsonmsg.ErrMalformed) {
		err = errStranger
	}
	return m, err
}

// An abortError is the peer's reason for giving up.
type abortError struct {
	reason          string
	neverRan, final bool
}

// A finalError is a reason that will not go away.
type finalError struct{ error }

func (e finalError) Unwrap() error { return e.error }

func abortFor(err error, neverRan bool) message {
	return message{Kind: kindAbort, Reason: err.Error(), NeverRan: neverRan, Final: errors.As(err, new(finalError))}
}

func (e *abortError) Error() string { return fmt.Sprintf("the other end gave up: %q", e.reason) }

// neverRan reports whether err is the peer's word that the guest stays at the source.
func neverRan(err error) bool {
	var abort *abortError
	return errors.As(err, &abort) && abort.neverRan
}

// mayRun reports whether err is the peer's word that the destination may have started.
func mayRun(err error) bool {
	var abort *abortError
	return errors.As(err, &abort) && !abort.neverRan
}

// expect returns nil if m is of the kind wanted.
func (m message) expect(want kind) error {
	switch m.Kind {
	case want:
		return nil
	case kindAbort:
		return &abortError{m.Reason, m.NeverRan, m.Final}
	}
	return check.Violation("the other end sent %.40q in place of %q", m.Kind, want)
}
