// Package smbdirect is SMB Direct (MS-SMBD), the transport that carries SMB 3 over
// RDMA, in both roles and on every provider. It talks to Linux's cifs and ksmbd.
//
// A [Conn] carries whole messages, and moves bulk data by RDMA Read and Write
// through a [Descriptor]. [Conn.Stream] makes it a net.Conn with SMB's TCP framing,
// so that an SMB client or server written for TCP runs unchanged.
//
// # Ports
//
// An address may leave out the port. Each provider is then dialled on its own:
// [PortIWARP] for iWARP, in the kernel or in Go, and otherwise [Port] and after it
// PortIWARP, where Linux looks too. A listener takes PortIWARP on every provider,
// and Port on RDMA devices as well if it is free.
//
// # Memory
//
// A connection registers Credits+1 receive buffers of FragmentSize, and on a device
// 32 send buffers: 1.3 MiB by default. It stops granting credit when 1 MiB waits for
// ReadMessage. Whatever the peer does, messages that are unread or half sent take
// at most 1 MiB + 4 × MaxMessage + 3 × (Credits+1) × FragmentSize, with MaxMessage
// rounded up to a power of two and 12 KiB. Their buffers are reused, so that
// a message allocates nothing.
package smbdirect
