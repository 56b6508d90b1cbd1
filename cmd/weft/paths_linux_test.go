package main

import (
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/weft/weft"
)

func TestProxyAtUnixSockets(t *testing.T) {
	dir := t.TempDir()
	front, back := dir+"/f", dir+"/b"
	stale, err := net.ListenUnix("unix", &net.UnixAddr{Name: front})
	noError(t, err)
	stale.SetUnlinkOnClose(false)
	stale.Close()
	backend, err := net.ListenUnix("unix", &net.UnixAddr{Name: back})
	noError(t, err)
	defer backend.Close()
	raw, err := backend.SyscallConn()
	noError(t, err)
	noError(t, raw.Control(func(fd uintptr) { noError(t, syscall.Listen(int(fd), 0)) }))

	args := []string{"proxy", "--listen", "unix://" + front, "--to", "unix://" + back}
	proxy := startDaemon(t, args...)
	proxy.address()
	const clients = 8 // of which the backlog holds one
	for range clients {
		c, err := net.Dial("unix", front)
		noError(t, err)
		defer c.Close()
		_, err = c.Write([]byte("x"))
		noError(t, err)
		proxy.await("client connected")
	}
	for served := 0; served < clients; {
		noError(t, backend.SetDeadline(time.Now().Add(time.Minute)))
		c, err := backend.Accept()
		noError(t, err)
		n, _ := c.Read(make([]byte, 1)) // the proxy's test of its backend sends nothing
		served += n
		c.Close()
	}
	fail(t, command(t, args...), "in use")
}

func TestCatEndsAtThePeersEndOfFile(t *testing.T) {
	ln, err := weft.Listen("rdma", "127.0.0.1:0")
	noError(t, err)
	defer ln.Close()
	go func() {
		if c, err := ln.AcceptConn(t.Context()); err == nil {
			defer c.Close()
			_, _ = io.WriteString(c, "all")
			_ = c.CloseWrite()
			_, _ = io.Copy(io.Discard, c)
		}
	}()
	cat := command(t, "cat", "--until-eof", ln.Addr().String())
	endless, err := cat.StdinPipe()
	noError(t, err)
	defer endless.Close()
	wantOutput(t, succeed(t, cat), "all")
}

func TestCatSendsItsInputAfterThePeersEndOfFile(t *testing.T) {
	const size = 32 << 20 // more than the connection holds
	ln, err := weft.Listen("rdma", "127.0.0.1:0")
	noError(t, err)
	defer ln.Close()
	file, err := os.Create(t.TempDir() + "/input")
	noError(t, errors.Join(err, file.Truncate(size)))
	defer file.Close()
	cat := command(t, "cat", "--until-eof", ln.Addr().String())
	cat.Stdin = file
	output, err := cat.StdoutPipe()
	noError(t, errors.Join(err, cat.Start()))
	c, err := ln.AcceptConn(t.Context())
	noError(t, errors.Join(err, c.CloseWrite()))
	_, err = io.ReadAll(output) // so it has seen the end of file
	got, readErr := io.Copy(io.Discard, c)
	if err := errors.Join(err, readErr, c.Close(), cat.Wait()); got != size || err != nil {
		t.Errorf("%d bytes came, and %v", got, err)
	}
}

func TestUsersShareMemoryOnRequest(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("needs root, to be two users")
	}
	dir, err := os.MkdirTemp("", "weft") // a test's own is closed to others, as is its binary
	noError(t, err)
	defer os.RemoveAll(dir)
	program, err := os.ReadFile(os.Args[0])
	noError(t, errors.Join(err, os.WriteFile(dir+"/weft", program, 0o755), os.WriteFile(dir+"/f", nil, 0o644)))
	noError(t, errors.Join(os.Chmod(dir, 0o755), os.Chmod(dir+"/weft", 0o755), os.Chmod(dir+"/f", 0o644)))
	send := func(user uint32, address string, flags ...string) *exec.Cmd {
		cmd := command(t, append([]string{"send", "--provider", "shm", dir + "/f", address}, flags...)...)
		cmd.Path, cmd.Dir, cmd.SysProcAttr = dir+"/weft", dir, &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: user}}
		return cmd
	}
	for _, at := range [][2]string{{"127.0.0.1:0", "127.0.0.1:0"}, {dir + "/closed", dir + "/open"}} {
		closed := startDaemon(t, "receive", "--listen", at[0], t.TempDir()).address()
		fail(t, send(1001, closed, "--shm-users", "0"), "--shm-users")
		open := startDaemon(t, "receive", "--shm-users", "1001", "--listen", at[1], t.TempDir()).address()
		fail(t, send(1001, open), "runs as user 0; to share memory with it")
		fail(t, send(1002, open, "--shm-users", "0"), "does not share memory with user 1002")
		wantOutput(t, succeed(t, send(1001, open, "--shm-users", "0")), "over shm")
	}
}
