// Package smbdirect is SMB Direct (MS-SMBD), the transport that carries SMB 3 over
// RDMA, in both roles and on every provider. It talks to Linux's cifs and ksmbd.
//
//	conn, err := smbdirect.Dial("rdma", "host")
//	err = conn.Write(ctx, request) // an encoded SMB message
//	response, err := conn.ReadMessage(ctx)
//	defer response.Release() // response.Bytes() is valid until then
//
// A server gets its connections from [Listen] and [Listener.AcceptConn].
//
// # Messages and transfers
//
// A [Conn] carries whole messages, in order and both ways at once. It cuts them into
// fragments, and sees to credits and keepalives. [Conn.Stream], [Dialer.DialContext]
// and [Listener.Accept] give the same with SMB's TCP framing, so that an SMB client
// or server written for TCP runs unchanged.
//
// Bulk data moves beside the messages. One side calls [Conn.Register] and sends the
// region's [Descriptor] in a message. The other calls [Conn.ReadRemote] or
// [Conn.WriteRemote], and answers. Then the first calls [Conn.Deregister].
//
// # Who owns the memory
//
// [Conn.Write] keeps nothing. A [Message] is valid until its Release, which must be
// called at most once. The peer can reach a registered buffer at any moment until
// Deregister, so do not trust its contents before that.
//
// # Traps
//
//   - The peer chooses the largest message, which with Linux is about 170 KiB: see
//     [Conn.Limits]. A larger one fails with syscall.EMSGSIZE.
//   - A side that stops reading grants one credit every 2 seconds, and after 128 of
//     them none. A peer that has more to send then ends the connection.
//   - A transfer through a wrong descriptor ends the connection.
//
// # Ports
//
// An address may leave out the port. A dial then uses [PortIWARP] for iWARP, in the
// kernel or in Go. On the other providers it tries [Port] and then PortIWARP, since
// Linux uses that too. A listener takes PortIWARP on every provider,
// and Port on RDMA devices as well if it is free. In the lists of [Listener.Providers]
// and [Conn.Choice], a provider's use of Port has a name such as "verbs:445".
//
// # Bounds
//
// A connection registers Credits+1 receive buffers of FragmentSize, and on a device
// 32 send buffers: 1.3 MiB by default. It rations credit when 1 MiB waits for
// ReadMessage. Whatever the peer does, messages that are unread or half sent take
// at most 1 MiB + 4 × MaxMessage + 3 × (Credits+129) × FragmentSize, with MaxMessage
// rounded up to a power of two and 12 KiB. Their buffers are reused, so that
// a message allocates nothing.
//
// # Errors
//
// Errors are *net.OpError values, as in package weft, around syscall.ECONNREFUSED,
// syscall.ECONNRESET, net.ErrClosed, a context's error or, on a stream,
// os.ErrDeadlineExceeded. Bad options match [rdma.ErrInvalid], and a peer that broke
// the rules [rdma.ErrProtocol]. A bare io.EOF means that the peer disconnected between
// messages; the wire has no goodbye, so one that was killed can look the same.
package smbdirect
