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
	"testing/fstest"
)

const module = "github.com/weft/weft"

type layer struct {
	name     string
	packages []string // patterns for path.Match
}

// layers lists every package, from the bottom up. A package may import only those
// of the layers below its own.
var layers = []layer{
	{"leaves", []string{"internal/race", "internal/container/*", "internal/wait/chans", "internal/wait/timer"}},
	{"the seam", []string{"rdma"}},
	{"what providers and protocols share", []string{
		"internal/addrs", "internal/admission", "internal/check",
		"internal/transport/devices", "internal/transport/socket", "internal/wait/attempt", "internal/wait/park",
	}},
	{"abilities of providers", []string{"internal/transport/memfile", "internal/transport/pipe"}},
	{"the insides of providers", []string{"rdma/internal/*", "rdma/*/internal/*"}},
	{"providers", []string{"rdma/shm", "rdma/verbs", "rdma/iwarp", "rdma/rdmatest"}},
	{"the choice of provider", []string{"rdma/auto"}},
	{"what protocols share", []string{
		"internal/wire/*", "internal/transport/accept", "internal/transport/framed", "internal/transport/mrpool",
		"internal/transport/progress", "internal/transport/workqueue", "internal/transport/standin", "internal/transport/relayview",
	}},
	{"engines", []string{"internal/transport/msgconn", "internal/rsocket", "internal/rsocket/datagram"}},
	{"protocols", []string{".", "rpcrdma", "smbdirect", "beegfs", "valkey", "transfer"}},
	{"what gateways share", []string{"internal/gateway", "weftgrpc/internal/wire"}},
	{"the insides of weftgrpc", []string{"weftgrpc/internal/mux"}},
	{"gateways", []string{"nfs", "smb", "qemu", "weftgrpc"}},
	{"what commands share", []string{"cmd/weft/internal/relay"}},
	{"the insides of commands", []string{"cmd/weft/internal/*"}},
	{"programs", []string{"cmd/weft", "cmd/weft/internal/bench/chart", "examples/*"}},
}

// testCode lists the trees that exist only to test the rest, and may import anything.
var testCode = []string{"internal/testutil", "internal/conformance", "interop", "lab", "soak"}

// libraries lists all that a program inherits from other modules by importing weft.
var libraries = []string{"golang.org/x/sys", "github.com/ebitengine/purego"}

func within(pkg string, trees ...string) bool {
	return slices.ContainsFunc(trees, func(tree string) bool { return pkg == tree || strings.HasPrefix(pkg, tree+"/") })
}

// layerOf returns the index of the lowest layer that lists pkg, or -1.
func layerOf(pkg string) int {
	return slices.IndexFunc(layers, func(l layer) bool {
		return slices.ContainsFunc(l.packages, func(pattern string) bool {
			matched, _ := path.Match(pattern, pkg) // the patterns are well formed
			return matched
		})
	})
}

// A graph maps each directory to its imports. Those within the module are directories too.
type graph map[string][]string

// read adds the files of every system and build tag, but no tests.
func (g graph) read(t *testing.T, root fs.FS) graph {
	err := fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && name != "." && (entry.Name()[0] == '.' || entry.Name() == "testdata") {
			return fs.SkipDir
		}
		if err != nil || path.Ext(name) != ".go" || strings.HasSuffix(name, "_test.go") {
			return err
		}
		source, err := fs.ReadFile(root, name)
		if err != nil {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, source, parser.ImportsOnly)
		if err != nil {
			return err
		}
		imports := slices.Clone(g[path.Dir(name)])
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

func readModule(t *testing.T) graph { return graph{}.read(t, os.DirFS("../../..")) }

func (g graph) faults() (faults []string) {
	for _, pkg := range slices.Sorted(maps.Keys(g)) {
		switch {
		case within(pkg, testCode...):
		case layerOf(pkg) < 0:
			faults = append(faults, pkg+" has no layer")
		default:
			for _, imported := range g[pkg] {
				if fault := g.judge(pkg, imported); fault != "" {
					faults = append(faults, fmt.Sprintf("%s imports %s: %s", pkg, imported, fault))
				}
			}
		}
	}
	return faults
}

func (g graph) judge(pkg, imported string) (fault string) {
	from, to := layerOf(pkg), layerOf(imported)
	_, ours := g[imported]
	program := within(pkg, "cmd", "examples")
	switch {
	case !ours && (program || within(imported, libraries...)):
	case !ours && within(pkg, "weftgrpc") && within(imported, "google.golang.org"):
	case imported == "weftgrpc" && !within(pkg, "examples"):
		return "only those who ask for gRPC may link it"
	case !ours:
		return "users would inherit it"
	case pkg == "rdma/rdmatest" && imported == "internal/testutil/leak": // only tests import rdmatest
	case within(imported, testCode...):
		return "that is for tests"
	case to > from:
		return fmt.Sprintf("that points up, from %s to %s", layers[from].name, layers[to].name)
	case to == from:
		return "that points sideways, among " + layers[from].name
	case to == layerOf("rdma/shm") && pkg != "rdma/auto" && !program:
		return "only rdma/auto names providers"
	}
	return ""
}

func TestImportsPointDown(t *testing.T) {
	for _, fault := range readModule(t).faults() {
		t.Error(fault)
	}
}

func TestWrongImportsAreRefused(t *testing.T) {
	tree := readModule(t)
	for _, c := range []struct{ pkg, imported, want string }{
		{"rdma/shm", module + "/internal/transport/progress", "points up"},
		{"rdma/shm", module + "/internal/transport/accept", "points up"},
		{"rdma/iwarp", module + "/internal/rsocket", "points up"},
		{"rdma/verbs/internal/ibv", module, "points up"},
		{"rdma/internal/handshake", module + "/rdma/auto", "points up"},
		{"rdma", module + "/internal/check", "points up"},
		{"internal/wait/park", module + "/internal/transport/progress", "points up"},
		{"internal/transport/progress", module + "/internal/transport/msgconn", "points up"},
		{"rpcrdma", module + "/internal/gateway", "points up"},
		{"rpcrdma", module + "/nfs", "points up"},
		{"rdma/shm", module + "/rdma/iwarp", "points sideways"},
		{"internal/rsocket", module + "/internal/transport/msgconn", "points sideways"},
		{"internal/wire/xdr", module + "/internal/wire/qmp", "points sideways"},
		{"smbdirect", module + "/rpcrdma", "points sideways"},
		{"smb", module + "/nfs", "points sideways"},
		{"cmd/weft/internal/doctor", module + "/cmd/weft/internal/bench", "points sideways"},
		{"smbdirect", module + "/rdma/verbs", "names providers"},
		{"internal/rsocket", module + "/rdma/shm", "names providers"},
		{"nfs", module + "/internal/testutil/seeds", "for tests"},
		{".", "github.com/spf13/cobra", "would inherit"},
		{"internal/wire/qmp", "github.com/prometheus/client_golang/prometheus", "would inherit"},
		{"novel", module + "/rdma", "has no layer"},
		{"internal/transport/novel", module + "/rdma", "has no layer"},
	} {
		source := fmt.Sprintf("//go:build plan9\n\npackage p\n\nimport _ %q\n", c.imported)
		faults := maps.Clone(tree).read(t, fstest.MapFS{path.Join(c.pkg, "wrong.go"): {Data: []byte(source)}}).faults()
		if len(faults) != 1 || !strings.HasPrefix(faults[0], c.pkg+" ") || !strings.Contains(faults[0], c.want) {
			t.Errorf("%s importing %s: got %q, want one fault with %q", c.pkg, c.imported, faults, c.want)
		}
	}
}

func TestInternalStaysReadable(t *testing.T) {
	const most = 12
	entries, err := os.ReadDir("../..")
	if err != nil || len(entries) > most {
		t.Errorf("internal has %d folders (%v); group them into at most %d", len(entries), err, most)
	}
}
