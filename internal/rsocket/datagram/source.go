package datagram

import (
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/weft/weft/internal/wait/chans"
	"github.com/weft/weft/rdma"
)

// errorPause keeps a socket that fails every read from taking a whole processor.
const errorPause = time.Millisecond

// A port is a queue pair in use.
type port struct {
	QueuePair
	qpn    uint32
	header []byte
	ended  atomic.Bool

	// Guarded by the progress engine's lock.
	err     error
	full    bool // a send found no room, and none has come since
	arrived [16][]byte
}

// A source is what the progress engine polls. Callers poll every queue pair for themselves,
// but a goroutine can park on only one thing: the first queue pair or, if there is
// none, the UDP socket. Each of the others has a goroutine of its own.
type source struct {
	conn   *Conn
	direct bool          // callers read the UDP socket
	wake   chan struct{} // to park on when there is nothing else
}

// Poll does the work itself. Its count says only whether there was any.
func (s *source) Poll([]rdma.Completion) (n int, _ error) {
	if s.direct && s.conn.pollUDP() {
		n = 1
	}
	for _, p := range s.conn.ports {
		if s.conn.pollPort(p) {
			n = 1
		}
	}
	return n, nil
}

func (s *source) Wait() { s.sleeper().Wait() }
func (s *source) Wake() { s.sleeper().Wake() }

func (*source) Handle([]rdma.Completion) {}
func (*source) End(error)                {}
func (*source) PostPending()             {}

type sleeper interface {
	Wait()
	Wake()
}

func (s *source) sleeper() sleeper {
	if s.direct {
		return s.conn.socket.sleeper()
	}
	if ports := s.conn.ports; len(ports) > 0 && !ports[0].ended.Load() {
		return ports[0].Endpoint
	}
	return bell(s.wake)
}

type bell chan struct{}

func (b bell) Wait() { <-b }

func (b bell) Wake() { chans.Signal(b) }

// pollPort reports whether anything changed.
func (c *Conn) pollPort(p *port) bool {
	if p.err != nil {
		return false
	}
	n, err := p.Endpoint.Poll(p.arrived[:])
	if err != nil {
		c.fail(p, err)
		return true
	}
	for _, packet := range p.arrived[:n] {
		switch from, payload, ok := parseUD(packet, p.IP); {
		case !ok:
			c.stats.Malformed++
		case c.remote.IsValid() && from != c.remote:
			c.stats.Foreign++
		default:
			c.enqueue(&c.stats.QueuePair, from, payload)
		}
	}
	if p.full && p.Endpoint.Room() > 0 {
		p.full = false
		return true
	}
	return n > 0
}

// fail moves a queue pair's traffic back to UDP.
func (c *Conn) fail(p *port, cause error) {
	err := fmt.Errorf("the queue pair on %v ended: %w", p.IP, cause)
	p.err, p.full = err, false
	p.ended.Store(true)
	bell(c.source.wake).Wake() // in case the last Wake went to p
	c.running.Go(func() { _ = p.Endpoint.Close() })
	if c.config.OnFailure != nil {
		go c.config.OnFailure(err)
	}
}

func (c *Conn) servePort(p *port) {
	for {
		c.progress.Lock()
		if c.closed.Load() || p.err != nil {
			c.progress.Unlock()
			return
		}
		changed := c.pollPort(p)
		if changed {
			c.progress.Notify()
		}
		c.progress.Unlock()
		if !changed {
			p.Endpoint.Wait()
		}
	}
}

// pollUDP serves a socket without queue pairs, which has no use for numbers.
func (c *Conn) pollUDP() bool {
	packet, from, err := c.socket.tryReceive()
	switch {
	case errors.Is(err, ErrWouldBlock):
		return false
	case err != nil:
		c.readErr = err
	default:
		c.takeUDP(packet, from)
	}
	return true
}

func (c *Conn) serveUDP() {
	buffer := make([]byte, udpBuffer)
	for {
		n, from, err := c.udp.ReadFromUDPAddrPort(buffer)
		c.progress.Lock()
		if c.closed.Load() || errors.Is(err, net.ErrClosed) {
			c.progress.Unlock()
			return
		}
		if err != nil {
			c.readErr = Cause(err)
			c.progress.Notify()
			c.progress.Unlock()
			if !errors.Is(err, syscall.ECONNREFUSED) {
				time.Sleep(errorPause)
			}
			continue
		}
		from = unmap(from)
		var answer *port
		if h, ok := c.takeUDP(buffer[:n], from); ok {
			answer = c.hear(from, h)
		}
		c.progress.Notify()
		c.progress.Unlock()
		if answer != nil {
			// If this is lost, the peer's next datagram asks again.
			_ = c.socket.trySend(udpHeader{opControl, answer.qpn}.append(buffer[:0], answer.IP), c.explicit(from))
		}
	}
}
