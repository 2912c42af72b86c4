package cqrs

import (
	"maps"
	"reflect"
	"slices"
	"strings"
)

// check finds every problem with the map.
func (m *model) check(config *Config) {
	for _, c := range m.members {
		c.addLoopbacks()
		c.checkAggregates()
	}
	for _, c := range m.everyone() {
		c.checkCommands()
		c.checkEvents()
		c.checkFailures()
		for _, route := range slices.Sorted(maps.Keys(c.routes)) {
			c.require(slices.ContainsFunc(c.lines(), func(l *line) bool { return l.route == route }), "route %q is set, but nothing is on it", route)
		}
	}
	for _, t := range m.types {
		command, event := m.uses(t.typ)
		m.require(!command || !event, "%v is both a command and an event", t.typ)
		if u := m.upcasts[t.typ]; u != nil {
			_, known := m.uses(m.latest(t.typ))
			m.require(known && !command && !event, "the Upcast of %v must lead from a type that is not declared to an event that is", t.typ)
		} else if config.Store != nil && (command || event) { // it goes through the outbox
			err := t.codec.Check(t.typ)
			m.require(err == nil, "%v cannot be stored whole: %w", t.typ, err)
		}
	}
	m.resolve(config)
}

func (c *member) lines() []*line { return slices.Concat(c.accepts, c.sends, c.publishes, c.listens) }

func (m *model) uses(typ reflect.Type) (asCommand, asEvent bool) {
	is := func(l *line) bool { return l.typ == typ }
	for _, c := range m.everyone() {
		asCommand = asCommand || slices.ContainsFunc(slices.Concat(c.accepts, c.sends), is)
		asEvent = asEvent || slices.ContainsFunc(slices.Concat(c.publishes, c.listens), is)
	}
	return asCommand, asEvent
}

func (c *member) addLoopbacks() {
	for _, loop := range c.loopbacks {
		_, commands := onRoute(c.accepts)
		_, events := onRoute(c.publishes)
		route, back := loop[0], loop[1]
		c.require(commands[route] != nil || events[route] != nil, "Loopback: nothing is accepted or published on route %q", route)
		c.require(back == route || events[route] != nil, "Loopback: commands come back on the route that accepts them, %q", route)
		for _, l := range commands[route] {
			Sends(c.name, route, l.MessageType)(c)
		}
		for _, l := range events[route] {
			Listens(c.name, back, l.MessageType)(c)
		}
	}
}

func sortedTypes[V any](byType map[reflect.Type]V) []reflect.Type {
	return slices.SortedFunc(maps.Keys(byType), func(a, b reflect.Type) int { return strings.Compare(a.String(), b.String()) })
}

func (c *member) checkCommands() {
	for _, l := range c.accepts {
		c.require(c.handlers[l.typ] != nil, "it accepts %v, which has no handler", l.typ)
	}
	for _, typ := range sortedTypes(c.handlers) {
		c.require(find(c.accepts, c.name, typ) != nil, "it has a handler of %v, which it does not accept", typ)
	}
	for _, l := range c.sends {
		if to := c.model.member(l.context); to != nil { // or it is in another process
			c.require(findOnRoute(to.accepts, l.route, l.typ) != nil, "it sends %v to %v, which does not accept that on route %q", l.typ, to, l.route)
		}
	}
}

func (c *member) checkEvents() {
	for _, l := range c.listens {
		if from := c.model.member(l.context); from != nil {
			c.require(find(from.publishes, from.name, l.typ) != nil, "it listens for %v from %v, which does not publish that", l.typ, from)
		}
		looped := l.context == c.name && len(c.loopbacks) > 0 // which brings a whole route
		c.require(looped || c.saga.reactions[l.typ] != nil || slices.ContainsFunc(c.projections, func(p *projection) bool { return p.handlerOf(l.typ) != nil }),
			"it listens for %v, and has nothing to handle that", l.typ)
	}
	hears := func(typ reflect.Type) bool {
		return slices.ContainsFunc(c.listens, func(l *line) bool { return l.typ == typ || typ.Kind() == reflect.Interface && l.typ.Implements(typ) })
	}
	for _, typ := range sortedTypes(c.saga.reactions) {
		c.require(hears(typ), "it handles %v, which it does not listen for", typ)
	}
	for _, p := range c.projections {
		for _, h := range p.handlers {
			c.require(hears(h.typ), "projection %q handles %v, which it does not listen for", p.name, h.typ)
		}
	}
	c.require(c.saga.state == nil || c.saga.begins, "it has state, and no Begin")
}

func (c *member) checkAggregates() {
	for _, typ := range sortedTypes(c.aggregates) {
		a := c.aggregates[typ]
		c.require(a.name != "", "it has Snapshots of %v, which is no Aggregate of its own", typ)
		a.mark = a.snapshotMark(typ)
		for _, t := range a.events {
			c.require(find(c.publishes, c.name, t.typ) != nil, "aggregate %q has the event %v, which it does not publish", a.name, t.typ)
			c.requireWhole(t.typ)
			for _, version := range c.model.versions(t) {
				c.model.stored[kindOf(c.name, version)] = storedKind{version, c.name}
			}
		}
	}
}
