// Package nfs carries NFS over RDMA for clients and servers that know only TCP.
//
// A [Gateway] stands in front of a TCP server and accepts RDMA clients. A
// [Connector] stands beside TCP clients and dials an RDMA server. Both pass RPC
// messages through, and keep no state that a restart would lose.
//
// [Binding] is NFS's part of RPC over RDMA (RFC 8267), for programs that use
// package rpcrdma themselves.
package nfs
