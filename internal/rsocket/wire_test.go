package rsocket

import (
	"bytes"
	"encoding/hex"
	"strings"
	"testing"

	"github.com/weft/weft/rdma"
)

// What librdmacm sends by default, with made-up addresses and keys.
const cHello = "01 02 0180 000000 00  0000560000001000 00000a01 00000002  00007f0000002000 00000b02 00010000"

func fromHex(t testing.TB, text string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func TestHelloOfLibrdmacm(t *testing.T) {
	want := hello{
		credits: 384, table: rdma.Remote{Addr: 0x560000001000, Key: 0xa01}, slots: 2,
		first: span{rdma.Remote{Addr: 0x7f0000002000, Key: 0xb02}, 65536},
	}
	wire := fromHex(t, cHello)
	if got, err := parseHello(append(wire, make([]byte, 156)...)); got != want || err != nil {
		t.Fatalf("got %+v, %v", got, err)
	}
	if got := want.append(nil); !bytes.Equal(got, wire) {
		t.Fatalf("got %x", got)
	}
}

func TestEveryCountOfMapSlotsSurvivesTheWire(t *testing.T) {
	h, _ := parseHello(fromHex(t, cHello))
	for n := range MaxMapSlots + 1 {
		h.mapSlots = roundMapSlots(n)
		if got, err := parseHello(h.append(nil)); got != h || err != nil || h.mapSlots < n {
			t.Fatalf("%d slots became %d, %v", n, got.mapSlots, err)
		}
	}
}

func FuzzHello(f *testing.F) {
	f.Add(fromHex(f, cHello))
	f.Fuzz(func(t *testing.T, data []byte) {
		h, err := parseHello(data)
		if err != nil {
			return
		}
		if again, err := parseHello(h.append(nil)); again != h || err != nil {
			t.Fatalf("%+v became %+v, %v", h, again, err)
		}
	})
}
