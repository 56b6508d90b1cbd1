package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weft/weft/cmd/weft/internal/doctor"
)

type doctorFlags struct {
	provider       providerFlag
	tos            tosFlag
	json, full     bool
	report, device string
	job            string
}

func newDoctorCommand() *cobra.Command {
	var f doctorFlags
	cmd := &cobra.Command{
		Use:   "doctor [ADDR]",
		Short: "Say which providers work, and how to cure those that do not",
		Long: `Say which providers work here, proving each with a real connection, and give the
cause and the cure for each that does not. With an address, try each path to the
weft listener there with data of growing sizes, which finds an MTU mismatch. It
fails only if nothing works, or if --provider does not.

With --full, also run the provider suite and a short benchmark on each port of each
RDMA device, and write all that was found to one file. That fails if any test does.`,
		Example: `  weft doctor

  # Against "weft receive", another daemon, or any weft listener that takes more than one connection
  weft doctor server:7471

  # In a start-up script that needs an RDMA device
  weft doctor --provider verbs --json

  # On a new card, for a report to send to weft's maintainers
  weft doctor --full`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := checkAddresses(args...); err != nil {
				return err
			}
			switch {
			case f.job != "":
				return work(cmd, f.job)
			case f.full:
				return f.runFull(cmd, strings.Join(args, ""))
			case cmd.Flags().Changed("report") || f.device != "":
				return errors.New("--report and --device go with --full")
			}
			return f.run(cmd, strings.Join(args, ""))
		},
	}
	f.provider.registerWith(cmd, "each in turn")
	f.tos.register(cmd)
	flags := cmd.Flags()
	flags.BoolVar(&f.json, "json", false, "print JSON")
	flags.BoolVar(&f.full, "full", false, "also run the provider suite and a benchmark on the devices, or on --provider, and write a report")
	flags.StringVar(&f.report, "report", "weft-report.json", "write the report of --full to `FILE`")
	flags.StringVar(&f.device, "device", "", "run the tests of --full only on the device `NAME`")
	flags.StringVar(&f.job, "worker", "", "be a process that weft doctor started")
	_ = flags.MarkHidden("worker")
	return cmd
}

// providers returns those that --provider stands for.
func (f *doctorFlags) providers() []string {
	if f.provider.network() == "rdma" {
		return doctor.Providers
	}
	return []string{f.provider.network()}
}

func (f *doctorFlags) run(cmd *cobra.Command, address string) (err error) {
	var reports []doctor.Report
	works := false
	for _, name := range f.providers() {
		r := examine(cmd.Context(), name, address, uint8(f.tos))
		reports, works = append(reports, r), works || r.Works
	}
	if f.json {
		err = writeJSON(cmd.OutOrStdout(), reports)
	} else {
		_, err = io.WriteString(cmd.OutOrStdout(), formatReports(reports))
	}
	if err == nil && !works {
		err = errors.New("no connection could be made, or none carried data")
	}
	return err
}

// examine tries a provider against the listener at address or, if that is empty, against itself.
func examine(ctx context.Context, provider, address string, tos uint8) doctor.Report {
	machine := doctor.This()
	machine.TypeOfService = tos
	if address == "" {
		return machine.Examine(ctx, provider)
	}
	return machine.Reach(ctx, provider, address)
}

func formatReports(reports []doctor.Report) string {
	var b strings.Builder
	for _, r := range reports {
		verdict, finding := "does not work", "cause"
		if r.Works {
			verdict, finding = "works", "note"
		}
		if len(r.Trials) == 1 && r.Trials[0].HungUp {
			verdict = "connects, but is not proved with data"
		}
		fmt.Fprintf(&b, "%-6s %s\n", r.Provider, verdict)
		for _, t := range r.Trials {
			where := strings.TrimSuffix(t.Address+" on "+t.Device, " on ")
			switch {
			case t.Error != "":
				fmt.Fprintf(&b, "       %s: %s\n", where, t.Error)
			case t.Received > 0:
				fmt.Fprintf(&b, "       connected to %s, and moved up to %d bytes at a time both ways\n", where, t.Received)
			case t.Sent > 0:
				fmt.Fprintf(&b, "       connected to %s, and sent up to %d bytes at a time\n", where, t.Sent)
			default:
				fmt.Fprintf(&b, "       connected to %s\n", where)
			}
		}
		for _, f := range r.Findings {
			fmt.Fprintf(&b, "       %s: %s\n         cure: %s\n", finding, f.Cause, f.Cure)
		}
	}
	return b.String()
}
