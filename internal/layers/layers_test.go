package layers

import (
	"fmt"
	"go/parser"
	"go/token"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/weft/weft"

type layer int

const (
	helper layer = iota // an internal package, which counts as part of whatever imports it
	seam
	provider
	chooser
	engine // an internal package that only protocols may use
	protocol
	gateway
	program
)

var layers = map[string]layer{
	"rdma":     seam,
	"rdma/shm": provider, "rdma/verbs": provider, "rdma/iwarp": provider, "rdma/rdmatest": provider,
	"rdma/auto":        chooser,
	"internal/rsocket": engine, "internal/datagram": engine, "internal/link": engine, "internal/bulk": engine,
	"internal/framed": engine, "internal/xdr": engine, "internal/beegfswire": engine, "internal/serve": engine,
	".": protocol, "rpcrdma": protocol, "smbdirect": protocol, "beegfs": protocol,
	"nfs": gateway, "smb": gateway, "qemu": gateway,
}

var programs = []string{"cmd", "examples", "interop", "lab", "soak"}

// libraries lists all that a program inherits from other modules by importing weft.
var libraries = []string{"golang.org/x/sys/", "github.com/ebitengine/purego"}

func layerOf(pkg string) layer {
	if top, _, _ := strings.Cut(pkg, "/"); slices.Contains(programs, top) {
		return program
	}
	return layers[pkg]
}

// A graph maps each directory to its imports. Those within the module are directories too.
type graph map[string][]string

// read takes the files of every system and build tag, but no tests.
func read(t *testing.T) graph {
	root, g := os.DirFS("../.."), graph{}
	err := fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && name != "." && (entry.Name()[0] == '.' || entry.Name() == "testdata") {
			return fs.SkipDir
		}
		if err != nil || path.Ext(name) != ".go" || strings.HasSuffix(name, "_test.go") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), path.Join("../..", name), nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		imports := g[path.Dir(name)]
		for _, spec := range file.Imports {
			imported := strings.Trim(spec.Path.Value, `"`)
			first, _, _ := strings.Cut(imported, "/")
			if rest, ours := strings.CutPrefix(imported, module); ours {
				imports = append(imports, path.Clean("."+rest))
			} else if strings.Contains(first, ".") {
				imports = append(imports, imported)
			}
		}
		slices.Sort(imports)
		g[path.Dir(name)] = slices.Compact(imports)
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return g
}

func (g graph) faults() (faults []string) {
	for _, pkg := range slices.Sorted(maps.Keys(g)) {
		switch l := layerOf(pkg); {
		case l == helper && !strings.HasPrefix(pkg, "internal/"):
			faults = append(faults, pkg+" is public, and has no layer")
		case l != helper && l != program:
			faults = append(faults, g.follow([]string{pkg}, map[string]bool{})...)
		}
	}
	return faults
}

// follow judges the imports of the last package of chain as those of its first.
func (g graph) follow(chain []string, seen map[string]bool) (faults []string) {
	for _, imported := range g[chain[len(chain)-1]] {
		if seen[imported] {
			continue
		}
		seen[imported] = true
		longer := append(slices.Clip(chain), imported)
		if fault := g.judge(chain[0], imported); fault != "" {
			faults = append(faults, fmt.Sprintf("%s: %s", strings.Join(longer, " imports "), fault))
		} else if layerOf(imported) == helper {
			faults = append(faults, g.follow(longer, seen)...)
		}
	}
	return faults
}

func (g graph) judge(pkg, imported string) (fault string) {
	from, to := layerOf(pkg), layerOf(imported)
	_, ours := g[imported]
	switch {
	case pkg == "rdma/rdmatest" && imported == "go.uber.org/goleak": // only tests import it
	case !ours && !slices.ContainsFunc(libraries, func(l string) bool { return strings.HasPrefix(imported, l) }):
		return "users would inherit it"
	case to > from, to == from && from != engine:
		return "imports must point down"
	case to == provider && from != chooser:
		return "only rdma/auto names providers"
	}
	return ""
}

func TestImportsPointDown(t *testing.T) {
	for _, fault := range read(t).faults() {
		t.Error(fault)
	}
}

func TestWrongImportsAreFound(t *testing.T) {
	for _, c := range []struct{ pkg, imported, want string }{
		{"rdma/shm", "rpcrdma", "must point down"},
		{"rdma/shm", "rdma/iwarp", "must point down"},
		{"rdma/iwarp", "internal/rsocket", "must point down"},
		{"internal/ibv", ".", "must point down"},
		{"smbdirect", "rdma/verbs", "names providers"},
		{"internal/rsocket", "rdma/shm", "names providers"},
		{"rpcrdma", "nfs", "must point down"},
		{"nfs", "cmd/weft", "must point down"},
		{".", "github.com/spf13/cobra", "would inherit"},
		{"internal/qmp", "github.com/prometheus/client_golang/prometheus", "would inherit"},
		{"novel", "rdma", "has no layer"},
	} {
		g := read(t)
		g[c.pkg] = append(g[c.pkg], c.imported)
		if faults := strings.Join(g.faults(), "\n"); !strings.Contains(faults, c.want) || !strings.Contains(faults, c.pkg) {
			t.Errorf("%s importing %s: got %q, want %q", c.pkg, c.imported, faults, c.want)
		}
	}
}
