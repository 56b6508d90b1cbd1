package main

import (
	"cmp"
	"context"
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/weft/weft/cmd/weft/internal/supervisor"
	"github.com/weft/weft/nfs"
	"github.com/weft/weft/rpcrdma"
)

const nfsTCPPort = 2049

func newNFSCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "nfs",
		Short: "Carry NFS over RDMA for servers and clients that know only TCP",
		Example: `  # Put RDMA in front of the NFS server on this host
  weft nfs serve --backend 127.0.0.1 --allow 192.0.2.0/24 --transparent`,
	}
	cmd.AddCommand(runsAlone(new(nfsServe)), runsAlone(new(nfsConnect)))
	return cmd
}

type nfsFlags struct {
	gatewayFlags
	inline sizeFlag
}

func (f *nfsFlags) register(cmd *cobra.Command) {
	f.gatewayFlags.register(cmd)
	f.memory, f.inline = 128<<20, 4<<10
	flags := cmd.Flags()
	flags.Var(&f.memory, "memory", "hold at most `SIZE` of large messages, over all clients")
	flags.Var(&f.inline, "inline", "offer to send messages of up to `SIZE` in one piece, without an RDMA Read or Write")
	flags.Var(newCountFlag(&f.credits, 32), "credits", "let each client have `N` calls in flight")
}

// options leaves out what the daemon may change while the service runs.
func (f *nfsFlags) options(log *slog.Logger) nfs.Options {
	return nfs.Options{
		Memory: int(f.memory), TypeOfService: uint8(f.tos), Log: log,
		Transport: rpcrdma.Options{Credits: f.credits, InlineSize: int(f.inline)},
	}
}

type nfsServe struct{ nfsFlags }

func (f *nfsServe) command() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve --backend HOST[:PORT]",
		Short: "Accept NFS over RDMA, and forward it to a TCP server",
		Long: `Accept NFS over RDMA, and forward it to a TCP server, the backend.
For Linux's RDMA clients, the backend's export needs the option "insecure".

` + identityHelp,
		Example: `  weft nfs serve --backend 127.0.0.1 --allow 192.0.2.0/24 --transparent

  # Then, on a client
  mount -t nfs -o proto=rdma,port=20049 server:/export /mnt`,
		Args: cobra.NoArgs,
	}
	f.register(cmd)
	cmd.Flags().StringVar(&f.listen, "listen", ":20049", "accept RDMA clients at `ADDR`")
	f.registerBackend(cmd, nfsTCPPort)
	return cmd
}

func (f *nfsServe) spec([]string) (supervisor.Spec, error) {
	spec, err := f.gatewaySpec(nfs.Port, nfsTCPPort)
	spec.Open = func(ctx context.Context, in *supervisor.Instance) (func(context.Context) error, error) {
		gateway := &nfs.Gateway{Options: f.options(in.Log)}
		nfsMetrics(in, gateway.Stats)
		return openGateway(ctx, in, gateway, &f.gatewayFlags)
	}
	return spec, cmp.Or(err, blameFlag(f.options(nil).Validate()))
}

type nfsConnect struct {
	nfsFlags
	insecure bool
}

func (f *nfsConnect) command() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "connect --server HOST[:PORT]",
		Short: "Accept NFS over TCP, and forward it to an RDMA server",
		Example: `  weft nfs connect --listen 127.0.0.1:2049 --server server:20049

  # Then, on the same host
  mount -t nfs -o vers=4.2 127.0.0.1:/export /mnt`,
		Args: cobra.NoArgs,
	}
	f.register(cmd)
	f.registerServer(cmd, "127.0.0.1:2049", "20049 by default")
	cmd.Flags().BoolVar(&f.insecure, "insecure", false, "let in clients on unprivileged ports, although Linux's RDMA server treats every client as privileged")
	return cmd
}

func (f *nfsConnect) spec([]string) (supervisor.Spec, error) {
	spec, err := f.connectorSpec(nfsTCPPort, nfs.Port, (&rpcrdma.Dialer{TypeOfService: uint8(f.tos)}).DialContext)
	spec.Open = func(_ context.Context, in *supervisor.Instance) (func(context.Context) error, error) {
		connector := &nfs.Connector{Network: f.provider.network(), Insecure: f.insecure, Options: f.options(in.Log)}
		nfsMetrics(in, connector.Stats)
		return openConnector(in, connector.Serve, f.listen)
	}
	return spec, cmp.Or(err, blameFlag(f.options(nil).Validate()))
}

func nfsMetrics(in *supervisor.Instance, stats func() nfs.Stats) {
	m := statsMetrics[nfs.Stats]{in, "nfs_", stats}
	m.latency()
	m.gauge("clients", "Clients connected.", func(s nfs.Stats) int { return s.Clients })
	m.gauge("pool_bytes", "Memory held for large messages.", func(s nfs.Stats) int { return s.Memory })
	m.counter("accepted", "Clients let in.", func(s nfs.Stats) uint64 { return s.Accepted })
	m.counter("refused", "Clients turned away.", func(s nfs.Stats) uint64 { return s.Refused })
	m.counter("failed", "Connections that ended in an error.", func(s nfs.Stats) uint64 { return s.Failed })
	m.counter("calls", "RPC calls.", func(s nfs.Stats) uint64 { return s.Transport.Calls })
	m.counter("replies", "RPC replies.", func(s nfs.Stats) uint64 { return s.Transport.Replies })
	m.counter("chunk_received_bytes", "Bytes that came by RDMA Read or Write.", func(s nfs.Stats) uint64 { return s.Transport.ChunkBytesReceived })
	m.counter("chunk_sent_bytes", "Bytes that went by RDMA Read or Write.", func(s nfs.Stats) uint64 { return s.Transport.ChunkBytesSent })
	m.counter("transport_errors", "Calls that the transport could not carry.", func(s nfs.Stats) uint64 { return s.Transport.Errors })
	m.counter("repaired_reads", "READ replies whose attributes had to be fetched.", func(s nfs.Stats) uint64 { return s.Repaired })
}
