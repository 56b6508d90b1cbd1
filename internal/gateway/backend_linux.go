package gateway

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/transport/socket"
)

// prepareSource lets a socket take a port that an earlier connection has just left and, if
// transparent, an address that is not this host's.
func prepareSource(raw syscall.RawConn, transparent bool) error {
	s := socket.Raw{RawConn: raw}
	err := socket.SetOption(s, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	if err == nil && transparent { // IPv6 has the same flag under another name
		err = socket.SetOption(s, unix.SOL_IP, unix.IP_TRANSPARENT, 1)
	}
	return err
}

func checkTransparent() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer unix.Close(fd)
	if err := unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_TRANSPARENT, 1); err != nil {
		return fmt.Errorf("--transparent needs the capability CAP_NET_RAW (%w); run as root, give the systemd unit AmbientCapabilities=CAP_NET_RAW, or use --source", err)
	}
	return nil
}

// routedHere asks what "ip route get TO from FROM" does. If it may not ask, it supposes so.
func routedHere(from, to netip.Addr) bool {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return true
	}
	defer unix.Close(fd)
	var answer [1024]byte
	if _, err = unix.Write(fd, routeQuery(from, to)); err == nil {
		_, _, err = unix.Recvfrom(fd, answer[:], unix.MSG_DONTWAIT) // the kernel has answered within the write
	}
	var route routeMessage
	_, _ = binary.Decode(answer[:], binary.NativeEndian, &route) // it fits
	return err != nil || route.Header.Type == unix.RTM_NEWROUTE && route.Route.Type == unix.RTN_LOCAL
}

type routeMessage struct {
	Header unix.NlMsghdr
	Route  unix.RtMsg
}

func routeQuery(from, to netip.Addr) []byte {
	bits, attribute := uint8(to.BitLen()), uint16(unix.SizeofRtAttr+to.BitLen()/8)
	message := routeMessage{
		unix.NlMsghdr{Len: unix.SizeofNlMsghdr + unix.SizeofRtMsg + 2*uint32(attribute), Type: unix.RTM_GETROUTE, Flags: unix.NLM_F_REQUEST},
		unix.RtMsg{Family: unix.AF_INET6, Dst_len: bits, Src_len: bits},
	}
	if to.Is4() {
		message.Route.Family = unix.AF_INET
	}
	query, _ := binary.Append(nil, binary.NativeEndian, message) // its size is fixed
	for kind, addr := range map[uint16]netip.Addr{unix.RTA_SRC: from, unix.RTA_DST: to} {
		query = binary.NativeEndian.AppendUint16(binary.NativeEndian.AppendUint16(query, attribute), kind)
		query = append(query, addr.AsSlice()...)
	}
	return query
}
