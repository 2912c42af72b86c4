//go:build unix

package broker_test

import (
	"context"
	"io"
	"net"
	"sync/atomic"
	"time"
)

// fault is what becomes of a request to the server.
type fault int

const (
	noFault fault = iota
	requestLost
	answerLost
)

func when(condition bool, f fault) fault {
	if condition {
		return f
	}
	return noFault
}

// tapped returns the server as a node sees it whose requests each pass tap first.
func (s *server) tapped(tap func(request string) fault) *server {
	options := *s.options
	options.ReadTimeout, options.WriteTimeout = time.Minute, time.Minute // since tap may hold a request
	options.Dialer = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return &tappedConn{Conn: conn, tap: tap}, nil
	}
	return &server{s.Process, s.t, &options}
}

type tappedConn struct {
	net.Conn
	tap    func(string) fault
	isDeaf atomic.Bool
}

func (c *tappedConn) Write(p []byte) (int, error) {
	f := c.tap(string(p))
	if f == requestLost {
		return 0, io.ErrClosedPipe
	}
	c.isDeaf.Store(f == answerLost)
	return c.Conn.Write(p)
}

func (c *tappedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.isDeaf.Load() {
		return 0, io.ErrUnexpectedEOF
	}
	return n, err
}
