package nfs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/xdr"
	"github.com/weft/weft/rpcrdma"
)

// fetchers is how many goroutines take messages from RDMA, so that one call's data
// is fetched while another's goes out over TCP.
const fetchers = 2

// A relay passes messages between an RDMA and a TCP connection. It makes up no
// reply of its own but errors, so nothing is acknowledged that the server has not.
type relay struct {
	rdma       *rpcrdma.Conn
	tcp        *recordConn
	clientRDMA bool      // which of the two leads to the client
	repair     *repairer // nil unless clientRDMA

	inFlight  atomic.Int64 // the client's calls; only ever too high
	draining  atomic.Bool
	clientEOF atomic.Bool // it has closed its side of TCP, and may or may not be reading
	end       context.CancelCauseFunc
}

var errFinished = errors.New("finished")

// run returns nil if the client left or the relay was drained. The caller closes
// the client's connection, and run the server's.
func (r *relay) run(drain, abort context.Context) error {
	ctx, end := context.WithCancelCause(abort)
	r.end = end
	defer context.AfterFunc(drain, r.drain)()

	var running sync.WaitGroup
	for range fetchers {
		running.Go(func() { end(r.fromRDMA(ctx)) })
	}
	running.Go(func() { end(r.fromTCP(ctx)) })
	<-ctx.Done()
	r.tcp.Close()
	r.rdma.Close()
	running.Wait()
	if err := context.Cause(ctx); !errors.Is(err, errFinished) {
		return err
	}
	return nil
}

// drain ends the relay once the calls in flight are answered. Later ones are
// dropped, and the client sends them again on its next connection.
func (r *relay) drain() {
	if r.draining.Store(true); r.inFlight.Load() <= 0 {
		r.end(errFinished)
	}
}

// pass sends a message on, if it is to go.
func (r *relay) pass(message []byte, fromClient bool, send func() error) error {
	_, direction, ok := xdr.Start(message)
	if !ok {
		return fmt.Errorf("the %s sent something that is not RPC", r.name(fromClient))
	}
	isCall, isReply := fromClient && direction == xdr.Call, !fromClient && direction == xdr.Reply
	if isCall {
		if r.inFlight.Add(1); r.draining.Load() {
			r.finishCall()
			return nil
		}
	}
	err := send()
	switch {
	case errors.Is(err, rpcrdma.ErrUnexpectedReply):
	case err != nil && !fromClient && r.clientEOF.Load():
		return errFinished
	case err != nil:
		return fmt.Errorf("to the %s: %w", r.name(!fromClient), err)
	case isReply:
		r.finishCall()
	}
	return nil
}

// finishHalfClosed lets a TCP client that will send no more have its replies.
func (r *relay) finishHalfClosed(ctx context.Context) error {
	r.clientEOF.Store(true)
	r.drain()
	select {
	case <-ctx.Done():
	case <-time.After(stallTimeout):
	}
	return errFinished
}

func (r *relay) finishCall() {
	if r.inFlight.Add(-1) <= 0 && r.draining.Load() {
		r.end(errFinished)
	}
}

func (*relay) name(client bool) string {
	if client {
		return "client"
	}
	return "server"
}

func (r *relay) readError(err error, fromClient bool) error {
	switch {
	case err != io.EOF:
		return fmt.Errorf("from the %s: %w", r.name(fromClient), err)
	case fromClient:
		return errFinished
	}
	return errors.New("the server closed the connection")
}

func (r *relay) fromRDMA(ctx context.Context) error {
	for {
		m, err := r.rdma.ReadMessage(ctx)
		if err != nil {
			return r.readError(err, r.clientRDMA)
		}
		r.repair.noteCall(m.Bytes())
		err = r.pass(m.Bytes(), r.clientRDMA, func() error { return r.tcp.Send(m.Bytes()) })
		if m.Release(); err != nil {
			return err
		}
	}
}

func (r *relay) fromTCP(ctx context.Context) error {
	alloc := func(size int) (*rpcrdma.Message, error) { return r.rdma.NewMessage(ctx, size) }
	for {
		m, size, err := r.tcp.read(alloc, attributesSize3)
		if err == io.EOF && !r.clientRDMA {
			return r.finishHalfClosed(ctx)
		}
		if err != nil {
			return r.readError(err, !r.clientRDMA)
		}
		if size, err = r.repair.fixReply(ctx, m.Bytes(), size); err == nil {
			m.Truncate(size)
			err = r.pass(m.Bytes(), !r.clientRDMA, func() error {
				sent := m
				m = nil
				return r.rdma.WriteMessage(ctx, sent)
			})
		}
		if m != nil {
			m.Release()
		}
		if err != nil {
			return err
		}
	}
}
