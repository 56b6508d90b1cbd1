package filecopy

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"sync"
)

// A Summary counts what was copied.
type Summary struct {
	Files       int   `json:"files"`
	Directories int   `json:"directories"`
	Links       int   `json:"links"`
	HardLinks   int   `json:"hard_links"`
	Bytes       int64 `json:"bytes"`   // of those files, less what had arrived of them before
	Skipped     int   `json:"skipped"` // files and links that were there already
}

// count takes the receiver's answer to e.
func (s *Summary) count(e *entry, start int64) {
	switch {
	case e.Kind == kindDirectory:
		s.Directories++
	case e.Kind == kindSeal || start == differs || start == withdrawn:
	case start == same:
		s.Skipped++
	case e.Kind == kindFile:
		s.Files++
		s.Bytes += e.Size - start
	case e.Kind == kindLink:
		s.Links++
	default:
		s.HardLinks++
	}
}

// A Loss is something about the entries that the copy lacks.
type Loss struct {
	What  string `json:"what"`
	Count int    `json:"count"`
	First string `json:"first"` // the name of one such entry
	Why   string `json:"why"`   // of that one
}

func (l Loss) String() string {
	plain := func(text string) string { quoted := strconv.Quote(text); return quoted[1 : len(quoted)-1] }
	others := ""
	if l.Count > 1 {
		others = fmt.Sprintf(" and %d more", l.Count-1)
	}
	return fmt.Sprintf("not kept: %s of %q%s: %s", plain(l.What), l.First, others, plain(l.Why))
}

// losses has one Loss for each kind.
type losses struct {
	mu   sync.Mutex
	list []Loss
}

// note does nothing if why is nil.
func (l *losses) note(what, name string, why error) {
	if why == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := slices.IndexFunc(l.list, func(loss Loss) bool { return loss.What == what }); i >= 0 {
		l.list[i].Count++
	} else {
		l.list = append(l.list, Loss{what, 1, fmt.Sprintf("%.500s", name), bare(why).Error()})
	}
}

func (l *losses) all() []Loss {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.list)
}

// bare drops a path from an error, since it would be the peer's text unquoted.
func bare(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	if linkErr, ok := errors.AsType[*os.LinkError](err); ok {
		return linkErr.Err
	}
	return err
}

// A nameError is a failure to store an entry.
type nameError struct {
	name string
	err  error
}

func (e nameError) Error() string { return fmt.Sprintf("%q: %v", e.name, e.err) }
func (e nameError) Unwrap() error { return e.err }

// about names the entry that err is about, unless it is nil or names one.
func about(name string, err error) error {
	if _, named := errors.AsType[nameError](err); named || err == nil {
		return err
	}
	return nameError{name, bare(err)}
}
