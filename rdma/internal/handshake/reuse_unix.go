//go:build unix

package handshake

import (
	"syscall"

	"github.com/weft/weft/internal/transport/socket"
)

func forbidReuse(raw syscall.RawConn) error {
	return socket.SetOption(socket.Raw{RawConn: raw}, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 0)
}
