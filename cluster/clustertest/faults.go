package clustertest

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/router"
)

// Partition cuts these nodes off from the rest, until Heal. Each call makes one more side, and a node that
// restarts stays on its side. Nothing crosses, not even a refusal: dials time out and connections stall.
func (n *Network) Partition(names ...string) {
	n.t.Helper()
	n.mustKnow(names...)
	f := n.fabric
	f.change(func() {
		f.lastSide++
		for _, name := range names {
			f.sides[name] = f.lastSide
		}
	})
}

// Cut silences the link between two nodes, until Heal. Both still reach the others.
func (n *Network) Cut(a, b string) {
	n.t.Helper()
	n.mustKnow(a, b)
	n.fabric.change(func() { n.fabric.cuts = append(n.fabric.cuts, link{a, b}, link{b, a}) })
}

// CutOneWay silences one direction of a link, until Heal. Packets still go the other way. So does an open
// connection's data, until its buffer is full for want of acknowledgements. Neither node can dial the other.
func (n *Network) CutOneWay(from, to string) {
	n.t.Helper()
	n.mustKnow(from, to)
	n.fabric.change(func() { n.fabric.cuts = append(n.fabric.cuts, link{from, to}) })
}

// Delay makes everything take d, and at random up to jitter more, to go from one node to another, until Heal.
// Packets can overtake each other, and a connection keeps its order.
func (n *Network) Delay(d, jitter time.Duration) {
	n.t.Helper()
	if d < 0 || jitter < 0 {
		n.t.Fatalf("clustertest: Delay(%v, %v): give no negative time", d, jitter)
	}
	n.fabric.change(func() { n.fabric.delay, n.fabric.jitter = d, jitter })
}

// Drop loses a share of the gossip's packets, and resets a connection at a share of the writes, until Heal.
// Each is from 0 to 1.
func (n *Network) Drop(packets, writes float64) {
	n.t.Helper()
	if isShare := packets >= 0 && packets <= 1 && writes >= 0 && writes <= 1; !isShare {
		n.t.Fatalf("clustertest: Drop(%v, %v): give shares from 0 to 1", packets, writes)
	}
	n.fabric.change(func() { n.fabric.packetLoss, n.fabric.writeLoss = packets, writes })
}

// Seed starts the random numbers of Delay and Drop again. The default is 0.
func (n *Network) Seed(seed uint64) {
	n.fabric.change(func() { n.fabric.random = rand.New(rand.NewPCG(seed, 0)) }) //nolint:gosec // it must repeat
}

// Heal ends every Partition, Cut, Delay and Drop. Connections that had stalled go on. It thaws and restarts nothing.
func (n *Network) Heal() {
	n.fabric.change(func() { n.fabric.faults = faults{sides: map[string]int{}} })
}

// Break resets every connection of a node, once. What was on its way is lost.
func (n *Network) Break(name string) {
	n.t.Helper()
	machines := n.running(name)
	n.fabric.change(func() {
		for c := range n.fabric.conns {
			if slices.Contains(machines, c.machine) {
				c.breakBothEnds()
			}
		}
	})
}

// Freeze stops a node's network calls and the cluster's periodic work until Thaw, as SIGSTOP would. Its port
// still accepts, and what is sent to it waits in buffers. Its clock goes on, and so do its handlers.
func (n *Network) Freeze(name string) {
	n.t.Helper()
	n.setFrozen(name, true)
}

// Thaw lets a frozen node go on.
func (n *Network) Thaw(name string) {
	n.t.Helper()
	n.setFrozen(name, false)
}

func (n *Network) setFrozen(name string, isFrozen bool) {
	n.t.Helper()
	machines := n.running(name)
	n.fabric.change(func() {
		for _, m := range machines {
			m.isFrozen = isFrozen
		}
	})
}

// Kill ends a node as SIGKILL would: its connections are reset and its port refuses. The contexts of its
// running handlers are cancelled, no other handler starts, and no OnStop runs.
func (n *Network) Kill(name string) {
	n.t.Helper()
	n.end(name, true)
}

// Crash is Kill for the whole machine, as in a power cut: peers hear nothing, not even a refusal.
func (n *Network) Crash(name string) {
	n.t.Helper()
	n.end(name, false)
}

// end silences the node first, so that nothing gets out of the dying system, and lets peers notice last.
func (n *Network) end(name string, hostSurvives bool) {
	n.t.Helper()
	for _, m := range n.running(name) {
		n.fabric.change(func() { m.isDead, m.hasVanished, m.isFrozen = true, true, false })
		(*router.System)(m.sys).Tree().Kill()
		n.fabric.change(func() { m.hasVanished = !hostSurvives })
	}
}

// running returns the starts of a name that have not ended.
func (n *Network) running(name string) []*machine {
	n.t.Helper()
	n.mustKnow(name)
	f := n.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(f.machines), func(m *machine) bool { return !m.is(name) || !m.isListening() })
}

func (n *Network) mustKnow(names ...string) {
	n.t.Helper()
	for _, name := range names {
		n.fabric.mu.Lock()
		isKnown := slices.ContainsFunc(n.fabric.machines, func(m *machine) bool { return m.is(name) })
		n.fabric.mu.Unlock()
		if !isKnown {
			n.t.Fatalf("clustertest: no node named %q has joined this network", name)
		}
	}
}
