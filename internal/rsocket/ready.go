package rsocket

// Readiness says which calls would not wait.
type Readiness struct {
	Read, Write bool
	HungUp      bool // the connection is closed, broken, or over in both directions
}

// readiness needs the pump's lock.
func (c *Conn) readiness() Readiness {
	if c.closed.Load() {
		return Readiness{Read: true, Write: true, HungUp: true}
	}
	e := &c.ending
	c.tx.Lock()
	defer c.tx.Unlock()
	return Readiness{
		Read:   c.window.buffered > 0 || e.readEnded(),
		Write:  c.tx.err != nil || c.canSend(),
		HungUp: e.readEnded() && c.tx.err != nil,
	}
}

// Readiness returns the state as of the last poll.
func (c *Conn) Readiness() Readiness {
	c.pump.Lock()
	defer c.pump.Unlock()
	return c.readiness()
}

// Observe has fn told the state now and whenever it may have improved, until fn is
// replaced by nil. Fn runs under the connection's lock and must not call back.
func (c *Conn) Observe(fn func(Readiness)) {
	c.pump.Lock()
	defer c.pump.Unlock()
	if fn == nil {
		c.pump.Observe(nil)
		return
	}
	c.pump.Observe(func() { fn(c.readiness()) })
	fn(c.readiness())
}
