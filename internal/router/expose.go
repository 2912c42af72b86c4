package router

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"sync/atomic"
	"unicode/utf8"

	"github.com/mailroom/mailroom/internal/deadletter"
	"github.com/mailroom/mailroom/internal/registry"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
)

// exposure is an actor's endpoints, one on each transport that carries one of its types.
type exposure struct {
	turn    chan struct{} // one change at a time; a wait for a mutex would stop a synctest clock
	current atomic.Pointer[endpoints]
	load    atomic.Int64
}

func newExposure() *exposure { return &exposure{turn: make(chan struct{}, 1)} }

func (x *exposure) takeTurn() (done func()) {
	x.turn <- struct{}{}
	return func() { <-x.turn }
}

// endpoints never changes. Types are known by their wire names.
type endpoints struct {
	listeners map[transport.Transport]transport.Listener
	decodable map[string]*registry.Wire      // old names too, since messages may be on their way
	routed    map[string]transport.Transport // that decides whether the actor gets the type
}

func (x *exposure) change(edit func(*endpoints)) {
	e := &endpoints{map[transport.Transport]transport.Listener{}, map[string]*registry.Wire{}, map[string]transport.Transport{}}
	if old := x.current.Load(); old != nil {
		e = &endpoints{maps.Clone(old.listeners), maps.Clone(old.decodable), maps.Clone(old.routed)}
	}
	edit(e)
	x.current.Store(e)
}

func (e *endpoints) unroute(t transport.Transport) {
	maps.DeleteFunc(e.routed, func(_ string, via transport.Transport) bool { return via == t })
}

func (a *Actor) endpoints() endpoints {
	if x := a.exposure.Load(); x != nil {
		if e := x.current.Load(); e != nil {
			return *e
		}
	}
	return endpoints{}
}

// isRouted reports whether it is up to a transport whether the actor gets this type.
func (a *Actor) isRouted(w *registry.Wire) bool { return a.endpoints().routed[w.Name] != nil }

// endpointKind returns 0 if the actor is out of reach of other processes.
func (a *Actor) endpointKind() transport.Kind {
	switch {
	case a.kind == Spawned && !a.spec.IsExposed || a.spec.IsLocal || a.Type() == reflect.TypeFor[deadletter.DeadLetter]():
		return 0
	case a.kind == Spawned:
		return transport.Actor
	case a.spec.IsOnEveryNode:
		return transport.Broadcast
	case a.kind == Subscription:
		return transport.Subscription
	}
	return transport.Handler
}

// accepts reports whether the actor takes an interface that a type implements.
func (a *Actor) accepts(typ reflect.Type) bool {
	return a.route.isInterface && typ.Implements(a.Type()) && !a.spec.passesOver(typ)
}

// wireTypes returns the types in which the actor can be reached through each transport, or why it must not be.
func (a *Actor) wireTypes() (map[transport.Transport][]*registry.Wire, error) {
	kind, s, box := a.endpointKind(), a.System(), &a.spec.Mailbox
	if kind == 0 {
		return nil, nil
	}
	taken, types := []*registry.Type{a.route.Type}, map[transport.Transport][]*registry.Wire{}
	if a.route.isInterface {
		taken = slices.DeleteFunc(s.types.Implementing(a.Type()), func(t *registry.Type) bool { return !a.accepts(t.Go) })
		if cluster := s.clusterTransport(); cluster != nil {
			types[cluster] = nil // so that an exposed actor can be found
		}
	} else if settings := a.route.Settings(); len(a.spec.Topics) > 0 && (settings == nil || !HasTopics(settings.Via)) {
		return nil, sentinel.Unsupportedf("actor %q: FromTopics: Register %v with Via a broker first", a.Name(), a.Type())
	}
	var problems []error
	for _, t := range taken {
		via := s.Route(t.Go).Transport()
		if kind == transport.Actor {
			via = s.clusterTransport()
		}
		if via == nil {
			continue
		}
		w := t.Wire()
		types[via] = append(types[via], w)
		// A cluster tells a sender an entity's key, but a store or broker cannot.
		needsKey := !a.kind.isStateful() && (box.OrderKey != nil || box.DedupKey != nil) || a.kind == Entities && w.Settings != nil && w.Settings.Via != nil
		problems = append(problems, cmp.Or(w.Lossy, w.ClaimName()), sentinel.Require(!needsKey || w.Settings != nil && w.Settings.Key != nil,
			"it orders or dedups by key, which other nodes must follow; Register %v with a Key first, or make it Local()", t.Go), a.checkFlow(via, w))
	}
	if len(types) == 0 {
		return nil, nil
	}
	problems = append(problems, a.checkOneRoute(taken))
	if reply := a.spec.Reply; reply != nil && reply.Kind() != reflect.Interface {
		problems = append(problems, s.types.Type(reply).Wire().Lossy)
	}
	if err := errors.Join(append(problems, sentinel.Require(utf8.ValidString(a.Name()), "its name is not UTF-8"))...); err != nil {
		return nil, sentinel.Invalidf("actor %q: %w", a.Name(), err)
	}
	return types, nil
}

// checkOneRoute refuses Entities whose commands have different routes, each of which would choose its own owner for a key.
func (a *Actor) checkOneRoute(commands []*registry.Type) error {
	s := a.System()
	for _, t := range commands {
		if a.kind == Entities && s.Route(t.Go).Transport() != s.Route(commands[0].Go).Transport() {
			return fmt.Errorf("its commands %v and %v have different routes, so a key would have two entities; Register them all with the same Via", commands[0].Go, t.Go)
		}
	}
	return nil
}

// checkExposure is called before an actor is made, so that a refusal leaves nothing
// behind. It also leaves the actor's types to their transports from the start, or a
// sender here would reach it as well as its namesake elsewhere.
func (a *Actor) checkExposure() error {
	types, err := a.wireTypes()
	if types != nil {
		x := newExposure()
		x.change(func(e *endpoints) {
			for via, list := range types {
				for _, w := range list {
					e.routed[w.Name] = via
				}
			}
		})
		a.exposure.Store(x)
	}
	a.awaitSharing(types != nil)
	return err
}

// expose listens for the actor on its transports, or updates its types there.
func (a *Actor) expose(ctx context.Context) error {
	if types, err := a.wireTypes(); err != nil {
		return err
	} else if types == nil && a.exposure.Load() == nil {
		a.shareLimits(ctx, nil)
		return nil
	}
	a.exposure.CompareAndSwap(nil, newExposure())
	x := a.exposure.Load()
	defer x.takeTurn()()
	types, err := a.wireTypes() // again, since another turn may have had newer ones
	if err != nil || a.process.IsStopping() {
		return err
	}
	a.shareLimits(ctx, types)       // first, so that no message from elsewhere starts under local ones
	defer a.shareLimits(ctx, types) // and again, since a store's come with its listener
	transports := slices.Collect(maps.Keys(types))
	for via := range a.endpoints().listeners {
		if !slices.Contains(transports, via) { // it must hear that it has none left
			transports = append(transports, via)
		}
	}
	for _, via := range transports {
		if err := a.listenOn(ctx, x, via, types[via]); err != nil {
			return fmt.Errorf("mailroom: listening for %q: %w", a.Name(), err)
		}
	}
	return nil
}

func (a *Actor) listenOn(ctx context.Context, x *exposure, via transport.Transport, types []*registry.Wire) (err error) {
	var names []string
	x.change(func(e *endpoints) {
		for _, w := range types {
			names, e.decodable[w.Name] = append(names, w.Name), w
			for _, alias := range cmp.Or(w.Settings, new(registry.Settings)).Aliases {
				e.decodable[alias] = w
			}
		}
	})
	slices.Sort(names)
	wasShared := a.isShared()
	listener, box := a.endpoints().listeners[via], &a.spec.Mailbox
	if listener != nil {
		err = listener.SetTypes(ctx, names)
	} else {
		listener, err = via.Listen(ctx, transport.Endpoint{
			Name: a.Name(), Kind: a.endpointKind(), Types: names, Keyed: a.kind == Entities, Topics: a.spec.Topics, Prefetch: a.spec.Prefetch,
			General: a.route.isInterface, Narrowed: a.spec.Only != nil, Accepts: a.accepts,
			AtOnce: box.AtOnce(), Delayed: box.Delay > 0,
			Flow:         transport.Flow{HasKeys: box.HasFlowKeys(), Debounces: box.DebounceKey != nil, Capacity: box.Capacity},
			NoDuplicates: box.DedupKey != nil && box.Remember == 0,
		}, a)
	}
	if err == nil {
		x.change(func(e *endpoints) {
			e.listeners[via] = listener
			e.unroute(via)
			for _, name := range names {
				e.routed[name] = via
			}
		})
	}
	if !wasShared && a.isShared() {
		wait := a.entities.StopUnleased() // other processes may have had their keys
		if via == a.System().clusterTransport() {
			wait(ctx) // since the node has yet to meet those that will have them next
		}
	}
	return err
}

func (a *Actor) forgetTransport(t transport.Transport) {
	if x := a.exposure.Load(); x != nil {
		defer x.takeTurn()()
		x.change(func(e *endpoints) {
			delete(e.listeners, t)
			e.unroute(t)
		})
	}
}

// listeners returns the actor's endpoints, once any change to them is complete.
func (a *Actor) listeners() map[transport.Transport]transport.Listener {
	if x := a.exposure.Load(); x != nil {
		defer x.takeTurn()()
	}
	return a.endpoints().listeners
}

// Withdraw implements process.Receiver.
func (a *Actor) Withdraw() {
	if a.listener != nil {
		a.listener.withdraw()
	}
	for _, l := range a.listeners() {
		ctx, cancel := a.process.StopContext()
		l.Withdraw(ctx, a.process.IsStoppingForGood())
		cancel()
	}
}
