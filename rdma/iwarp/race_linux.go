//go:build race

package iwarp

import "sync/atomic"

// Raw system calls hide from the race detector that a write happens before the
// read that gets its bytes. Like package syscall, we tell it through one variable.
var socketOrder atomic.Uint32

func raceRelease() { socketOrder.Add(1) }
func raceAcquire() { socketOrder.Load() }
