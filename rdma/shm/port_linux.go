package shm

import (
	"bufio"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/addrs"
	"github.com/weft/weft/internal/transport/socket"
	"github.com/weft/weft/rdma/internal/sockdiag"
)

// A portHolder is the listening TCP socket that an address leads to.
type portHolder struct {
	inode uint64
	user  int
	bound sockdiag.ID // known only from sock_diag
}

// openProof returns a handle that identifies a listening socket but can neither
// accept from it nor keep its port taken. Only those who may inspect this
// process can make one.
func openProof(listener syscall.Conn) (proof int, holder portHolder, err error) {
	err = socket.Control(listener, func(fd int) (err error) {
		proof, err = unix.Open("/proc/self/fd/"+strconv.Itoa(fd), unix.O_PATH|unix.O_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return noFile, holder, err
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

// isLocal reports whether ip belongs to this network namespace.
func isLocal(ip netip.Addr) bool {
	if ip.IsLoopback() {
		return true
	}
	if ip.Is6() && ip.IsLinkLocalUnicast() {
		return false // the same one may be a neighbour's on another link
	}
	return addrs.IsAssigned(ip)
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

const loopbackIndex = 1 // in every network namespace

// askSockDiag finds the holder of addr. The source port is random, so that dialers are
// spread over the sockets that share a port, as TCP's are.
func askSockDiag(addr netip.AddrPort) (portHolder, error) {
	id := sockdiag.ID{Local: addr, Remote: netip.AddrPortFrom(netip.Addr{}, uint16(rand.Uint32()))}
	if addr.Addr().IsLoopback() {
		id.Interface = loopbackIndex // or a socket bound to that interface is missed
	}
	s, err := sockdiag.Listener(id)
	return holderOf(s), err
}

func holderOf(s sockdiag.Socket) portHolder {
	return portHolder{inode: uint64(s.Inode), user: int(s.User), bound: s.ID}
}

// others returns the sockets that share h's address through SO_REUSEPORT.
func (h portHolder) others() (others []portHolder) {
	sharing, _ := sockdiag.Listeners(h.bound) // without sock_diag, none are known
	for _, s := range sharing {
		if o := holderOf(s); o.inode != h.inode && o.user == h.user {
			others = append(others, o)
		}
	}
	return others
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
	if len(fields) < 10 || fields[3] != fmt.Sprintf("%02X", unix.BPF_TCP_LISTEN) {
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
