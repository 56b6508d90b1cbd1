package main

import (
	"context"
	"log/slog"
	"net"

	"github.com/spf13/cobra"

	"github.com/weft/weft/nfs"
	"github.com/weft/weft/rpcrdma"
)

const nfsTCPPort = 2049

func newNFSCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "nfs",
		Short: "Carry NFS over RDMA for servers and clients that know only TCP",
		Example: `  # Put RDMA in front of the NFS server on this host
  weft nfs serve --backend 127.0.0.1 --allow 192.0.2.0/24`,
	}
	cmd.AddCommand(newNFSServeCommand(), newNFSConnectCommand())
	return cmd
}

type nfsFlags struct {
	daemonFlags
	listen, peer        string
	memory, inline      sizeFlag
	credits, maxClients int
}

func (f *nfsFlags) register(cmd *cobra.Command) {
	f.daemonFlags.register(cmd)
	f.memory, f.inline = 128<<20, 4<<10
	flags := cmd.Flags()
	flags.Var(&f.memory, "memory", "hold at most `SIZE` of large messages, over all clients")
	flags.Var(&f.inline, "inline", "offer to carry messages of up to `SIZE` inline")
	flags.IntVar(&f.credits, "credits", 32, "let each client have `N` calls in flight")
	flags.IntVar(&f.maxClients, "max-clients", 1024, "serve at most `N` connections at once")
}

func (f *nfsFlags) options(log *slog.Logger) nfs.Options {
	return nfs.Options{
		Allow: f.allow, MaxClients: f.maxClients, Memory: int(f.memory), Log: log,
		Transport: rpcrdma.Options{Credits: f.credits, InlineSize: int(f.inline)},
	}
}

func newNFSServeCommand() *cobra.Command {
	var f nfsFlags
	cmd := &cobra.Command{
		Use:   "serve --backend HOST[:PORT]",
		Short: "Accept NFS over RDMA, and forward it to a TCP server",
		Example: `  weft nfs serve --listen :20049 --backend 127.0.0.1:2049 --allow 192.0.2.0/24

  # Then, on a client
  mount -t nfs -o proto=rdma,port=20049 server:/export /mnt`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			gateway := &nfs.Gateway{Backend: withPort(f.peer, nfsTCPPort)}
			if _, _, err := net.SplitHostPort(gateway.Backend); err != nil {
				return err
			}
			return f.run(cmd, nfsMetrics(gateway.Stats), func(ctx context.Context, log *slog.Logger) error {
				gateway.Options = f.options(log)
				ln, err := gateway.Listen(ctx, f.provider.network(), withPort(f.listen, nfs.Port))
				if err != nil {
					return err
				}
				logListening(log, ln)
				return gateway.Serve(ctx, ln)
			})
		},
	}
	f.register(cmd)
	cmd.Flags().StringVar(&f.listen, "listen", ":20049", "accept RDMA clients at `ADDR`")
	cmd.Flags().StringVar(&f.peer, "backend", "", "forward to the TCP server at `ADDR`; the port is 2049 by default")
	_ = cmd.MarkFlagRequired("backend")
	return cmd
}

func newNFSConnectCommand() *cobra.Command {
	var f nfsFlags
	cmd := &cobra.Command{
		Use:   "connect --server HOST[:PORT]",
		Short: "Accept NFS over TCP, and forward it to an RDMA server",
		Example: `  weft nfs connect --listen 127.0.0.1:2049 --server server:20049

  # Then, on the same host
  mount -t nfs -o vers=4.2 127.0.0.1:/export /mnt`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			connector := &nfs.Connector{Server: withPort(f.peer, nfs.Port), Network: f.provider.network()}
			return f.run(cmd, nfsMetrics(connector.Stats), func(ctx context.Context, log *slog.Logger) error {
				connector.Options = f.options(log)
				ln, err := net.Listen("tcp", withPort(f.listen, nfsTCPPort))
				if err != nil {
					return err
				}
				log.Info("listening", "address", ln.Addr().String())
				return connector.Serve(ctx, ln)
			})
		},
	}
	f.register(cmd)
	cmd.Flags().StringVar(&f.listen, "listen", "127.0.0.1:2049", "accept TCP clients at `ADDR`")
	cmd.Flags().StringVar(&f.peer, "server", "", "forward to the RDMA server at `ADDR`; the port is 20049 by default")
	_ = cmd.MarkFlagRequired("server")
	return cmd
}

func nfsMetrics(stats func() nfs.Stats) []metric {
	counter := func(name, help string, read func(nfs.Stats) uint64) metric {
		return metric{name: "nfs_" + name + "_total", help: help, read: func() float64 { return float64(read(stats())) }}
	}
	return []metric{
		{"nfs_clients", "Clients connected.", true, func() float64 { return float64(stats().Clients) }},
		{"nfs_pool_bytes", "Memory held for large messages.", true, func() float64 { return float64(stats().Memory) }},
		counter("accepted", "Clients let in.", func(s nfs.Stats) uint64 { return s.Accepted }),
		counter("refused", "Clients turned away.", func(s nfs.Stats) uint64 { return s.Refused }),
		counter("failed", "Connections that ended in an error.", func(s nfs.Stats) uint64 { return s.Failed }),
		counter("calls", "RPC calls.", func(s nfs.Stats) uint64 { return s.Transport.Calls }),
		counter("replies", "RPC replies.", func(s nfs.Stats) uint64 { return s.Transport.Replies }),
		counter("chunk_in_bytes", "Bytes that came by RDMA Read or Write.", func(s nfs.Stats) uint64 { return s.Transport.ChunkBytesReceived }),
		counter("chunk_out_bytes", "Bytes that went by RDMA Read or Write.", func(s nfs.Stats) uint64 { return s.Transport.ChunkBytesSent }),
		counter("transport_errors", "Calls that the transport could not carry.", func(s nfs.Stats) uint64 { return s.Transport.Errors }),
		counter("repaired_reads", "READ replies whose attributes had to be fetched.", func(s nfs.Stats) uint64 { return s.Repaired }),
	}
}
