//go:build linux && (amd64 || arm64) && !noverbs

package verbs

import "golang.org/x/sys/unix"

// initialUserNamespace is the inode number that Linux reserves for it.
const initialUserNamespace = 0xeffffffd

// locksWithoutLimit reports whether CAP_IPC_LOCK lifts the locked-memory limit.
// Holding it in a container's own user namespace does not.
func locksWithoutLimit() bool {
	var sets [2]unix.CapUserData
	if unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]) != nil ||
		sets[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0 {
		return false
	}
	var namespace unix.Stat_t
	return unix.Stat("/proc/self/ns/user", &namespace) == nil && namespace.Ino == initialUserNamespace
}
