package server

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"strings"
	"syscall"
)

// The shortest sun_path among the supported platforms, less its terminator.
const maxSocketPath = 103

func listen(address string, mayBeExposed bool) (net.Listener, error) {
	if path, ok := strings.CutPrefix(address, "unix:"); ok {
		return listenUnix(strings.TrimPrefix(path, "//"))
	}
	host, _, err := net.SplitHostPort(address)
	if err != nil || strings.Contains(address, "://") {
		return nil, fmt.Errorf("--listen %q: expected HOST:PORT or unix:PATH", address)
	}
	// What another name resolves to can change.
	if !mayBeExposed && host != "localhost" && !net.ParseIP(host).IsLoopback() {
		return nil, fmt.Errorf("%s is neither loopback nor a Unix socket, and there is no TLS; pass --insecure to use it anyway", address)
	}
	return net.Listen("tcp", address)
}

func listenUnix(path string) (net.Listener, error) {
	if path == "" || len(path) > maxSocketPath {
		return nil, fmt.Errorf("--listen: a Unix socket's path must have from 1 to %d bytes", maxSocketPath)
	}
	// A killed server leaves its socket behind.
	if info, err := os.Lstat(path); err == nil && info.Mode()&fs.ModeSocket != 0 {
		if conn, err := net.Dial("unix", path); err == nil {
			conn.Close()
		} else if errors.Is(err, syscall.ECONNREFUSED) {
			os.Remove(path)
		}
	}
	// Connections queue from listen(2) on, so the socket is made private between that and bind(2).
	syscall.ForkLock.RLock()
	fd, err := syscall.Socket(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err == nil {
		syscall.CloseOnExec(fd)
	}
	syscall.ForkLock.RUnlock()
	if err != nil {
		return nil, fmt.Errorf("cannot listen on unix:%s: %w", path, err)
	}
	socket := os.NewFile(uintptr(fd), path)
	defer socket.Close()
	if err = syscall.Bind(fd, &syscall.SockaddrUnix{Name: path}); err == nil {
		err = os.Chmod(path, 0o600)
	}
	if err == nil {
		err = syscall.Listen(fd, syscall.SOMAXCONN)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot listen on unix:%s: %w", path, err)
	}
	listener, err := net.FileListener(socket)
	if err == nil {
		listener.(*net.UnixListener).SetUnlinkOnClose(true)
	}
	return listener, err
}
