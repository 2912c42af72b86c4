package clustertest

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/host"
)

// What a machine keeps for a process that does not take it.
const (
	maxBacklog = 4096 // connections; further dials wait
	maxPackets = 1024 // further ones are lost
)

// machine is the host of one start of a node, and its one port.
type machine struct {
	fabric *fabric
	sys    *actors.System
	name   string

	changed  sync.Cond // for all but ReadPacket
	received sync.Cond
	addr     netip.AddrPort
	addrText string
	backlog  []*conn
	packets  []packet

	isOpen      bool // its port
	isFrozen    bool
	isDead      bool // the process
	hasVanished bool // the machine too
}

type packet struct {
	data []byte
	from netip.AddrPort
}

func (m *machine) is(name string) bool { return name == m.name || name == m.addrText && name != "" }

func (m *machine) isListening() bool { return m.isOpen && !m.isDead }

// awaitThaw also ends with the port, so that a frozen system can be closed.
func (m *machine) awaitThaw() {
	for m.isFrozen && m.isOpen {
		m.changed.Wait()
	}
}

func (m *machine) Gate() {
	m.fabric.mu.Lock()
	defer m.fabric.mu.Unlock()
	m.awaitThaw()
}

func (m *machine) Resolve(_ context.Context, name string) (addrs []netip.Addr, _ error) {
	if addr, err := netip.ParseAddr(name); err == nil {
		return []netip.Addr{addr}, nil
	}
	m.fabric.mu.Lock()
	defer m.fabric.mu.Unlock()
	m.awaitThaw()
	for _, other := range m.fabric.machines {
		if other.isListening() && (name == everyNode || name == other.name) {
			addrs = append(addrs, other.addr.Addr())
		}
	}
	if addrs == nil {
		return nil, &net.DNSError{Err: "no such host", Name: name, IsNotFound: true}
	}
	return addrs, nil
}

func (m *machine) Listen(addr netip.AddrPort) (host.Port, error) {
	f := m.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	addr = netip.AddrPortFrom(addr.Addr(), cmp.Or(addr.Port(), defaultPort))
	old := f.byAddr[addr]
	switch {
	case addr.Addr().IsUnspecified():
		return nil, opError("listen", addr, syscall.EADDRNOTAVAIL)
	case old != nil && old.isListening():
		return nil, opError("listen", addr, syscall.EADDRINUSE)
	case old != nil:
		old.hasVanished = false // it is back, and resets the connections that it had
	}
	f.byAddr[addr], m.addr, m.addrText, m.isOpen = m, addr, addr.String(), true
	f.wakeAll()
	return m, nil
}

func (m *machine) Dial(ctx context.Context, addr string) (net.Conn, error) {
	to, err := netip.ParseAddrPort(addr)
	if err != nil {
		return nil, err
	}
	f := m.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	defer context.AfterFunc(ctx, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		m.changed.Broadcast()
	})()
	m.awaitThaw()
	roundTrip := f.latency() + f.latency()
	isDue := roundTrip == 0
	if !isDue {
		defer f.after(roundTrip, func() { isDue = true; m.changed.Broadcast() }).Stop()
	}
	for ; ; m.changed.Wait() {
		m.awaitThaw()
		switch other := f.byAddr[to]; {
		case ctx.Err() != nil:
			return nil, opError("dial", to, ctx.Err())
		case !m.isListening():
			return nil, opError("dial", to, net.ErrClosed)
		case !isDue || other == nil || !f.reaches(m, other) || !f.reaches(other, m):
		case !other.isListening():
			return nil, opError("dial", to, syscall.ECONNREFUSED)
		case len(other.backlog) < maxBacklog:
			near, far := f.connect(m, other)
			other.backlog = append(other.backlog, far)
			other.changed.Broadcast()
			return near, nil
		}
	}
}

func (m *machine) Addr() netip.AddrPort { return m.addr }

func (m *machine) Accept() (net.Conn, error) {
	m.fabric.mu.Lock()
	defer m.fabric.mu.Unlock()
	for m.isOpen && (m.isFrozen || m.isDead || len(m.backlog) == 0) {
		m.changed.Wait()
	}
	if !m.isOpen {
		return nil, opError("accept", m.addr, net.ErrClosed)
	}
	c := m.backlog[0]
	m.backlog[0], m.backlog = nil, m.backlog[1:]
	return c, nil
}

func (m *machine) ReadPacket(buffer []byte) (int, netip.AddrPort, error) {
	m.fabric.mu.Lock()
	defer m.fabric.mu.Unlock()
	for m.isOpen && (m.isFrozen || m.isDead || len(m.packets) == 0) {
		m.received.Wait()
	}
	if !m.isOpen {
		return 0, netip.AddrPort{}, opError("read", m.addr, net.ErrClosed)
	}
	p := m.packets[0]
	m.packets[0], m.packets = packet{}, m.packets[1:]
	return copy(buffer, p.data), p.from, nil
}

func (m *machine) WritePacket(data []byte, to netip.AddrPort) error {
	f := m.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	if m.awaitThaw(); !m.isListening() {
		return opError("write", to, net.ErrClosed)
	}
	other := f.byAddr[to]
	if other == nil || !f.reaches(m, other) || f.happens(f.packetLoss) {
		return nil
	}
	p := packet{slices.Clone(data), m.addr}
	arrive := func() {
		if f.reaches(m, other) && other.isListening() && len(other.packets) < maxPackets {
			other.packets = append(other.packets, p)
			other.received.Signal()
		}
	}
	if d := f.latency(); d > 0 {
		f.after(d, arrive)
	} else {
		arrive()
	}
	return nil
}

func (m *machine) Close() {
	m.fabric.change(func() {
		for _, c := range m.backlog {
			c.abort()
		}
		m.isOpen, m.isFrozen, m.backlog, m.packets = false, false, nil, nil
	})
}

func opError(op string, addr netip.AddrPort, err error) error {
	return &net.OpError{Op: op, Net: "memory", Addr: net.TCPAddrFromAddrPort(addr), Err: err}
}

// deadline wakes those that wait for it. The fabric's lock guards it.
type deadline struct {
	at    time.Time
	timer *time.Timer
}

func (d *deadline) set(f *fabric, at time.Time, waiters *sync.Cond) {
	if d.timer != nil {
		d.timer.Stop()
	}
	if d.at, d.timer = at, nil; !at.IsZero() {
		d.timer = f.after(time.Until(at), waiters.Broadcast)
	}
}

func (d *deadline) hasPassed() bool { return !d.at.IsZero() && !time.Now().Before(d.at) }
