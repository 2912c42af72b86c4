package cluster

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/mailroom/mailroom/cluster/internal/shards"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// instance is one endpoint of one node.
type instance struct {
	peer      *peer
	listener  *listener // if it is this node's
	id        uint64
	name      string
	kind      transport.Kind
	keyed     bool
	debounces bool
	hash      uint64 // of its node's name, so that a restart gets the same keys
	types     []string
	claim     *shards.Claim // if it has entities, and its node has said which
	direct    *group        // of the messages for it alone; made on first use

	gone, forGood bool
	unsettled     int
	others        int // what other senders have pending there, as of othersAt
	othersAt      time.Time
	returnedAt    time.Time // when it last gave a message back
	shunned       time.Time // until then, since it gave a message back
}

func newInstance(p *peer, e *wire.Endpoint) *instance {
	kind := transport.Kind(min(e.GetKind(), 255))
	return &instance{
		peer: p, id: e.GetId(), name: e.GetName(), kind: kind, hash: xxhash.Sum64String(p.name),
		keyed: e.GetKeyed() && kind == transport.Handler, debounces: e.GetDebounces(),
	}
}

// open reports whether the instance takes new messages from other nodes.
func (i *instance) open() bool { return !i.gone && (i.listener == nil || !i.listener.withdrawn) }

func (i *instance) takes(typ string) bool { return slices.Contains(i.types, typ) }

func (i *instance) shared() bool {
	return i.kind == transport.Subscription || i.kind == transport.Handler
}

// groupName says which instances share some messages. All the commands of one Entities have one group, since they have one order.
type groupName struct {
	typ          string
	subscription string // empty for a handler
	entities     string // in place of both
}

func (i *instance) groupFor(typ string) groupName {
	switch {
	case i.keyed:
		return groupName{entities: i.name}
	case i.kind == transport.Handler:
		return groupName{typ: typ}
	}
	return groupName{typ: typ, subscription: i.name}
}

// routes is where each type goes, in the whole cluster.
type routes struct {
	node     *Node
	types    map[string]*typeRoutes
	groups   map[groupName]*group
	entities map[string]*group    // those of the groups, by name
	absent   map[*group]struct{}  // with no instance
	waiting  map[*group]struct{}  // with messages that have nowhere to go yet
	dropped  map[groupName]*group // on no route, but their keys still hold up a successor's messages
}

func newRoutes(n *Node) routes {
	return routes{
		node: n, types: map[string]*typeRoutes{}, groups: map[groupName]*group{}, entities: map[string]*group{},
		absent: map[*group]struct{}{}, waiting: map[*group]struct{}{}, dropped: map[groupName]*group{},
	}
}

type typeRoutes struct {
	handlers      []*group // more than one only while builds differ
	subscriptions []*group
	broadcast     []*instance
}

func (r *routes) of(typ string) *typeRoutes {
	if r.types[typ] == nil {
		r.types[typ] = new(typeRoutes)
	}
	return r.types[typ]
}

// group returns the one with this name, which it makes if need be, and puts on a type's route.
func (r *routes) group(name groupName, typ string) *group {
	g := r.groups[name]
	if g == nil {
		g = r.dropped[name]
		if delete(r.dropped, name); g == nil {
			g = newGroup(r.node, name, cmp.Or(name.entities, name.subscription))
		}
		if r.groups[name] = g; g.isEntities {
			r.entities[name.entities] = g
		}
	}
	if t := r.of(typ); !slices.Contains(g.types, typ) {
		if g.types = append(g.types, typ); name.subscription == "" {
			t.handlers = append(t.handlers, g)
		} else {
			t.subscriptions = append(t.subscriptions, g)
		}
	}
	return g
}

func without[T comparable](list []T, one T) []T {
	return slices.DeleteFunc(list, func(other T) bool { return other == one })
}

// setTypes changes the routes on which an instance lies. Kinds that this build does not know are on none.
func (r *routes) setTypes(inst *instance, types []string, forGood bool) {
	old := inst.types
	inst.types = slices.Compact(slices.Sorted(slices.Values(types)))
	for _, typ := range old {
		switch {
		case inst.takes(typ):
		case inst.kind == transport.Broadcast:
			r.of(typ).broadcast = without(r.of(typ).broadcast, inst)
			r.prune(typ)
		case inst.shared() && (!inst.keyed || len(inst.types) == 0):
			r.leave(r.groups[inst.groupFor(typ)], inst, forGood)
		}
	}
	for _, typ := range inst.types {
		switch {
		case slices.Contains(old, typ):
		case inst.kind == transport.Broadcast:
			r.of(typ).broadcast = append(r.of(typ).broadcast, inst)
		case inst.shared():
			g := r.group(inst.groupFor(typ), typ)
			g.instances, g.name, g.expectedUntil = append(without(g.instances, inst), inst), inst.name, time.Time{}
			delete(r.absent, g)
		}
	}
}

// leave takes an instance out of its group, which may be nil.
func (r *routes) leave(g *group, inst *instance, forGood bool) {
	if g == nil || !slices.Contains(g.instances, inst) {
		return
	}
	g.instances = without(g.instances, inst)
	if len(g.instances) == 0 && forGood {
		r.drop(g)
	} else if len(g.instances) == 0 {
		g.expectedUntil, r.absent[g] = time.Now().Add(rememberFor), struct{}{}
	}
}

// drop forgets a group that has no instance.
func (r *routes) drop(g *group) {
	g.expectedUntil = time.Time{}
	delete(r.absent, g)
	delete(r.groups, g.groupName)
	delete(r.entities, g.entities)
	if g.keys.Len() > 0 {
		r.dropped[g.groupName] = g
	}
	for _, typ := range g.types {
		t := r.of(typ)
		t.handlers, t.subscriptions = without(t.handlers, g), without(t.subscriptions, g)
		r.prune(typ)
	}
	g.types = nil
}

func (r *routes) prune(typ string) {
	if t := r.types[typ]; len(t.handlers)+len(t.subscriptions)+len(t.broadcast) == 0 {
		delete(r.types, typ)
	}
}

// absences tells a new node what is expected back, so that a deploy which
// restarts the sender too does not look like "no subscriber".
func (r *routes) absences() (list []*wire.Absence) {
	add := func(name groupName, typ string, left time.Duration) {
		list = append(list, &wire.Absence{Type: typ, Subscription: name.subscription, Entities: name.entities, NanosLeft: int64(left)})
	}
	for g := range r.absent {
		for _, typ := range g.types {
			add(g.groupName, typ, time.Until(g.expectedUntil))
		}
	}
	for _, l := range r.node.table.listeners {
		if inst := l.instance; l.withdrawn && !inst.forGood && inst.shared() {
			for _, typ := range inst.types {
				add(inst.groupFor(typ), typ, rememberFor)
			}
		}
	}
	return list
}

func (r *routes) remember(list []*wire.Absence) {
	for _, a := range list {
		name, left := groupName{typ: a.GetType(), subscription: a.GetSubscription()}, min(time.Duration(a.GetNanosLeft()), rememberFor)
		if a.GetEntities() != "" {
			name = groupName{entities: a.GetEntities()}
		}
		if known := r.groups[name]; left > 0 && len(r.absent) < maxEndpoints && (known == nil || len(known.instances) == 0) {
			if g := r.group(name, a.GetType()); known == nil {
				g.expectedUntil, r.absent[g] = time.Now().Add(left), struct{}{}
			}
		}
	}
}

// expire is the periodic part of routing.
func (n *Node) expire(now time.Time) {
	for g := range n.routes.absent {
		if now.After(g.expectedUntil) {
			n.routes.drop(g)
		}
	}
	maps.DeleteFunc(n.routes.dropped, func(_ groupName, g *group) bool { return g.keys.Len() == 0 })
	n.spareKeys = nil
	n.routesChanged() // an instance is shunned only for a time
}

// routesChanged has the messages that wait for a place look again.
func (n *Node) routesChanged() {
	for g := range n.routes.waiting {
		for ks := range g.waiting {
			n.stirKey(ks)
		}
		n.stir(g)
	}
	n.signal()
}
