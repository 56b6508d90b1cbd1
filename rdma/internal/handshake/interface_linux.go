package handshake

import (
	"os"
	"syscall"

	"github.com/weft/weft/internal/transport/socket"
)

func bindToInterface(raw syscall.RawConn, name string) error {
	return socket.Control(socket.Raw{RawConn: raw}, func(fd int) error {
		return os.NewSyscallError("setsockopt", syscall.BindToDevice(fd, name))
	})
}
