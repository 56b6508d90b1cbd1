//go:build !linux

package filecopy

import (
	"errors"
	"io/fs"
	"os"
	"time"
)

// Other systems get what package os offers: no holes, owners or attributes, and no search for hard links.

const (
	keepsAll        = false
	noWait          = 0
	umask    uint16 = usualUmask
)

func statusOf(fs.FileInfo) status                      { return status{} }
func onNFS(*os.File) bool                              { return false }
func nextExtent(_ *os.File, offset, size int64) extent { return extent{offset, size - offset} }
func setTime(dir *directory, base string, t time.Time) error {
	return dir.Chtimes(base, time.Time{}, t)
}
func renameToNew(*directory, string, string) error { return errors.ErrUnsupported }
func syncsWhole(*os.File) bool                     { return false }
func syncFileSystem(*os.File) error                { return errors.ErrUnsupported }
func lock(*os.File) bool                           { return true }
func attributesOf(string) ([]attribute, error)     { return nil, errors.ErrUnsupported }
func setAttribute(*os.File, attribute) error       { return errors.ErrUnsupported }
func hasAttribute(*os.File, attribute) bool        { return false }

// closeToRename is for Windows, which may not rename a file that is open.
func closeToRename(f *os.File) error { return f.Close() }
