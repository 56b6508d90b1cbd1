package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weft/weft"
	"github.com/weft/weft/cmd/weft/internal/relay"
	"github.com/weft/weft/valkey"
)

func newCatCommand() *cobra.Command {
	var (
		provider                  providerFlag
		tos                       tosFlag
		listen, verbose, untilEOF bool
	)
	cmd := &cobra.Command{
		Use:   "cat [--listen] ADDR",
		Short: "Join standard input and output to one connection, as netcat does",
		Long: `Join standard input and output to one connection. The end of the input is passed
on as a half-close. It ends when both directions have, or when the peer has gone.

valkey://HOST:PORT dials Valkey's RDMA transport, which has no half-close. After
the end of the input it disconnects once the server has been idle for 250 ms.`,
		Example: `  weft cat --listen :7471 </dev/null >copy.iso
  weft cat server:7471 <disk.iso
  echo PING | weft cat valkey://cache01:6379`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			address, isValkey := strings.CutPrefix(args[0], "valkey://")
			if err := checkAddresses(address); err != nil {
				return err
			}
			report := io.Discard
			if verbose {
				report = cmd.ErrOrStderr()
			}
			switch {
			case isValkey && listen:
				return errors.New("cat only dials valkey://; weft proxy listens at it")
			case isValkey:
				d := &valkey.Dialer{TypeOfService: uint8(tos)}
				return catValkey(cmd.Context(), d, provider.network(), address, cmd.InOrStdin(), cmd.OutOrStdout(), report)
			}
			open := (&weft.Dialer{TypeOfService: uint8(tos)}).DialConn
			if listen {
				open = func(ctx context.Context, network, address string) (*weft.Conn, error) {
					ln, err := (&weft.ListenConfig{Backlog: 1, TypeOfService: uint8(tos)}).Listen(ctx, network, address)
					if err != nil {
						return nil, err
					}
					defer ln.Close()
					fmt.Fprintln(report, "listening at", ln.Addr())
					return ln.AcceptConn(ctx)
				}
			}
			conn, err := open(cmd.Context(), provider.network(), address)
			if err != nil {
				return err
			}
			fmt.Fprintln(report, "connected to", conn.RemoteAddr(), "over", conn.Choice())
			in := &input{source: cmd.InOrStdin()}
			if err := cat(cmd.Context(), conn, in, cmd.OutOrStdout(), untilEOF); err != nil {
				relay.Reset(conn) // so that the peer does not take what it has for the whole
				return err
			}
			err = closeDelivered(cmd.Context(), conn)
			return cmp.Or(err, in.loss())
		},
	}
	provider.register(cmd)
	tos.register(cmd)
	cmd.Flags().BoolVarP(&listen, "listen", "l", false, "wait at ADDR for one connection, from anyone")
	cmd.Flags().BoolVarP(&verbose, "verbose", "v", false, "say on standard error where it listens, and which provider it got")
	cmd.Flags().BoolVar(&untilEOF, "until-eof", false, "end at the peer's end of file, once standard input is sent or idle")
	return cmd
}

var errInterrupted = errors.New("interrupted")

// closeDelivered returns nil only once the peer's host has all that was written.
func closeDelivered(ctx context.Context, conn *weft.Conn) error {
	if err := conn.SetLinger(math.MaxInt32); err != nil {
		return err
	}
	closed := make(chan error, 1)
	go func() { closed <- conn.Close() }()
	select {
	case err := <-closed:
		return err
	case <-ctx.Done():
		return errInterrupted
	}
}

// cat leaves goroutines behind, as a read of standard input cannot be interrupted.
func cat(ctx context.Context, conn *weft.Conn, in *input, out io.Writer, untilEOF bool) error {
	sent, received := make(chan error, 1), make(chan error, 1)
	go func() {
		_, err := conn.ReadFrom(in.reader())
		if err == nil {
			err = conn.CloseWrite()
		}
		sent <- err
		if err != nil && !errors.As(err, new(*net.OpError)) {
			received <- err // after a failure of the connection, what had arrived is still to be had
		}
	}()
	go func() {
		_, err := conn.WriteTo(out)
		if closer, ok := out.(io.Closer); ok && err == nil {
			err = closer.Close() // passes the half-close on down a pipe
		}
		if err == nil && !untilEOF {
			err = awaitHangUp(ctx, conn)
		}
		received <- err
	}()
	select {
	case err := <-received:
		if err != nil {
			return err
		}
	case <-ctx.Done():
		return errInterrupted
	}
	// Input that is waiting is sent, or fails if the peer has gone. A terminal that nobody types at is no failure.
	return in.finish(ctx, sent)
}

func awaitHangUp(ctx context.Context, conn *weft.Conn) error {
	var poller weft.Poller
	defer poller.Close()
	if err := poller.Add(conn, weft.HungUp); err != nil {
		return err
	}
	_, err := poller.Wait(ctx, make([]weft.Ready, 1))
	return err
}
