package main

import (
	"bytes"
	"errors"

	"github.com/weft/weft/rdma"
)

// A registrar is a connection whose peer can reach registered memory.
type registrar interface {
	Register(buf []byte, access rdma.Access) (rdma.Region, error)
	Deregister(rdma.Region) error
}

// A loan asks the peer to read a buffer, and then to write other bytes into it.
type loan struct {
	seed  uint64
	where rdma.Remote
}

const loanSize = 20

func (l loan) encode() []byte {
	return be.AppendUint32(be.AppendUint64(be.AppendUint64(nil, l.seed), l.where.Addr), l.where.Key)
}

func decodeLoan(b [loanSize]byte) loan {
	return loan{be.Uint64(b[:]), rdma.Remote{Addr: be.Uint64(b[8:]), Key: be.Uint32(b[16:])}}
}

func (p *peer) loanContents(seed uint64) (before, after []byte) {
	sc := p.script(seed)
	before = sc.payload(2 << 20)
	return before, sc.bytes(len(before))
}

// lend makes a loan. Ask passes it to the peer, and waits until that has done its part.
func (p *peer) lend(c registrar, seed uint64, ask func(loan) error) error {
	before, after := p.loanContents(seed)
	region, err := c.Register(bytes.Clone(before), rdma.AccessRemoteRead|rdma.AccessRemoteWrite)
	if err != nil {
		return err
	}
	if err := ask(loan{seed, region.Remote}); err != nil {
		return err // the connection's end takes the region with it
	}
	p.check("a remote write", region.Data, after)
	return c.Deregister(region)
}

// borrow does the peer's part of a loan.
func (p *peer) borrow(c registrar, l loan, read, write func(rdma.Buffer, rdma.Remote) error) error {
	before, after := p.loanContents(l.seed)
	region, err := c.Register(make([]byte, len(before)), 0)
	if err != nil {
		return err
	}
	all := region.Slice(0, len(before))
	if err = read(all, l.where); err == nil {
		p.check("a remote read", region.Data, before)
		copy(region.Data, after)
		err = write(all, l.where)
	}
	return errors.Join(err, c.Deregister(region))
}
