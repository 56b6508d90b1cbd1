package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"sync"
	"syscall"
	"time"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"

	"github.com/weft/weft/cmd/weft/internal/supervisor"
	"github.com/weft/weft/internal/gateway"
	"github.com/weft/weft/internal/wire/qmp"
	"github.com/weft/weft/qemu"
)

func newMigrateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "migrate",
		Short: "Live-migrate the guest of an unmodified QEMU",
		Example: `  # Beside a destination that was started with -incoming defer
  weft migrate receive --qmp /run/vm.qmp --listen :4444 --allow 192.0.2.1

  # Beside the source
  weft migrate send --qmp /run/vm.qmp 192.0.2.2:4444`,
	}
	cmd.AddCommand(newMigrateSendCommand(), newMigrateReceiveCommand())
	return cmd
}

type migrateFlags struct {
	provider providerFlag
	tos      tosFlag
	tls      tlsFlags
	qmp      string
	timeout  time.Duration
	json     bool
}

func (f *migrateFlags) register(cmd *cobra.Command) {
	f.provider.register(cmd)
	f.tos.register(cmd)
	f.tls.register(cmd)
	cmd.Flags().StringVar(&f.qmp, "qmp", "", "drive QEMU through the QMP monitor at `SOCKET`")
	cmd.Flags().DurationVar(&f.timeout, "timeout", 10*time.Second, "give up when the link or a QEMU stalls for this `TIME`")
	cmd.Flags().BoolVar(&f.json, "json", false, "print JSON")
	_ = cmd.MarkFlagRequired("qmp")
}

func newMigrateSendCommand() *cobra.Command {
	var (
		f         migrateFlags
		sender    qemu.Sender
		bandwidth sizeFlag
	)
	cmd := &cobra.Command{
		Use:   "send --qmp SOCKET HOST[:PORT]",
		Short: "Move this QEMU's guest to a receiver, or finish a move that broke off",
		Long: `Move this QEMU's guest to "weft migrate receive", which must be waiting. Disks are not
copied. Afterwards this QEMU stays, with the guest stopped, and is yours to end.

A failure says where the guest is. If the move broke off half way, keep both QEMUs
and run both commands again to finish it.`,
		Example: `  weft migrate send --qmp /run/vm.qmp --channels 4 192.0.2.2:4444

  # For a guest that dirties memory faster than the link carries it
  weft migrate send --qmp /run/vm.qmp --postcopy 192.0.2.2:4444`,
		Args: cobra.ExactArgs(1),
		RunE: inWorker(ownSession, func(cmd *cobra.Command, args []string) error {
			address, err := checkedWithPort(args[0], qemu.Port)
			if err != nil {
				return err
			}
			if sender.TLS, err = f.tls.config(); err != nil {
				return err
			}
			bar := newProgressBar(cmd.ErrOrStderr())
			sender.QMP, sender.Timeout, sender.Bandwidth = f.qmp, f.timeout, int64(bandwidth)
			sender.Dialer.TypeOfService = uint8(f.tos)
			sender.Log = slog.New(slog.NewTextHandler(afterBar{bar, cmd.ErrOrStderr()}, nil))
			var drawing sync.Mutex
			sender.Progress = aside(&drawing, func(p qemu.Progress) {
				bar.show(int(1000*min(max(p.Total-p.Remaining, 0), p.Total)/p.Total), 1000, describeMigration(p))
			})
			result, err := sender.Send(cmd.Context(), f.provider.network(), address)
			drawing.Lock()
			bar.clear()
			if err != nil {
				return err
			}
			return f.summarize(cmd.OutOrStdout(), result)
		}),
	}
	f.register(cmd)
	flags := cmd.Flags()
	flags.Var(newCountFlag(&sender.Channels, 1), "channels", "carry memory over `N` connections; 2 to 16 turn on multifd")
	flags.BoolVar(&sender.Postcopy, "postcopy", false, "move the guest after one pass, and let the rest of its memory follow")
	flags.DurationVar(&sender.Reconnect, "reconnect", 10*time.Minute, "wait this `TIME` for a link that breaks in postcopy or during the hand-over")
	flags.Var(&bandwidth, "bandwidth", "send at most `SIZE` bytes a second (default no cap)")
	flags.DurationVar(&sender.DowntimeLimit, "downtime", 0, "plan to stop the guest for at most this `TIME` (default QEMU's setting, at first 300ms)")
	return cmd
}

func newMigrateReceiveCommand() *cobra.Command {
	var (
		f      migrateFlags
		allow  networksFlag
		listen string
	)
	cmd := &cobra.Command{
		Use:   "receive --qmp SOCKET",
		Short: "Take one guest into a QEMU that was started with -incoming defer",
		Example: `  weft migrate receive --qmp /run/vm.qmp --listen :4444 --allow 192.0.2.0/24

  # Only from senders that the authority has certified
  weft migrate receive --qmp /run/vm.qmp --allow 192.0.2.0/24 --cert host.pem --key host.key --ca ca.pem`,
		Args: cobra.NoArgs,
		RunE: inWorker(ownSession, func(cmd *cobra.Command, _ []string) error {
			address, err := checkedWithPort(listen, qemu.Port)
			if err != nil {
				return err
			}
			config, err := f.tls.config()
			if err != nil {
				return err
			}
			log := func(level slog.Level) *slog.Logger {
				return slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), &slog.HandlerOptions{Level: level}))
			}
			receiver := &qemu.Receiver{QMP: f.qmp, Allow: allow, TLS: config, Timeout: f.timeout, Log: log(slog.LevelWarn)}
			receiver.ListenConfig.TypeOfService = uint8(f.tos)
			in, err := supervisor.Alone(log(slog.LevelInfo), gateway.Settings{Allow: allow})
			if err != nil {
				return err
			}
			ln, err := listenRDMA(cmd.Context(), in, receiver.Listen, f.provider.network(), address)
			if errors.Is(err, syscall.EADDRINUSE) && awaitMonitor(cmd.Context(), f.qmp, f.timeout) == nil {
				ln, err = listenRDMA(cmd.Context(), in, receiver.Listen, f.provider.network(), address)
			}
			if err != nil {
				return err
			}
			result, err := receiver.Receive(cmd.Context(), ln)
			if err != nil {
				return err
			}
			return f.summarize(cmd.OutOrStdout(), result)
		}),
	}
	f.register(cmd)
	cmd.Flags().StringVar(&listen, "listen", ":4444", "wait for the sender at `ADDR`")
	cmd.Flags().Var(&allow, "allow", "take a guest from these comma-separated `CIDR` networks or addresses, besides loopback")
	return cmd
}

// awaitMonitor lets the worker of a killed receiver finish, which has the port until it leaves the monitor.
func awaitMonitor(ctx context.Context, path string, timeout time.Duration) error {
	monitor := qmp.New(path, max(timeout, time.Second))
	defer monitor.Close()
	return qmp.Do(ctx, monitor, "query-status", qmp.None{})
}

// aside skips progress while show is busy. A terminal that Ctrl-S has stopped must not hold up the hand-over.
func aside(busy *sync.Mutex, show func(qemu.Progress)) func(qemu.Progress) {
	return func(p qemu.Progress) {
		if busy.TryLock() {
			go func() {
				defer busy.Unlock()
				show(p)
			}()
		}
	}
}

// afterBar writes on the line that a progress bar had.
type afterBar struct {
	bar progressBar
	io.Writer
}

func (w afterBar) Write(p []byte) (int, error) {
	w.bar.clear()
	return w.Writer.Write(p)
}

func describeMigration(p qemu.Progress) string {
	size := func(n int64) string { return units.BytesSize(float64(n)) }
	if p.Postcopy {
		return fmt.Sprintf("%s left, %s/s, postcopy", size(p.Remaining), size(p.Speed))
	}
	return fmt.Sprintf("%s left, %s/s, dirty %s/s, pass %d", size(p.Remaining), size(p.Speed), size(p.DirtyRate), p.Pass)
}

type migrateSummary struct {
	Seconds         float64 `json:"seconds"`
	DowntimeSeconds float64 `json:"downtime_seconds"`
	Bytes           int64   `json:"bytes"`
	Provider        string  `json:"provider"`
	Channels        int     `json:"channels"`
	Postcopy        bool    `json:"postcopy"`
	Running         bool    `json:"running"`
	Direct          bool    `json:"direct"`
}

func (f *migrateFlags) summarize(w io.Writer, r qemu.Result) error {
	if f.json {
		return unreported(writeJSON(w, migrateSummary{r.Duration.Seconds(), r.Downtime.Seconds(), r.Bytes, r.Provider, r.Channels, r.Postcopy, r.Running, r.Direct}))
	}
	how, downtime := "precopy", "downtime "+r.Downtime.Round(100*time.Microsecond).String()
	if r.Postcopy {
		how = "postcopy"
	}
	if !r.Running {
		downtime = "the guest is still paused"
	} else if r.Downtime == 0 {
		downtime = "downtime unknown"
	}
	if r.Direct {
		r.Provider = "a direct connection"
	}
	_, err := fmt.Fprintf(w, "migrated %s in %v by %s over %s; %s\n",
		units.BytesSize(float64(r.Bytes)), r.Duration.Round(time.Millisecond), how, r.Provider, downtime)
	return unreported(err)
}

// unreported keeps a summary that could not be written from being taken for a failed migration.
func unreported(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w; the guest has moved to the destination all the same", err)
}
