package sockdiag

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// An ID says where a socket is. Its addresses have no zone.
type ID struct {
	Local, Remote netip.AddrPort
	Interface     uint32 // 0 unless it is bound to one
}

// A Socket is what the kernel tells of one.
type Socket struct {
	ID
	User, Inode uint32

	// These count the bytes of a connection.
	Arrived uint64 // since the socket was made
	Unread  uint32
}

// ErrNotFound is also what a kernel without sock_diag says.
var ErrNotFound = errors.New("the kernel lists no such TCP socket")

// Listener returns the socket that a connection from id.Remote to id.Local would reach.
func Listener(id ID) (Socket, error) {
	return first(ask(0, unix.BPF_TCP_LISTEN, id))
}

// Listeners returns all that listen at exactly id, as with SO_REUSEPORT.
func Listeners(id ID) ([]Socket, error) {
	sockets, err := ask(unix.NLM_F_DUMP, unix.BPF_TCP_LISTEN, id)
	return slices.DeleteFunc(sockets, func(s Socket) bool { return s.ID != id }), err
}

// Connection returns an established socket, whatever interface it is bound to.
func Connection(local, remote netip.AddrPort) (Socket, error) {
	id := ID{Local: withoutZone(local), Remote: withoutZone(remote)}
	sockets, err := ask(unix.NLM_F_DUMP, unix.BPF_TCP_ESTABLISHED, id)
	return first(slices.DeleteFunc(sockets, func(s Socket) bool { return s.Local != id.Local || s.Remote != id.Remote }), err)
}

func withoutZone(a netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(a.Addr().WithZone(""), a.Port())
}

func first(sockets []Socket, err error) (Socket, error) {
	switch {
	case err != nil:
		return Socket{}, err
	case len(sockets) == 0:
		return Socket{}, ErrNotFound
	}
	return sockets[0], nil
}

// These follow inet_diag_sockid, inet_diag_req_v2 and inet_diag_msg of linux/inet_diag.h.
type (
	sockID struct {
		LocalPort, RemotePort [2]byte
		LocalIP, RemoteIP     [16]byte
		Interface             uint32
		Cookie                uint64
	}
	request struct {
		Header                      unix.NlMsghdr
		Family, Protocol, Extras, _ uint8
		States                      uint32
		ID                          sockID
	}
	answer struct {
		Family, State, _, _       uint8
		ID                        sockID
		_, Unread, _, User, Inode uint32
	}
)

const (
	noCookie = ^uint64(0)

	// infoAttribute is INET_DIAG_INFO, which holds a tcp_info.
	infoAttribute = 2

	// packetSize is netlink's NLMSG_GOODSIZE at most.
	packetSize = 8 << 10
)

// ask looks one socket up or, with NLM_F_DUMP, lists those that have id's family and ports.
func ask(flags uint16, state uint8, id ID) (sockets []Socket, err error) {
	r := request{Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP, States: 1 << state, ID: sockID{Interface: id.Interface, Cookie: noCookie}}
	r.Header = unix.NlMsghdr{Len: uint32(binary.Size(r)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST | flags}
	r.ID.LocalPort, r.ID.LocalIP = encodeAddr(id.Local)
	r.ID.RemotePort, r.ID.RemoteIP = encodeAddr(id.Remote)
	if id.Local.Addr().Is4() {
		r.Family = unix.AF_INET
	}
	if state == unix.BPF_TCP_ESTABLISHED {
		r.Extras = 1 << (infoAttribute - 1)
	}
	packet, _ := binary.Append(make([]byte, 0, packetSize), binary.NativeEndian, r) // its size is fixed

	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	defer unix.Close(fd)
	if _, err := unix.Write(fd, packet); err != nil {
		return nil, os.NewSyscallError("write", err)
	}
	for packet = packet[:packetSize]; ; {
		n, err := unix.Read(fd, packet) // the kernel makes each packet within the call before
		if err != nil {
			return nil, os.NewSyscallError("read", err)
		}
		messages, err := syscall.ParseNetlinkMessage(packet[:n])
		if err != nil {
			return nil, err
		}
		for _, m := range messages {
			var a answer
			size, err := binary.Decode(m.Data, binary.NativeEndian, &a)
			if err != nil || m.Header.Type != unix.SOCK_DIAG_BY_FAMILY { // the end, or an error
				return sockets, nil
			}
			if a.State == state {
				sockets = append(sockets, a.socket(m.Data[size:]))
			}
		}
		if flags&unix.NLM_F_DUMP == 0 {
			return sockets, nil
		}
	}
}

func (a *answer) socket(attributes []byte) Socket {
	id := ID{a.decodeAddr(a.ID.LocalPort, a.ID.LocalIP), a.decodeAddr(a.ID.RemotePort, a.ID.RemoteIP), a.ID.Interface}
	return Socket{ID: id, User: a.User, Inode: a.Inode, Arrived: bytesArrived(attributes), Unread: a.Unread}
}

func encodeAddr(addr netip.AddrPort) (port [2]byte, ip [16]byte) {
	binary.BigEndian.PutUint16(port[:], addr.Port())
	copy(ip[:], addr.Addr().AsSlice())
	return port, ip
}

func (a *answer) decodeAddr(port [2]byte, ip [16]byte) netip.AddrPort {
	addr := netip.AddrFrom16(ip)
	if a.Family == unix.AF_INET {
		addr = netip.AddrFrom4([4]byte(ip[:4]))
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(port[:]))
}

func bytesArrived(attributes []byte) uint64 {
	const at = unix.SizeofNlAttr + int(unsafe.Offsetof(unix.TCPInfo{}.Bytes_received))
	for len(attributes) >= at+8 {
		size, kind := int(binary.NativeEndian.Uint16(attributes)), binary.NativeEndian.Uint16(attributes[2:])
		if kind == infoAttribute && size >= at+8 {
			return binary.NativeEndian.Uint64(attributes[at:])
		}
		attributes = attributes[min(max((size+3)&^3, unix.SizeofNlAttr), len(attributes)):]
	}
	return 0
}
