package manual

import (
	"errors"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/weft/weft/internal/testutil/lab"
	"github.com/weft/weft/internal/testutil/prototest"
)

const module = "github.com/weft/weft"

// imports lists the packages that a block may use without importing them.
var imports = []string{
	"context", "crypto/tls", "errors", "fmt", "io", "log", "net", "net/http", "net/netip", "os", "os/exec", "testing", "time",
	"google.golang.org/grpc", "google.golang.org/grpc/credentials",
	module, module + "/beegfs", module + "/nfs", module + "/qemu", module + "/rpcrdma", module + "/smb",
	module + "/smbdirect", module + "/transfer", module + "/valkey", module + "/weftgrpc",
	module + "/rdma", module + "/rdma/auto", module + "/rdma/iwarp", module + "/rdma/shm", module + "/rdma/verbs",
	module + "/internal/testutil/lab",
}

// foreign lists the names that belong to the reader's program, or to a module that this one
// does not require. They are not checked, but the arguments that are passed to them are.
var foreign = []string{"pb", "impl", "user", "gonfs", "otelgrpc", "recovery", "redis", "smb2", "valkeygo"}

// variables declares what a block may use without declaring it.
const variables = `
var (
	ctx     context.Context
	err     error
	address string
	buf     []byte
	ln      *weft.Listener
	conn    *weft.Conn
	handler http.Handler
	server  *http.Server
	config  *tls.Config
	engine  *transfer.Engine
	token   transfer.Token
	request rdma.Request
)`

// exportFiles maps each package to the compiler's description of it in the build cache.
var exportFiles = sync.OnceValues(func() (map[string]string, error) {
	list := exec.Command("go", append([]string{"list", "-export", "-deps", "-f={{.ImportPath}} {{.Export}}"}, imports...)...)
	list.Stderr = os.Stderr
	out, err := list.Output()
	files := map[string]string{}
	for line := range strings.Lines(string(out)) {
		pkg, file, _ := strings.Cut(strings.TrimSpace(line), " ")
		files[pkg] = file
	}
	return files, err
})

func newImporter(t *testing.T) types.Importer {
	if lab.Inside() {
		t.Skip("needs no device, and the go command takes minutes in a guest")
	}
	files, err := exportFiles()
	prototest.Must(t, err)
	return importer.ForCompiler(token.NewFileSet(), "gc", func(pkg string) (io.ReadCloser, error) { return os.Open(files[pkg]) })
}

// source makes a file of the block, which is a file already, or declares functions, or else is statements.
func (b block) source(name string) string {
	code := fmt.Sprintf("\n//line %s:%d\n%s", name, b.line, b.code)
	if strings.HasPrefix(b.code, "package ") {
		return code
	}
	if !strings.HasPrefix(b.code, "func ") {
		code = "\nfunc _() error {" + code + "return nil }"
	}
	return `package p; import ("` + strings.Join(imports, `"; "`) + `")` + variables + code
}

func (p page) codeFaults(packages types.Importer) (faults []error) {
	config := types.Config{Importer: packages, Error: func(err error) {
		var fault types.Error
		errors.As(err, &fault)
		undefined := strings.TrimPrefix(fault.Msg, "undefined: ")
		if !strings.Contains(fault.Msg, " and not used") && !slices.Contains(foreign, undefined) {
			faults = append(faults, err)
		}
	}}
	for _, b := range p.blocks {
		files := token.NewFileSet()
		file, err := parser.ParseFile(files, "", b.source(p.name), parser.SkipObjectResolution)
		if err != nil {
			faults = append(faults, err)
			continue
		}
		_, _ = config.Check("p", files, []*ast.File{file}, nil) // Error has had them all
	}
	return faults
}

func TestGoBlocksTypeCheck(t *testing.T) {
	packages := newImporter(t)
	for _, p := range readManual(t) {
		for _, fault := range p.codeFaults(packages) {
			t.Error(fault)
		}
	}
}

func TestFaultsInCodeAreFound(t *testing.T) {
	packages := newImporter(t)
	for code, want := range map[string]string{
		`unused, err := weft.Dial("rdma", address)`:              "",
		`redis.NewClient(&redis.Options{Addr: address})`:         "",
		`weft.Dial(address)`:                                     "a.md:3: not enough arguments",
		`weft.Dial(`:                                             "a.md:4: expected",
		`conn.Gone()`:                                            "a.md:3: conn.Gone undefined",
		`redis.NewClient(&redis.Options{Dialer: valkey.Gone})`:   "a.md:3: undefined: valkey.Gone",
		"func f() {\n_ = weft.Dialer{Gone: 1}\n}":                "a.md:4: unknown field Gone",
		"package main\nfunc main() { fmt.Println(`no import`) }": "a.md:4: undefined: fmt",
	} {
		got := errors.Join(parsePage("a.md", "# A\n```go\n"+code+"\n```\n").codeFaults(packages)...)
		if (got == nil) != (want == "") || got != nil && !strings.HasPrefix(got.Error(), want) {
			t.Errorf("%q: got %v, want %q", code, got, want)
		}
	}
}
