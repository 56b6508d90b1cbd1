package filecopy

import (
	"errors"
	"fmt"
	"os"
)

// A sourceError is a failure to read one file. It need not end the copy.
type sourceError struct{ nameError }

func unreadable(e *entry, err error) error {
	if err == nil {
		return nil
	}
	return sourceError{nameError{e.path, bare(err)}}
}

var errChanged = errors.New("it changed while it was being sent")

// reading calls use with the file of e, and fails if that is not as e says by the end.
func reading(e *entry, use func(*os.File) error) error {
	f, err := os.OpenFile(e.path, os.O_RDONLY|noWait, 0)
	if err != nil {
		return unreadable(e, err)
	}
	defer f.Close()
	if err := use(f); err != nil {
		return err
	}
	return unchanged(e, f)
}

func unchanged(e *entry, f *os.File) error {
	info, err := f.Stat()
	if err == nil && (info.Size() != e.Size || !info.ModTime().Equal(e.modified())) {
		err = errChanged
	}
	return unreadable(e, err)
}

// omissions are the entries that a copy has gone on without.
type omissions struct {
	first  error
	count  int
	linked map[string]bool // the names of those that hard links lead to
}

// omit notes err and reports true, if it is only about e.
func (s *sending) omit(e *entry, err error) bool {
	if _, ok := errors.AsType[sourceError](err); !ok {
		return false
	}
	s.locked(func() {
		o := &s.omitted
		o.count++
		if o.count == 1 {
			o.first, o.linked = err, make(map[string]bool)
		}
		if e.Linked {
			o.linked[e.name] = true
		}
	})
	return true
}

// explain adds the omissions to the outcome of the rest of the copy.
func (o *omissions) explain(outcome error) error {
	if o.count == 0 {
		return outcome
	}
	err := fmt.Errorf("left out %w", o.first)
	if o.count > 1 {
		err = fmt.Errorf("left out %d names, the first being %w", o.count, o.first)
	}
	if outcome != nil {
		return fmt.Errorf("%w; also %w", outcome, err)
	}
	return fmt.Errorf("%w; the rest is done", err)
}
