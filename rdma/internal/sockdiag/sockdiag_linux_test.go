package sockdiag

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func addrOf(a net.Addr) netip.AddrPort { return a.(*net.TCPAddr).AddrPort() }

func listenShared(t *testing.T, address string) net.Listener {
	t.Helper()
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		return errors.Join(raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) }), err)
	}}
	config.SetMultipathTCP(false)
	ln, err := config.Listen(t.Context(), "tcp", address)
	must(t, err)
	t.Cleanup(func() { ln.Close() })
	return ln
}

func TestListenersThatShareAPortAreAllFound(t *testing.T) {
	const sharing = 100 // more than one packet holds
	at := addrOf(listenShared(t, "127.0.0.1:0").Addr())
	for range sharing - 1 {
		listenShared(t, at.String())
	}
	listenShared(t, netip.AddrPortFrom(netip.MustParseAddr("127.0.0.2"), at.Port()).String())
	one, err := Listener(ID{Local: at})
	if errors.Is(err, ErrNotFound) && os.Getenv("CI") == "" {
		t.Skip("this kernel has no sock_diag")
	}
	if err != nil || one.Local != at || int(one.User) != os.Geteuid() {
		t.Fatalf("found %+v, %v", one, err)
	}
	if all, err := Listeners(one.ID); err != nil || len(all) != sharing {
		t.Errorf("found %d listeners, %v; want %d", len(all), err, sharing)
	}
}

func TestAConnectionTellsWhatIsUnread(t *testing.T) {
	ln := listenShared(t, "127.0.0.1:0")
	client, err := net.Dial("tcp", ln.Addr().String())
	must(t, err)
	defer client.Close()
	server, err := ln.Accept()
	must(t, err)
	defer server.Close()
	_, err = client.Write([]byte("hello"))
	must(t, err)
	_, err = server.Read(make([]byte, 2))
	must(t, err)

	local, remote := addrOf(server.LocalAddr()), addrOf(server.RemoteAddr())
	s, err := Connection(local, remote)
	if errors.Is(err, ErrNotFound) && os.Getenv("CI") == "" {
		t.Skip("this kernel has no sock_diag")
	}
	if err != nil || s.Arrived != 5 || s.Unread != 3 {
		t.Errorf("found %+v, %v", s, err)
	}
	if s, err := Connection(netip.AddrPortFrom(local.Addr().Next(), local.Port()), remote); !errors.Is(err, ErrNotFound) {
		t.Errorf("at another address: %+v, %v", s, err)
	}
}

func FuzzAttributesAreSkippedWhole(f *testing.F) {
	f.Add([]byte{1}, uint64(5))
	f.Fuzz(func(t *testing.T, other []byte, arrived uint64) {
		bytesArrived(other) // must end, without a panic
		attribute := func(kind uint16, value []byte) []byte {
			b := binary.NativeEndian.AppendUint16(nil, uint16(unix.SizeofNlAttr+len(value)))
			b = append(binary.NativeEndian.AppendUint16(b, kind), value...)
			return append(b, make([]byte, -len(b)&3)...)
		}
		info := make([]byte, unix.SizeofTCPInfo)
		binary.NativeEndian.PutUint64(info[unsafe.Offsetof(unix.TCPInfo{}.Bytes_received):], arrived)
		both := append(attribute(infoAttribute+1, other[:min(len(other), packetSize)]), attribute(infoAttribute, info)...)
		if got := bytesArrived(both); got != arrived {
			t.Errorf("got %d, want %d", got, arrived)
		}
	})
}
