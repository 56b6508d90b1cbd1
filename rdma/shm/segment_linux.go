package shm

import (
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/transport/memfile"
)

// Go's atomics are sequentially consistent, also between processes. On arm64 they order a
// plain access only if it comes before an atomic store or after an atomic load, and a copy
// has no order within itself. So every use of the segment follows one of three patterns:
//
//   - One side copies and then stores a word. The other loads the word and then copies.
//     Records, descriptors, replies, grants and small Writes work so.
//   - One side finishes copying out and then stores a cursor. The other loads the cursor
//     and then overwrites. Both rings and the key in use work so.
//   - Each side stores its own word and then loads the other's, so that at least one sees
//     the other. Doorbells, waiting for room and Deregister work so.

// The segment is sparse: a page costs memory only once it is touched. A change
// to its layout needs a new handshake magic.
const (
	ringSlots   = 512       // descriptors in flight each way
	payloadSize = 256 << 10 // bytes of Sends and served Writes in flight each way
	replySize   = 256 << 10 // bytes of served Reads in flight each way
	fragment    = 32 << 10  // the most that is copied before the peer is told
	maxGrants   = 4096      // regions beyond these are served like private memory
	arenaSize   = 128 << 20 // each side's memory for Alloc; see ownFile for more

	cacheLine = 64
	// maxPage is the largest page size of any supported machine.
	maxPage = 64 << 10
)

// layout is the start of the segment, which the two arenas follow. Index 0 belongs to the
// dialer and 1 to the listener.
// The peer can change any of it at any time: load a word once, check it, use it.
type layout struct {
	control
	_       [maxPage - unsafe.Sizeof(control{})%maxPage]byte
	payload [2][payloadSize]byte
	replies [2][replySize]byte
}

// control is arranged so that a quiet connection touches few pages.
type control struct {
	headers [2]header
	grants  [maxGrants][2]grant
	rings   [2][ringSlots]descriptor
}

// A header holds one side's words. Each group has a pair of cache lines, since
// processors fetch them in pairs.
type header struct {
	// The peer reads these at every post, so they must seldom change.
	asleep  atomic.Uint32 // asks for a doorbell when the peer publishes; the peer clears it
	stalled atomic.Uint32 // asks for a doorbell when the peer makes room; the peer clears it
	state   atomic.Uint32

	// A pipe adds these.
	wakeAt     atomic.Uint32 // the peer's count of consumed bytes from which stalled applies
	readBuffer atomic.Uint32
	controls   atomic.Uint32 // control messages written
	_          [2*cacheLine - 24]byte

	consumed atomic.Uint64 // a cursor into the peer's descriptor ring and payload, or bytes of its pipe
	_        [2*cacheLine - 8]byte

	replied atomic.Uint32 // bytes I have put in my replies
	_       [2*cacheLine - 4]byte

	repliesTaken atomic.Uint32 // bytes I have taken from the peer's replies
	_            [2*cacheLine - 4]byte

	copying atomic.Uint64 // my next descriptor's number<<32 | the key of the peer's grant that I am using, or 0
	_       [2*cacheLine - 8]byte
}

// The values of header.state.
const (
	stateOpen = iota
	stateShutdown
	stateClosed
	stateBadAccess
	stateBadProtocol
)

// A grant lets the peer copy to or from a part of the owner's arena itself.
type grant struct {
	keyAccess atomic.Uint64 // key<<32 | access, or 0
	span      atomic.Uint64 // offset<<32 | length
}

// A descriptor announces one step of a work request. Storing head publishes it.
type descriptor struct {
	head atomic.Uint64 // value<<32 | kind<<16 | lap
	body uint64        // key<<32 | length
}

// lap returns the stamp of descriptor number n, which counts passes round the ring.
// Until n is published its slot has the previous stamp; anything else is corruption.
func lap(n uint32) uint16 { return uint16(n/ringSlots + 1) }

type kind uint16

const (
	kindSendPart       kind = iota + 1 // payload: the bytes; more follow
	kindSend                           // payload: the last bytes
	kindSendInvalidate                 // as kindSend; value: the key
	kindWrite                          // payload: a target, then the bytes; value: bytes left in the Write
	kindImmediate                      // length: that of the Write, which is already done
	kindRead                           // payload: a target; value: bytes wanted
)

// targetSize is the size of a remote address in the payload ring.
const targetSize = 8

// A cursor counts the descriptors and payload bytes of one direction. Both wrap.
type cursor struct{ slots, bytes uint32 }

func (c cursor) pack() uint64      { return uint64(c.bytes)<<32 | uint64(c.slots) }
func unpackCursor(w uint64) cursor { return cursor{slots: uint32(w), bytes: uint32(w >> 32)} }

// padded rounds a payload up, so that the two sides never work in one cache line.
func padded(n int) uint32 { return uint32(n+cacheLine-1) &^ (cacheLine - 1) }

const (
	arenasAt     = int(unsafe.Sizeof(layout{}))
	segmentSize  = arenasAt + 2*arenaSize
	mappedSize   = int(unsafe.Sizeof(pipeLayout{})) // the rest is mapped when it is used
	segmentSeals = memfile.Seals
)

// A segment is one side's mapping.
type segment struct {
	*layout
	mapping []byte
}

// createSegment returns a new segment and its descriptor, for passing on.
func createSegment() (segment, int, error) {
	fd, err := unix.MemfdCreate("weft", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return segment{}, -1, os.NewSyscallError("memfd_create", err)
	}
	var s segment
	if err = os.NewSyscallError("ftruncate", unix.Ftruncate(fd, int64(segmentSize))); err == nil {
		if _, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, segmentSeals); err == nil {
			s, err = mapSegment(fd)
		}
	}
	if err != nil {
		unix.Close(fd)
		return segment{}, -1, err
	}
	return s, fd, nil
}

// openSegment maps a peer's segment.
func openSegment(fd int) (segment, error) {
	if !memfile.IsSealed(fd, segmentSize) {
		return segment{}, check.Violation("the peer's segment is not sealed memory of the right size")
	}
	return mapSegment(fd)
}

func mapSegment(fd int) (segment, error) {
	mapping, err := mapShared(mappedSize, func() (unsafe.Pointer, error) {
		return unix.MmapPtr(fd, 0, nil, uintptr(mappedSize), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	})
	if err != nil {
		return segment{}, err
	}
	// A core dump would fill in every hole. Failing to say so harms nothing else.
	_ = unix.Madvise(mapping, unix.MADV_DONTDUMP)
	return segment{layout: (*layout)(unsafe.Pointer(&mapping[0])), mapping: mapping}, nil
}

func (s segment) unmap() { unmapShared(s.mapping, mappedSize) }
