package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/weft/weft"
)

func (p *peer) packetNetwork() string {
	if p.Provider == "verbs" {
		return "verbs"
	}
	return "udp"
}

// datagram returns the whole of the datagram that begins with key. The answer to
// it is that of key+1.
func (p *peer) datagram(key uint64) []byte {
	return append(be.AppendUint64(nil, key), p.script(key).payload(weft.MaxDatagram4-8)...)
}

func (p *peer) checkDatagram(got []byte) (key uint64) {
	if len(got) >= 8 {
		key = be.Uint64(got)
	}
	p.check("a datagram", got, p.datagram(key))
	return key
}

func listenDatagrams(ctx context.Context, p *peer, address string) (func() error, error) {
	c, err := weft.ListenPacket(p.packetNetwork(), address)
	if err != nil {
		return nil, err
	}
	return func() error {
		defer c.Close()
		context.AfterFunc(ctx, func() { _ = c.SetReadDeadline(time.Now()) })
		for buf := make([]byte, 4096); ; {
			n, from, err := c.ReadFromAddrPort(buf)
			if err != nil {
				return err
			}
			_ = p.session("an answer", func(p *peer) error { // one that is lost is asked for again
				_, err := c.WriteToAddrPort(p.datagram(p.checkDatagram(buf[:n])+1), from)
				return err
			})
		}
	}, nil
}

// Retries back off, or they would bury a listener that is short of CPU.
const (
	firstRetry, lastRetry = 200 * time.Millisecond, 3 * time.Second
	burstPatience         = 20 * time.Second
)

// dialDatagrams sends bursts, and repeats each datagram until it is answered.
func dialDatagrams(p *peer, seed uint64) error {
	d := weft.Dialer{LocalAddr: &net.UDPAddr{IP: p.Local.AsSlice()}}
	c, err := d.DialPacket(context.Background(), p.packetNetwork(), p.Server.String())
	if err != nil {
		return err
	}
	defer c.Close()
	sc, buf := p.script(seed), make([]byte, 4096)
	for range sc.size(32) {
		sc.dawdle()
		open := make(map[uint64]bool)
		for range sc.size(16) {
			open[sc.Uint64()] = true
		}
		for start, wait := time.Now(), firstRetry; len(open) > 0; wait = min(2*wait, lastRetry) {
			if time.Since(start) > burstPatience {
				return fmt.Errorf("a burst was not answered within %v", burstPatience)
			}
			for key := range open {
				if _, err := c.Write(p.datagram(key)); err != nil {
					return err
				}
			}
			_ = c.SetReadDeadline(time.Now().Add(wait)) // if it fails, so does the read
			for len(open) > 0 {
				n, err := c.Read(buf)
				if errors.Is(err, os.ErrDeadlineExceeded) {
					break
				} else if err != nil {
					return err
				}
				delete(open, p.checkDatagram(buf[:n])-1)
			}
		}
	}
	return nil
}
