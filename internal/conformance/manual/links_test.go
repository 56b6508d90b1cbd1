package manual

import (
	"fmt"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

var (
	link        = regexp.MustCompile(`\]\(([^)]*)\)`)
	codeSpan    = regexp.MustCompile("`[^`]*`")
	heading     = regexp.MustCompile(`^#+ +(.*)`)
	punctuation = regexp.MustCompile(`[^\pL\pN _-]`)
)

// hasAnchor reports whether GitHub would give one of the headings that anchor.
func (p page) hasAnchor(anchor string) bool {
	return slices.ContainsFunc(p.prose, func(line string) bool {
		m := heading.FindStringSubmatch(line)
		return m != nil && anchor == strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(m[1]), ""), " ", "-")
	})
}

func (p page) resolves(root fs.FS, target string) bool {
	file, anchor, anchored := strings.Cut(target, "#")
	name := p.name
	if file != "" {
		name = path.Join(path.Dir(p.name), file)
	}
	if !anchored {
		_, err := fs.Stat(root, name)
		return err == nil
	}
	text, err := fs.ReadFile(root, name)
	return err == nil && parsePage(name, string(text)).hasAnchor(anchor)
}

func (p page) brokenLinks(root fs.FS) (broken []string) {
	for i, line := range p.prose {
		for _, m := range link.FindAllStringSubmatch(codeSpan.ReplaceAllString(line, ""), -1) {
			if !strings.Contains(m[1], "://") && !p.resolves(root, m[1]) {
				broken = append(broken, fmt.Sprintf("%s:%d: %s", p.name, i+1, m[1]))
			}
		}
	}
	return broken
}

func TestLinksResolve(t *testing.T) {
	for _, p := range readManual(t) {
		for _, broken := range p.brokenLinks(checkout) {
			t.Error(broken, "leads nowhere")
		}
	}
}

func TestBrokenLinksAreFound(t *testing.T) {
	root := fstest.MapFS{
		"LICENSE":   {},
		"docs/a.md": {Data: []byte("# A\n")},
		"docs/b.md": {Data: []byte("## The client's `go.mod`, re-read\n```sh\n# comment\n```\n")},
	}
	for text, want := range map[string]int{
		"[x](../LICENSE) [x](#a) [`x`](b.md#the-clients-gomod-re-read)": 0,
		"[x](https://example.com/c.md) `f[0](c)`\n```\nf[0](c)\n```":    0,
		"[x](LICENSE) [`x`](c.md) [x](c.md#a)":                          3,
		"[x](#b) [x](b.md#a) [x](b.md#comment)":                         3,
	} {
		if got := parsePage("docs/a.md", text).brokenLinks(root); len(got) != want {
			t.Errorf("%q: got %q", text, got)
		}
	}
}
