package filecopy

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Options say what to send, and how.
type Options struct {
	// Exclude has rsync's patterns: one matches the end of a name, or with a leading
	// slash all of it. One with a trailing slash matches only directories.
	Exclude []string

	Owners, Attributes bool
	Quick              bool // a file of the same size and time counts as the same, unread
	DryRun             bool
	Streams            int  // the most; small copies use fewer
	Measure            bool // find Plan.Bytes, which takes one more look at every file
}

// A Plan is the paths to send. Links inside a tree are sent as links; one that is
// named itself is followed.
type Plan struct {
	Bytes int64 // of all files, if Options.Measure is set

	options     Options
	roots       []entry // the paths that were named
	directories []entry // parents first
	exclusions  []exclusion
	lost        losses
}

// NewPlan looks over the paths, so that what cannot be sent is known beforehand.
func NewPlan(ctx context.Context, paths []string, options Options) (*Plan, error) {
	if (options.Owners || options.Attributes) && !keepsAll {
		return nil, errors.New("owners and extended attributes can be sent only from Linux")
	}
	p, taken := &Plan{options: options}, make(map[string]string)
	for _, path := range paths {
		e, err := rootAt(path)
		if err != nil {
			return nil, err
		}
		if other, clash := taken[e.name]; clash {
			return nil, fmt.Errorf("%q and %q would arrive under the same name", other, path)
		}
		taken[e.name], p.roots = path, append(p.roots, e)
	}
	for _, pattern := range options.Exclude {
		x, err := newExclusion(pattern)
		if err = cmp.Or(err, p.checkAnchor(pattern, paths)); err != nil {
			return nil, err
		}
		p.exclusions = append(p.exclusions, x)
	}
	empty := true
	err := p.walk(true, func(e entry) error {
		empty = false
		switch e.Kind {
		case kindDirectory:
			p.directories = append(p.directories, e)
		case kindFile:
			p.Bytes += e.Size
		}
		if ctx.Err() != nil {
			return errors.New("interrupted before anything was sent")
		}
		return nil
	}, func(e *entry, err error) error {
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, errChanged) { // the second walk sees what is there then
			return nil
		}
		return unreadable(e, err)
	})
	if err == nil && empty {
		err = errors.New("there is nothing to send, since all is excluded")
	}
	return p, err
}

func rootAt(path string) (e entry, err error) {
	absolute, err := filepath.Abs(path)
	if err != nil {
		return e, err
	}
	e.name = filepath.Base(absolute)
	if !filepath.IsLocal(e.name) {
		return e, fmt.Errorf("%q has no name to arrive under", path)
	}
	e.path, err = filepath.EvalSymlinks(path)
	return e, err
}

// walk visits the roots and what is in p.directories, to which visit may add, and tells miss of what it
// cannot look at. Only the first walk visits directories, and it may pass over files. The plan keeps
// no list of files, so that its size does not depend on their number.
func (p *Plan) walk(first bool, visit func(entry) error, miss func(*entry, error) error) error {
	names := make(map[fileID]string) // the first of each file that has several
	look := func(e entry, miss func(*entry, error) error) error {
		info, err := os.Lstat(e.path)
		if err != nil {
			if p.excludes(e.name, false) {
				return nil
			}
			return miss(&e, err)
		}
		if p.excludes(e.name, info.IsDir()) || info.IsDir() && !first {
			return nil
		}
		if isLeftover(filepath.Base(e.name)) {
			if first {
				p.lost.note("all", e.name, errors.New("it is left from a copy that broke off"))
			}
			return nil
		}
		if err := p.describe(&e, info, names); err != nil {
			return miss(&e, err)
		}
		if first && e.Kind == kindLink && statusOf(info).links > 1 {
			p.lost.note("the other names", e.name, errors.New("each name of a symbolic link arrives as a link of its own"))
		}
		return visit(e)
	}
	for _, root := range p.roots {
		if err := look(root, miss); err != nil {
			return err
		}
	}
	for i := 0; i < len(p.directories); i++ { //nolint:intrange // it grows
		dir := p.directories[i]
		for child, err := range children(dir.path) {
			switch {
			case err != nil:
				err = miss(&dir, err)
			case !first || !child.Type().IsRegular() || isLeftover(child.Name()):
				err = look(dir.child(child.Name()), miss)
			case p.options.Measure: // which must not change the outcome, so a miss is left to the second walk
				err = look(dir.child(child.Name()), func(*entry, error) error { return nil })
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

func (e *entry) child(base string) entry {
	return entry{name: e.name + "/" + base, path: filepath.Join(e.path, base)}
}

const listRun = 16 << 10

// children lists a directory in sorted runs, since all of a huge one would fill the memory. It ends with
// errChanged if there were changes between runs: on btrfs or tmpfs, a file that is replaced then may be missed.
func children(path string) iter.Seq2[fs.DirEntry, error] {
	return func(yield func(fs.DirEntry, error) bool) {
		dir, err := os.OpenFile(path, os.O_RDONLY|noWait, 0)
		if err != nil {
			yield(nil, err)
			return
		}
		defer dir.Close()
		before, err := dir.Stat()
		listed := 0
		for err == nil {
			var list []fs.DirEntry
			list, err = dir.ReadDir(listRun)
			listed += len(list)
			slices.SortFunc(list, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
			for _, child := range list {
				if !yield(child, nil) {
					return
				}
			}
		}
		if err == io.EOF && listed >= listRun {
			if after, statErr := dir.Stat(); statErr == nil && !after.ModTime().Equal(before.ModTime()) {
				err = errChanged
			}
		}
		if err != io.EOF {
			yield(nil, err)
		}
	}
}

func (p *Plan) describe(e *entry, info fs.FileInfo, names map[fileID]string) (err error) {
	if len(e.name) > maxName {
		return fmt.Errorf("its name is longer than %d bytes", maxName)
	}
	more := statusOf(info)
	e.Mode, e.UID, e.GID = wireMode(info.Mode()), more.uid, more.gid
	e.setModified(info.ModTime())
	switch info.Mode().Type() {
	case 0:
		e.Kind, e.Size, e.sparse, e.Linked = kindFile, info.Size(), more.sparse, more.links > 1
	case fs.ModeDir:
		e.Kind = kindDirectory
	case fs.ModeSymlink:
		e.Kind = kindLink
		e.target, err = os.Readlink(e.path)
		return err
	default:
		return errors.New("it is not a file, a directory or a link; leave it out with --exclude")
	}
	if e.Linked {
		e.target = names[more.id]
		if e.target != "" {
			e.Kind = kindHardLink
		} else {
			names[more.id] = e.name
		}
	}
	if !p.options.Attributes {
		return nil
	}
	list, err := attributesOf(e.path)
	if err != nil {
		return fmt.Errorf("reading its extended attributes: %w", err)
	}
	if text, _ := json.Marshal(list); len(text) > maxAttributes { // bytes always encode
		return errors.New("its extended attributes are too large")
	} else if len(list) > 0 {
		e.attributes = string(text)
	}
	return nil
}
