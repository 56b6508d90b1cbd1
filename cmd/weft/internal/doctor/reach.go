package doctor

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/weft/weft/internal/rsocket"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/auto"
)

const (
	// stallTimeout is how long one transfer may take before it counts as lost.
	stallTimeout = 10 * time.Second

	// largestPacket is the size that fills a packet on any path, TCP's jumbo frames included.
	largestPacket = 16 << 10
)

// sizes has each MTU that RoCE and InfiniBand can have, and then transfers of many packets.
var sizes = []int{64, 256, 512, 1024, 2048, 4096, largestPacket, 64 << 10, lentSize}

// Reach tries a provider against a weft listener, with transfers of growing sizes.
// The listener's program gets no bytes.
func (m Machine) Reach(ctx context.Context, provider, address string) Report {
	v := &visit{Trial: Trial{Address: address}, patience: stallTimeout}
	r := v.run(ctx, auto.Dialer{Route: rdma.Route{TypeOfService: m.TypeOfService}}, provider)
	if provider == "verbs" {
		r.Findings = append(r.Findings, m.Verbs(v.ep != nil)...)
	}
	return r
}

// A visit is one connection to a listener.
type visit struct {
	Trial
	patience time.Duration

	ep      rdma.Endpoint // nil unless it connected
	caps    rdma.Caps
	local   rdma.Region
	goodbye rdma.Work

	target   rdma.Remote
	room     int
	answered bool // by an Answerer, whose buffer can be read back
}

func (v *visit) run(ctx context.Context, dialer auto.Dialer, provider string) Report {
	r := Report{Provider: provider}
	dialing, cancel := context.WithTimeout(ctx, proofTimeout)
	defer cancel()
	dialer.Config = rdma.Config{SendQueue: 8, ReceiveQueue: 32}
	ep, _, err := dialer.Dial(dialing, provider, v.Address, v.connect)
	if err != nil {
		if reject, ok := errors.AsType[*rdma.RejectError](err); ok && bytes.HasPrefix(reject.PrivateData, []byte(stranger)) {
			r.Findings = []Finding{{"a weft daemon answers there, but does not allow this host", "name this host in its --allow; its log has the address that it saw"}}
		}
		r.record(v.Trial, err)
		return r
	}
	defer ep.Close()
	v.ep = ep

	err = v.move(ctx)
	var f findings
	switch lost, stalled := errors.AsType[*stall](err); {
	case ctx.Err() != nil:
		err = ctx.Err()
	case stalled:
		v.explain(&f, lost)
	case v.answered:
	case err != nil: // as an older daemon does to a stranger, and any program may
		err, v.HungUp = nil, true
		f.add("if it is a weft daemon, name this host in its --allow", "the listener hung up before the path could be tried with data")
	default:
		f.add("try a weft daemon of this version, such as weft receive, that names this host in --allow",
			"this listener lends no memory to read back, so data went only towards it")
	}
	r.record(v.Trial, err)
	r.Findings = f
	return r
}

func (v *visit) connect(ctx context.Context, ep rdma.Outgoing) error {
	hello, err := rsocket.NewVisit(ep, mark)
	if err != nil {
		return err
	}
	answer, err := ep.Connect(ctx, rdma.Params{PrivateData: hello.Hello, ReadsIn: 1, ReadsOut: 1})
	if err != nil {
		return err
	}
	v.caps, v.goodbye, v.room = ep.Caps(), hello.Goodbye, lentSize
	v.MTU = v.caps.MTU
	v.target, v.answered = parseAnswer(answer.PrivateData)
	if !v.answered {
		if v.target, v.room, err = rsocket.FirstBuffer(answer.PrivateData); err != nil {
			return err
		}
	}
	v.local, err = ep.Alloc(min(v.room, lentSize), 0)
	return err
}

// A stall is a transfer that did not arrive, on a connection that nobody ended.
type stall struct {
	size    int
	inbound bool
}

func (s *stall) Error() string {
	if s.inbound {
		return fmt.Sprintf("connected, but %d bytes from the listener did not arrive", s.size)
	}
	return fmt.Sprintf("connected, but %d bytes to the listener did not arrive", s.size)
}

func (v *visit) move(ctx context.Context) error {
	for _, size := range sizes {
		if size > v.room {
			break
		}
		buffer := v.local.Slice(0, size)
		_, _ = rand.Read(buffer.Data) // never fails
		sent := bytes.Clone(buffer.Data)
		if err := v.within(ctx, &stall{size: size}, func(ctx context.Context) error { return v.write(ctx, buffer) }); err != nil {
			return err
		}
		v.Sent = size
		if !v.answered {
			continue
		}
		clear(buffer.Data)
		err := v.within(ctx, &stall{size: size, inbound: true}, func(ctx context.Context) error {
			return v.do(ctx, rdma.Work{Op: rdma.OpRead, Local: buffer, Remote: v.target})
		})
		if err != nil {
			return err
		}
		if !bytes.Equal(buffer.Data, sent) {
			return fmt.Errorf("%d bytes came back changed", size)
		}
		v.Received = size
	}
	return v.leave(ctx)
}

// write returns once the data has arrived. On iWARP a completion says only that TCP has it,
// and the answer to a Read says more. A stream's buffer cannot be read, so that Read is empty.
func (v *visit) write(ctx context.Context, buffer rdma.Buffer) error {
	err := v.do(ctx, rdma.Work{Op: rdma.OpWrite, Local: buffer, Remote: v.target})
	switch {
	case err != nil:
		return err
	case v.answered:
		return v.do(ctx, rdma.Work{Op: rdma.OpRead, Local: v.local.Slice(0, 1), Remote: v.target})
	case !v.caps.Immediate:
		return v.do(ctx, rdma.Work{Op: rdma.OpRead})
	}
	return nil
}

// leave is the only proof of arrival on Soft-iWARP, where the provider must not post empty Reads.
func (v *visit) leave(ctx context.Context) error {
	lost := &stall{size: v.Sent}
	err := v.within(ctx, lost, func(ctx context.Context) error {
		if !v.answered {
			_, _ = v.ep.Post([]rdma.Work{v.goodbye}) // the listener may have left first
		}
		return cmp.Or(v.ep.Shutdown(ctx), ctx.Err())
	})
	if v.answered || !errors.Is(err, lost) {
		return nil
	}
	v.Sent = 0 // nothing was proved
	return err
}

// within returns lost if step runs out of time, or the device out of retries.
func (v *visit) within(ctx context.Context, lost *stall, step func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, v.patience)
	defer cancel()
	err := step(ctx)
	if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, syscall.ETIMEDOUT) {
		return lost
	}
	return err
}

func (v *visit) do(ctx context.Context, work rdma.Work) error {
	work.Signal = true
	if _, err := v.ep.Post([]rdma.Work{work}); errors.Is(err, rdma.ErrInvalid) {
		return err // for any other error, Poll has the true cause
	}
	for done := make([]rdma.Completion, 1); ; {
		if _, err := rdma.Await(ctx, v.ep, done); err != nil || !done[0].Received {
			return err
		}
	}
}

func (v *visit) explain(f *findings, lost *stall) {
	passed, way := v.Sent, "to"
	if lost.inbound {
		passed, way = v.Received, "from"
	}
	const mtuCure = "give both hosts' interfaces and every switch port between them the same MTU: raise the switches', " +
		"or lower the hosts' with ip link set INTERFACE mtu 1500; ping -M do -s BYTES finds what the path carries"
	switch {
	case lost.size > largestPacket:
		f.add("check the switches' drop counters; on RoCE, set up PFC or ECN, and give --tos the class that they protect",
			"full packets arrive, but a burst of %d bytes %s the listener does not", lost.size, way)
	case lost.size == sizes[0]:
		f.add("check that firewalls and the switches' rules for this traffic class pass data as they do the handshake",
			"the handshake passes, but not even %d bytes %s the listener do", lost.size, way)
	case passed == 0:
		f.add(mtuCure, "MTU mismatch, most likely: the handshake passes, but up to %d bytes %s the listener vanish", lost.size, way)
	default:
		f.add(mtuCure, "MTU mismatch: the handshake and %d bytes pass, but %d bytes %s the listener vanish",
			passed, lost.size, way)
	}
}
