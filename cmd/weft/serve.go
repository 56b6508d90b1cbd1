package main

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/weft/weft/cmd/weft/internal/settings"
	"github.com/weft/weft/cmd/weft/internal/supervisor"
)

func newServeCommand() *cobra.Command {
	var (
		path  string
		check bool
	)
	cmd := &cobra.Command{
		Use:   "serve --config FILE",
		Short: "Run the gateways, proxies and receivers of a configuration file",
		Long: `Run every service of a YAML file in one process. A service names its command, and
then has that command's flags as keys:

  metrics: 127.0.0.1:9471
  services:
    - run: nfs serve
      backend: 127.0.0.1
      allow: [192.0.2.0/24]
      transparent: true
    - run: proxy
      listen: rdma://:7471
      to: tcp://127.0.0.1:6379

"run" may be nfs serve, nfs connect, smb serve, smb connect, libvirt serve, proxy or receive.
SIGHUP reads the file and the certificates again, and no client is dropped.`,
		Example: `  weft serve --config /etc/weft/weft.yaml

  # Before a reload
  weft serve --config /etc/weft/weft.yaml --check`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if !check {
				return supervisor.Run(cmd.Context(), cmd.ErrOrStderr(), func() (supervisor.Config, error) { return loadConfig(path) })
			}
			config, err := loadConfig(path)
			for _, spec := range config.Services {
				fmt.Fprintf(cmd.OutOrStdout(), "%s: ok\n", spec.Name)
			}
			return err
		},
	}
	cmd.Flags().StringVar(&path, "config", "", "read the services from the YAML `FILE`")
	cmd.Flags().BoolVar(&check, "check", false, "check the file and those that it names, and start nothing")
	_ = cmd.MarkFlagRequired("config")
	return cmd
}

// services are what the key "run" may name.
var services = map[string]func() service{
	"nfs serve":   func() service { return new(nfsServe) },
	"nfs connect": func() service { return new(nfsConnect) },
	"smb serve":   func() service { return new(smbServe) },
	"smb connect": func() service { return new(smbConnect) },
	"proxy":       func() service { return new(proxy) },
	"receive":     func() service { return new(receiver) },

	"libvirt serve": func() service { return new(libvirtServe) },
}

// liveFlags are those that a service takes up without a new listener.
var liveFlags = []string{"allow", "max-clients", "drain", "backend", "server", "to", "transparent", "source", "cert", "key", "ca"}

func loadConfig(path string) (supervisor.Config, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return supervisor.Config{}, err
	}
	file, err := settings.Parse(path, text)
	if err != nil {
		return supervisor.Config{}, err
	}
	var process processFlags
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	process.register(flags)
	if err := file.Process.Apply(flags, "version", "services"); err != nil {
		return supervisor.Config{}, err
	}
	var specs []supervisor.Spec
	for _, section := range file.Services {
		spec, err := specOf(section, filepath.Dir(path))
		if err != nil {
			return supervisor.Config{}, err
		}
		if i := slices.IndexFunc(specs, func(s supervisor.Spec) bool { return s.Name == spec.Name }); i >= 0 {
			return supervisor.Config{}, section.Locate(fmt.Errorf("the service at %s has the --name %q too", specs[i].Place, spec.Name))
		}
		specs = append(specs, spec)
	}
	config, err := process.config(specs)
	if err != nil {
		return supervisor.Config{}, file.Process.Locate(err)
	}
	return config, nil
}

// specOf takes the files that a section names to be in dir, unless their paths are absolute.
func specOf(section settings.Section, dir string) (supervisor.Spec, error) {
	kind := strings.Join(strings.Fields(section.Text("run")), " ")
	if services[kind] == nil {
		return supervisor.Spec{}, section.Locate(fmt.Errorf("--run must be one of: %s", strings.Join(slices.Sorted(maps.Keys(services)), ", ")))
	}
	s := services[kind]()
	cmd := s.command()
	flags := cmd.Flags()
	name, args := flags.String("name", "", ""), []string{""}
	if kind == "receive" {
		flags.StringVar(&args[0], "directory", "", "")
		_ = cmd.MarkFlagRequired("directory")
	}
	if err := section.Apply(flags, "run"); err != nil {
		return supervisor.Spec{}, err
	}
	fixed := kind
	var missing error
	flags.VisitAll(func(f *pflag.Flag) {
		if slices.Contains([]string{"cert", "key", "ca", "directory"}, f.Name) && f.Changed && !filepath.IsAbs(f.Value.String()) {
			_ = f.Value.Set(filepath.Join(dir, f.Value.String())) // any text will do
		}
		if !slices.Contains(liveFlags, f.Name) {
			fixed += fmt.Sprintf(" %s=%q", f.Name, f.Value)
		}
		if f.Annotations[cobra.BashCompOneRequiredFlag] != nil && !f.Changed {
			missing = errors.Join(missing, fmt.Errorf("%s needs the key %s", kind, f.Name))
		}
	})
	if missing != nil {
		return supervisor.Spec{}, section.Locate(missing)
	}
	spec, err := s.spec(args)
	spec.Name, spec.Place, spec.Fixed = cmp.Or(*name, strings.ReplaceAll(kind, " ", "-")), section.Place(), fixed
	return spec, section.Locate(err)
}
