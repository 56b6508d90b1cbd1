package iwarp

import (
	"context"
	"encoding/binary"
	"math"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/transport/pipe"
	"github.com/weft/weft/internal/wait/chans"
)

// A frame's length goes ahead of its bytes, so a frame that the kernel cut short would leave
// bytes in this process, and a full socket would have no room for the message that tells a
// close from a crash. So a pipe asks how much room there is, and stays a little below that.
const (
	// frameCost is more than the kernel charges a send buffer for one packet's bookkeeping.
	frameCost = 1 << 10

	// orphanLimit bounds how long a closed pipe waits to hand the kernel its last bytes.
	orphanLimit = 15 * time.Minute
)

var errControlFlood = check.Violation("the peer does not read the answers to its control messages")

func (p *socketPipe) Send(kind pipe.Kind, parts [][]byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	if kind == pipe.Control {
		p.trailer += pipeHeaderSize + size
	} else {
		size = p.admit(min(size, maxPipeFrame))
	}
	if size == 0 || p.sendErr != nil {
		return 0, p.sendErr
	}
	p.allowance -= size + frameCost
	binary.BigEndian.PutUint32(p.header[:], uint32(kind)<<24|uint32(size))
	p.vectors = append(p.vectors, p.header[:])
	for i, left := 0, size; left > 0; i++ {
		p.vectors = append(p.vectors, parts[i][:min(left, len(parts[i]))])
		left -= min(left, len(parts[i]))
	}
	p.writeFrame(pipeHeaderSize + size)
	clear(p.vectors)
	p.vectors = p.vectors[:0]
	if p.sendErr != nil {
		return 0, p.sendErr
	}
	return size, nil
}

// admit returns how many of size bytes may be sent now.
func (p *socketPipe) admit(size int) int {
	if p.full.Load() {
		return 0
	}
	if p.allowance < size+frameCost {
		p.allowance = p.socket.sendRoom()
	}
	if p.allowance <= frameCost {
		p.startWaiting()
		return 0
	}
	p.trailer = 0
	return min(size, p.allowance-frameCost)
}

// writeFrame writes the vectors. The kernel refuses some only when the whole system is
// short of socket memory, or when control messages have used up the spare room.
func (p *socketPipe) writeFrame(size int) {
	written := 0
	if len(p.rest) == 0 {
		written = p.write(p.vectors)
	}
	switch {
	case written == size || p.sendErr != nil:
	case len(p.rest) > maxPipeFrame+pipe.ControlReserve:
		p.sendErr = errControlFlood
	default:
		kept := len(p.rest)
		p.rest = append(p.rest, make([]byte, size-written)...)
		gather(p.rest[kept:], p.vectors, written)
		p.startWaiting()
	}
}

func (p *socketPipe) write(vectors [][]byte) int {
	n, err := p.socket.write(vectors)
	if err != nil {
		p.sendErr, p.rest = check.Lost(err), nil
	}
	return n
}

// sendRoom returns how many bytes the kernel is sure to take, with room left for a few
// control messages. It is 0 only well above the level at which the socket is writable.
func (s *directSocket) sendRoom() int {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	_, _, errno := unix.RawSyscall6(unix.SYS_GETSOCKOPT, s.fd, unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 { // a sandbox that lacks the option; writeFrame copes
		return math.MaxInt32
	}
	limit, queued := int(info[unix.SK_MEMINFO_SNDBUF]), int(info[unix.SK_MEMINFO_WMEM_QUEUED])
	switch free := limit - queued; {
	case free >= queued/2: // the socket is writable, so however small the buffer, waiting would not help
		return max((free-2*frameCost)*3/4, 2*frameCost)
	case free < limit/8:
		return 0
	default:
		return (free - 2*frameCost) * 3 / 4
	}
}

func (p *socketPipe) HasRoom() bool { return !p.full.Load() }

func (p *socketPipe) startWaiting() {
	if !p.full.Swap(true) {
		go p.waiter()
	}
}

// awaitRoom runs while the pipe is full.
func (p *socketPipe) awaitRoom() {
	err := p.raw.Write(p.whenWritable)
	p.mu.Lock()
	finish := p.orphaned && (err != nil || len(p.rest) == 0) // or a later goroutine has the rest
	p.orphaned = p.orphaned && !finish
	p.mu.Unlock()
	if finish {
		p.closeSocket(err != nil)
	}
	p.wake()
}

// writable is awaitRoom's callback from the poller.
func (p *socketPipe) writable(uintptr) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.rest) > 0 {
		n := p.write([][]byte{p.rest})
		p.rest = p.rest[min(n, len(p.rest)):]
	}
	if len(p.rest) > 0 {
		return false
	}
	p.rest = nil
	// Asking also makes the kernel tell the poller later.
	events := p.socket.poll(unix.POLLOUT)
	if events&^unix.POLLOUT != 0 && p.sendErr == nil {
		p.sendErr = errPipeBroken // a write would take the socket's error from the reader
	}
	if events == 0 && !p.closed && p.sendErr == nil {
		return false
	}
	p.full.Store(false)
	return true
}

var errPipeBroken = check.Lost(unix.ECONNRESET)

// undelivered returns how many bytes the peer's host has not acknowledged, or with
// unix.SIOCOUTQNSD has not been sent.
func (p *socketPipe) undelivered(request uint) int {
	queued, _ := unix.IoctlGetInt(int(p.socket.fd), request) // fails only for a listener
	return queued + len(p.rest)
}

// Flush has to ask again and again, since the kernel has no event for it.
func (p *socketPipe) Flush(ctx context.Context) error {
	for pause := 50 * time.Microsecond; ; pause = min(2*pause, shutdownPause) {
		if done, err := p.flushed(); done {
			return err
		}
		if !chans.Sleep(ctx, pause) {
			return ctx.Err()
		}
	}
}

func (p *socketPipe) flushed() (done bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.closed:
		return true, errUnfinished
	case p.undelivered(unix.SIOCOUTQ) <= p.trailer:
		return true, nil
	}
	return p.socket.poll(0) != 0, errUnfinished
}

func (p *socketPipe) Close(reset bool) {
	p.mu.Lock()
	again := p.closed
	p.closed = true
	orphaned := !again && !reset && len(p.rest) > 0
	p.orphaned = p.orphaned || orphaned
	p.mu.Unlock()
	if orphaned {
		_ = p.socket.SetWriteDeadline(time.Now().Add(orphanLimit)) // fails if awaitRoom has closed it already
	} else if !again {
		p.closeSocket(reset)
	}
}

// closeSocket leaves what was sent to the kernel, unless reset is set or input is unread.
func (p *socketPipe) closeSocket(reset bool) {
	atRisk := uint(unix.SIOCOUTQ)
	if p.sameHost { // which loses nothing that was sent
		atRisk = unix.SIOCOUTQNSD
	}
	p.mu.Lock()
	protect := !reset && p.undelivered(atRisk) > 0 // without the goodbye, the peer would read a reset
	p.mu.Unlock()
	if protect {
		p.socket.ignoreControlFrames()
	}
	if reset || p.hasUnreadBytes() {
		_ = unix.SetsockoptLinger(int(p.socket.fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	}
	p.input.release()
	_ = p.socket.Close() // nobody is left to tell
}

// hasUnreadBytes passes over the control messages that have come since the owner last looked.
func (p *socketPipe) hasUnreadBytes() bool {
	const maxMessages = 64
	for range maxMessages {
		kind, data, _ := p.Next(nil, nil, true)
		if kind != pipe.Control {
			return kind == pipe.Data
		}
		p.Skip(len(data))
	}
	return false
}

// ignoreControlFrames is for a socket that is about to be closed with bytes still on their
// way. The kernel answers any input to a closed socket with a reset, and forgets those
// bytes. A half-close does not do that in TCP, where it is a bare FIN, but here it is a frame.
// So a filter drops the segments that begin with a control frame, and those that end with one of
// a single byte, such as a half-close. After a loss that is sent again together with older bytes.
func (s *directSocket) ignoreControlFrames() {
	const (
		dataOffset = 12 // in the TCP header: its length in words, in the high four bits
		lastHeader = uint32(pipe.Control)<<24 | 1
	)
	program := [...]unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_ABS, K: dataOffset},
		{Code: unix.BPF_ALU | unix.BPF_AND | unix.BPF_K, K: 0xf0},
		{Code: unix.BPF_ALU | unix.BPF_RSH | unix.BPF_K, K: 2},
		{Code: unix.BPF_MISC | unix.BPF_TAX},
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_LEN},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_X, Jt: 8}, // no payload
		{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_IND},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: uint32(pipe.Control), Jt: 5},
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_LEN},
		{Code: unix.BPF_ALU | unix.BPF_SUB | unix.BPF_K, K: pipeHeaderSize + 1},
		{Code: unix.BPF_MISC | unix.BPF_TAX},
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_IND},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: lastHeader, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: 0},
		{Code: unix.BPF_RET | unix.BPF_K, K: math.MaxUint32},
	}
	filter := unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}
	_ = unix.SetsockoptSockFprog(int(s.fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &filter) // without it the peer may see a reset
}
