// Package valkey speaks the RDMA transport of Valkey, a fork of Redis. A [Conn] is a
// net.Conn that carries the same requests and replies as TCP does, so a client such as
// go-redis needs only a different dialer:
//
//	client := redis.NewClient(&redis.Options{
//		Addr:   "cache01:6379",
//		Dialer: new(valkey.Dialer).DialContext,
//	})
//
// [Listen] returns a net.Listener through which a Go server takes such clients, and
// Valkey's own.
//
// The protocol runs on InfiniBand, RoCE and shared memory, and never falls back to TCP.
// It needs the RDMA operation Write with Immediate, which iWARP lacks, so there a dial
// fails with an error that matches errors.ErrUnsupported.
//
// # Errors
//
// Errors are *net.OpError values, as in package weft, around syscall.ECONNREFUSED,
// syscall.ECONNRESET, net.ErrClosed, a context's error or os.ErrDeadlineExceeded. Bad
// options match [rdma.ErrInvalid], and a peer that broke the rules [rdma.ErrProtocol].
// A bare io.EOF means that the peer disconnected. On an RDMA card, a peer that was killed
// looks the same. The protocol has no half-close.
package valkey
