package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weft/weft/cmd/weft/internal/supervisor"
	"github.com/weft/weft/internal/gateway"
)

// identityHelp ends the help of a command that has registerBackend's flags.
const identityHelp = `The backend sees every client at the gateway's own address, and gives it that address's
rights, unless you give --transparent or --source. With --transparent, first run:

  ip rule add from 127.0.0.0/8 iif lo table 123
  ip route add local 0.0.0.0/0 dev lo table 123`

// gatewayFlags are the flags of the serve and connect commands of nfs and smb.
type gatewayFlags struct {
	serviceFlags
	listen, peer string
	transparent  bool
	sources      sourcesFlag
	memory       sizeFlag
	credits      int
}

func (f *gatewayFlags) register(cmd *cobra.Command) {
	f.serviceFlags.register(cmd)
	f.registerMaxClients(cmd)
}

func (f *gatewayFlags) registerBackend(cmd *cobra.Command, port int) {
	flags := cmd.Flags()
	flags.StringVar(&f.peer, "backend", "", fmt.Sprintf("forward to the TCP server at `ADDR`; the port is %d by default", port))
	flags.BoolVar(&f.transparent, "transparent", false, "let the backend, on loopback, see each client's own address; needs CAP_NET_RAW and the routing commands above")
	flags.Var(&f.sources, "source", "let the backend see a network's clients at an address of this host, written `CIDR=IP`; may be repeated")
	_ = cmd.MarkFlagRequired("backend")
}

func (f *gatewayFlags) registerServer(cmd *cobra.Command, listen, ports string) {
	cmd.Flags().StringVar(&f.listen, "listen", listen, "accept TCP clients at `ADDR`")
	cmd.Flags().StringVar(&f.peer, "server", "", "forward to the RDMA server at `ADDR`; the port is "+ports)
	_ = cmd.MarkFlagRequired("server")
}

// checkAddresses says what is wrong with --listen and the peer's address, and gives
// each its usual port. With a port of 0 the transport chooses, and it stays as it is.
func (f *gatewayFlags) checkAddresses(listenPort int, peerFlag string, peerPort int) error {
	complete := func(address *string, port int) error {
		if *address == "" && port == 0 {
			return nil // every address
		}
		full, err := checkedWithPort(*address, port)
		if port != 0 {
			*address = full
		}
		return err
	}
	return cmp.Or(ofFlag("listen", complete(&f.listen, listenPort)), ofFlag(peerFlag, complete(&f.peer, peerPort)))
}

// gatewaySpec returns all of a serve command's spec but Open.
func (f *gatewayFlags) gatewaySpec(listenPort, backendPort int) (supervisor.Spec, error) {
	if err := f.checkAddresses(listenPort, "backend", backendPort); err != nil {
		return supervisor.Spec{}, err
	}
	backend := gateway.Backend{Address: f.peer, Transparent: f.transparent, Sources: f.sources}
	probe := func(ctx context.Context) error { return closeAtOnce(backend.Dial(ctx, nil, 0)) }
	return supervisor.Spec{Settings: f.settings(backend), Probe: probe, ChecksHosts: true}, backend.Check()
}

// connectorSpec returns all of a connect command's spec but Open.
func (f *gatewayFlags) connectorSpec(listenPort, serverPort int, dial func(context.Context, string, string) (net.Conn, error)) (supervisor.Spec, error) {
	err := f.checkAddresses(listenPort, "server", serverPort)
	network, server := f.provider.network(), f.peer
	probe := func(ctx context.Context) error { return closeAtOnce(dial(ctx, network, server)) }
	return supervisor.Spec{Settings: f.settings(gateway.Backend{Address: server}), Probe: probe}, err
}

// blameFlag names the flag behind an error of a gateway's options, which knows only their fields.
func blameFlag(err error) error {
	if err == nil {
		return nil
	}
	words := strings.ReplaceAll(strings.ToLower(err.Error()), "maxtransfer", "max-transfer")
	for _, flag := range []string{"memory", "credits", "inline", "fragment", "max-transfer", "keepalive"} {
		if strings.Contains(words, flag) {
			return ofFlag(flag, err)
		}
	}
	return err
}

// closeAtOnce is for what was opened only to see that it can be.
func closeAtOnce(conn io.Closer, err error) error {
	if err == nil {
		conn.Close()
	}
	return err
}

// An rdmaGateway accepts RDMA clients.
type rdmaGateway[L supervisor.Listener] interface {
	Listen(ctx context.Context, network, address string) (L, error)
	Serve(context.Context, L) error
}

func openGateway[L supervisor.Listener](ctx context.Context, in *supervisor.Instance, g rdmaGateway[L], f *gatewayFlags) (func(context.Context) error, error) {
	ln, err := listenRDMA(ctx, in, g.Listen, f.provider.network(), f.listen)
	return func(ctx context.Context) error { return g.Serve(ctx, ln) }, err
}

func openConnector(in *supervisor.Instance, serve func(context.Context, net.Listener) error, address string) (func(context.Context) error, error) {
	ln, err := in.ListenPlain("tcp", address)
	return func(ctx context.Context) error { return serve(ctx, ln) }, err
}

// statsMetrics makes metrics from the fields of a gateway's Stats.
type statsMetrics[S any] struct {
	in     *supervisor.Instance
	prefix string
	stats  func() S
}

func (m statsMetrics[S]) counter(name, help string, read func(S) uint64) {
	m.in.Counter(m.prefix+name, help, func() uint64 { return read(m.stats()) })
}

func (m statsMetrics[S]) gauge(name, help string, read func(S) int) {
	m.in.Gauge(m.prefix+name, help, func() int { return read(m.stats()) })
}

func (m statsMetrics[S]) latency() {
	m.in.Service.Latency = m.in.Histogram(m.prefix+"request", "Time from passing a request on to passing its response back, for a sample of requests.")
}
