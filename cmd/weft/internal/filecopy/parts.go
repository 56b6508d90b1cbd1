package filecopy

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base32"
	"errors"
	"io/fs"
	"net"
	"os"
	"path"
	"strings"
	"syscall"
	"time"
)

// A file that is on its way is beside its place, under a prefix, 26 characters of base32, and a suffix.
//
// A part is of no use once its receiver has ended. A partial is the start of a large file, and is all
// the state of a copy that broke off: nothing in it is trusted until the sender's checksums confirm it.
// Later releases must find it, so its name is a stored format.
const (
	partPrefix    = ".weft-"
	partLetters   = 26
	partSuffix    = ".part"
	partialSuffix = ".partial"
)

var (
	started  = time.Now()
	ourParts = partPrefix + rand.Text()[:partLetters/2]
)

func newPartName() string { return ourParts + rand.Text()[:partLetters/2] + partSuffix }

func partialName(base string) string {
	sum := sha256.Sum256([]byte(base))
	return partPrefix + base32.StdEncoding.EncodeToString(sum[:])[:partLetters] + partialSuffix
}

func isPart(base, suffix string) bool {
	rest, prefixed := strings.CutPrefix(base, partPrefix)
	letters, suffixed := strings.CutSuffix(rest, suffix)
	return prefixed && suffixed && len(letters) == partLetters && strings.Trim(letters, "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567") == ""
}

func isLeftover(base string) bool { return isPart(base, partSuffix) || isPart(base, partialSuffix) }

// A claim is a stream's right to the partial of one name.
type claim struct {
	conn     net.Conn
	released chan struct{}
}

// A partial is a claim, and the file if there is one yet.
type partial struct {
	unclaim func()
	part    string
	file    *os.File
	size    int64
}

// claim takes a name from any stream that has it. That is usually the same sender's, whose link was cut.
func (r *Receiver) claim(name string, conn net.Conn) (unclaim func(), err error) {
	ours := &claim{conn, make(chan struct{})}
	for limit := time.After(stallTimeout); ; {
		r.mu.Lock()
		other := r.claims[name]
		r.claims[name] = cmp.Or(other, ours)
		r.mu.Unlock()
		if other == nil {
			break
		}
		go other.conn.Close() // which may wait for a peer that has gone
		select {
		case <-other.released:
		case <-limit:
			return nil, errBusy
		}
	}
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.claims, name)
		close(ours.released)
	}, nil
}

var errBusy = errors.New("another copy is writing it")

func (s *store) claimPartial(name string, conn net.Conn) (*partial, error) {
	unclaim, err := s.claim(name, conn)
	if err != nil {
		return nil, err
	}
	p := &partial{unclaim: unclaim, part: partialName(path.Base(name))}
	dir, _, err := s.enter(name)
	if err == nil {
		p.file, p.size, err = openPartial(dir.Root, p.part)
	}
	if err != nil {
		unclaim()
		return nil, err
	}
	return p, nil
}

// openPartial returns the partial, locked, or nil if there is none. It removes one that is not as a
// receiver leaves them, since writing there could change another file.
func openPartial(dir *os.Root, part string) (f *os.File, size int64, err error) {
	named, err := dir.Lstat(part)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, 0, nil
	} else if err != nil {
		return nil, 0, err
	}
	if named.Mode().IsRegular() {
		if f, err = dir.OpenFile(part, os.O_RDWR|noWait, 0); err == nil {
			if !lock(f) {
				f.Close()
				return nil, 0, errBusy
			}
			named, _ = dir.Lstat(part) // the lock's last holder may have given it its name
			if info, err := f.Stat(); err == nil && os.SameFile(info, named) && isOursAlone(statusOf(info), os.Geteuid(), onNFS(f)) {
				return f, info.Size(), nil
			}
			f.Close()
		}
	}
	if err = dir.Remove(part); errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return nil, 0, err
}

// isOursAlone reports whether only a receiver that runs as user can have made a file, or can reach it by another name.
func isOursAlone(has status, user int, onNFS bool) bool {
	const nobody = 65534 // whom NFS makes of root
	return !keepsAll || has.links == 1 && (int(has.uid) == user || onNFS && user == 0 && has.uid == nobody)
}

func (p *partial) release() {
	if p == nil {
		return
	}
	if p.file != nil {
		p.file.Close() // it is synced, or will be compared
	}
	p.unclaim()
}

// storeLarge has fill write a file from o.start on. After a failure the partial stays, unless it fills the disk
// or the disk has failed: its checksums would then be those of the cache.
func (s *store) storeLarge(o *offer, fill func(*os.File) error) (err error) {
	p := o.partial
	if p.file == nil {
		dir, _, err := s.enter(o.name)
		if err != nil {
			return err
		}
		if p.file, err = dir.OpenFile(p.part, os.O_RDWR|os.O_CREATE|os.O_EXCL|noWait, 0o600); errors.Is(err, fs.ErrExist) || err == nil && !lock(p.file) {
			return errBusy
		} else if err != nil {
			return err
		}
	}
	for _, step := range []func() error{
		func() error { return p.file.Truncate(o.start) },
		func() error { return fill(p.file) },
		p.file.Sync, // while its mode still lets a later receiver open it
		func() error { return s.describe(&o.entry, p.file, p.part) },
		p.file.Sync,
		func() error { return s.setApart(o.name, p) },
		func() error { return s.publish(o.name, p.part) },
	} {
		if err = step(); err != nil {
			break
		}
	}
	switch {
	case err == nil:
		s.stored.count(&o.entry, o.start)
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT), errors.Is(err, syscall.EIO), isPart(p.part, partSuffix):
		s.remove(o.name, p.part)
	}
	return err
}

// setApart makes a finished partial a part. A receiver that may not open a partial replaces it with its
// own, so only under a name that no other uses can we be sure that the file is the one we wrote.
func (s *store) setApart(name string, p *partial) error {
	dir, _, err := s.enter(name)
	if err != nil {
		return err
	}
	ours, err := p.file.Stat()
	if err = cmp.Or(err, closeToRename(p.file)); err != nil {
		return err
	}
	part := newPartName()
	if err := dir.Rename(p.part, part); err != nil {
		return err
	}
	p.part = part
	named, err := dir.Lstat(part)
	if err == nil && !os.SameFile(ours, named) {
		return errBusy
	}
	return err
}

// sweep removes from dir what receivers that have ended left there. Nothing depends on its success.
func sweep(dir *os.Root, partials bool) {
	list, err := dir.Open(".")
	if err != nil {
		return
	}
	defer list.Close()
	for err == nil {
		var names []string
		names, err = list.Readdirnames(maxBatch)
		for _, name := range names {
			if partials && isPart(name, partialSuffix) {
				if f, _, _ := openPartial(dir, name); f != nil {
					_, _ = closeToRename(f), dir.Remove(name)
					f.Close()
				}
			} else if isPart(name, partSuffix) && !strings.HasPrefix(name, ourParts) {
				// A newer one is another receiver's, which is still at work.
				if info, err := dir.Lstat(name); err == nil && statusOf(info).changed.Before(started) {
					_ = dir.Remove(name)
				}
			}
		}
	}
}

// sweepRoot leaves the partials, which are other copies' if this one has not used them.
func (s *store) sweepRoot() {
	if s.atRoot && !s.DryRun {
		sweep(s.Root, false)
	}
}
