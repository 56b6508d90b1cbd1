package peers

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/weft/weft/rdma"
)

const (
	pings           = 5
	pingMessageSize = 16
)

func TestRping(t *testing.T) {
	for _, size := range []int{61, 65535} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			eachMeeting(t, func(t *testing.T, m meeting) {
				cmd := command("rping %s -a %v -p %d -S %d -C %d -V -v",
					m.theirs("-s", "-c"), m.addr.Addr(), m.addr.Port(), size, pings)
				var output strings.Builder
				cmd.Stdout = &output // apart from stderr, which would cut into its lines
				s, p := m.endpoint(t, cmd)
				if m.weDial {
					ping(t, s, size)
				} else {
					pong(t, s, size)
				}
				// It exits with status 0 even if it was cut short.
				p.succeed()
				for k := range pings {
					if !strings.Contains(output.String(), "ping data: "+string(pingText(k, size)[:size-1])) {
						t.Errorf("rping did not print ping %d", k)
					}
				}
			})
		})
	}
}

func pingText(k, size int) []byte {
	text := fmt.Appendf(nil, "rdma-ping-%d: ", k)
	for i := k; len(text) < size-1; i++ {
		text = append(text, byte('A'+i%58))
	}
	return append(text, 0)
}

// ping offers a buffer for the server to Read, and then one for it to Write.
func ping(t *testing.T, s *side, size int) {
	source, sink := s.alloc(size, rdma.AccessRemoteRead), s.alloc(size, rdma.AccessRemoteWrite)
	for k := range pings {
		copy(source.Data, pingText(k, size))
		for _, r := range []rdma.Region{source, sink} {
			offer := binary.BigEndian.AppendUint64(nil, r.Remote.Addr)
			offer = binary.BigEndian.AppendUint32(offer, r.Remote.Key)
			s.send(binary.BigEndian.AppendUint32(offer, uint32(size)))
			s.receive()
		}
		if !bytes.Equal(sink.Data, source.Data) {
			t.Fatalf("ping %d came back as %.80q", k, sink.Data)
		}
	}
	must(t, s.Shutdown(s.ctx))
}

func pong(t *testing.T, s *side, size int) {
	buf := s.alloc(size, 0)
	for k := range pings {
		for _, op := range []rdma.Op{rdma.OpRead, rdma.OpWrite} {
			offer := s.receive()
			if len(offer) != pingMessageSize || binary.BigEndian.Uint32(offer[12:]) != uint32(size) {
				t.Fatalf("rping offers %x", offer)
			}
			at := rdma.Remote{Addr: binary.BigEndian.Uint64(offer), Key: binary.BigEndian.Uint32(offer[8:])}
			s.do(rdma.Work{Op: op, Local: buf.Slice(0, size), Remote: at})
			s.send(make([]byte, pingMessageSize))
		}
		if !bytes.Equal(buf.Data, pingText(k, size)) {
			t.Fatalf("ping %d arrived as %.80q", k, buf.Data)
		}
	}
	if err := s.end(); !errors.Is(err, io.EOF) {
		t.Errorf("the connection ended with %v, want io.EOF", err)
	}
}
