package cluster

import (
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/mailroom/mailroom/internal/router"
)

// gaps notes when this node last published on each topic, so that a peer's listeners can be told if it was lost
// then, or they were not yet known. It keeps nothing of that peer's own topics.
// Two topics may share a slot, and a listener is then told needlessly.
type gaps struct {
	losses uint32
	since  map[string]uint32      // by a lost peer's ID, the count of losses that its own made
	slots  *[gapSlots]lastPublish // nil while there has been none
	joined time.Time              // when this node's Join returned; zero until then
}

type lastPublish struct {
	losses uint32 // the count then
	tick   uint32 // since this node joined, rounded up; 0 if there has been none since
}

const (
	gapSlots = 1 << 16
	gapTick  = 100 * time.Millisecond
)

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

// note records a message that no lost peer gets, nor any whose topic is still unknown.
func (g *gaps) note(t router.Topic) {
	if g.slots == nil {
		g.slots = new([gapSlots]lastPublish)
	}
	last := lastPublish{losses: g.losses}
	if !g.joined.IsZero() {
		last.tick = uint32(time.Since(g.joined)/gapTick) + 1
	}
	g.slots[slotOf(t)] = last
}

// has reports whether a peer that was lost has missed a message on a topic.
func (g *gaps) has(id string, t router.Topic) bool {
	since := g.since[id]
	return since != 0 && g.slots != nil && g.slots[slotOf(t)].losses >= since
}

// hasPublished reports whether this node, having joined, may have published on a topic since a time.
func (g *gaps) hasPublished(t router.Topic, since time.Time) bool {
	if g.slots == nil {
		return false
	}
	tick := g.slots[slotOf(t)].tick
	return tick > 0 && g.joined.Add(time.Duration(tick)*gapTick).After(since)
}
