package cluster

import (
	"github.com/cespare/xxhash/v2"

	"github.com/mailroom/mailroom/internal/router"
)

// gaps notes on which topics this node has published while a peer was lost, so that the listeners there can be told if
// it comes back. It keeps nothing of that peer's own topics. Two topics may share a slot, and a listener is then told needlessly.
type gaps struct {
	losses uint32
	since  map[string]uint32 // by a lost peer's ID, the count of losses that its own made
	slots  *[gapSlots]uint32 // the count of losses at the last publish; nil while there has been none
}

const gapSlots = 1 << 16

func slotOf(t router.Topic) uint64 {
	return (xxhash.Sum64String(t.Type) + xxhash.Sum64String(t.Name)) % gapSlots
}

// begin notes that a peer is lost, unless it was already. At the limit, it forgets the earliest.
func (g *gaps) begin(id string) {
	if g.since[id] != 0 {
		return
	}
	if len(g.since) >= maxPeers {
		earliest := ""
		for other, at := range g.since {
			if earliest == "" || at < g.since[earliest] {
				earliest = other
			}
		}
		delete(g.since, earliest)
	}
	g.losses++
	g.since[id] = g.losses
}

// note records a message that no lost peer gets.
func (g *gaps) note(t router.Topic) {
	if len(g.since) == 0 {
		g.slots = nil
		return
	} else if g.slots == nil {
		g.slots = new([gapSlots]uint32)
	}
	g.slots[slotOf(t)] = g.losses
}

// has reports whether a peer that was lost has missed a message on a topic.
func (g *gaps) has(id string, t router.Topic) bool {
	since := g.since[id]
	return since != 0 && g.slots != nil && g.slots[slotOf(t)] >= since
}
