package cluster

import (
	"fmt"
	"slices"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/transport"
)

// This is how the system finds where a message goes.

func (c *carrier) Route(to transport.Address) (list []transport.Destination, err error) {
	n := (*Node)(c)
	n.mu.Lock()
	defer n.mu.Unlock()
	var node *peer
	if to.Node != "" {
		if node = n.byName[to.Node]; node == nil {
			return nil, errUnknownNode(to.Node)
		}
	}
	t := n.routes.types[to.Type]
	switch {
	case to.Kind == transport.Actor:
		inst, err := n.findActor(to.Node, to.Name)
		if err != nil {
			return nil, err
		}
		return n.directTo(inst), nil
	case to.Kind == transport.Handler:
		return n.routeToHandler(t, &to, node)
	case t == nil:
		return nil, nil
	}
	// The lists belong to their groups, and are full, so only a second destination allocates.
	add := func(more []transport.Destination) {
		if list == nil {
			list = more
		} else {
			list = append(list, more...)
		}
	}
	for _, g := range t.subscriptions {
		if to.Name == "" || to.Name == g.subscription {
			add(g.destination(&to, node))
		}
	}
	for _, inst := range t.broadcast {
		if (node == nil || inst.peer == node) && (to.Name == "" || to.Name == inst.name && node != nil) {
			add(n.directTo(inst))
		}
	}
	return list, nil
}

func (n *Node) routeToHandler(t *typeRoutes, to *transport.Address, node *peer) (list []transport.Destination, _ error) {
	g := t.handlerFor(to)
	if g != nil && g.isEntities && node != nil {
		if holder := g.holder(to.Key); holder != nil && holder.peer != node && to.Key != "" {
			return nil, invalidf("To(%q): node %q owns the entity %q of %s; send it without To", to.Node, holder.peer.name, to.Key, g)
		} else if g.instanceOn(node) != nil {
			list = g.destination(to, nil)
		}
	} else if g != nil {
		list = g.destination(to, node)
	}
	if list != nil {
		return list, nil
	} else if node != nil {
		return nil, fmt.Errorf("%w for %s on node %q", actors.ErrNoHandler, to.Type, to.Node)
	}
	return nil, fmt.Errorf("%w for %s on any node", actors.ErrNoHandler, to.Type)
}

// handlerFor returns nil if there is none. Where builds differ, it prefers this node's own, and then one that is running.
func (t *typeRoutes) handlerFor(to *transport.Address) *group {
	if t == nil || len(t.handlers) == 0 {
		return nil
	}
	best := t.handlers[0]
	for _, g := range t.handlers[1:] {
		if g.isEntities && g.name == to.Entities || (!best.isEntities || best.name != to.Entities) && !best.takes(to.Type) {
			best = g
		}
	}
	return best
}

func (g *group) takes(typ string) bool {
	return slices.ContainsFunc(g.instances, func(i *instance) bool { return i.takes(typ) })
}

func (g *group) instanceOn(node *peer) *instance {
	for _, inst := range g.instances {
		if inst.peer == node {
			return inst
		}
	}
	return nil
}

// destination returns none or one. A message goes straight to the local mailbox
// when it is for here, and none that must come before it is in the window.
func (g *group) destination(to *transport.Address, node *peer) []transport.Destination {
	n, local := g.node, g.instanceOn(g.node.self)
	switch {
	case node != nil:
		return n.directTo(g.instanceOn(node))
	case to.Elsewhere && !g.isEntities && len(g.instances) == 1 && local != nil:
		return nil
	case local == nil || to.Elsewhere || g.undelivered > 0:
		return g.self[:]
	case g.isEntities && to.Key == "", !g.isEntities && len(g.instances) == 1 && !local.open():
		return local.listener.here[:] // which refuses it, or drains and still takes it from its own handlers
	case to.Key == "" && g.debounces(to.FlowKey):
		if len(g.keyless.held) == 0 && !to.Delayed && g.highest(to.FlowKey, "") == local {
			return local.listener.here[:]
		}
	case to.Key == "":
		if len(g.keyless.held) == 0 && (len(g.instances) == 1 || !to.Delayed && g.leastLoaded() == local) {
			return local.listener.here[:]
		}
	case !to.Delayed:
		if s := g.stayAt(local, to); s != nil {
			return s.self[:]
		}
	}
	return g.self[:]
}

func errUnknownNode(name string) error {
	return fmt.Errorf("%w %q: no member has that name; see Node.Members", actors.ErrUnknownNode, name)
}

// directTo returns the way to one instance, which may be nil.
func (n *Node) directTo(inst *instance) []transport.Destination {
	switch {
	case inst == nil:
		return nil
	case inst.listener != nil:
		return inst.listener.here[:]
	}
	return inst.ownGroup(n).self[:]
}

func (i *instance) ownGroup(n *Node) *group {
	if i.direct == nil {
		i.direct = newGroup(n, groupName{}, i.name)
		i.direct.pinned = i
	}
	return i.direct
}

func (n *Node) findActor(node, name string) (*instance, error) {
	p := n.byName[node]
	if p == nil {
		return nil, errUnknownNode(node)
	}
	for _, inst := range p.instances {
		if inst.kind == transport.Actor && inst.name == name {
			return inst, nil
		}
	}
	return nil, fmt.Errorf("%w: node %q has no exposed actor named %q", actors.ErrNoHandler, node, name)
}

func (c *carrier) Find(node, name string, gone func(error)) (transport.Endpoint, transport.Queue, error) {
	n := (*Node)(c)
	n.mu.Lock()
	defer n.mu.Unlock()
	inst, err := n.findActor(node, name)
	if err != nil {
		return transport.Endpoint{}, nil, err
	} else if n.isClosed {
		return transport.Endpoint{}, nil, fmt.Errorf("%w: %w", actors.ErrStopped, errLeft)
	}
	if p := inst.peer; gone != nil {
		if p.finders == nil {
			p.finders = map[uint64][]func(error){}
		}
		p.finders[inst.id] = append(p.finders[inst.id], gone)
	}
	return transport.Endpoint{Name: name, Kind: inst.kind, Types: inst.types}, inst.ownGroup(n), nil
}
