// Package layers holds the test that imports point down.
package layers
