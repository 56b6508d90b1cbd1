package beegfs

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	"github.com/weft/weft/internal/addrs"
)

// A hostAddress is one that BeeGFS's client would consider using.
type hostAddress struct {
	name string // of its interface
	ip   netip.Addr
}

func hostAddresses() (all []hostAddress, err error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	for _, iface := range interfaces {
		for _, p := range addrs.OfInterface(&iface) {
			if ip := p.Addr(); iface.Flags&net.FlagLoopback == 0 && (ip.Is4() || !ip.IsLinkLocalUnicast()) {
				all = append(all, hostAddress{iface.Name, ip})
			}
		}
	}
	return all, nil
}

// lacksDevice finds out as BeeGFS does, by binding to the address. Where verbs does not work
// at all, only weft's own providers can be meant, and they run on any interface.
func (a hostAddress) lacksDevice() bool {
	if !DevicesExist() {
		return false
	}
	ln, err := Listen("verbs", netip.AddrPortFrom(a.ip, 0).String())
	if err == nil {
		ln.Close()
	}
	return errors.Is(err, syscall.ENODEV)
}

// An interfaceRule is a line of the form [!] NAME [ADDRESS [4|6 [tcp|rdma]]], where * is any.
type interfaceRule struct {
	line         confLine
	exclude      bool
	name, family string
	ip           netip.Addr
	never        bool
}

func (rule interfaceRule) matches(a hostAddress) bool {
	return !rule.never && (rule.name == "*" || rule.name == a.name) && (!rule.ip.IsValid() || rule.ip == a.ip) &&
		(rule.family == "*" || (rule.family == "4") == a.ip.Is4())
}

func (f *findings) interfaceRule(l confLine) (rule interfaceRule, ok bool) {
	const longestName = 14 // one short of Linux's
	text, exclude := strings.CutPrefix(strings.TrimLeft(l.value, blanks), "!")
	given := strings.FieldsFunc(text, func(r rune) bool { return r <= ' ' })
	columns := []string{"*", "*", "*", "*"}
	copy(columns, given)
	ip, err := netip.ParseAddr(leadingZeros.ReplaceAllString(columns[1], "$1"))
	if len(given) > len(columns) || strings.Contains(columns[0], "/") || columns[1] != "*" && (err != nil || ip.Zone() != "") ||
		!slices.Contains([]string{"*", "4", "6"}, columns[2]) || !slices.Contains([]string{"*", "tcp", "rdma"}, columns[3]) {
		f.refuse(l, errors.New("want an interface such as ib0, or [!] NAME ADDRESS 4|6 with * for any, and no comment"))
		return rule, false
	}
	if len(columns[0]) > longestName {
		f.warn(l, "BeeGFS 8 refuses a name of over 14 bytes; write * and the address")
	}
	if columns[3] != "*" {
		f.warn(l, "BeeGFS's client filters before it knows the protocol, so tcp matches both and rdma neither")
	}
	return interfaceRule{line: l, exclude: exclude, name: columns[0], ip: ip.Unmap(), family: columns[2], never: columns[3] == "rdma"}, true
}

// choose returns the host's addresses that the lines allow, best first.
func (r *confReader) choose(lines []confLine) (chosen []hostAddress, rules []interfaceRule) {
	host, err := r.host()
	if err != nil {
		r.refuse(lines[0], err)
	}
	if l, given := r.given["connDisableIPv6"]; given && new(findings).boolean(l) {
		host = slices.DeleteFunc(host, func(a hostAddress) bool { return a.ip.Is6() })
	}
	undecided := slices.Clone(host)
	for _, l := range lines {
		rule, ok := r.interfaceRule(l)
		if !ok {
			continue
		}
		if !rule.exclude && !rule.never && !slices.ContainsFunc(host, rule.matches) {
			r.warn(l, "no interface of this machine that has an address matches, so BeeGFS passes over it")
		}
		rules = append(rules, rule)
		undecided = slices.DeleteFunc(undecided, func(a hostAddress) bool {
			if rule.matches(a) && !rule.exclude {
				chosen = append(chosen, a)
			}
			return rule.matches(a)
		})
	}
	return chosen, rules
}

// rdmaInterfaces returns PoolConfig.Interfaces for connRDMAInterfacesFile.
func (r *confReader) rdmaInterfaces(l confLine) (interfaces []string) {
	lines := r.list(l)
	if len(lines) == 0 {
		return nil
	}
	chosen, rules := r.choose(lines)
	// A name suits the pool better than an address, which can change, unless a rule tells addresses apart.
	byName := !slices.ContainsFunc(rules, func(rule interfaceRule) bool { return rule.ip.IsValid() || rule.family != "*" })
	var without []string
	for _, a := range chosen {
		switch {
		case r.lacksDevice(a):
			without = append(without, a.name)
		case !byName:
			interfaces = append(interfaces, a.ip.String())
		case !slices.Contains(interfaces, a.name):
			interfaces = append(interfaces, a.name)
		}
	}
	if len(interfaces) == 0 {
		r.warn(l, "no interface that it allows has an RDMA device, so BeeGFS uses any")
	} else if len(without) > 0 {
		r.warn(l, "BeeGFS passes over "+strings.Join(slices.Compact(without), " and ")+", for want of an RDMA device")
	}
	return interfaces
}

// checkOwnInterfaces applies connInterfacesList, or else connInterfacesFile. They bind no
// connection, but BeeGFS uses RDMA only if they allow an interface that has it.
func (r *confReader) checkOwnInterfaces() {
	l, file := r.given["connInterfacesList"], r.given["connInterfacesFile"]
	var lines []confLine
	for _, item := range commaList(l.value) {
		lines = append(lines, confLine{file: l.file, number: l.number, value: item})
	}
	if l.value == "" {
		l, lines = file, r.list(file)
	} else if file.value != "" {
		r.warn(file, "BeeGFS takes connInterfacesList instead")
	}
	if len(lines) == 0 {
		return
	}
	switch chosen, _ := r.choose(lines); {
	case len(chosen) == 0:
		r.refuse(l, errors.New("it allows no interface of this machine, so BeeGFS refuses to mount"))
	case !r.cfg.Storage.DisableRDMA && !slices.ContainsFunc(chosen, func(a hostAddress) bool { return !r.lacksDevice(a) }):
		r.cfg.Storage.DisableRDMA = true
		r.warn(l, "no interface that it allows has an RDMA device, so BeeGFS uses only TCP")
	}
}
