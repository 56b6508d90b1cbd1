package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/term"
)

func writeJSON[T any](w io.Writer, value T) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

// A progressBar is one line that is drawn over and over. It draws only on a terminal.
type progressBar struct{ terminal *os.File }

func newProgressBar(w io.Writer) progressBar {
	if f, ok := w.(*os.File); ok && term.IsTerminal(int(f.Fd())) {
		return progressBar{f}
	}
	return progressBar{}
}

func (p progressBar) show(done, total int, doing string) {
	const width = 20
	p.draw(fmt.Sprintf("[%-*s] %s", width, strings.Repeat("=", width*done/total), doing))
}

func (p progressBar) clear() { p.draw("") }

func (p progressBar) draw(line string) {
	if p.terminal == nil {
		return
	}
	// A line that wrapped could not be drawn over.
	if columns, _, err := term.GetSize(int(p.terminal.Fd())); err == nil && columns > 0 {
		line = fmt.Sprintf("%.*s", columns-1, line)
	}
	fmt.Fprint(p.terminal, "\r", line, "\x1b[K")
}
