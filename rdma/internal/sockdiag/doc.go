// Package sockdiag asks Linux about TCP sockets, as ss does. It sees those of
// other processes, and the kernel's own, in this network namespace.
package sockdiag
