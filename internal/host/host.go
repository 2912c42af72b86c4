// Package host is what a cluster's node needs from the machine that it runs on, so that a test can replace it.
package host

import (
	"context"
	"net"
	"net/netip"
)

// Host is a machine's network and scheduler. It is safe for concurrent use.
type Host interface {
	// Listen opens one port for both TCP and UDP. Port 0 is any free one.
	Listen(addr netip.AddrPort) (Port, error)
	// Dial opens a TCP connection. If nothing listens there, the error matches syscall.ECONNREFUSED.
	// Only Read and Write of a connection can block.
	Dial(ctx context.Context, addr string) (net.Conn, error)
	// Resolve returns the addresses behind a name, or the address that it spells.
	Resolve(ctx context.Context, name string) ([]netip.Addr, error)
	// Gate blocks while the process is frozen. Periodic work calls it, with no lock held, after each wait.
	Gate()
}

// Port is a TCP listener and a UDP socket with the same address.
type Port interface {
	Addr() netip.AddrPort
	Accept() (net.Conn, error)
	ReadPacket(buffer []byte) (size int, from netip.AddrPort, err error)
	WritePacket(packet []byte, to netip.AddrPort) error
	// Close ends the calls that are blocked, but not the connections that were accepted.
	Close()
}

type key struct{}

// With returns a context for cluster.Join, whose node then runs on h.
func With(ctx context.Context, h Host) context.Context { return context.WithValue(ctx, key{}, h) }

// From returns what was given to With, or else the real machine.
func From(ctx context.Context) Host {
	if h, ok := ctx.Value(key{}).(Host); ok {
		return h
	}
	return machine{}
}

type machine struct{}

func (machine) Listen(addr netip.AddrPort) (Port, error) {
	for try := 1; ; try++ { // a free TCP port may be taken for UDP
		p, err := bind(addr)
		if err == nil || addr.Port() != 0 || try == 10 {
			return p, err
		}
	}
}

func (machine) Dial(ctx context.Context, addr string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "tcp", addr)
}

func (machine) Resolve(ctx context.Context, name string) ([]netip.Addr, error) {
	return net.DefaultResolver.LookupNetIP(ctx, "ip", name)
}

func (machine) Gate() {}

type sockets struct {
	addr netip.AddrPort
	tcp  *net.TCPListener
	udp  *net.UDPConn
}

func bind(addr netip.AddrPort) (Port, error) {
	tcp, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(addr))
	if err != nil {
		return nil, err
	}
	addr = netip.AddrPortFrom(addr.Addr(), tcp.Addr().(*net.TCPAddr).AddrPort().Port()) //nolint:forcetypeassert // it is TCP
	udp, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(addr))
	if err != nil {
		_ = tcp.Close()
		return nil, err
	}
	return &sockets{addr, tcp, udp}, nil
}

func (s *sockets) Addr() netip.AddrPort { return s.addr }

func (s *sockets) Accept() (net.Conn, error) { return s.tcp.Accept() }

func (s *sockets) ReadPacket(buffer []byte) (int, netip.AddrPort, error) {
	return s.udp.ReadFromUDPAddrPort(buffer)
}

func (s *sockets) WritePacket(packet []byte, to netip.AddrPort) error {
	_, err := s.udp.WriteToUDPAddrPort(packet, to)
	return err
}

func (s *sockets) Close() { _, _ = s.tcp.Close(), s.udp.Close() } // they fail only if this is a second call
