package qemu

import (
	"sync"
	"time"

	"github.com/weft/weft/internal/qmp"
)

// A history is what the source's events tell, and its state does not.
type history struct {
	mu      sync.Mutex
	stopped time.Time
}

func (h *history) note(event qmp.Event) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if event.Name == "STOP" {
		h.stopped = event.Time
	}
}

// stoppedAt returns when the guest last stopped, or the zero time.
func (h *history) stoppedAt() time.Time {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.stopped
}
