// Package beegfs speaks the RDMA socket of the BeeGFS file system, on every
// provider, and keeps pools of connections to its servers.
//
// A [Dialer] and a [ListenConfig] make a [Conn], which is a net.Conn. A [Pool] holds
// the connections to one server, and falls back to TCP. [ReadClientConfig] takes the
// settings for both from a beegfs-client.conf. The messages on the stream are the
// same as over TCP, and are the caller's business.
//
// # Take turns
//
// The wire is half duplex. An end may write only once it has read all that the peer
// wrote in its turn, and until the peer's turn begins. Any number of writes make a
// turn. Requests and responses work; pipelining, a streaming echo, TLS and HTTP/2 do
// not, and fail with [ErrHalfDuplex].
//
// Nothing here has run on a physical RDMA card.
package beegfs
