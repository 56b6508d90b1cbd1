package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/weft/weft/cmd/weft/internal/supervisor"
	"github.com/weft/weft/smb"
	"github.com/weft/weft/smbdirect"
)

const smbTCPPort = 445

func newSMBCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "smb",
		Short: "Carry SMB over RDMA for servers and clients that know only TCP",
		Example: `  # Put RDMA in front of Samba on this host
  weft smb serve --backend 127.0.0.1 --allow 192.0.2.0/24 --transparent`,
	}
	cmd.AddCommand(runsAlone(new(smbServe)), runsAlone(new(smbConnect)))
	return cmd
}

type smbFlags struct {
	gatewayFlags
	fragment    sizeFlag
	maxTransfer sizeFlag
	keepAlive   time.Duration
}

func (f *smbFlags) register(cmd *cobra.Command) {
	f.gatewayFlags.register(cmd)
	f.memory, f.fragment, f.maxTransfer = 256<<20, 8<<10, 8<<20
	flags := cmd.Flags()
	flags.Var(&f.memory, "memory", "hold at most `SIZE` of TCP messages and RDMA transfers, over all clients")
	flags.Var(&f.fragment, "fragment", "offer to carry messages in fragments of up to `SIZE`")
	flags.Var(&f.maxTransfer, "max-transfer", "move at most `SIZE` in one RDMA Read or Write")
	flags.Var(newCountFlag(&f.credits, 128), "credits", "let each peer have `N` fragments in flight")
	flags.DurationVar(&f.keepAlive, "keepalive", 2*time.Minute, "ask a peer that has been silent for `TIME` for a sign of life")
}

// options leaves out what the daemon may change while the service runs.
func (f *smbFlags) options(log *slog.Logger) smb.Options {
	return smb.Options{
		Memory: int(f.memory), TypeOfService: uint8(f.tos), Log: log,
		Transport: smbdirect.Options{
			Credits: f.credits, FragmentSize: int(f.fragment), MaxTransfer: int(f.maxTransfer), KeepAlive: f.keepAlive,
		},
	}
}

type smbServe struct{ smbFlags }

func (f *smbServe) command() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve --backend HOST[:PORT]",
		Short: "Accept SMB Direct, and forward it to a TCP server",
		Long:  "Accept SMB Direct, and forward it to a TCP server, the backend.\n\n" + identityHelp,
		Example: `  weft smb serve --backend 127.0.0.1 --allow 192.0.2.0/24 --transparent

  # Then, on a client
  mount -t cifs -o rdma,vers=3.1.1,user=alice //server/share /mnt`,
		Args: cobra.NoArgs,
	}
	f.register(cmd)
	cmd.Flags().StringVar(&f.listen, "listen", "", "accept RDMA clients at `ADDR` (default every address); without a port, at 5445 and on RoCE and InfiniBand also at 445")
	f.registerBackend(cmd, smbTCPPort)
	return cmd
}

func (f *smbServe) spec([]string) (supervisor.Spec, error) {
	spec, err := f.gatewaySpec(0, smbTCPPort)
	spec.Open = func(ctx context.Context, in *supervisor.Instance) (func(context.Context) error, error) {
		gateway := &smb.Gateway{Options: f.options(in.Log)}
		smbMetrics(in, gateway.Stats)
		serve, err := openGateway(ctx, in, gateway, &f.gatewayFlags)
		return serve, explainPort445(f.listen, err)
	}
	return spec, cmp.Or(err, blameFlag(f.options(nil).Validate()))
}

// explainPort445 names the cure for asking for Samba's own port, which iWARP would need on TCP.
func explainPort445(address string, err error) error {
	if strings.HasSuffix(address, ":445") && errors.Is(err, syscall.EADDRINUSE) {
		return fmt.Errorf("%w; if Samba has it, leave the port out, and the gateway takes 445 only on RoCE and InfiniBand", err)
	}
	return err
}

type smbConnect struct{ smbFlags }

func (f *smbConnect) command() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "connect --server HOST[:PORT]",
		Short: "Accept SMB over TCP, and forward it to an SMB Direct server",
		Example: `  weft smb connect --listen 127.0.0.1:4450 --server server

  # Then, on the same host
  smbclient -p 4450 -U alice //127.0.0.1/share`,
		Args: cobra.NoArgs,
	}
	f.register(cmd)
	f.registerServer(cmd, "127.0.0.1:4450", "by default 5445 on iWARP, and otherwise 445 and then 5445")
	return cmd
}

func (f *smbConnect) spec([]string) (supervisor.Spec, error) {
	spec, err := f.connectorSpec(smbTCPPort, 0, (&smbdirect.Dialer{TypeOfService: uint8(f.tos)}).DialContext)
	spec.Open = func(_ context.Context, in *supervisor.Instance) (func(context.Context) error, error) {
		connector := &smb.Connector{Network: f.provider.network(), Options: f.options(in.Log)}
		smbMetrics(in, connector.Stats)
		return openConnector(in, connector.Serve, f.listen)
	}
	return spec, cmp.Or(err, blameFlag(f.options(nil).Validate()))
}

func smbMetrics(in *supervisor.Instance, stats func() smb.Stats) {
	m := statsMetrics[smb.Stats]{in, "smb_", stats}
	m.latency()
	m.gauge("clients", "Clients connected.", func(s smb.Stats) int { return s.Clients })
	m.gauge("pool_bytes", "Memory held for TCP messages and RDMA transfers.", func(s smb.Stats) int { return s.Memory })
	m.counter("accepted", "Clients let in.", func(s smb.Stats) uint64 { return s.Accepted })
	m.counter("refused", "Clients turned away.", func(s smb.Stats) uint64 { return s.Refused })
	m.counter("failed", "Connections that ended in an error.", func(s smb.Stats) uint64 { return s.Failed })
	m.counter("messages_received", "Messages that came over SMB Direct.", func(s smb.Stats) uint64 { return s.Transport.MessagesReceived })
	m.counter("messages_sent", "Messages that went over SMB Direct.", func(s smb.Stats) uint64 { return s.Transport.MessagesSent })
	m.counter("direct_read_bytes", "Data of SMB READs that moved by RDMA Write.", func(s smb.Stats) uint64 { return s.DirectReadBytes })
	m.counter("direct_write_bytes", "Data of SMB WRITEs that moved by RDMA Read.", func(s smb.Stats) uint64 { return s.DirectWriteBytes })
	m.counter("invalidations", "Messages that invalidated a token.", func(s smb.Stats) uint64 { return s.Transport.Invalidations })
	m.counter("keepalives", "Signs of life asked for.", func(s smb.Stats) uint64 { return s.Transport.KeepAlives })
}
