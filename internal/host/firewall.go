package host

import (
	"context"
	"net"
	"net/netip"
	"os"
)

// WithFirewall returns a context for cluster.Join, whose node can then send nothing to the addresses
// that blocks picks. It partitions real processes. A connection that was accepted is known only
// by its source address, so to cut one link, block it at both ends.
func WithFirewall(ctx context.Context, blocks func(addr string) bool) context.Context {
	return With(ctx, firewall{From(ctx), blocks})
}

type firewall struct {
	Host
	blocks func(addr string) bool
}

func (f firewall) Listen(addr netip.AddrPort) (Port, error) {
	p, err := f.Host.Listen(addr)
	if err != nil {
		return nil, err
	}
	return firewalledPort{p, f.blocks}, nil
}

func (f firewall) Dial(ctx context.Context, addr string) (net.Conn, error) {
	if f.blocks(addr) {
		return nil, os.ErrDeadlineExceeded
	}
	c, err := f.Host.Dial(ctx, addr)
	if err != nil {
		return nil, err
	}
	return &firewalledConn{c, addr, f.blocks}, nil
}

type firewalledPort struct {
	Port
	blocks func(addr string) bool
}

func (p firewalledPort) Accept() (net.Conn, error) {
	c, err := p.Port.Accept()
	if err != nil {
		return nil, err
	}
	return &firewalledConn{c, c.RemoteAddr().String(), p.blocks}, nil
}

func (p firewalledPort) WritePacket(packet []byte, to netip.AddrPort) error {
	if p.blocks(to.String()) {
		return nil
	}
	return p.Port.WritePacket(packet, to)
}

type firewalledConn struct {
	net.Conn
	peer   string
	blocks func(addr string) bool
}

func (c *firewalledConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.blocks(c.peer) {
		return 0, os.ErrDeadlineExceeded
	}
	return n, err
}

func (c *firewalledConn) Write(p []byte) (int, error) {
	if c.blocks(c.peer) {
		return 0, os.ErrDeadlineExceeded
	}
	return c.Conn.Write(p)
}
