// Package filecopy sends files and trees over one or more streams.
//
// The sender offers entries in batches. The receiver may ask for the checksums of a file's blocks, to
// compare them with a file or a partial one that it has. It then says where each file is to start, and
// the sender sends the rest. Directories go first, then files and symbolic links, which are spread
// over all streams, then hard links, and last the seals that give directories their modes and times.
// A file that the sender cannot read to its end, or that changes, is withdrawn, and the copy goes on.
//
// The receiver never sends a checksum, so a sender can confirm a guess at a file but cannot read one.
//
// The first release spoke another protocol, which both ends still know: see version1.go.
package filecopy
