//go:build linux && (amd64 || arm64) && !noverbs

package verbs

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/addrs"
	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/transport/devices"
	"github.com/weft/weft/rdma"
	"github.com/weft/weft/rdma/verbs/internal/ibv"
)

const (
	curePort   = "check the cable, the interface and, on InfiniBand, the subnet manager"
	cureDriver = "install the devices' user-space drivers (the ibverbs-providers package)"
	cureMemory = `raise it with "ulimit -l" or systemd's LimitMEMLOCK`

	// At or below this limit libibverbs prints a warning, and no connection fits.
	minLockedMemory = 32 << 10

	// Rough sizes of a card's queue entries, to state a need.
	completionSize, requestSize = 64, 256
)

// A host explains failures from what its file system says, without the libraries.
type host struct {
	root string
	load func() error
}

var thisHost = host{root: "/", load: ibv.Load}

func (h host) path(parts ...string) string { return filepath.Join(h.root, filepath.Join(parts...)) }

func (h host) list(parts ...string) (names []string) {
	entries, _ := os.ReadDir(h.path(parts...)) // what cannot be read is as good as absent
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func (h host) read(parts ...string) string {
	text, _ := os.ReadFile(h.path(parts...)) // likewise
	return strings.TrimSpace(string(text))
}

const (
	sysDevices = devices.Dir
	sysVerbs   = "sys/class/infiniband_verbs"
	devNodes   = "dev/infiniband"
)

// usable rules out, in a few system calls, what would make the libraries print
// or fail obscurely. It remembers nothing, because devices come and go.
func (h host) usable() error {
	if err := h.anyDevice(); err != nil {
		return err
	}
	if err := h.node("rdma_cm", "rdma_ucm"); err != nil {
		return check.Unavailable("%w", err)
	}
	if limit, ok := lockedLimit(); ok && limit <= minLockedMemory {
		return check.Unavailable("the locked-memory limit of %d KiB is too low for any connection; %s: %w", limit>>10, cureMemory, syscall.ENOMEM)
	}
	if err := h.load(); err != nil {
		return check.Unavailable("%w; install libibverbs1, librdmacm1 and ibverbs-providers, or your system's rdma-core", err)
	}
	if h.lacksDriverList() {
		return check.Unavailable("/etc/libibverbs.d is missing; %s", cureDriver)
	}
	return nil
}

// anyDevice fails if no device could make a connection.
func (h host) anyDevice() error {
	if len(devices.Connectable(os.DirFS(h.root))) > 0 {
		return nil
	}
	if len(h.list(sysDevices)) > 0 {
		return check.Unavailable("no device can make connections: %s", strings.Join(h.faults(), "; "))
	}
	return check.Unavailable(`this machine has no RDMA device; load the card's kernel driver, or add a software device with "rdma link add"`)
}

// lacksDriverList is true only for the system's library. Others look elsewhere.
func (h host) lacksDriverList() bool {
	if _, err := os.Stat(h.path("etc/libibverbs.d")); err == nil {
		return false
	}
	for line := range strings.Lines(h.read("proc/self/maps")) {
		if strings.Contains(line, "/libibverbs.so") {
			return strings.Contains(line, " /usr/lib") || strings.Contains(line, " /lib")
		}
	}
	return false
}

// node says what is wrong with a device node, if anything. It opens the node, because
// unix.Faccessat takes a device filter's EPERM for a kernel without faccessat2, and goes by the mode.
func (h host) node(name, module string) error {
	shown := "/" + devNodes + "/" + name
	switch fd, err := unix.Open(h.path(devNodes, name), unix.O_RDWR|unix.O_CLOEXEC, 0); {
	case err == nil:
		return unix.Close(fd)
	case errors.Is(err, syscall.EPERM):
		return fmt.Errorf("%s: %w; allow the container to use that device, or give the systemd unit a DeviceAllow for it", shown, err)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%s: %w; give this user read and write access, as rdma-core's udev rules do", shown, err)
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf(`%s is missing; run "modprobe %s", or pass /%s into the container`, shown, module, devNodes)
	default:
		return nil // such as a lack of descriptors, which says nothing of the device
	}
}

// faults lists what keeps devices or their ports from working.
func (h host) faults() (faults []string) {
	nodes := make(map[string]string)
	for _, node := range h.list(sysVerbs) {
		nodes[h.read(sysVerbs, node, "ibdev")] = node
	}
	for _, device := range h.list(sysDevices) {
		if kind := devices.ForeignKind(os.DirFS(h.root), device); kind != "" {
			cause, cure := kind.Explain(device)
			faults = append(faults, cause+"; "+cure)
			continue
		}
		if node, ok := nodes[device]; !ok {
			faults = append(faults, device+` has no device node; run "modprobe ib_uverbs"`)
		} else if err := h.node(node, "ib_uverbs"); err != nil {
			faults = append(faults, device+": "+err.Error())
		}
		for _, port := range h.list(sysDevices, device, "ports") {
			if state := h.read(sysDevices, device, "ports", port, "state"); state != "" && !strings.HasSuffix(state, "ACTIVE") {
				faults = append(faults, fmt.Sprintf("port %s of %s is down; %s", port, device, curePort))
			}
		}
	}
	return faults
}

// addresses lists the entries of the GID tables. In containers they have holes, and
// entries of other namespaces, which cannot be read.
func (h host) addresses() (found []string) {
	for _, device := range h.list(sysDevices) {
		for _, port := range h.list(sysDevices, device, "ports") {
			for _, index := range h.list(sysDevices, device, "ports", port, "gids") {
				gid, err := netip.ParseAddr(h.read(sysDevices, device, "ports", port, "gids", index))
				// Only routable entries stand for an address that a user would name.
				entry := fmt.Sprintf("%v on %s", gid.Unmap(), device)
				if err == nil && isRoutable(gid) && !slices.Contains(found, entry) {
					found = append(found, entry)
				}
			}
		}
	}
	return found
}

// isRoutable also rules out the GID from Linux 6.12's siw_query_gid, which is a MAC
// address followed by zeros.
func isRoutable(gid netip.Addr) bool {
	bytes := gid.As16()
	return gid.IsGlobalUnicast() && [8]byte(bytes[8:]) != [8]byte{}
}

func (h host) explainNoChannel(err error) error {
	if !errors.Is(err, syscall.ENODEV) {
		return os.NewSyscallError("rdma_create_event_channel", err)
	}
	return check.Unavailable("libibverbs can use none of %s: %s", strings.Join(h.list(sysDevices), ", "),
		strings.Join(append(h.faults(), "otherwise "+cureDriver), "; "))
}

func (h host) explainNoRoute(remote rdma.Addr, err error) error {
	if err == nil {
		return nil
	}
	cure := `"ip route get" must lead to an interface in "rdma link" whose device has a driver in ibverbs-providers`
	if remote.Native {
		cure = "a GID needs InfiniBand and its subnet manager"
	}
	return check.Unavailable("no RDMA device has a route to %v (%w): %s", remote.IP, err, strings.Join(append(h.faults(), cure), "; "))
}

func (h host) explainNoBind(addr rdma.Addr, err error) error {
	noDevice := errors.Is(err, syscall.ENODEV) || errors.Is(err, syscall.EADDRNOTAVAIL) && !isOurs(addr)
	if !noDevice {
		return explainListen(err)
	}
	if addr.Native {
		return check.Unavailable("no InfiniBand port has the GID %v (%w); on RoCE and iWARP use an IP address", addr.IP, err)
	}
	cure := `use the address of an interface in "rdma link"`
	if found := h.addresses(); len(found) > 0 {
		cure += ", such as " + strings.Join(found[:min(len(found), 4)], " or ")
	}
	return check.Unavailable("no RDMA device has the address %v (%w): %s", addr.IP, err, strings.Join(append(h.faults(), cure), "; "))
}

// isOurs reports whether addr is known to be this host's. An unknown GID is ENODEV anyway.
func isOurs(addr rdma.Addr) bool {
	return addr.Native || addr.IP.IsUnspecified() || addrs.IsAssigned(addr.IP)
}

// explainListen reports a clash with a wildcard listener as EADDRINUSE. Linux 6.12's
// cma_check_port calls it EADDRNOTAVAIL.
func explainListen(err error) error {
	if errors.Is(err, syscall.EADDRNOTAVAIL) {
		err = syscall.EADDRINUSE
	}
	return os.NewSyscallError("bind", err)
}

func lockedLimit() (bytes uint64, limited bool) {
	var limit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	return limit.Cur, err == nil && limit.Cur != unix.RLIM_INFINITY && !mayLockAny()
}

// mayLockAny looks for CAP_IPC_LOCK, which counts only in the first user namespace.
func mayLockAny() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 &&
		strings.HasSuffix(thisHost.read("proc/self/uid_map"), " 4294967295")
}

// explainMemory names the locked-memory limit if that may be why a call failed.
func explainMemory(call string, need int, err error) error {
	limit, limited := lockedLimit()
	if !limited || !errors.Is(err, syscall.ENOMEM) && (limit > 0 || !errors.Is(err, syscall.EPERM)) {
		return os.NewSyscallError(call, err)
	}
	_, status, _ := strings.Cut(thisHost.read("proc/self/status"), "VmPin:")
	pinned, _, _ := strings.Cut(status, "kB")
	used, _ := strconv.Atoi(strings.TrimSpace(pinned))
	return check.Unavailable("%s needs %d KiB of locked memory, and %d KiB of the limit of %d KiB are in use; %s: %w",
		call, (need+1023)>>10, used, limit>>10, cureMemory, syscall.ENOMEM)
}
