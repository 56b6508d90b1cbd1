package filecopy

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	keepsAll = true

	// noWait keeps a file that has become a pipe from blocking its open, and spares package os four system calls.
	noWait = syscall.O_NONBLOCK

	maxAttributeValue = 64 << 10 // the kernel's, also of the list
)

// umask can only be read by setting it, which is safe before anything else runs.
var umask = func() uint16 {
	mask := syscall.Umask(0)
	syscall.Umask(mask)
	return uint16(mask)
}()

func statusOf(info fs.FileInfo) status {
	st := info.Sys().(*syscall.Stat_t)
	return status{
		id: fileID{st.Dev, st.Ino}, links: uint64(st.Nlink), uid: st.Uid, gid: st.Gid, //nolint:unconvert // it is narrower on arm64
		sparse: st.Blocks*512 < st.Size, changed: time.Unix(st.Ctim.Unix()),
	}
}

// nextExtent returns the first bytes from offset on that are not a hole. At the end its size is 0.
func nextExtent(f *os.File, offset, size int64) extent {
	start, err := f.Seek(offset, unix.SEEK_DATA)
	if errors.Is(err, syscall.ENXIO) || offset >= size || err == nil && start >= size {
		return extent{size, 0}
	}
	end, endErr := f.Seek(start, unix.SEEK_HOLE)
	if err != nil || endErr != nil || start < offset || end <= start {
		return extent{offset, size - offset}
	}
	return extent{start, min(end, size) - start}
}

// setTime does not go through package os, which knows only the years from 1678 to 2262.
func setTime(dir *directory, base string, t time.Time) error {
	modified, err := unix.TimeToTimespec(t)
	if err != nil {
		return err
	}
	return unix.UtimesNanoAt(int(dir.file.Fd()), base, []unix.Timespec{{Nsec: unix.UTIME_OMIT}, modified}, unix.AT_SYMLINK_NOFOLLOW)
}

func renameToNew(dir *directory, from, to string) error {
	fd := int(dir.file.Fd())
	err := unix.Renameat2(fd, from, fd, to, unix.RENAME_NOREPLACE)
	if errors.Is(err, syscall.EINVAL) { // as on NFS
		return errors.ErrUnsupported
	}
	return err
}

// systemOf returns the magic number of a file's file system, or 0.
func systemOf(f *os.File) uint32 {
	var system unix.Statfs_t
	if unix.Fstatfs(int(f.Fd()), &system) != nil {
		return 0
	}
	return uint32(system.Type)
}

func onNFS(f *os.File) bool { return systemOf(f) == unix.NFS_SUPER_MAGIC }

// syncsWhole knows the file systems on which syncfs is as good as an fsync of every file. On FUSE, for one, it is not.
func syncsWhole(f *os.File) bool {
	switch systemOf(f) {
	case unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC, unix.TMPFS_MAGIC, unix.OVERLAYFS_SUPER_MAGIC:
		return true
	}
	return false
}

func syncFileSystem(f *os.File) error { return unix.Syncfs(int(f.Fd())) }

// lock fails only if another holds the file, and not where the file system has no locks.
func lock(f *os.File) bool {
	return !errors.Is(unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB), syscall.EWOULDBLOCK)
}

// closeToRename leaves f open, so that its lock holds until it has its name.
func closeToRename(*os.File) error { return nil }

func attributesOf(path string) (list []attribute, err error) {
	if n, err := unix.Llistxattr(path, nil); n == 0 || errors.Is(err, errors.ErrUnsupported) {
		return nil, nil
	}
	buf := make([]byte, maxAttributeValue)
	n, err := unix.Llistxattr(path, buf)
	if err != nil {
		return nil, err
	}
	for name := range strings.FieldsFuncSeq(string(buf[:n]), func(r rune) bool { return r == 0 }) {
		if n, err = unix.Lgetxattr(path, name, buf); err != nil {
			return nil, err
		}
		list = append(list, attribute{[]byte(name), bytes.Clone(buf[:n])})
	}
	return list, nil
}

func setAttribute(f *os.File, a attribute) error {
	return unix.Fsetxattr(int(f.Fd()), string(a.Name), a.Value, 0)
}

func hasAttribute(f *os.File, a attribute) bool {
	buf := make([]byte, len(a.Value)+1)
	n, err := unix.Fgetxattr(int(f.Fd()), string(a.Name), buf)
	return err == nil && bytes.Equal(buf[:n], a.Value)
}
