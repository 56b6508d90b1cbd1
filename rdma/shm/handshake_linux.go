package shm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/transport/socket"
	"github.com/weft/weft/internal/wait/attempt"
	"github.com/weft/weft/rdma"
)

// The handshake is three packets on the Unix socket:
//
//	listener: welcome, with a handle on its TCP socket   (or: unwelcome)
//	dialer:  request, with the segment
//	listener: accept                                     (or: reject)
//
// The dialer gives nothing away until the listener has proved itself.
type messageType uint8

const (
	msgWelcome messageType = iota + 1
	msgUnwelcome
	msgRequest
	msgAccept
	msgReject
)

const (
	maxPrivateData = 255
	network        = "unixpacket"
)

var magic = [8]byte{'w', 'e', 'f', 't', 's', 'h', 'm', '2'}

// A message is any packet of the handshake. Each type uses only some fields.
type message struct {
	kind messageType
	// A welcome suggests the port of from. A request gives both in full.
	from, to netip.AddrPort
	params   rdma.Params
}

// messageHeader is the wire form of a message, which private data follows.
type messageHeader struct {
	Magic             [8]byte
	Kind              messageType
	ReadsIn, ReadsOut uint8
	FromIP, ToIP      [16]byte
	FromPort, ToPort  uint16
}

const messageHeaderSize = 47

func (m message) encode() []byte {
	b, _ := binary.Append(nil, binary.BigEndian, messageHeader{ // cannot fail for a struct of fixed size
		Magic: magic, Kind: m.kind,
		ReadsIn: readDepth(m.params.ReadsIn), ReadsOut: readDepth(m.params.ReadsOut),
		FromIP: m.from.Addr().As16(), ToIP: m.to.Addr().As16(),
		FromPort: m.from.Port(), ToPort: m.to.Port(),
	})
	return append(b, m.params.PrivateData...)
}

func readDepth(n int) uint8 { return uint8(max(0, min(n, maxReads))) }

func decodeMessage(b []byte) (message, error) {
	var h messageHeader
	n, err := binary.Decode(b, binary.BigEndian, &h)
	if err != nil || h.Magic != magic || h.Kind < msgWelcome || h.Kind > msgReject ||
		max(h.ReadsIn, h.ReadsOut) > maxReads || len(b)-n > maxPrivateData {
		return message{}, check.Violation("the peer does not speak this version of weft's shared memory handshake")
	}
	return message{
		kind:   h.Kind,
		from:   netip.AddrPortFrom(netip.AddrFrom16(h.FromIP).Unmap(), h.FromPort),
		to:     netip.AddrPortFrom(netip.AddrFrom16(h.ToIP).Unmap(), h.ToPort),
		params: rdma.Params{PrivateData: slices.Clone(b[n:]), ReadsIn: int(h.ReadsIn), ReadsOut: int(h.ReadsOut)},
	}, nil
}

// agree returns the read depths that both sides' parameters allow.
func agree(mine, theirs rdma.Params) rdma.Params {
	return rdma.Params{
		ReadsIn:  min(int(readDepth(mine.ReadsIn)), theirs.ReadsOut),
		ReadsOut: min(int(readDepth(mine.ReadsOut)), theirs.ReadsIn),
	}
}

const noFile = -1

var errHungUp = check.Lost(attempt.ErrDropped)

func sendMessage(conn *net.UnixConn, m message, fd int) error {
	var rights []byte
	if fd != noFile {
		rights = unix.UnixRights(fd)
	}
	_, _, err := conn.WriteMsgUnix(m.encode(), rights, nil)
	if errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET) {
		return errHungUp
	}
	return err
}

// receiveMessage returns a message and the descriptor that came with it, or
// noFile. The caller closes the descriptor.
func receiveMessage(conn *net.UnixConn) (message, int, error) {
	packet, control := make([]byte, messageHeaderSize+maxPrivateData+1), make([]byte, unix.CmsgSpace(4))
	n, controlLen, flags, _, err := conn.ReadMsgUnix(packet, control)
	fds := passedFiles(control[:max(controlLen, 0)])
	var m message
	switch {
	case errors.Is(err, io.EOF), errors.Is(err, unix.ECONNRESET), err == nil && n == 0:
		err = errHungUp
	case errors.Is(err, os.ErrDeadlineExceeded):
		err = fmt.Errorf("the peer did not finish the handshake: %w", os.ErrDeadlineExceeded)
	case err != nil:
	case flags&unix.MSG_CTRUNC != 0 && len(fds) == 0:
		err = fmt.Errorf("no descriptor is free for the handshake (see ulimit -n): %w", unix.EMFILE)
	case len(fds) > 1:
		err = check.Violation("the peer passed too many descriptors")
	default:
		m, err = decodeMessage(packet[:n])
	}
	if err == nil && len(fds) == 1 {
		return m, fds[0], nil
	}
	for _, fd := range fds {
		unix.Close(fd)
	}
	return m, noFile, err
}

func passedFiles(control []byte) (fds []int) {
	messages, _ := unix.ParseSocketControlMessage(control) // the kernel wrote it
	for i := range messages {
		more, _ := unix.ParseUnixRights(&messages[i])
		fds = append(fds, more...)
	}
	return fds
}

func closeFile(fd int) {
	if fd != noFile {
		unix.Close(fd)
	}
}

// peerUser returns the user that the process at the other end ran as when it
// connected or listened.
func peerUser(conn *net.UnixConn) (user int, err error) {
	err = socket.Control(conn, func(fd int) error {
		cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err == nil {
			user = int(cred.Uid)
		}
		return err
	})
	return user, err
}

func (p Provider) trusts(user int) bool {
	return user == os.Geteuid() || slices.Contains(p.Users, user)
}
