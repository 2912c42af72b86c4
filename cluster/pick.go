package cluster

import (
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/mailroom/mailroom/cluster/internal/shards"
)

const (
	loadIsFresh = time.Second
	shunFor     = time.Second
)

// pick returns where a message goes now, or nil if there is nowhere. For an
// entity it also returns the version of the claim which says so, or 0 to ask for the key.
func (g *group) pick(key, flowKey, typ string) (inst *instance, claim uint64) {
	switch inst = g.pinned; {
	case g.node.isClosed:
		return nil, 0
	case inst != nil && inst.listener != nil && !inst.gone && !inst.isShunned():
		return inst, 0 // though it is withdrawn; see serveOwnDelayed
	case inst != nil:
	case g.isEntities:
		return g.pickOwner(key, typ)
	case key != "":
		inst = g.highest(key, "")
	case g.debounces(flowKey):
		inst = g.highest(flowKey, "")
	default:
		return g.leastLoaded(), 0
	}
	if inst == nil || !inst.usable() {
		return nil, 0
	}
	return inst, 0
}

// debounces reports whether all the keyless messages of a flow key must go to the same instance.
func (g *group) debounces(flowKey string) bool {
	return flowKey != "" && slices.ContainsFunc(g.instances, func(i *instance) bool { return i.debounces })
}

func (g *group) pickOwner(key, typ string) (*instance, uint64) {
	switch inst := g.holder(key); {
	case key == "":
		// Always the same one, which answers with the keys in order. It is asked even if it has them all,
		// since a message that stayed there with no key, as in a stash, would hold up every other once they moved.
		if inst = g.highest(g.node.self.id, typ); inst != nil && inst.usable() {
			return inst, 0
		}
	case inst != nil && inst.takes(typ):
		return inst, inst.claim.Version
	case inst != nil:
		g.node.need(g.name, key)
	}
	return nil, 0
}

// holder returns the instance that has said that it runs an entity, or nil.
func (g *group) holder(key string) *instance {
	hash := shards.HashOf(key)
	for _, inst := range g.instances {
		if c := inst.claim; c != nil && c.Runs(hash) {
			return inst
		}
	}
	return nil
}

// highest picks by rendezvous hashing, among the instances that take a type if that is given.
func (g *group) highest(key, typ string) (best *instance) {
	hash, most := xxhash.Sum64String(key), uint64(0)
	for _, inst := range g.instances {
		if score := shards.Score(inst.hash, hash); inst.open() && (best == nil || score > most) && (typ == "" || inst.takes(typ)) {
			best, most = inst, score
		}
	}
	return best
}

// leastLoaded prefers this node on a tie, and takes the others in turn.
func (g *group) leastLoaded() (best *instance) {
	if len(g.instances) == 1 && g.instances[0].usable() {
		return g.instances[0]
	}
	least := 0
	for i := range g.instances {
		inst := g.instances[(g.turn+i)%len(g.instances)]
		if !inst.usable() {
			continue
		}
		if load := inst.load(); best == nil || load < least || load == least && inst.listener != nil {
			best, least = inst, load
		}
	}
	return best
}

func (i *instance) usable() bool { return i.open() && !i.isShunned() }

func (i *instance) isShunned() bool {
	if !i.shunned.IsZero() && time.Now().After(i.shunned) {
		i.shunned = time.Time{}
	}
	return !i.shunned.IsZero()
}

func (i *instance) load() int {
	if i.listener != nil {
		return max(i.listener.consumer.Load(), i.unsettled)
	}
	if i.others > 0 && time.Since(i.othersAt) > loadIsFresh {
		i.others = 0
	}
	return i.unsettled + i.others
}
