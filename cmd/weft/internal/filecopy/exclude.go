package filecopy

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// An exclusion is one of rsync's patterns, in the words of package doublestar.
type exclusion struct {
	glob     string
	onlyDirs bool
}

// unlikeRsync finds what the two read differently, and the escapes and classes that hide it.
var unlikeRsync = regexp.MustCompile(`\\.|\[[^]]+]|[{}]|\*\*+`)

func newExclusion(pattern string) (x exclusion, err error) {
	x.glob = pattern
	if strings.HasSuffix(pattern, "/***") { // a directory with all that it holds
		x.glob = strings.TrimSuffix(pattern, "***")
	}
	x.glob, x.onlyDirs = strings.CutSuffix(x.glob, "/")
	glob, anchored := strings.CutPrefix(x.glob, "/")
	if !anchored {
		glob = strings.TrimPrefix(glob, "**/")
	}
	x.glob = unlikeRsync.ReplaceAllStringFunc(glob, func(s string) string {
		switch s[0] {
		case '{', '}':
			return `\` + s
		case '*': // it matches slashes wherever it stands
			return "{*,*/**/*}"
		}
		return s
	})
	switch {
	case glob == "" || !doublestar.ValidatePattern(x.glob):
		return x, fmt.Errorf("--exclude: %q is not a pattern", pattern)
	case strings.Contains(glob, "[:"):
		return x, fmt.Errorf("--exclude: %q has a named class; write a range, as in [0-9]", pattern)
	case strings.HasPrefix(glob, "./"):
		return x, fmt.Errorf("--exclude: %q can match nothing; leave out the ./", pattern)
	case !anchored:
		x.glob = "**/" + x.glob
	}
	return x, nil
}

func (p *Plan) excludes(name string, isDir bool) bool {
	return slices.ContainsFunc(p.exclusions, func(x exclusion) bool {
		return (isDir || !x.onlyDirs) && doublestar.MatchUnvalidated(x.glob, name)
	})
}

// checkAnchor refuses a pattern that rsync would apply inside "dir/", and that would match nothing here.
func (p *Plan) checkAnchor(pattern string, paths []string) error {
	rest, anchored := strings.CutPrefix(pattern, "/")
	top, _, _ := strings.Cut(rest, "/")
	x, _ := newExclusion("/" + top) // if that is none, it matches no root
	if !anchored || strings.Contains(top, "**") || slices.ContainsFunc(p.roots, func(e entry) bool { return doublestar.MatchUnvalidated(x.glob, e.name) }) {
		return nil
	}
	for i, path := range paths {
		if strings.HasSuffix(path, "/") || strings.HasSuffix(path, string(os.PathSeparator)) || filepath.Base(path) == "." {
			name := p.roots[i].name
			return fmt.Errorf("--exclude: %q can match nothing, since %q arrives as %q; write %q", pattern, path, name, "/"+name+pattern)
		}
	}
	return nil
}
