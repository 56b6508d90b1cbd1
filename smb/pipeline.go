package smb

import (
	"context"
	"errors"

	"github.com/weft/weft/internal/transport/mrpool"
	"github.com/weft/weft/smbdirect"
)

// piece is how much of a long message is fetched before it is passed on. Either hop tells
// a message's length first, so one that is cut short is never taken for whole.
const piece = 256 << 10

// nextPiece returns where the piece ends that follows so many bytes of size. The last may be
// half as long again, so that a header does not add one.
func nextPiece(have, size int) int {
	if size-have < piece+piece/2 {
		return size
	}
	return have + piece
}

// A parcel is a message on its way, and the memory that it is in.
type parcel struct {
	data    []byte
	have    int        // how much of data has arrived
	marks   <-chan int // the further values of have; closed if no more will come
	buffer  *mrpool.Buffer
	message *smbdirect.Message
}

var errCutShort = errors.New("the rest of the message never came")

func (p *parcel) whole() bool { return p.have == len(p.data) }

// await waits until at least n bytes have arrived.
func (p *parcel) await(n int) error {
	for p.have < n || !p.whole() && len(p.marks) > 0 {
		have, ok := <-p.marks
		if !ok {
			return errCutShort
		}
		p.have = have
	}
	return nil
}

// Await implements relayview.Source.
func (p *parcel) Await(n int) (int, error) {
	err := p.await(n)
	return p.have, err
}

// release needs that nothing is being fetched into p.
func (p *parcel) release() {
	if p.buffer != nil {
		p.buffer.Release()
	}
	if p.message != nil && p.whole() {
		p.message.Release()
	}
}

// A pipeline is the two stages of one direction. It fetches a piece while it delivers the
// one before, and keeps their order, so that a CANCEL never overtakes its request.
type pipeline struct {
	fetch   func(context.Context) (parcel, error) // empty if the message was dropped
	more    fetchMore
	deliver func(context.Context, *parcel) error
}

// A fetchMore fetches the next piece of a parcel, and returns how much has then arrived.
type fetchMore func(context.Context, parcel) (int, error)

// all fetches the rest of p, and releases it if that fails.
func (more fetchMore) all(ctx context.Context, p parcel) (parcel, error) {
	for !p.whole() {
		have, err := more(ctx, p)
		if err != nil {
			p.release()
			return parcel{}, err
		}
		p.have = have
	}
	return p, nil
}

// run is a gateway.Direction.
func (stages pipeline) run(ctx context.Context, fail func(error)) (fetchErr error) {
	parcels := make(chan parcel)
	go func() {
		defer close(parcels)
		fetchErr = stages.fetchAll(ctx, parcels)
	}()
	var (
		p   parcel
		err error
	)
	for p = range parcels {
		if err == nil {
			err = stages.deliver(ctx, &p)
			if err != nil && !errors.Is(err, errCutShort) { // for which fetchErr has the reason
				fail(err)
			}
		}
		_ = p.await(len(p.data)) // either way the fetching is over
		p.release()
	}
	return fetchErr
}

func (stages pipeline) fetchAll(ctx context.Context, parcels chan<- parcel) error {
	marks := make(chan int, maxMessage/piece)
	defer close(marks)
	for {
		p, err := stages.fetch(ctx)
		if err != nil {
			return err
		}
		p.marks = marks
		if p.data != nil {
			parcels <- p
		}
		for !p.whole() {
			if p.have, err = stages.more(ctx, p); err != nil {
				return err
			}
			marks <- p.have
		}
	}
}
