package main

import (
	"cmp"
	"context"
	"errors"
	"net"
	"os"
	"sync/atomic"

	"github.com/spf13/cobra"

	"github.com/weft/weft/cmd/weft/internal/filecopy"
	"github.com/weft/weft/cmd/weft/internal/supervisor"
	"github.com/weft/weft/internal/gateway"
)

// maxStreams bounds memory and open files.
const maxStreams = 128

type receiver struct {
	serviceFlags
	tls                       tlsFlags
	listen                    string
	replace, privileged, once bool
}

func newReceiveCommand() *cobra.Command {
	f := new(receiver)
	cmd := runsAlone(f)
	cmd.Flags().BoolVar(&f.once, "once", false, "stop after one sender, and fail if that did")
	return cmd
}

func (f *receiver) command() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "receive --listen ADDR DIR",
		Short: `Store what "weft send" sends`,
		Long: `Store what "weft send" sends in DIR, which must exist, and nowhere else. A file appears
only when it is whole, checked and synced. It serves until it is stopped, unless
--once is given.`,
		Example: `  weft receive --listen :7471 --allow 192.0.2.0/24 /srv/incoming`,
		Args:    cobra.ExactArgs(1),
	}
	f.register(cmd)
	f.tls.register(cmd)
	cmd.Flags().StringVar(&f.listen, "listen", "", "accept senders at `ADDR`")
	cmd.Flags().BoolVar(&f.replace, "replace", false, "let files and links replace those that are there")
	cmd.Flags().BoolVar(&f.privileged, "privileged", false, "let senders set owners, set-ID bits and any extended attribute")
	_ = cmd.MarkFlagRequired("listen")
	return cmd
}

func (f *receiver) spec(args []string) (supervisor.Spec, error) {
	f.maxClients = maxStreams
	config, err := f.tls.config()
	open := func(ctx context.Context, in *supervisor.Instance) (func(context.Context) error, error) {
		return f.open(ctx, in, args[0])
	}
	return supervisor.Spec{Settings: f.settings(gateway.Backend{}), TLS: config, Open: open},
		cmp.Or(ofFlag("listen", checkAddresses(f.listen)), err, closeAtOnce(os.OpenRoot(args[0])))
}

func (f *receiver) open(ctx context.Context, in *supervisor.Instance, dir string) (func(context.Context) error, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	var files, bytes atomic.Uint64
	loop := &gateway.Loop[net.Conn]{Service: in.Service, Log: in.Log, Counters: new(gateway.Counters)}
	in.LoopMetrics("receive", loop.Counters)
	in.Counter("receive_files", "Files stored.", files.Load)
	in.Counter("receive_bytes", "Bytes of those files.", bytes.Load)
	store := &filecopy.Receiver{Root: root, Replace: f.replace, Privileged: f.privileged}
	serve := func(abort context.Context, conn net.Conn, receive func(net.Conn) (filecopy.Summary, error)) error {
		spec, err := in.SpecFor(conn.RemoteAddr())
		if err == nil {
			conn, err = secureServer(abort, conn, spec.TLS)
		}
		if err != nil {
			return err
		}
		stored, err := receive(countedConn{conn, gateway.VisitOf(abort)})
		files.Add(uint64(stored.Files))
		bytes.Add(uint64(stored.Bytes))
		if stored != (filecopy.Summary{}) { // a dry run, for one, stores nothing
			in.Log.Info("stored", "client", conn.RemoteAddr().String(),
				"files", stored.Files, "directories", stored.Directories, "links", stored.Links, "bytes", stored.Bytes)
		}
		return err
	}
	loop.Handle = func(_, abort context.Context, conn net.Conn) error { return serve(abort, conn, store.Receive) }
	if err := f.listenWeft(ctx, in, loop, f.listen); err != nil {
		root.Close()
		return nil, err
	}
	return func(ctx context.Context) error {
		defer root.Close()
		if f.once {
			return runOnce(ctx, loop, func(abort context.Context, conn net.Conn) error { return serve(abort, conn, store.Join) })
		}
		return loop.Run(ctx)
	}, nil
}

// runOnce runs loop for one sender, whose further streams go to join, and returns how that went.
func runOnce(ctx context.Context, loop *gateway.Loop[net.Conn], join func(context.Context, net.Conn) error) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	receive, outcome := loop.Handle, errors.New("stopped before a sender came")
	var first atomic.Bool
	loop.Handle = func(drain, abort context.Context, conn net.Conn) error {
		if first.Swap(true) {
			return join(abort, conn)
		}
		defer stop()
		outcome = receive(drain, abort, conn)
		return outcome
	}
	if err := loop.Run(ctx); err != nil {
		return err
	}
	return outcome
}

// A countedConn adds its traffic to a visit.
type countedConn struct {
	net.Conn
	visit *gateway.Visit
}

func (c countedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.visit.Count(n, 0)
	return n, err
}

func (c countedConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	c.visit.Count(0, n)
	return n, err
}
