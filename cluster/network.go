package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/mailroom/mailroom/internal/host"
	"github.com/mailroom/mailroom/internal/wire"
)

// maxHandshakes limits the connections that have yet to show the secret.
const maxHandshakes = 1024

// network is a node's one port. It is memberlist's Transport, and accepts sessions too.
type network struct {
	id      string
	cfg     *Config
	host    host.Host
	addr    netip.AddrPort // advertised
	port    host.Port
	keys    atomic.Pointer[keyring]
	packets chan *memberlist.Packet
	streams chan net.Conn
	spare   sync.Pool // of *[]byte, for corks and for reading ahead

	ctx   context.Context // ends at Shutdown
	stop  context.CancelFunc
	tasks sync.WaitGroup

	mu    sync.Mutex
	conns map[*conn]struct{}
}

func listen(ctx context.Context, id string, cfg *Config) (*network, error) {
	keys, err := newKeyring(cfg.Secret, cfg.OtherSecrets)
	if err != nil {
		return nil, err
	}
	machine := host.From(ctx)
	binds, err := resolve(ctx, machine, cfg.Bind, 0)
	if err != nil {
		return nil, invalidf("Bind %q: %w", cfg.Bind, err)
	}
	bind := binds[0]
	if bind.Addr().IsUnspecified() && cfg.Advertise == "" {
		return nil, invalidf("Bind %q is every interface, so give Advertise the address at which peers reach this node", cfg.Bind)
	}
	n := &network{id: id, cfg: cfg, host: machine, packets: make(chan *memberlist.Packet), streams: make(chan net.Conn), conns: map[*conn]struct{}{}}
	n.keys.Store(&keys)
	if n.port, err = machine.Listen(bind); err != nil {
		return nil, fmt.Errorf("mailroom: cluster: %w", err)
	}
	n.addr = n.port.Addr()
	n.ctx, n.stop = context.WithCancel(context.Background())
	if cfg.Advertise != "" {
		addrs, err := resolve(ctx, machine, cfg.Advertise, n.addr.Port())
		if err != nil || addrs[0].Addr().IsUnspecified() || addrs[0].Port() == 0 {
			_ = n.Shutdown()
			return nil, errors.Join(invalidf("Advertise %q is not an address that peers can reach", cfg.Advertise), err)
		}
		n.addr = addrs[0]
	}
	return n, nil
}

// serve starts to read the port. session is given each connection that asks for one.
func (n *network) serve(session func(*conn, *wire.Hello)) {
	n.tasks.Go(n.readPackets)
	n.tasks.Go(func() {
		handshakes := make(chan struct{}, maxHandshakes)
		for n.ctx.Err() == nil {
			raw, err := n.port.Accept()
			if err != nil {
				n.pause(50 * time.Millisecond) // such as out of file descriptors
				continue
			}
			select {
			case handshakes <- struct{}{}:
				n.tasks.Go(func() {
					c, hello := n.accept(raw)
					<-handshakes
					n.route(c, hello, session)
				})
			default:
				_ = raw.Close()
			}
		}
	})
}

func (n *network) route(c *conn, hello *wire.Hello, session func(*conn, *wire.Hello)) {
	switch {
	case c == nil:
	case hello.GetPurpose() != wire.Hello_GOSSIP:
		defer c.Close()
		session(c, hello)
	case c.answer(&wire.Hello{}) == nil:
		select {
		case n.streams <- c:
		case <-n.ctx.Done():
		}
	}
}

// pause waits for d, and reports whether the node is still running.
func (n *network) pause(d time.Duration) bool {
	select {
	case <-time.After(d):
		n.host.Gate()
		return n.ctx.Err() == nil
	case <-n.ctx.Done():
		return false
	}
}

func (n *network) readPackets() {
	buffer := make([]byte, 64<<10)
	for n.ctx.Err() == nil {
		size, from, err := n.port.ReadPacket(buffer)
		if err != nil {
			n.pause(10 * time.Millisecond)
		} else if packet, ok := n.keys.Load().open(buffer[:size]); ok && len(packet) > 0 {
			select {
			case n.packets <- &memberlist.Packet{Buf: packet, From: net.UDPAddrFromAddrPort(from), Timestamp: time.Now()}:
			case <-n.ctx.Done():
			}
		}
	}
}

// closeConns breaks every connection. Sessions resume on new ones.
func (n *network) closeConns() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for c := range n.conns {
		_ = c.raw.Close()
	}
	clear(n.conns)
}

func (n *network) FinalAdvertiseAddr(string, int) (net.IP, int, error) {
	return n.addr.Addr().AsSlice(), int(n.addr.Port()), nil
}

func (n *network) WriteTo(packet []byte, addr string) (time.Time, error) {
	to, err := netip.ParseAddrPort(addr)
	if err == nil {
		err = n.port.WritePacket(n.keys.Load().seal(packet), to)
	}
	return time.Now(), err
}

func (n *network) DialTimeout(addr string, timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(n.ctx, timeout)
	defer cancel()
	c, _, err := n.dial(ctx, addr, &wire.Hello{Purpose: wire.Hello_GOSSIP})
	if err != nil {
		return nil, err
	}
	return c, nil
}

func (n *network) PacketCh() <-chan *memberlist.Packet { return n.packets }

func (n *network) StreamCh() <-chan net.Conn { return n.streams }

func (n *network) Shutdown() error {
	n.stop()
	n.port.Close()
	n.closeConns()
	return nil
}
