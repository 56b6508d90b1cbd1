//go:build linux && (amd64 || arm64) && !noverbs

package verbs

import "github.com/weft/weft/rdma/internal/sockdiag"

// An overlooked finds a first frame that Soft-iWARP has left in its socket. In Linux 6.12,
// siw_accept and siw_proc_mpareply install the socket's callback for data without reading what
// has come already, so that stays unread until more follows. The kernel's NFS and SMB clients
// send one message and wait. The answer to an empty Read is the more that is needed.
//
// The Read is sent only when bytes are seen to be stuck. Sent on a guess, it would end the
// connection of a peer that is busy with Writes (see encodeRead), or that has yet to read the
// MPA Reply (see rejection).
type overlooked struct {
	endpoint *endpoint
	last     sockdiag.Socket
}

// look is the callback of a handshake.Reminder.
func (o *overlooked) look() (again bool) {
	e := o.endpoint
	e.poll.Lock()
	gotMessage := e.poll.gotMessage
	e.poll.Unlock()
	if gotMessage {
		return false
	}
	now, err := sockdiag.Connection(e.local.AddrPort(), e.remote.AddrPort())
	if err != nil || now.Unread == 0 { // the callback is in place by now, so no later frame is missed
		return false
	}
	if now != o.last { // the driver may be in the middle of reading
		o.last = now
		return true
	}
	_ = e.runReminder(e.encodeEmptyRead) // Poll reports a failure
	return false
}
