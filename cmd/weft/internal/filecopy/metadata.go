package filecopy

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"runtime"
)

var (
	errNotReplaced  = errors.New("it was there already, and weft receive has no --replace")
	errUnprivileged = errors.New("weft receive has no --privileged")
	errUmask        = errors.New("the receiver's umask forbids it")
	errFileSystem   = errors.New("the receiver's file system does not hold it")
)

// usualUmask is not applied. A stricter one is an administrator's choice to keep files private.
const usualUmask = 0o022

func (s *store) allowedMode(e *entry) uint16 {
	mode := e.Mode & 0o7777
	if umask&^usualUmask != 0 {
		mode &^= umask
	}
	if e.Kind != kindDirectory && e.Kind != kindSeal && !s.Owners { // it would be set to the wrong user
		mode &^= setUID | setGID
	}
	return mode
}

// whyNotAllowed explains bits that allowedMode has cleared.
func whyNotAllowed(bits uint16) error {
	if bits&umask != 0 {
		return errUmask
	}
	return errors.New("set-ID bits go only with owners: see --owners")
}

// otherOwner reports whether owners are wanted, and what is there has another.
func (s *store) otherOwner(o *offer) bool {
	has := statusOf(o.there)
	return s.Owners && (has.uid != o.UID || has.gid != o.GID)
}

// describe gives f, which is called base and is beside the name of e, all that e says of it. It notes what cannot be kept.
func (s *store) describe(e *entry, f *os.File, base string) error {
	dir, _, err := s.enter(e.name)
	if err != nil {
		return err
	}
	mode := s.allowedMode(e)
	if s.Owners { // first, since it clears set-ID bits and capabilities
		if err := f.Chown(int(e.UID), int(e.GID)); err != nil {
			s.lost.note("the owner", e.name, err)
			mode &^= setUID | setGID
		}
	}
	if err := s.setAttributes(e, f); err != nil {
		return err
	}
	var modeErr error
	timeErr := setTime(dir, base, e.modified())
	info, err := f.Stat()
	if err == nil && wireMode(info.Mode()) != mode {
		modeErr = f.Chmod(fileMode(mode))
		info, err = f.Stat()
	}
	if err != nil {
		return err
	}
	switch lacks := (wireMode(info.Mode()) ^ e.Mode) & 0o7777; {
	case modeErr != nil || lacks == 0 || runtime.GOOS == "windows":
	case mode&lacks != e.Mode&lacks:
		modeErr = whyNotAllowed(lacks)
	default:
		modeErr = errFileSystem
	}
	if timeErr == nil && !info.ModTime().Equal(e.modified()) {
		timeErr = errFileSystem
	}
	s.lost.note("the mode", e.name, modeErr)
	s.lost.note("the time", e.name, timeErr)
	return nil
}

func (s *store) setAttributes(e *entry, f *os.File) error {
	if e.attributes == "" {
		return nil
	}
	var list []attribute
	if json.Unmarshal([]byte(e.attributes), &list) != nil {
		return errMalformed
	}
	for _, a := range list {
		err := errUnprivileged
		if s.Privileged || bytes.HasPrefix(a.Name, []byte("user.")) {
			err = setAttribute(f, a)
		}
		if err != nil && !hasAttribute(f, a) { // a read-only file may have it from an earlier copy
			s.lost.note("an extended attribute", e.name, err)
		}
	}
	return nil
}

// keep deals with a file whose bytes are there already.
func (s *store) keep(o *offer) error {
	if p := o.partial; p != nil && p.file != nil {
		_ = closeToRename(p.file)
		s.remove(o.name, p.part)
	}
	now, otherOwner, otherTime := wireMode(o.there.Mode()), s.otherOwner(o), !o.there.ModTime().Equal(o.modified())
	otherMode := now != o.Mode
	if !otherOwner && !otherMode && !otherTime && o.attributes == "" {
		return nil
	}
	if !s.Replace && otherMode && now == s.allowedMode(&o.entry) { // --replace would not help
		s.lost.note("the mode", o.name, whyNotAllowed(now^o.Mode))
		otherMode = false
	}
	f, err := s.open(o.name)
	if err != nil && !errors.Is(err, fs.ErrPermission) {
		return err
	}
	if s.Replace && err == nil {
		if err := s.describe(&o.entry, f, o.there.Name()); err != nil {
			f.Close()
			return err
		}
		return s.disk.add(f)
	}
	defer f.Close()
	why := errNotReplaced
	if s.Replace {
		why = err
	}
	for what, other := range map[string]bool{
		"the owner": otherOwner, "the mode": otherMode, "the time": otherTime, "an extended attribute": !hasAttributes(f, o.attributes),
	} {
		if other {
			s.lost.note(what, o.name, why)
		}
	}
	return nil
}

func hasAttributes(f *os.File, text string) bool {
	var list []attribute
	_ = json.Unmarshal([]byte(text), &list) // none are wanted then
	for _, a := range list {
		if f == nil || !hasAttribute(f, a) {
			return false
		}
	}
	return true
}
