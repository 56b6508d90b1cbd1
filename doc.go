// Package weft provides a net.Conn over RDMA (remote direct memory access), by which
// a network card copies bytes between two programs without a system call. It also
// runs on machines that have no such card. Use [Listen] and [Dial] as you would
// package net's:
//
//	// The server
//	ln, err := weft.Listen("rdma", ":7471")
//	err = http.Serve(ln, handler)
//
//	// A client
//	conn, err := weft.Dial("rdma", "host:7471")
//	defer conn.Close()
//
//	// An HTTP client
//	transport := &http.Transport{DialContext: (&weft.Dialer{}).DialContext}
//
// A provider carries the bytes. The provider "shm" uses shared memory on one Linux
// host, "verbs" uses an RDMA card, also called a device, and "iwarp" runs over TCP
// everywhere else. The verbs provider has run only on software devices, and never on
// a physical card. docs/glossary.md explains the other terms of RDMA.
//
// A [Conn] behaves as a *net.TCPConn does, except as docs/differences.md says. Its
// peer must be weft, or a C program that uses rsocket, the sockets of the library
// librdmacm. While some peers still speak plain TCP, set ListenConfig.AcceptTCP and
// Dialer.FallbackTCP.
//
// # Networks and addresses
//
// The network "rdma" dials with the fastest provider that reaches the peer, and listens
// with all of them. So do "tcp", "tcp4" and "tcp6", which lets a [Dialer] stand in for
// a net.Dialer. The networks "shm", "verbs" and "iwarp" require that provider.
// [Conn.Choice] tells which provider a connection got, and why each faster one was
// passed over.
//
// An address is "host:port" as in package net, a socket path such as
// "/run/app.sock" for processes that share a volume but no network, or
// "gid:[GID]:port" for native InfiniBand.
//
// # Beyond net.Conn
//
//   - io.Copy to and from a [Conn] saves a copy where it can.
//   - [Conn.WriteBuffers] writes several buffers in one call.
//   - [Conn.Map] offers a buffer to the peer, whose [Conn.WriteAt] fills it directly.
//   - The Try methods never wait, and a [Poller] tells an event loop when to call them.
//   - A [Trace] reports events, and [Conn.Stats] counts traffic.
//   - [ListenPacket] and [DialPacket] give datagram sockets.
//
// # Cost
//
// On a connection in constant use, a call polls for some microseconds before it sleeps,
// which uses more CPU than TCP would. Any other connection sleeps at once. Dialing takes
// a few times as long as with TCP, so keep connections open. Call Close on each
// before the process exits, to be sure that its last bytes arrive.
//
// # Errors
//
// Errors are *net.OpError values around syscall.ECONNREFUSED, syscall.ECONNRESET,
// syscall.EPIPE, os.ErrDeadlineExceeded and net.ErrClosed, to be tested with
// errors.Is. Read returns io.EOF only if the peer closed its side. A peer that
// dies, or exits without Close, is a reset, which is reported after the bytes
// that had left it. An option that is out of range matches [rdma.ErrInvalid],
// and a peer that breaks the protocol [rdma.ErrProtocol].
package weft
