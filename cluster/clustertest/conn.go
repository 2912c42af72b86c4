package clustertest

import (
	"bytes"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"
)

// bufferBytes is the most that one end can have written and the other not read.
const bufferBytes = 256 << 10

// conn is one end of a TCP connection.
type conn struct {
	machine *machine
	peer    *conn
	changed sync.Cond

	sending        []segment // in order
	sendingBytes   int
	unacknowledged int         // bytes that arrived while the way back was cut
	timer          *time.Timer // for the first of sending
	unread         bytes.Buffer

	readBy, writeBy deadline
	isClosed        bool
	isReset         bool
	hasEOF          bool
}

// segment is data, or else the end of the stream.
type segment struct {
	due     time.Time
	data    []byte
	isReset bool
}

func (f *fabric) connect(a, b *machine) (near, far *conn) {
	near, far = &conn{machine: a}, &conn{machine: b}
	near.peer, far.peer = far, near
	for _, c := range []*conn{near, far} {
		c.changed.L, f.conns[c] = &f.mu, struct{}{}
	}
	return near, far
}

func (c *conn) Read(p []byte) (int, error) {
	c.changed.L.Lock()
	defer c.changed.L.Unlock()
	for ; ; c.changed.Wait() {
		switch err := c.failure("read", &c.readBy); {
		case c.machine.isFrozen && !c.isClosed:
		case err != nil:
			return 0, err
		case c.unread.Len() > 0 || len(p) == 0:
			c.peer.changed.Broadcast()
			return c.unread.Read(p)
		case c.hasEOF:
			return 0, io.EOF
		}
	}
}

func (c *conn) Write(p []byte) (written int, _ error) {
	f := c.machine.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	for {
		room := bufferBytes - c.sendingBytes - max(c.unacknowledged, c.peer.unread.Len())
		switch err := c.failure("write", &c.writeBy); {
		case c.machine.isFrozen && !c.isClosed:
			c.changed.Wait()
		case err != nil || written == len(p):
			return written, err
		case room <= 0:
			c.changed.Wait()
		case f.happens(f.writeLoss):
			c.breakBothEnds()
		default:
			size := min(room, len(p)-written)
			c.send(segment{data: slices.Clone(p[written : written+size])})
			if written += size; written == len(p) {
				return written, nil
			}
		}
	}
}

func (c *conn) failure(op string, by *deadline) error {
	switch {
	case c.isClosed:
		return opError(op, c.peer.machine.addr, net.ErrClosed)
	case by.hasPassed():
		return opError(op, c.peer.machine.addr, os.ErrDeadlineExceeded)
	case c.isReset && (op == "write" || c.unread.Len() == 0):
		return opError(op, c.peer.machine.addr, syscall.ECONNRESET)
	}
	return nil
}

func (c *conn) send(s segment) {
	s.due = time.Now().Add(c.machine.fabric.latency())
	c.sending, c.sendingBytes = append(c.sending, s), c.sendingBytes+len(s.data)
	c.transmit()
}

// transmit gives the other end what is due, unless the link is cut.
func (c *conn) transmit() {
	f, to := c.machine.fabric, c.peer
	isAcknowledged := f.reaches(to.machine, c.machine)
	if isAcknowledged {
		c.unacknowledged = 0
	}
	for len(c.sending) > 0 && f.reaches(c.machine, to.machine) {
		s := c.sending[0]
		if s.data == nil && !s.isReset && c.machine.isFrozen {
			break // a stopped process could not have closed it
		}
		if wait := time.Until(s.due); wait > 0 {
			if c.timer == nil {
				c.timer = f.after(wait, func() { c.timer = nil; c.transmit(); c.changed.Broadcast() })
			}
			break
		}
		c.sending[0], c.sending, c.sendingBytes = segment{}, c.sending[1:], c.sendingBytes-len(s.data)
		if !isAcknowledged {
			c.unacknowledged += len(s.data)
		}
		to.receive(s)
	}
	if c.isClosed && to.isClosed {
		delete(f.conns, c)
		delete(f.conns, to)
	}
}

func (c *conn) receive(s segment) {
	switch {
	case c.isReset:
	case s.isReset:
		c.isReset = true
	case s.data == nil:
		c.hasEOF = true
	case c.isClosed:
		c.isReset = true
		c.send(segment{isReset: true})
	default:
		c.unread.Write(s.data)
	}
	c.changed.Broadcast()
}

// abort resets this end now, and the other when that hears of it.
func (c *conn) abort() {
	c.discard()
	c.send(segment{isReset: true})
}

func (c *conn) breakBothEnds() {
	c.discard()
	c.peer.discard()
}

func (c *conn) discard() {
	c.isReset, c.sending, c.sendingBytes = true, nil, 0
	c.unread.Reset()
	c.changed.Broadcast()
}

func (c *conn) Close() error {
	f := c.machine.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	if c.isClosed {
		return opError("close", c.peer.machine.addr, net.ErrClosed)
	}
	c.isClosed, c.unread = true, bytes.Buffer{}
	c.readBy.set(f, time.Time{}, nil)
	c.writeBy.set(f, time.Time{}, nil)
	c.send(segment{})
	c.changed.Broadcast()
	c.peer.changed.Broadcast()
	return nil
}

func (c *conn) LocalAddr() net.Addr { return net.TCPAddrFromAddrPort(c.machine.addr) }

func (c *conn) RemoteAddr() net.Addr { return c.peer.LocalAddr() }

func (c *conn) SetDeadline(at time.Time) error { return c.setDeadlines(at, &c.readBy, &c.writeBy) }

func (c *conn) SetReadDeadline(at time.Time) error { return c.setDeadlines(at, &c.readBy) }

func (c *conn) SetWriteDeadline(at time.Time) error { return c.setDeadlines(at, &c.writeBy) }

func (c *conn) setDeadlines(at time.Time, deadlines ...*deadline) error {
	f := c.machine.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	if c.isClosed {
		return opError("set", c.peer.machine.addr, net.ErrClosed)
	}
	for _, d := range deadlines {
		d.set(f, at, &c.changed)
	}
	return nil
}
