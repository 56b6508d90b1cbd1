package main

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// newCredentials returns the flags of a loopback host that is its own authority.
func newCredentials(t *testing.T) tlsFlags {
	t.Helper()
	check := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	public, private, err := ed25519.GenerateKey(nil)
	check(err)
	template := &x509.Certificate{
		NotAfter: time.Now().Add(time.Hour), DNSNames: []string{"localhost"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, IsCA: true, BasicConstraintsValid: true,
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	check(err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	check(err)
	dir := t.TempDir()
	f := tlsFlags{cert: filepath.Join(dir, "cert"), key: filepath.Join(dir, "key"), ca: filepath.Join(dir, "cert")}
	check(os.WriteFile(f.cert, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), 0o600))
	check(os.WriteFile(f.key, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))
	return f
}

func (f tlsFlags) args() []string { return []string{"--cert", f.cert, "--key", f.key, "--ca", f.ca} }

func TestTLSFlags(t *testing.T) {
	good := newCredentials(t)
	if config, err := good.config(); err != nil || len(config.Certificates) != 1 {
		t.Errorf("got %v, %v", config, err)
	}
	for want, f := range map[string]tlsFlags{
		"needs all of":       {cert: good.cert, key: good.key},
		"--cert and --key":   {good.cert, newCredentials(t).key, good.ca},
		"no PEM certificate": {good.cert, good.key, good.key},
	} {
		if _, err := f.config(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestOnlyAPeerWithoutTLSIsAskedForCert(t *testing.T) {
	credentials := newCredentials(t)
	config, err := credentials.config()
	if err != nil {
		t.Fatal(err)
	}
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer ln.Close()
	connect := func() (client, server net.Conn) {
		if client, err = net.Dial("tcp", ln.Addr().String()); err == nil {
			server, err = ln.Accept()
		}
		if err != nil {
			t.Fatal(err)
		}
		return client, server
	}

	client, server := connect()
	failures := make(chan error, 2)
	go func() {
		_, err := secureServer(t.Context(), server, config)
		failures <- err
	}()
	_, err = secureClient(t.Context(), client, config, "another.name:1")
	failures <- err
	for range 2 {
		if err := <-failures; err == nil || !strings.Contains(err.Error(), "certificate") || strings.Contains(err.Error(), "--cert") {
			t.Errorf("with a wrong name, got %v", err)
		}
	}

	plain, alone := connect()
	plain.Close()
	if _, err := secureServer(t.Context(), alone, config); err == nil || !strings.Contains(err.Error(), "--cert") {
		t.Errorf("with a plain peer, got %v", err)
	}
}
