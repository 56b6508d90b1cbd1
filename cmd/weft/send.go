package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"strconv"
	"sync"
	"time"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"

	"github.com/weft/weft"
	"github.com/weft/weft/cmd/weft/internal/filecopy"
)

type sendFlags struct {
	provider providerFlag
	tos      tosFlag
	tls      tlsFlags
	options  filecopy.Options
	json     bool
}

func newSendCommand() *cobra.Command {
	var f sendFlags
	cmd := &cobra.Command{
		Use:   "send PATH... ADDR",
		Short: `Copy files and trees to "weft receive"`,
		Long: `Copy files and trees to "weft receive". Each arrives under its last name, with its
mode, time, holes and links. It succeeds only when everything is checked and synced at
the other end. After an interruption, the same command finishes the copy.`,
		Example: `  weft send disk.iso photos/ server:7471

  # List what would be sent
  weft send --dry-run --exclude '*.o' --exclude .git/ src server:7471`,
		Args: cobra.MinimumNArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			return f.send(cmd, args[:len(args)-1], args[len(args)-1])
		},
	}
	f.provider.register(cmd)
	f.tos.register(cmd)
	f.tls.register(cmd)
	flags := cmd.Flags()
	flags.StringArrayVar(&f.options.Exclude, "exclude", nil, "leave out the names that match `PATTERN`; may be repeated")
	flags.BoolVarP(&f.options.DryRun, "dry-run", "n", false, "list what would be sent, and change nothing")
	flags.BoolVar(&f.options.Quick, "quick", false, "skip a file that is there with the same size and time, without reading it")
	flags.BoolVar(&f.options.Owners, "owners", false, "keep owners, by number, and set-ID bits; the receiver needs --privileged")
	flags.BoolVar(&f.options.Attributes, "xattrs", false, "keep extended attributes")
	flags.Var(newCountFlag(&f.options.Streams, 4), "streams", fmt.Sprintf("spread a large tree over `N` connections, up to %d", filecopy.MaxStreams))
	flags.BoolVar(&f.json, "json", false, "print JSON")
	return cmd
}

func (f *sendFlags) send(cmd *cobra.Command, paths []string, address string) error {
	if err := checkAddresses(address); err != nil {
		return err
	}
	config, err := f.tls.config()
	if err != nil {
		return err
	}
	if f.options.Streams > filecopy.MaxStreams {
		return fmt.Errorf("--streams: want at most %d", filecopy.MaxStreams)
	}
	bar := newProgressBar(cmd.ErrOrStderr())
	f.options.Measure = bar.terminal != nil
	plan, err := filecopy.NewPlan(cmd.Context(), paths, f.options)
	if err != nil {
		return err
	}
	var (
		result sendResult
		first  sync.Once
		start  = time.Now()
	)
	dial := func(ctx context.Context) (net.Conn, error) {
		conn, err := (&weft.Dialer{TypeOfService: uint8(f.tos)}).DialConn(ctx, f.provider.network(), address)
		if err != nil {
			return nil, err
		}
		first.Do(func() { result.Provider = conn.Provider() })
		return secureClient(ctx, conn, config, address)
	}
	var watch filecopy.Watcher
	if f.options.Measure {
		watch.Progress = showCopy(bar, plan.Bytes)
	}
	if !f.json {
		watch.Planned = func(name string, differs bool) {
			bar.clear()
			fmt.Fprintln(cmd.OutOrStdout(), map[bool]string{false: "send   ", true: "differs"}[differs], strconv.Quote(name))
		}
	}
	result.Report, err = plan.Send(cmd.Context(), dial, watch)
	bar.clear()
	for _, loss := range result.NotKept {
		fmt.Fprintln(cmd.ErrOrStderr(), "weft:", loss)
	}
	if err != nil {
		return err
	}
	return f.summarize(cmd.OutOrStdout(), result, time.Since(start))
}

type sendResult struct {
	filecopy.Report
	Seconds  float64 `json:"seconds"`
	Provider string  `json:"provider"`
}

func showCopy(bar progressBar, total int64) func(done int64, name string) {
	start := time.Now()
	drawn := start
	return func(done int64, name string) {
		if now := time.Now(); now.Sub(drawn) > 100*time.Millisecond {
			drawn = now
			const steps = 1000
			bar.show(int(min(float64(done)/float64(max(total, 1)), 1)*steps), steps,
				fmt.Sprintf("%s of %s, %s, %q", size(done), size(total), speed(done, now.Sub(start)), name))
		}
	}
}

func (f *sendFlags) summarize(w io.Writer, r sendResult, elapsed time.Duration) error {
	r.Seconds = elapsed.Seconds()
	if f.json {
		return writeJSON(w, r)
	}
	line := fmt.Sprintf("Sent %s in %v (%s) over %s", size(r.Bytes), elapsed.Round(time.Millisecond), speed(r.Bytes, elapsed), r.Provider)
	if f.options.DryRun {
		line = "Would send " + size(r.Bytes)
	}
	line += fmt.Sprintf(": files %d, directories %d, links %d", r.Files, r.Directories, r.Links)
	if r.HardLinks > 0 {
		line += fmt.Sprintf(", hard links %d", r.HardLinks)
	}
	if r.Skipped > 0 {
		line += fmt.Sprintf("; %d were there already", r.Skipped)
	}
	_, err := fmt.Fprintln(w, line)
	return err
}

func size(bytes int64) string { return units.HumanSize(float64(bytes)) }

func speed(bytes int64, d time.Duration) string {
	return units.HumanSize(float64(bytes)/max(d, 1).Seconds()) + "/s"
}
