package rsocket

import "github.com/weft/weft/internal/pump"

// Observable returns what tells which calls would not wait.
func (c *Conn) Observable() pump.Observable {
	return pump.Observable{Pump: &c.pump, State: c.readiness}
}

func (c *Conn) readiness() pump.Readiness {
	if c.closed.Load() {
		return pump.Readable | pump.Writable | pump.HungUp
	}
	c.tx.Lock()
	defer c.tx.Unlock()
	readEnded := c.ending.readEnded()
	return pump.ReadinessOf(c.window.buffered > 0 || readEnded, c.tx.err != nil || c.canSend(), readEnded && c.tx.err != nil)
}
