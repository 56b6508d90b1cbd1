package weft

import (
	"context"
	"errors"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/weft/weft/internal/addrs"
	"github.com/weft/weft/rdma"
)

const (
	probeTimeout    = 3 * time.Second
	rememberPlain   = time.Minute
	maxPlainServers = 4096
)

// plainServers holds the addresses that were lately found not to be weft, and until
// when to believe it. It is the process's, as most programs make a Dialer for each call.
var plainServers struct {
	sync.Mutex
	until map[string]time.Time
}

func knownPlain(address string) bool {
	plainServers.Lock()
	defer plainServers.Unlock()
	return time.Now().Before(plainServers.until[address])
}

func notePlain(address string) {
	plainServers.Lock()
	defer plainServers.Unlock()
	if plainServers.until == nil || len(plainServers.until) == maxPlainServers {
		plainServers.until = make(map[string]time.Time)
	}
	plainServers.until[address] = time.Now().Add(rememberPlain)
}

func (d *Dialer) dialOrFallBack(ctx context.Context, network, address string) (net.Conn, error) {
	if deadline := d.deadline(); !deadline.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline)
		defer cancel()
	}
	probed := !knownPlain(address)
	if probed {
		c, err := d.probe(ctx, network, address)
		switch {
		case err == nil:
			return c, nil
		case ctx.Err() != nil || !errors.Is(err, rdma.ErrProtocol) && !errors.Is(err, syscall.ECONNRESET) && !os.IsTimeout(err):
			return nil, err
		}
	}

	tcp := net.Dialer{KeepAlive: d.KeepAlive, Resolver: d.Resolver}
	if source, _ := addrs.Source(d.LocalAddr); source != (rdma.Addr{}) {
		tcp.LocalAddr = addrs.Net(source)
	}
	if !strings.HasPrefix(network, "tcp") {
		network = "tcp"
	}
	c, err := tcp.DialContext(ctx, network, address)
	if err == nil && probed {
		notePlain(address)
	}
	return c, err
}

// probe dials weft, and leaves half of the time for TCP.
func (d *Dialer) probe(ctx context.Context, network, address string) (*Conn, error) {
	probe := *d
	probe.FallbackTCP, probe.Timeout = false, probeTimeout
	if deadline, ok := ctx.Deadline(); ok {
		probe.Timeout = min(probeTimeout, max(time.Until(deadline)/2, 1))
	}
	return probe.DialConn(ctx, network, address)
}
