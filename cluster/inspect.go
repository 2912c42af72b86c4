package cluster

import (
	"maps"
	"slices"

	"github.com/mailroom/mailroom/internal/inspect"
	"github.com/mailroom/mailroom/transport"
)

// inspect returns the members, and who handles what.
func (n *Node) inspect() []inspect.Member {
	kinds := map[transport.Kind]string{transport.Subscription: "subscription", transport.Broadcast: "broadcast", transport.Handler: "handler"}
	byNode := map[string]map[string]*inspect.Endpoint{}
	n.mu.Lock()
	for typ, t := range n.routes.types {
		instances := slices.Clone(t.broadcast)
		for _, g := range slices.Concat(t.handlers, t.subscriptions) {
			instances = append(instances, g.instances...)
		}
		for _, i := range slices.DeleteFunc(instances, func(i *instance) bool { return !i.takes(typ) }) {
			if byNode[i.peer.id] == nil {
				byNode[i.peer.id] = map[string]*inspect.Endpoint{}
			}
			if byNode[i.peer.id][i.name] == nil {
				byNode[i.peer.id][i.name] = &inspect.Endpoint{Name: i.name, Kind: kinds[i.kind]}
			}
			e := byNode[i.peer.id][i.name]
			e.Types = append(e.Types, typ)
		}
	}
	n.mu.Unlock()
	var members []inspect.Member
	for _, m := range n.Members() {
		member := inspect.Member{Name: m.Name, ID: m.ID, Addr: m.Addr, Labels: m.Labels}
		for _, name := range slices.Sorted(maps.Keys(byNode[m.ID])) {
			slices.Sort(byNode[m.ID][name].Types)
			member.Endpoints = append(member.Endpoints, *byNode[m.ID][name])
		}
		members = append(members, member)
	}
	return members
}
