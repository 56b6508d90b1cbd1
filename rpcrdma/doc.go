// Package rpcrdma carries ONC RPC over RDMA: version 1 of RPC-over-RDMA (RFC 8166)
// with its backchannel (RFC 8167) and its private data (RFC 8797), on every
// provider. Linux's NFS client and server are its peers.
//
// A [Conn] reads and writes whole RPC messages, exactly as they would stand in a
// TCP record. Credits, chunks and registration are its own affair. The side that
// dialled writes calls and reads replies, in any order, and the side that accepted
// does the opposite. Calls the other way are the backchannel, and must fit inline.
//
// [Conn.Stream], [Dialer.DialContext] and [Listener.Accept] give the same as
// record-marked TCP, so that existing RPC code runs unchanged.
//
// To place large arguments and results directly, the transport must be told where
// they lie in each program's messages: see [Binding]. Package nfs has NFS's.
//
// A call that the transport cannot carry, such as one whose reply outgrows the room
// that was offered, is answered with the RPC error SYSTEM_ERR.
package rpcrdma
