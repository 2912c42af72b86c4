package cluster

import "github.com/mailroom/mailroom/transport"

// Actor tells an outbox whose window this is, and whether no node runs that actor now.
func (g *group) Actor() (name string, kind transport.Kind, isAbsent bool) {
	g.node.mu.Lock()
	defer g.node.mu.Unlock()
	switch {
	case g.pinned != nil:
		return g.name, g.pinned.kind, g.pinned.gone
	case g.subscription != "":
		return g.subscription, transport.Subscription, len(g.instances) == 0
	}
	return g.name, transport.Handler, len(g.instances) == 0
}
