// Package rdma holds the interfaces between RDMA protocols and the providers that
// carry them. They follow verbs, the C interface of RDMA cards. A protocol
// written on them runs over shared memory (package shm), RDMA devices
// (package verbs) and plain TCP (package iwarp). Package auto picks among those.
//
// Programs that only want a fast net.Conn should use package weft instead.
//
// In RDMA, a program registers memory with an [Endpoint], which is one end of a
// connection. It then posts [Work], which returns at once, and later collects a
// [Completion] that says that the work is done. A Send delivers a message into a buffer,
// called a receive, that the peer has posted. A Write or a Read copies to or from the
// peer's registered memory, and the peer's program is not told.
//
// This Read fetches 4 KiB. The peer has registered that memory, and has sent its
// address and key, which make up remote:
//
//	region, err := ep.Alloc(4096, rdma.AccessReadTarget) // memory that the provider may use
//	_, err = ep.Post([]rdma.Work{{
//		Op: rdma.OpRead, Local: region.Slice(0, 4096), Remote: remote,
//		Signal: true, // ask for a completion
//	}})
//	_, err = rdma.Await(ctx, ep, make([]rdma.Completion, 1)) // then the bytes are in region.Data
//
// The package's example has both ends, and docs/glossary.md explains the terms.
//
// # Connecting
//
// The dialing side calls [Provider.Resolve], registers memory, posts receives
// and calls [Outgoing.Connect]. The listening side takes a [Request] from a
// [Listener], reads its private data, and either rejects it or opens an
// endpoint, posts receives and accepts.
//
// # Moving data
//
// [Endpoint.Post] starts a batch of [Work], [Endpoint.Poll] collects
// [Completion] values, and [Endpoint.Wait] parks until there may be more.
// [Await] joins the last two. Every provider keeps these rules:
//
//   - Work runs, and completes, in the order it was posted. Receives complete
//     in the order they were posted. The two orders are independent: a reply
//     may be seen before the completion of the Send that asked for it.
//   - When a receive completes, every Write that the peer posted before that
//     message has been placed. A Read sees the Writes posted before it, and may
//     or may not see those posted after it.
//   - Until such a message completes, the bytes of a Write are in no promised
//     order. For peers that poll memory, as librdmacm does, the software providers
//     place an aligned Write of up to 24 bytes in 32-bit words, the last word last.
//   - The completion of a Send or Write says that its buffers are free, not that
//     the peer has the bytes. Only a reply or a Read proves arrival.
//   - Writes and Reads are served while the target's application is elsewhere.
//   - The address and key of an empty Write or Read are not checked.
//   - There is no flow control. A message that finds no receive posted may end
//     the connection; see [Caps.WaitsForReceive].
//
// # Many connections
//
// A device has few queues and little locked memory to give, and registers memory slowly.
// Endpoints with the same [Group] share completion and receive queues, and a [Domain] in
// which memory is registered once for all of them.
//
// # Ending
//
// Work does not fail by itself: the connection does. Poll first hands out every
// completion that succeeded and then returns one lasting error, which is io.EOF
// if the peer disconnected between messages. Work still outstanding at that
// point will never complete, and its buffers are free. A peer that was killed
// can look like one that disconnected, so a protocol that must tell the two
// apart needs a goodbye message of its own.
//
// # Writing a provider
//
// Package rdmatest checks a provider against this contract. The interfaces here
// will gain no methods: new abilities come as fields of [Caps] and as optional
// interfaces, such as [DatagramProvider].
package rdma
