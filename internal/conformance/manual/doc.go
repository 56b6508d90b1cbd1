// Package manual holds the tests that keep README.md and the pages under docs right:
// their links resolve, and their Go code fits the packages as they are.
package manual
