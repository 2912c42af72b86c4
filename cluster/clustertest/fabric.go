package clustertest

import (
	"cmp"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/mailroom/mailroom/actors"
)

const (
	defaultPort = 7946
	everyNode   = "nodes.clustertest.invalid" // the seed
)

// fabric is the state of the network. Its lock also guards every machine and connection.
// They wait only on conditions and timers, which lets a synctest clock move.
type fabric struct {
	mu sync.Mutex
	faults
	random   *rand.Rand
	machines []*machine
	byAddr   map[netip.AddrPort]*machine // the last to have listened there
	conns    map[*conn]struct{}
}

// faults is what Heal ends.
type faults struct {
	sides                 map[string]int // by name or address
	lastSide              int
	cuts                  []link
	delay, jitter         time.Duration
	packetLoss, writeLoss float64
}

type link struct{ from, to string }

func newFabric() *fabric {
	return &fabric{
		faults: faults{sides: map[string]int{}}, random: rand.New(rand.NewPCG(0, 0)), //nolint:gosec // it must repeat
		byAddr: map[netip.AddrPort]*machine{}, conns: map[*conn]struct{}{},
	}
}

// newMachine returns one, and an address that no other has been offered.
func (f *fabric) newMachine(sys *actors.System) (*machine, netip.Addr) {
	f.mu.Lock()
	defer f.mu.Unlock()
	m := &machine{fabric: f, sys: sys, name: sys.Name()}
	m.changed.L, m.received.L = &f.mu, &f.mu
	f.machines = append(f.machines, m)
	count := len(f.machines)
	return m, netip.AddrFrom4([4]byte{127, byte(1 + count>>16), byte(count >> 8), byte(count)}) //nolint:gosec // its digits
}

// change runs edit with the lock held, and has everything that waits look again.
func (f *fabric) change(edit func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	edit()
	f.wakeAll()
}

func (f *fabric) wakeAll() {
	for _, m := range f.machines {
		m.changed.Broadcast()
		m.received.Broadcast()
	}
	for c := range f.conns {
		if c.machine.isDead && !c.isReset {
			c.abort()
		}
		c.transmit()
		c.changed.Broadcast()
	}
}

// reaches reports whether what one machine sends now can get to another.
func (f *fabric) reaches(from, to *machine) bool {
	return !from.hasVanished && !to.hasVanished && f.sideOf(from) == f.sideOf(to) &&
		!slices.ContainsFunc(f.cuts, func(l link) bool { return from.is(l.from) && to.is(l.to) })
}

func (f *fabric) sideOf(m *machine) int { return cmp.Or(f.sides[m.addrText], f.sides[m.name]) }

func (f *fabric) latency() time.Duration {
	if f.jitter == 0 {
		return f.delay
	}
	return f.delay + time.Duration(f.random.Int64N(int64(f.jitter)))
}

func (f *fabric) happens(share float64) bool { return share > 0 && f.random.Float64() < share }

// after runs fn with the lock held, once d has passed.
func (f *fabric) after(d time.Duration, fn func()) *time.Timer {
	return time.AfterFunc(d, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		fn()
	})
}
