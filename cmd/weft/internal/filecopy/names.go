package filecopy

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// The entries that have no bytes of their own are made as soon as they are offered.

// whileFilled is the mode of a directory between its making and its seal.
func whileFilled(mode uint16) uint16 { return mode&0o777 | 0o700 }

func (s *store) makeDirectory(o *offer) error {
	if o.there != nil {
		o.start = same
	}
	if s.DryRun {
		return nil
	}
	dir, base, err := s.enter(o.name)
	if err != nil {
		return err
	}
	mode, there := s.allowedMode(&o.entry), o.there
	if there == nil {
		if err := dir.Mkdir(base, fileMode(whileFilled(mode))); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		} else if err == nil && s.Owners && !s.Replace { // its seal cannot tell it from one that was there
			s.lost.note("the owner", o.name, dir.Lchown(base, int(o.UID), int(o.GID)))
		}
		if there, err = dir.Lstat(base); err != nil {
			return err
		}
	}
	// One that was sealed before is opened again. If that fails, so does the first write.
	if now := wireMode(there.Mode()); there.IsDir() && now&0o777 != whileFilled(mode) && (o.there == nil || s.Replace || now&0o777 == mode&0o777) {
		_ = dir.Chmod(base, fileMode(now&^0o777|whileFilled(mode)))
	}
	return nil
}

// seal clears a directory of leftovers, and gives it its mode and time. It changes the mode or owner of
// one that was there before only under Replace, since that decides who may read the rest of it.
func (s *store) seal(o *offer) error {
	o.start = same
	if s.DryRun {
		return nil
	}
	if err := s.commit(); err != nil {
		return err
	}
	dir, base, err := s.enter(o.name)
	if err != nil || o.there == nil {
		return cmp.Or(err, fs.ErrNotExist)
	}
	inside, err := dir.OpenRoot(base)
	if err != nil {
		return err
	}
	defer inside.Close()
	sweep(inside, !s.unfinished.Load())
	f, err := inside.Open(".")
	if err != nil {
		return err
	}
	now, e := wireMode(o.there.Mode()), o.entry
	if has := statusOf(o.there); !s.Replace && s.otherOwner(o) {
		s.lost.note("the owner", o.name, errNotReplaced)
		e.UID, e.GID = has.uid, has.gid
	}
	if !s.Replace && now&0o777 != whileFilled(s.allowedMode(&e)) {
		s.lost.note("the mode", o.name, errNotReplaced)
		s.lost.note("the time", o.name, setTime(dir, base, e.modified()))
	} else {
		e.Mode |= now & (setGID | sticky) // the first is inherited, and the second guards others' files
		err = s.describe(&e, f, base)
	}
	return cmp.Or(err, s.disk.addDirectory(f))
}

func (s *store) makeLink(o *offer) error {
	dir, base, err := s.enter(o.name)
	if s.DryRun && o.there == nil {
		return nil
	} else if err != nil {
		return err
	}
	if target, err := dir.Readlink(base); o.there != nil && err == nil && target == o.target {
		o.start = same
		s.keepLink(o, dir, base)
		return nil
	}
	return s.place(o, func(dir *directory, part string) error {
		err := dir.Symlink(o.target, part)
		if err == nil {
			s.describeLink(o, dir, part)
		}
		return err
	})
}

func (s *store) describeLink(o *offer, dir *directory, base string) {
	if s.Owners {
		s.lost.note("the owner", o.name, dir.Lchown(base, int(o.UID), int(o.GID)))
	}
	if keepsAll {
		s.lost.note("the time", o.name, setTime(dir, base, o.modified()))
	}
}

// keepLink deals with a link that is there with the same target.
func (s *store) keepLink(o *offer, dir *directory, base string) {
	switch {
	case s.DryRun:
	case s.Replace:
		s.describeLink(o, dir, base)
	case s.otherOwner(o):
		s.lost.note("the owner", o.name, errNotReplaced)
	case keepsAll && !o.there.ModTime().Equal(o.modified()):
		s.lost.note("the time", o.name, errNotReplaced)
	}
}

// place makes an entry under its name, or beside one that it may replace.
func (s *store) place(o *offer, create func(dir *directory, base string) error) error {
	if o.there != nil && !s.Replace {
		o.start = differs
	}
	if o.start == differs || s.DryRun {
		return nil
	}
	dir, base, err := s.enter(o.name)
	if err != nil {
		return err
	}
	if o.there == nil {
		return create(dir, base)
	}
	part := newPartName()
	if err = create(dir, part); err == nil {
		err = dir.Rename(part, base)
	}
	if err != nil {
		s.remove(o.name, part)
	}
	return err
}

// hardLink is a variable for tests, which have no file system that lacks them.
var hardLink = (*os.Root).Link

func (in *intake) makeHardLink(o *offer) error {
	if !in.mayLinkTo(o.target) { // the first name differs
		o.start = differs
		return nil
	}
	if err := in.commit(); err != nil {
		return err
	}
	target := filepath.FromSlash(o.target)
	first, err := in.Root.Lstat(target)
	if err != nil && !in.DryRun {
		return err
	}
	if err == nil && o.there != nil {
		if os.SameFile(first, o.there) {
			o.start = same
			return nil
		}
		if !in.Replace && in.sameBytes(in.Root, filepath.FromSlash(o.name), target) {
			o.start = same
			in.lost.note("the hard link", o.name, errNotReplaced)
			return nil
		}
	}
	var unlinked error
	if err := in.place(o, func(dir *directory, base string) error {
		unlinked = hardLink(in.Root, target, filepath.FromSlash(dir.name+base))
		return unlinked
	}); unlinked == nil {
		return err
	}
	in.lost.note("the hard link", o.name, unlinked)
	from, err := in.Root.OpenFile(target, os.O_RDONLY|noWait, 0)
	if err != nil {
		return err
	}
	defer from.Close()
	return in.storeSmall(&o.entry, func(f *os.File) error { return in.duplicate(f, from, first.Size()) })
}

// duplicate copies a file with its holes.
func (s *store) duplicate(to, from *os.File, size int64) error {
	for x := nextExtent(from, 0, size); x.size > 0; x = nextExtent(from, x.end(), size) {
		for offset := x.offset; offset < x.end(); offset += blockSize {
			s.tick()
			n := min(x.end()-offset, blockSize)
			if _, err := io.CopyN(io.NewOffsetWriter(to, offset), io.NewSectionReader(from, offset, n), n); err != nil {
				return err
			}
		}
	}
	return to.Truncate(size)
}
