package filecopy

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"time"
)

// Small files wait under other names until one sync has served them all.
const (
	maxPending     = 16 << 10
	maxPendingText = 2 << 20 // of their names
	maxWait        = 2 * time.Second
)

// A store puts one stream's entries in the directory.
type store struct {
	*Receiver
	*session
	summer
	here    *directory
	disk    *syncer // of the file system that is being written
	pending []pending
	text    int // the size of their names
	due     time.Time
	stored  Summary
	atRoot  bool // it has had files that are in no directory of the copy
}

// A directory is kept open while entries go into it, so that its path is followed only once.
type directory struct {
	*os.Root
	name string
	file *os.File
}

// A pending is a whole file that has yet to be synced and named.
type pending struct {
	name, part string
	size       int64
}

// enter returns the directory that holds name. That is valid until the next call, or the next read.
func (s *store) enter(name string) (dir *directory, base string, err error) {
	parent, base := path.Split(name)
	if s.here != nil && s.here.name == parent {
		return s.here, base, nil
	}
	dir = &directory{name: parent}
	if dir.Root, err = s.Root.OpenRoot(filepath.FromSlash(cmp.Or(parent, "."))); err != nil {
		return nil, "", err
	}
	if dir.file, err = dir.Open("."); err != nil {
		dir.Close()
		return nil, "", err
	}
	if s.disk != nil && !s.disk.holds(dir.file) {
		err = s.close()
	}
	if err = cmp.Or(err, s.leave()); err == nil && s.disk == nil {
		s.disk, err = newSyncer(dir)
	}
	if err != nil {
		dir.file.Close()
		dir.Close()
		return nil, "", err
	}
	s.here = dir
	return dir, base, nil
}

func (s *store) leave() error {
	dir := s.here
	s.here = nil
	if dir == nil {
		return nil
	}
	dir.Close()
	if s.DryRun {
		return dir.file.Close()
	}
	return s.disk.addDirectory(dir.file)
}

// close names and syncs all that has arrived whole.
func (s *store) close() error {
	if s.disk == nil {
		return nil
	}
	err := cmp.Or(s.commit(), s.leave(), s.disk.close())
	s.disk = nil
	return err
}

// look finds what has the name of o.
func (s *store) look(o *offer) error {
	dir, base, err := s.enter(o.name)
	if err == nil {
		o.there, err = dir.Lstat(base)
	}
	s.atRoot = s.atRoot || base == o.name && o.Kind != kindDirectory && o.Kind != kindSeal
	switch {
	case errors.Is(err, fs.ErrNotExist) && (dir != nil || s.DryRun):
		return nil
	case errors.Is(err, fs.ErrPermission) && s.DryRun: // a real copy would first open a directory that it has sealed
		s.lost.note("a comparison", o.name, errors.New("a dry run cannot look into a directory that is closed to the receiver"))
		return nil
	case err == nil && o.there.IsDir() != (o.Kind == kindDirectory || o.Kind == kindSeal):
		return errors.New("it exists already, and only one of the two is a directory")
	}
	return err
}

func (s *store) open(name string) (*os.File, error) {
	dir, base, err := s.enter(name)
	if err != nil {
		return nil, err
	}
	return dir.OpenFile(base, os.O_RDONLY|noWait, 0)
}

// storeSmall has fill write a file, which gets its name at the next commit.
func (s *store) storeSmall(e *entry, fill func(*os.File) error) error {
	dir, _, err := s.enter(e.name)
	if err != nil {
		return err
	}
	part, mode := newPartName(), fs.FileMode(0o600)
	if !s.Owners && e.attributes == "" { // nothing has to come before the mode, and this mostly saves setting it
		mode = fileMode(s.allowedMode(e)).Perm()
	}
	f, err := dir.OpenFile(part, os.O_WRONLY|os.O_CREATE|os.O_EXCL|noWait, mode)
	if err != nil {
		return err
	}
	if err = fill(f); err == nil {
		err = s.describe(e, f, part)
	}
	if err == nil {
		err = s.disk.add(f)
	} else {
		f.Close()
	}
	if err != nil {
		s.remove(e.name, part)
		return err
	}
	if len(s.pending) == 0 {
		s.due, s.text = time.Now().Add(maxWait), 0
	}
	s.pending, s.text = append(s.pending, pending{e.name, part, e.Size}), s.text+len(e.name)
	if len(s.pending) < maxPending && s.text < maxPendingText {
		return nil
	}
	return s.commit()
}

// remove deletes a part that is beside name. One that stays is swept by a later receiver.
func (s *store) remove(name, part string) {
	if dir, _, err := s.enter(name); err == nil {
		_ = dir.Remove(part)
	}
}

// commit syncs the pending files, and only then names them, so that no crash leaves a name on less than a whole file.
func (s *store) commit() (first error) {
	list := s.pending
	s.pending = nil
	if len(list) == 0 {
		return nil
	}
	unsynced := s.disk.sync()
	for _, p := range list {
		err := unsynced
		if err == nil {
			err = s.publish(p.name, p.part)
		}
		if err != nil {
			s.remove(p.name, p.part)
			first = cmp.Or(first, about(p.name, err))
		} else {
			s.stored.Files++
			s.stored.Bytes += p.size
		}
	}
	return first
}

// publish gives a finished part its name.
func (s *store) publish(name, part string) error {
	dir, base, err := s.enter(name)
	if err != nil {
		return err
	}
	if !s.Replace { // another sender may have taken the name meanwhile
		if err = renameToNew(dir, part, base); errors.Is(err, errors.ErrUnsupported) {
			if err = dir.Link(part, base); err == nil {
				return dir.Remove(part)
			}
		}
		if err == nil {
			return nil
		} else if s.sameBytes(dir.Root, part, base) { // as when a copy that broke off was still being synced
			return dir.Remove(part)
		} else if _, err := dir.Lstat(base); err == nil {
			return errExists
		}
	}
	return dir.Rename(part, base)
}
