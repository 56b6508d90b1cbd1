package shm

import (
	"bufio"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// A portHolder is the listening TCP socket that an address leads to.
type portHolder struct {
	inode uint64
	user  int
}

// socketName returns where the holder's process listens for shared memory.
// Abstract names belong to a network namespace, as ports do.
func (h portHolder) socketName() string { return "@weft/shm/" + strconv.FormatUint(h.inode, 10) }

// openProof returns a handle that identifies a listening socket but can neither
// accept from it nor keep its port taken. Only those who may inspect this
// process can make one.
func openProof(socket syscall.Conn) (proof int, holder portHolder, err error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return noFile, holder, err
	}
	if controlErr := raw.Control(func(fd uintptr) {
		proof, err = unix.Open("/proc/self/fd/"+strconv.Itoa(int(fd)), unix.O_PATH|unix.O_CLOEXEC, 0)
	}); controlErr != nil || err != nil {
		return noFile, holder, errors.Join(controlErr, err)
	}
	if holder, err = provenHolder(proof); err != nil {
		closeFile(proof)
		return noFile, holder, err
	}
	return proof, holder, nil
}

// provenHolder returns the socket that proof is a handle on.
func provenHolder(proof int) (portHolder, error) {
	var (
		stat unix.Stat_t
		fs   unix.Statfs_t
	)
	if err := errors.Join(unix.Fstatfs(proof, &fs), unix.Fstat(proof, &stat)); err != nil {
		return portHolder{}, err
	}
	if fs.Type != unix.SOCKFS_MAGIC {
		return portHolder{}, unix.ENOTSOCK
	}
	return portHolder{inode: stat.Ino, user: int(stat.Uid)}, nil
}

// isLocal reports whether ip belongs to this network namespace. Trying to bind
// it would not tell, since a host may allow binding any address.
func isLocal(ip netip.Addr) bool {
	if ip.IsLoopback() {
		return true
	}
	if ip.Is6() && ip.IsLinkLocalUnicast() {
		return false // the same one may be a neighbour's on another link
	}
	addrs, _ := net.InterfaceAddrs() // with none, nothing is local
	return slices.ContainsFunc(addrs, func(a net.Addr) bool {
		network, ok := a.(*net.IPNet)
		return ok && network.IP.Equal(ip.AsSlice())
	})
}

// findHolder returns the socket that a TCP connection to a local address would
// reach, or ECONNREFUSED.
func findHolder(addr netip.AddrPort) (portHolder, error) {
	if holder, err := askSockDiag(addr); err == nil {
		return holder, nil
	}
	// A kernel without sock_diag gives the same error as a port without a listener.
	return searchProc(addr)
}

func searchProc(addr netip.AddrPort) (portHolder, error) {
	var tables []io.Reader
	for _, path := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		if f, err := os.Open(path); err == nil {
			defer f.Close()
			tables = append(tables, f)
		}
	}
	return searchTables(addr, tables...)
}

// diagRequest is struct nlmsghdr and struct inet_diag_req_v2.
type diagRequest struct {
	Header           unix.NlMsghdr
	Family, Protocol uint8
	_                [2]byte
	States           uint32
	Port             [2]byte
	_                [2]byte
	IP               [16]byte
	_                [16]byte
	Interface        uint32
	Cookie           uint64
}

// diagReply is struct nlmsghdr and struct inet_diag_msg.
type diagReply struct {
	Header      unix.NlMsghdr
	_           uint8
	State       uint8
	_           [62]byte
	User, Inode uint32
}

const (
	tcpListen     = 10
	loopbackIndex = 1 // in every network namespace
)

func askSockDiag(addr netip.AddrPort) (portHolder, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return portHolder{}, err
	}
	defer unix.Close(fd)

	request := diagRequest{Family: unix.AF_INET, Protocol: unix.IPPROTO_TCP, States: 1 << tcpListen, Cookie: ^uint64(0)}
	request.Header = unix.NlMsghdr{Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST}
	if addr.Addr().Is6() {
		request.Family = unix.AF_INET6
	}
	if addr.Addr().IsLoopback() {
		request.Interface = loopbackIndex // or a socket bound to that interface is missed
	}
	binary.BigEndian.PutUint16(request.Port[:], addr.Port())
	copy(request.IP[:], addr.Addr().AsSlice())
	packet, err := binary.Append(make([]byte, 0, 512), binary.NativeEndian, request)
	if err != nil {
		return portHolder{}, err
	}
	if _, err := unix.Write(fd, packet); err != nil {
		return portHolder{}, err
	}
	packet = packet[:cap(packet)]
	n, err := unix.Read(fd, packet) // the kernel has answered by the time the write returns
	if err != nil {
		return portHolder{}, err
	}
	var reply diagReply
	if _, err := binary.Decode(packet[:n], binary.NativeEndian, &reply); err != nil ||
		reply.Header.Type != unix.SOCK_DIAG_BY_FAMILY || reply.State != tcpListen {
		return portHolder{}, unix.ENOENT
	}
	return portHolder{inode: uint64(reply.Inode), user: int(reply.User)}, nil
}

// searchTables picks the best listener for addr from files like /proc/net/tcp.
// They do not say whether an IPv6 wildcard takes IPv4, so the listener checks.
func searchTables(addr netip.AddrPort, tables ...io.Reader) (portHolder, error) {
	var (
		best     portHolder
		bestRank int
	)
	for _, table := range tables {
		lines := bufio.NewScanner(table)
		lines.Scan() // the heading
		for lines.Scan() {
			bound, holder, ok := parseListener(lines.Text())
			if !ok {
				break // listeners come first
			}
			rank := 0
			switch ip := bound.Addr(); {
			case bound.Port() != addr.Port():
			case ip == addr.Addr():
				rank = 3
			case ip.IsUnspecified() && ip.Is4() == addr.Addr().Is4():
				rank = 2
			case ip.IsUnspecified() && ip.Is6():
				rank = 1
			}
			if rank > bestRank {
				best, bestRank = holder, rank
			}
		}
	}
	if bestRank == 0 {
		return portHolder{}, unix.ECONNREFUSED
	}
	return best, nil
}

func parseListener(line string) (bound netip.AddrPort, holder portHolder, ok bool) {
	fields := strings.Fields(line)
	if len(fields) < 10 || fields[3] != fmt.Sprintf("%02X", tcpListen) {
		return bound, holder, false
	}
	ipText, portText, _ := strings.Cut(fields[1], ":")
	words, ipErr := hex.DecodeString(ipText)
	port, portErr := strconv.ParseUint(portText, 16, 16)
	user, userErr := strconv.ParseUint(fields[7], 10, 32)
	inode, inodeErr := strconv.ParseUint(fields[9], 10, 64)
	for i := 0; i+4 <= len(words); i += 4 { // each word was printed as a number
		binary.NativeEndian.PutUint32(words[i:], binary.BigEndian.Uint32(words[i:]))
	}
	ip, ok := netip.AddrFromSlice(words)
	return netip.AddrPortFrom(ip.Unmap(), uint16(port)), portHolder{inode: inode, user: int(user)},
		ok && errors.Join(ipErr, portErr, userErr, inodeErr) == nil
}
