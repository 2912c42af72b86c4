package cqrs

import (
	"cmp"
	"context"
	"reflect"
	"time"
)

// Declaration is a part of an engine's map: a [Context], a [Saga], [DefaultRouting] or an [Upcast].
type Declaration func(*model)

// Part is a part of a context or saga.
type Part func(*member)

// Context declares a bounded context. Names of contexts, sagas, routes, aggregates,
// projections and processes are 1 to 64 letters, digits, '-' and '_'.
func Context(name string, parts ...Part) Declaration {
	return func(m *model) { m.addMember(name, roleContext, parts) }
}

// Saga declares a saga, which listens for events and sends commands, and does nothing else.
// It takes [Listens], [Sends], [Route], [Redelivery], [React], [Begin], [Continue], [OnTimeout] and [OnFailure].
func Saga(name string, parts ...Part) Declaration {
	return func(m *model) { m.addMember(name, roleSaga, parts) }
}

// DefaultRouting declares, with [Sends] and [Route], the commands that [Engine.Send] can
// send. A context or saga can send them too, where it declares nothing else.
func DefaultRouting(parts ...Part) Declaration {
	return func(m *model) { m.defaults.add(parts) }
}

// Accepts declares the commands that a context listens for on a route. It can accept a
// command on several routes, each of which keeps its own order.
func Accepts(route string, commands ...*MessageType) Part {
	return func(c *member) { c.declare(&c.accepts, "Accepts", roleContext, c.name, route, commands) }
}

// Sends declares the commands that are sent to a context, and the route on which it accepts them.
func Sends(to, route string, commands ...*MessageType) Part {
	return func(c *member) { c.declare(&c.sends, "Sends", roleContext|roleSaga|roleDefault, to, route, commands) }
}

// Publishes declares the events that a context publishes on a route.
func Publishes(route string, events ...*MessageType) Part {
	return func(c *member) { c.declare(&c.publishes, "Publishes", roleContext, c.name, route, events) }
}

// Listens declares the events of another context that arrive on a route of this one.
func Listens(from, route string, events ...*MessageType) Part {
	return func(c *member) { c.declare(&c.listens, "Listens", roleContext|roleSaga, from, route, events) }
}

// Loopback lets a context send itself the commands that it accepts on a route, and
// hear the events that it publishes there. They arrive on back, or if that is "" on the same route.
func Loopback(route, back string) Part {
	return func(c *member) {
		c.allow("Loopback", roleContext)
		c.loopbacks = append(c.loopbacks, [2]string{route, cmp.Or(back, route)})
	}
}

// RouteConfig is how a route works. Each projection and saga on it has this to itself.
type RouteConfig struct {
	Concurrent int // messages that are handled at once. The default is 1
	Capacity   int // of its mailbox. The default is 10,000
	Priorities int // levels of commands, for actors.Priority. 1 goes first, and a command with none last
	// Endpoints, if set, is used in place of the engine's.
	Endpoints Resolver
}

// Route sets how a route works. For one on which commands go to another process,
// it repeats that route's Priorities and Endpoints.
func Route(name string, config RouteConfig) Part {
	return func(c *member) {
		_, twice := c.routes[name]
		c.require(!twice, "route %q is set twice", name)
		c.require(min(config.Concurrent, config.Capacity, config.Priorities) >= 0, "route %q has a negative setting", name)
		c.routes[name] = config
	}
}

// Redelivery sets how soon a failed command or event comes back, and after how many
// attempts in all it becomes a dead letter. The default is 60 s and 10. A handler can
// choose with supervisor.RetryAfter and Permanent.
func Redelivery(attempts int, wait time.Duration) Part {
	return func(c *member) {
		c.allow("Redelivery", roleContext|roleSaga)
		c.require(wait >= 0 && attempts > 0, "Redelivery(%d, %v): give at least 1 attempt, and a wait of 0 or more", attempts, wait)
		c.wait, c.attempts = wait, attempts
	}
}

// Handle declares the handler of a command. What it saves, publishes and sends
// through its Scope takes effect together, once it has returned nil. If an aggregate
// has changed by then, it is run again at once.
func Handle[C Message](h func(ctx context.Context, s *Scope, command C) error) Part {
	return func(c *member) {
		typ := reflect.TypeFor[C]()
		c.allow("Handle", roleContext)
		c.require(h != nil, "the handler of %v is nil", typ)
		c.require(c.handlers[typ] == nil, "%v has two handlers", typ)
		c.handlers[typ] = func(ctx context.Context, s *Scope, m Message) error { return h(ctx, s, m.(C)) } //nolint:forcetypeassert // found by its type
	}
}

// Process declares background work, which runs on every node from Start until ctx
// ends at Shutdown, or it returns nil. After a failure it runs again, backing off from
// 1 s to 1 min. What it does through its Scope takes effect at once.
func Process(name string, run func(ctx context.Context, s *Scope) error) Part {
	return func(c *member) {
		c.allow("Process", roleContext)
		c.claim("process", name)
		c.require(run != nil, "process %q is nil", name)
		c.processes = append(c.processes, process{name, run})
	}
}
