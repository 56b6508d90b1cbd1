package manual

import (
	"io/fs"
	"os"
	"strings"
	"testing"

	"github.com/weft/weft/internal/testutil/prototest"
)

var checkout = os.DirFS("../../..")

// A page is a Markdown file, split at its fences.
type page struct {
	name   string
	prose  []string // by line, and empty inside a fence
	blocks []block  // of Go
}

type block struct {
	line int // of the first line of code
	code string
}

func parsePage(name, text string) page {
	p := page{name: name}
	fenced, isGo := false, false
	for line := range strings.Lines(text) {
		prose := ""
		switch language, fence := strings.CutPrefix(strings.TrimSpace(line), "```"); {
		case fence:
			fenced, isGo = !fenced, language == "go"
			if isGo {
				p.blocks = append(p.blocks, block{line: len(p.prose) + 2})
			}
		case isGo:
			p.blocks[len(p.blocks)-1].code += line
		case !fenced:
			prose = strings.TrimSpace(line)
		}
		p.prose = append(p.prose, prose)
	}
	return p
}

func readManual(t *testing.T) (pages []page) {
	names, err := fs.Glob(checkout, "docs/*.md")
	if len(names) == 0 {
		t.Fatal("there are no pages:", err)
	}
	for _, name := range append(names, "README.md") {
		text, err := fs.ReadFile(checkout, name)
		prototest.Must(t, err)
		pages = append(pages, parsePage(name, string(text)))
	}
	return pages
}
