package beegfs

import (
	"encoding/binary"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
	"unicode/utf16"
)

const sampleConfig = `connMaxInternodeNum = 12
# connUseRDMA = false
sysMgmtdHost = mgmt01
connAuthFile                  = /etc/beegfs/conn#1.auth
connDisableAuthentication     = false
connMgmtdPort                 = 8008
connPortShift=100

connFallbackExpirationSecs    = 0
connInterfacesFile            =
	connRDMAInterfacesFile = nics
connNetFilterFile             = "nets"
connTcpOnlyFilterFile         =   # none yet
connUseRDMA                   =
connTCPFallbackEnabled        = False
connRDMABufNum                = 70
connRDMABufNum                = 36 # the last one counts
connRDMABufSize               = 65536
connRDMAFragmentSize          = 4096
connRDMAMetaBufNum            = default
connRDMAMetaBufSize           = 1024
connRDMAMetaFragmentSize      = none
connRDMATypeOfService         = 106
connRDMATimeouts              = 1000, 0,3000,4000,5000
`

func writeConfig(t *testing.T, encode func(string) string, text string) string {
	dir := t.TempDir()
	for name, text := range map[string]string{"conf": text, "nics": "ib0\n\nib1 # spare\n", "nets": "192.0.2.9/24\n2001:db8::1\n"} {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(encode(text)), 0o600))
	}
	return filepath.Join(dir, "conf")
}

func TestReadClientConfig(t *testing.T) {
	pool := PoolConfig{
		MaxConns: 12, FallbackExpiry: time.Nanosecond, DisableTCP: true, Interfaces: []string{"ib0", "ib1"},
		Allow: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24"), netip.MustParsePrefix("2001:db8::1/128")},
		Dialer: Dialer{
			Options: Options{
				Buffers:  Buffers{36, 65536, 4096},
				Timeouts: Timeouts{time.Second, 0, 3 * time.Second, 4 * time.Second, 5 * time.Second},
			},
			TypeOfService: 106,
		},
	}
	want := &ClientConfig{
		Storage: pool, Metadata: pool, AuthFile: "/etc/beegfs/conn#1.auth", PortShift: 100,
		Other: map[string]string{"connMgmtdPort": "8008", "connInterfacesFile": ""},
	}
	want.Metadata.Dialer.Options.Buffers = Buffers{36, 4096, 0}
	for name, encode := range map[string]func(string) string{
		"no last newline": strings.TrimSpace,
		"CRLF and BOM":    func(s string) string { return "\ufeff" + strings.ReplaceAll(s, "\n", "\r\n") },
		"CR":              strings.NewReplacer("\n", "\r").Replace,
		"odd spaces":      strings.NewReplacer("\n", " \t\n", " = ", "\u00a0=\u00a0").Replace,
		"UTF-16": func(s string) string {
			b, _ := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune("\ufeff"+s)))
			return string(b)
		},
	} {
		if got, err := ReadClientConfig(writeConfig(t, encode, sampleConfig)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v\nwant %+v", name, got, err, want)
		}
	}
}

func TestConfigErrorsNameTheCause(t *testing.T) {
	for text, want := range map[string]string{
		"\nconnRDMABufNum = 2":        `line 2: connRDMABufNum = "2": want a whole number from 3`,
		"connRDMABufSize = 8k":        "plain digits",
		"connRDMABufSize = 4000000":   "connRDMABufNum and connRDMABufSize",
		"connRDMAMetaBufNum = 20000":  "connRDMAMetaBufNum and connRDMAMetaBufSize",
		"connUseRDMA = maybe":         "true or false",
		"connUseRDMA true":            "NAME = VALUE",
		"connRDMATypeOfService = 256": "to 255",
		"connRDMATimeouts = 1,2,3":    "five numbers",
		"connRDMAKeyType = all":       "register, global or dma",
		"connNetFilterFile = nics":    "nics: line 1: want one network",
		"connNetFilterFile = absent":  "absent",
		"c\x00o\x00":                  "UTF-8",
	} {
		if _, err := ReadClientConfig(writeConfig(t, strings.Clone, text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func FuzzClientConfig(f *testing.F) {
	f.Add(sampleConfig, "192.0.2.0/24")
	f.Fuzz(func(t *testing.T, text, list string) {
		r := confReader{dir: "lists", read: func(path string, visit func(string) error) error {
			if path == "" {
				return eachLine([]byte(text), visit)
			}
			return eachLine([]byte(list), visit)
		}}
		cfg, err := r.load("")
		if err != nil {
			return
		}
		for _, d := range []Dialer{cfg.Storage.Dialer, cfg.Metadata.Dialer} {
			d.Options.KeyType = KeyRegister
			if _, err := d.Options.resolve(); err != nil {
				t.Errorf("read settings that do not work: %v", err)
			}
		}
	})
}
