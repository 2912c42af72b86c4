package cluster

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/wire"
)

// maxEndpoints limits the table of one node.
const maxEndpoints = 100_000

// ownTable is what this node listens for. Tables go over sessions, since gossip
// carries only a few hundred bytes.
type ownTable struct {
	version     uint64
	lastID      uint64
	listeners   map[uint64]*listener
	entities    map[string]*listener // those of them that have entities, by name
	hasNewNeeds bool
	unheard     uint64 // the last version that was announced with some member out of reach
}

func (n *Node) stamp(t *wire.Table) *wire.Control {
	t.Version, t.Leaving, t.Clock = n.table.version, n.self.leaving, n.roster.Epoch()
	return &wire.Control{Table: t}
}

func (n *Node) wholeTable() *wire.Control {
	t := &wire.Table{Complete: true, Name: n.self.name, Labels: n.self.labels, Absent: n.routes.absences(), Needs: n.needsToWire(), KeepsPermits: true}
	for _, l := range n.table.listeners {
		if !l.withdrawn {
			t.Listening = append(t.Listening, l.endpoint)
		}
		if l.shards != nil {
			t.Claims = append(t.Claims, l.claimToWire())
		}
	}
	return n.stamp(t)
}

// announce sends a change to every peer.
func (n *Node) announce(change *wire.Table) {
	n.table.version++
	c := n.stamp(change)
	for _, p := range n.peers {
		p.out.Tell(c)
	}
}

// applyTable takes in a peer's table, or a change to it.
func (n *Node) applyTable(p *peer, t *wire.Table) error {
	gone := t.GetWithdrawn()
	switch {
	case t.GetComplete() && !p.known:
		if t.GetName() == "" {
			return errors.New("its table has no name")
		}
		p.known, p.knownAt, p.name, p.labels = true, time.Now(), t.GetName(), t.GetLabels()
		p.endpoints, p.instances = map[uint64]*wire.Endpoint{}, map[uint64]*instance{}
		p.keepsNoPermits = !t.GetKeepsPermits()
		delete(n.lost, p.addr)
		n.routes.remember(t.GetAbsent())
	case t.GetComplete():
		stale := maps.Clone(p.endpoints)
		for _, e := range t.GetListening() {
			delete(stale, e.GetId())
		}
		gone = slices.Collect(maps.Keys(stale))
		for id := range p.finders { // the news of an end may have gone with the old session
			if stale[id] != nil || p.endpoints[id] == nil {
				n.tellFinders(p, id, nil)
			}
		}
	case !p.known:
		return errors.New("it changed a table that it had not sent")
	}
	if len(p.endpoints)+len(t.GetListening()) > 2*maxEndpoints {
		return errors.New("its table is too large")
	}
	p.version, p.leaving = t.GetVersion(), t.GetLeaving()
	for _, id := range t.GetUnsubscribed() {
		n.dropEndpoint(p, id, true)
	}
	for _, id := range gone {
		n.dropEndpoint(p, id, false)
	}
	for _, end := range t.GetEnded() {
		var cause error
		if end.GetError() != nil {
			cause = end.GetError().Remote(p.name)
		}
		n.tellFinders(p, end.GetEndpoint(), cause)
	}
	for _, e := range t.GetListening() {
		if p.endpoints[e.GetId()] = e; n.byName[p.name] == p {
			n.install(p, e)
		}
	}
	n.applyClaims(p, t)
	n.settleName(p.name)
	if n.byName[p.name] == p || p.leaving { // one that waits for its name is not in step yet
		p.out.Tell(&wire.Control{Seen: p.version})
	}
	n.routesChanged()
	return nil
}

// settleName gives a name that is free, or whose holder is leaving, to the
// oldest start that wants it.
func (n *Node) settleName(name string) {
	holder := n.byName[name]
	if holder == n.self || holder != nil && !holder.leaving {
		return
	}
	var heir *peer
	for _, p := range n.peers {
		if p.known && p.name == name && !p.leaving && (heir == nil || p.id < heir.id) {
			heir = p
		}
	}
	if heir == nil {
		return
	}
	if holder != nil {
		n.emit(Left, holder)
	}
	n.byName[name] = heir
	for _, e := range heir.endpoints {
		n.install(heir, e)
	}
	heir.out.Tell(&wire.Control{Seen: heir.version})
	n.emit(Joined, heir)
}

func (n *Node) install(p *peer, e *wire.Endpoint) {
	inst := p.instances[e.GetId()]
	if inst == nil {
		inst = newInstance(p, e)
		p.instances[e.GetId()] = inst
	}
	if inst.keyed {
		inst.claim = n.claims[inst.name][p.id]
	}
	n.routes.setTypes(inst, e.GetTypes(), true)
}

func (n *Node) dropEndpoint(p *peer, id uint64, forGood bool) {
	delete(p.endpoints, id)
	if inst := p.instances[id]; inst != nil {
		delete(p.instances, id)
		inst.gone = true
		n.routes.setTypes(inst, nil, forGood)
	}
}

// tellFinders ends the Refs to one of a peer's actors.
func (n *Node) tellFinders(p *peer, id uint64, cause error) {
	for _, gone := range p.finders[id] {
		n.enqueue(&n.chores, func() { gone(cause) })
	}
	delete(p.finders, id)
}

// dropTable is for a peer that has left or been lost.
func (n *Node) dropTable(p *peer) {
	for id := range p.finders {
		if p.leaving {
			n.tellFinders(p, id, nil)
		} else {
			n.tellFinders(p, id, errLost(p))
		}
	}
	for id := range p.endpoints {
		n.dropEndpoint(p, id, false)
	}
	if p.known && n.byName[p.name] == p {
		delete(n.byName, p.name)
		if p.leaving {
			n.emit(Left, p)
		} else {
			n.emit(Lost, p)
		}
		n.settleName(p.name)
		n.routesChanged()
	}
}

func errLost(p *peer) error { return fmt.Errorf("%w: %q at %s", actors.ErrNodeLost, p.name, p.addr) }
