// Command weft measures and uses RDMA connections. Run "weft help" for its commands.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal kills
	if err := newRootCommand().ExecuteContext(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "weft:", strings.Join(strings.Fields(err.Error()), " "))
		os.Exit(1)
	}
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "weft",
		Short: "RDMA networking over shared memory, RDMA devices and plain TCP",
		Example: `  # Compare every provider on this machine with TCP
  weft bench

  # See which providers work, and why the others do not
  weft doctor`,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see \"%s --help\"", err, cmd.CommandPath())
	})
	root.AddCommand(newBenchCommand())
	root.AddCommand(newMigrateCommand())
	root.AddCommand(newDoctorCommand(), newDevicesCommand(), newVersionCommand())
	root.AddCommand(newCatCommand(), newSendCommand(), newReceiveCommand(), newProxyCommand())
	root.AddCommand(newNFSCommand())
	root.AddCommand(newBeeGFSCommand())
	root.AddCommand(newSMBCommand())
	addCompletionCommand(root)
	return root
}

// addCompletionCommand adds cobra's, with the examples that every command has.
func addCompletionCommand(root *cobra.Command) {
	root.InitDefaultCompletionCmd()
	completion, _, _ := root.Find([]string{"completion"}) // it was just added
	completion.Example = "  source <(weft completion bash)"
	for _, shell := range completion.Commands() {
		shell.Example = fmt.Sprintf("  %s >weft.%s", shell.CommandPath(), shell.Name())
	}
}
