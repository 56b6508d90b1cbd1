package doctor

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/addrs"
)

const proofTimeout = 15 * time.Second

// Providers are the names to examine, fastest first.
var Providers = []string{"shm", "verbs", "iwarp"}

// This is the machine that we run on.
func This() Machine {
	return Machine{Files: os.DirFS("/"), Open: func(name string) error {
		f, err := os.OpenFile(name, os.O_RDWR, 0)
		if err == nil {
			f.Close()
		}
		return err
	}}
}

// A Report is the verdict on one provider.
type Report struct {
	Provider string    `json:"provider"`
	Works    bool      `json:"works"` // some trial succeeded
	Trials   []Trial   `json:"trials"`
	Findings []Finding `json:"findings,omitempty"`
}

// A Trial is one real connection.
type Trial struct {
	Address string `json:"address"`
	Device  string `json:"device,omitempty"`
	Error   string `json:"error,omitempty"`

	// With a listener elsewhere: the largest transfer that arrived there, the
	// largest that came back, and the most that this side puts in a packet.
	Sent     int `json:"sent_bytes,omitempty"`
	Received int `json:"received_bytes,omitempty"`
	MTU      int `json:"mtu,omitempty"`

	// HungUp says that the listener ended the connection before the transfers were done.
	HungUp bool `json:"hung_up,omitempty"`
}

func (r *Report) record(t Trial, err error) {
	if opErr, ok := errors.AsType[*net.OpError](err); ok {
		err = opErr.Err // the trial names the address
	}
	if err != nil {
		t.Error = err.Error()
	}
	r.Works, r.Trials = r.Works || err == nil, append(r.Trials, t)
}

// Examine tries a provider against itself: on loopback or, for verbs, on an address
// of each port.
func (m Machine) Examine(ctx context.Context, provider string) Report {
	r := Report{Provider: provider, Trials: []Trial{}}
	for _, t := range m.ownTrials(provider) {
		r.record(t, m.echo(ctx, provider, t.Address))
	}
	m.explain(&r)
	return r
}

func (m Machine) explain(r *Report) {
	switch {
	case r.Provider == "verbs":
		r.Findings = m.Verbs(r.Works)
		if len(r.Trials)+len(r.Findings) == 0 {
			r.Findings = []Finding{{"no interface of an RDMA device has an IP address", "ip addr add ADDRESS/BITS dev INTERFACE"}}
		}
	case r.Works:
	case r.Provider == "shm":
		r.Findings = m.SharedMemory()
	}
	if !r.Works {
		r.Findings = append(r.Findings, m.anyProvider()...)
	}
	if !r.Works && r.Provider != "verbs" && m.read("sys/class/net/lo/operstate") == "down" {
		r.Findings = append(r.Findings, Finding{"the loopback interface is down", "ip link set lo up"})
	}
}

func (m Machine) ownTrials(provider string) (trials []Trial) {
	if provider != "verbs" {
		return []Trial{{Address: "127.0.0.1"}}
	}
	for _, d := range m.Devices() {
		if d.Unusable != nil {
			continue
		}
		for _, p := range d.Ports {
			var ips []netip.Addr
			for _, name := range p.Interfaces {
				ips = append(ips, addressesOf(name)...)
			}
			if len(ips) > 0 {
				trials = append(trials, Trial{Address: slices.MinFunc(ips, netip.Addr.Compare).String(), Device: d.Name}) // IPv4 sorts first
			}
		}
	}
	return trials
}

func addressesOf(name string) (ips []netip.Addr) {
	link, err := net.InterfaceByName(name)
	if err != nil {
		return nil
	}
	for _, prefix := range addrs.OfInterface(link) {
		if !prefix.Addr().IsLinkLocalUnicast() {
			ips = append(ips, prefix.Addr())
		}
	}
	return ips
}

// echo sends bytes to a listener of its own, and checks what comes back.
func (m Machine) echo(ctx context.Context, provider, host string) error {
	ctx, cancel := context.WithTimeout(ctx, proofTimeout)
	defer cancel()
	ln, err := (&weft.ListenConfig{TypeOfService: m.TypeOfService}).Listen(ctx, provider, net.JoinHostPort(host, "0"))
	if err != nil {
		return err
	}
	defer ln.Close()
	client, err := (&weft.Dialer{TypeOfService: m.TypeOfService}).DialConn(ctx, provider, ln.Addr().String())
	if err != nil {
		return err
	}
	defer client.Close()
	server, err := ln.AcceptConn(ctx)
	if err != nil {
		return err
	}
	defer server.Close()
	deadline, _ := ctx.Deadline()
	_ = client.SetDeadline(deadline) // a failure shows in the read

	sent, got := make([]byte, 256<<10), make([]byte, 256<<10)
	_, _ = rand.Read(sent)    // never fails
	go server.WriteTo(server) //nolint:errcheck // the client notices
	go client.Write(sent)     //nolint:errcheck // likewise
	if _, err = io.ReadFull(client, got); err == nil && !bytes.Equal(got, sent) {
		err = errors.New("the bytes came back changed")
	}
	return err
}
