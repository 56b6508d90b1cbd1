package main

import "testing"

func TestSizes(t *testing.T) {
	for text, want := range map[string]int{
		"4096": 4096, "64k": 64 << 10, "64K": 64 << 10, "64KiB": 64 << 10, "64kB": 64_000, " 1 MB": 1_000_000, "1.5g": 3 << 29, "12b": 12,
		"": -1, "k": -1, "-1": -1, "nan": -1, "1e3": -1, "1,024": -1, "64 kilobytes": -1, "99999999999t": -1,
	} {
		got := sizeFlag(-1)
		if err := got.Set(text); int(got) != want || (err != nil) != (want < 0) {
			t.Errorf("%q is %d, %v; want %d", text, got, err, want)
		}
	}
}

func TestNetworks(t *testing.T) {
	var n networksFlag
	for _, text := range []string{"192.0.2.7/24, 2001:db8::1", "::ffff:198.51.100.1"} {
		if err := n.Set(text); err != nil {
			t.Fatal(err)
		}
	}
	if got := n.String(); got != "192.0.2.0/24,2001:db8::1/128,198.51.100.1/32" {
		t.Errorf("got %s", got)
	}
	for _, text := range []string{"", "lan", "192.0.2.0/33", "192.0.2.*"} {
		if n.Set(text) == nil {
			t.Errorf("%q was taken", text)
		}
	}
}

func TestWithPort(t *testing.T) {
	for address, want := range map[string]string{
		"host": "host:9", "host:1": "host:1", ":1": ":1", "::1": "[::1]:9", "[::1]": "[::1]:9", "/run/s": "/run/s", "gid:[fe80::1]:1": "gid:[fe80::1]:1",
	} {
		if got := withPort(address, 9); got != want {
			t.Errorf("%q became %q, want %q", address, got, want)
		}
	}
}

func TestABareNumberIsNotTakenForAHost(t *testing.T) {
	for _, args := range [][]string{
		{"nfs", "serve", "--backend=4444"}, {"nfs", "connect", "--server=127.0.0.1", "--listen=4444"},
		{"smb", "serve", "--backend=127.0.0.1", "--listen=4444"}, {"smb", "connect", "--server=4444"}, {"beegfs", "ping", "4444"},
	} {
		fail(t, command(t, args...), "is only a port")
	}
}
