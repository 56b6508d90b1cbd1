package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"slices"
	"sync/atomic"
	"time"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"

	"github.com/weft/weft"
	"github.com/weft/weft/cmd/weft/internal/libvirt"
)

const libvirtPort = 7475

func newLibvirtCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "libvirt",
		Short: `Carry "virsh migrate" over RDMA`,
		Example: `  # At the destination
  weft libvirt serve --allow 192.0.2.0/24

  # At the source
  weft libvirt migrate --to server -- --live --parallel guest qemu+ssh://server/system`,
	}
	cmd.AddCommand(runsAlone(new(libvirtServe)), new(libvirtMigrate).command())
	return cmd
}

func registerLibvirtDir(cmd *cobra.Command, dir *string) {
	cmd.Flags().StringVar(dir, "dir", "/run/weft-libvirt", "keep the sockets under `DIR`, which is the same at both ends")
}

type libvirtMigrate struct {
	provider         providerFlag
	tos              tosFlag
	tls              tlsFlags
	to, dir, connect string
	timeout          time.Duration
}

func (f *libvirtMigrate) command() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "migrate --to HOST [flags] -- [VIRSH OPTIONS] GUEST URI",
		Short: `Run "virsh migrate", and carry the guest to "weft libvirt serve"`,
		Long: `Run "virsh migrate" with the arguments after --, and carry the guest's memory and disks
to "weft libvirt serve". Run it on the host that has the guest. It fails if virsh does.
SIGINT and SIGTERM end the migration, unless it has --postcopy.`,
		Example: `  weft libvirt migrate --to server -- --live --parallel guest qemu+ssh://server/system

  # Without shared storage
  weft libvirt migrate --to server -- --live --copy-storage-all guest qemu+ssh://server/system`,
		Args: cobra.MinimumNArgs(1),
		RunE: inWorker(sameSession, f.run), // ssh may ask for a password
	}
	f.provider.register(cmd)
	f.tos.register(cmd)
	f.tls.register(cmd)
	registerLibvirtDir(cmd, &f.dir)
	flags := cmd.Flags()
	flags.StringVar(&f.to, "to", "", fmt.Sprintf(`reach "weft libvirt serve" at `+"`ADDR`; the port is %d by default", libvirtPort))
	flags.StringVarP(&f.connect, "connect", "c", "", "have virsh reach this host's libvirt at `URI`")
	flags.DurationVar(&f.timeout, "timeout", 10*time.Second, "fail if the destination is silent for this `TIME`")
	_ = cmd.MarkFlagRequired("to")
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error {
		return fmt.Errorf(`%w; virsh's options go after --, see "%s --help"`, err, cmd.CommandPath())
	})
	return cmd
}

func (f *libvirtMigrate) run(cmd *cobra.Command, args []string) error {
	to, toErr := checkedWithPort(f.to, libvirtPort)
	dir, dirErr := libvirt.ParseDir(f.dir)
	config, err := f.tls.config()
	if err := cmp.Or(ofFlag("to", toErr), ofFlag("dir", dirErr), err); err != nil {
		return err
	}
	if f.timeout < time.Second || f.timeout > libvirt.MaxSilence {
		return fmt.Errorf("--timeout: want from 1s to %v", libvirt.MaxSilence)
	}
	var provider atomic.Pointer[string]
	tunnel := &libvirt.Tunnel{Dir: dir, Timeout: f.timeout, Dial: func(ctx context.Context) (net.Conn, error) {
		conn, err := (&weft.Dialer{TypeOfService: uint8(f.tos)}).DialConn(ctx, f.provider.network(), to)
		if err != nil {
			return nil, err
		}
		provider.Store(new(conn.Provider()))
		return secureClient(ctx, conn, config, to)
	}}
	if err := tunnel.Open(cmd.Context()); err != nil {
		return err
	}
	// virsh ignores SIGINT, and must live to tell both libvirts the outcome. So a signal cuts its channels.
	defer context.AfterFunc(cmd.Context(), func() {
		if slices.Contains(args, "--postcopy") || slices.Contains(args, "--postcopy-resume") {
			fmt.Fprintln(cmd.ErrOrStderr(), `weft: going on, since a postcopy needs both hosts; try "virsh domjobabort"`)
			return
		}
		tunnel.Cut(errors.New("interrupted"))
	})()
	err = f.runVirsh(cmd, append(tunnel.Options(), args...))
	broken := tunnel.Close()
	if err != nil {
		if broken != nil {
			return fmt.Errorf("%w; virsh: %w", broken, err)
		}
		return fmt.Errorf("virsh: %w", err)
	}
	_, err = fmt.Fprintf(cmd.OutOrStdout(), "sent %s to %s over %s\n", units.BytesSize(float64(tunnel.Sent())), to, *provider.Load())
	return unreported(err)
}

func (f *libvirtMigrate) runVirsh(cmd *cobra.Command, args []string) error {
	virsh := exec.Command("virsh")
	if f.connect != "" {
		virsh.Args = append(virsh.Args, "--connect", f.connect)
	}
	virsh.Args = append(append(virsh.Args, "migrate"), args...)
	virsh.Stdin, virsh.Stdout, virsh.Stderr = cmd.InOrStdin(), cmd.OutOrStdout(), cmd.ErrOrStderr()
	return virsh.Run()
}
