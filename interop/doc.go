// Package interop tests weft against Go programs that others wrote. It is a module
// of its own, so that users of weft do not inherit them.
package interop
