package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/spf13/cobra"
)

// tlsFlags turn on mutual TLS.
type tlsFlags struct{ cert, key, ca string }

func (f *tlsFlags) register(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.cert, "cert", "", "use mutual TLS, with this end's certificate in the PEM `FILE`")
	cmd.Flags().StringVar(&f.key, "key", "", "read the key for --cert from the PEM `FILE`")
	cmd.Flags().StringVar(&f.ca, "ca", "", "accept only peers certified by an authority in the PEM `FILE`")
}

// config returns a configuration for either end, or nil if no flag was given. A
// client must still set ServerName.
func (f *tlsFlags) config() (*tls.Config, error) {
	if *f == (tlsFlags{}) {
		return nil, nil
	}
	if f.cert == "" || f.key == "" || f.ca == "" {
		return nil, errors.New("mutual TLS needs all of --cert, --key and --ca")
	}
	pair, err := tls.LoadX509KeyPair(f.cert, f.key)
	if err != nil {
		return nil, fmt.Errorf("--cert and --key: %w", err)
	}
	pem, err := os.ReadFile(f.ca)
	if err != nil {
		return nil, fmt.Errorf("--ca: %w", err)
	}
	authorities := x509.NewCertPool()
	if !authorities.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("--ca: %s holds no PEM certificate", f.ca)
	}
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{pair},
		RootCAs: authorities, ClientCAs: authorities, ClientAuth: tls.RequireAndVerifyClientCert,
	}, nil
}

const tlsHandshakeTimeout = 10 * time.Second

// secureClient runs the handshake with the server at address, unless config is nil.
// It closes conn if it fails.
func secureClient(ctx context.Context, conn net.Conn, config *tls.Config, address string) (net.Conn, error) {
	if config == nil {
		return conn, nil
	}
	host, _, _ := net.SplitHostPort(address) // a socket path has none
	config = config.Clone()
	config.ServerName = cmp.Or(host, "localhost")
	return shakeHands(ctx, tls.Client(conn, config))
}

// secureServer is secureClient for the other end.
func secureServer(ctx context.Context, conn net.Conn, config *tls.Config) (net.Conn, error) {
	if config == nil {
		return conn, nil
	}
	return shakeHands(ctx, tls.Server(conn, config))
}

func shakeHands(ctx context.Context, conn *tls.Conn) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, tlsHandshakeTimeout)
	defer cancel()
	if err := conn.HandshakeContext(ctx); err != nil {
		conn.Close()
		// A certificate that either end turns down shows that both use TLS.
		var alert *net.OpError
		if errors.As(err, new(*tls.CertificateVerificationError)) || errors.As(err, &alert) && alert.Op == "remote error" {
			return nil, fmt.Errorf("TLS handshake: %w", err)
		}
		return nil, fmt.Errorf("TLS handshake (do both ends have --cert?): %w", err)
	}
	return conn, nil
}
