package router

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/mailroom/mailroom/internal/registry"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/transport"
)

// routes finds the actors for a type of message. It has an entry for each type that was used.
type routes struct {
	byType sync.Map                   // reflect.Type to *Route
	cache  [256]atomic.Pointer[Route] // by the type's address, since to hash a type is a fifth of a send

	mu         sync.Mutex
	interfaces map[*Route]struct{} // those of interface types that have actors
	seq        uint64
}

// Route is a type of message, and who gets it.
type Route struct {
	*registry.Type
	sys         *System
	isInterface bool
	pools       mailbox.Pools
	cached      atomic.Pointer[Targets]     // nil when it is out of date
	hasWarned   atomic.Bool                 // that it was published with no subscriber
	listeners   atomic.Pointer[ListenerSet] // nil until it has had one

	// Guarded by the lock of all routes:
	subscribers map[*Actor]uint64 // in order of arrival
	handler     *Actor
}

// Targets is who gets a type in this process, those of its interfaces included. It never changes.
type Targets struct {
	Subscribers []*Actor
	Handlers    []*Actor // more than one only if several interfaces match
}

// Route returns that of a type.
func (s *System) Route(typ reflect.Type) *Route {
	cached := &s.routes.cache[reflect.ValueOf(typ).Pointer()/32%uintptr(len(s.routes.cache))]
	if rt := cached.Load(); rt != nil && rt.Go == typ {
		return rt
	}
	found, ok := s.routes.byType.Load(typ)
	if !ok {
		found, _ = s.routes.byType.LoadOrStore(typ, &Route{Type: s.types.Type(typ), sys: s, isInterface: typ.Kind() == reflect.Interface})
	}
	rt, _ := found.(*Route)
	cached.CompareAndSwap(nil, rt) // two types that took turns here would slow each other's senders
	return rt
}

// Routes yields those of all the types that have been used.
func (s *System) Routes(yield func(*Route) bool) {
	s.routes.byType.Range(func(_, value any) bool { return yield(value.(*Route)) }) //nolint:forcetypeassert // see byType
}

// routeOf returns the route of the message's concrete type.
func routeOf[T any](s *System, msg T) (*Route, error) {
	typ := reflect.TypeFor[T]()
	if typ.Kind() == reflect.Interface {
		if typ = reflect.TypeOf(msg); typ == nil {
			return nil, sentinel.Invalidf("a nil %v has no type to be routed by", reflect.TypeFor[T]())
		}
	}
	return s.Route(typ), nil
}

// routeToSend is routeOf for a message that a user sends by its type.
func routeToSend[T any](s *System, msg T) (*Route, error) {
	rt, err := routeOf(s, msg)
	if err != nil {
		return nil, err
	}
	return rt, rt.CheckStars()
}

// Targets returns the type's actors in this process.
func (rt *Route) Targets() *Targets {
	if t := rt.cached.Load(); t != nil {
		return t
	}
	all := &rt.sys.routes
	all.mu.Lock()
	defer all.mu.Unlock()
	t, order := new(Targets), map[*Actor]uint64{}
	gather := func(from *Route) {
		for a, seq := range from.subscribers {
			if !a.spec.passesOver(rt.Go) {
				t.Subscribers, order[a] = append(t.Subscribers, a), seq
			}
		}
		if from.handler != nil && (from == rt || rt.handler == nil && !from.handler.spec.passesOver(rt.Go)) {
			t.Handlers = append(t.Handlers, from.handler)
		}
	}
	gather(rt)
	for iface := range all.interfaces {
		if iface != rt && rt.Go.Implements(iface.Go) {
			gather(iface)
		}
	}
	slices.SortFunc(t.Subscribers, func(a, b *Actor) int { return cmp.Compare(order[a], order[b]) })
	rt.cached.Store(t)
	return t
}

// Transport returns what carries the type, or nil if it stays in memory.
func (rt *Route) Transport() transport.Transport {
	if s := rt.Settings(); s != nil && s.Via != nil {
		return s.Via
	} else if s != nil && s.InMemory {
		return nil
	}
	return rt.sys.clusterTransport()
}

// twin returns the route of *T for that of T, and the reverse.
func (rt *Route) twin() *Route {
	if rt.Go.Kind() == reflect.Pointer {
		return rt.sys.Route(rt.Go.Elem())
	}
	return rt.sys.Route(reflect.PointerTo(rt.Go))
}

// errHandlers says why a type has not exactly one handler in this process.
func (rt *Route) errHandlers(handlers []*Actor) error {
	switch {
	case len(handlers) > 1:
		return sentinel.Invalidf("%v implements the interfaces of both %q and %q; give it a handler of its own", rt.Go, handlers[0].Name(), handlers[1].Name())
	case rt.sys.tree.IsClosing():
		return rt.sys.tree.ErrClosing()
	case len(rt.twin().Targets().Handlers) > 0:
		return fmt.Errorf("%w for %v, though there is one for %v; send that", sentinel.ErrNoHandler, rt.Go, rt.twin().Go)
	}
	return fmt.Errorf("%w for %v; register one with Handle, Respond or Entities", sentinel.ErrNoHandler, rt.Go)
}

// add makes an actor a subscriber or the handler. open, which puts it in the tree, is called only if there is a place for it.
func (rt *Route) add(a *Actor, open func() error) error {
	all := &rt.sys.routes
	all.mu.Lock()
	defer all.mu.Unlock()
	if other := rt.ownHandler(); a.kind != Subscription && other != nil {
		return fmt.Errorf("%w: %q cannot handle %v, since %q does, and a type has one handler", sentinel.ErrNameTaken, a.Name(), rt.Go, other.Name())
	} else if err := open(); err != nil {
		return err
	}
	if rt.subscribers == nil {
		rt.subscribers = map[*Actor]uint64{}
	}
	all.seq++
	if a.kind == Subscription {
		rt.subscribers[a] = all.seq
	} else {
		rt.handler = a
	}
	rt.changed()
	return nil
}

// ownHandler returns the one that has named the type. It needs the lock.
func (rt *Route) ownHandler() *Actor {
	for iface := range rt.sys.routes.interfaces {
		if h := iface.handler; h != nil && slices.Contains(h.spec.Only, rt.Go) {
			return h
		}
	}
	return rt.handler
}

func (rt *Route) remove(a *Actor) {
	rt.sys.routes.mu.Lock()
	defer rt.sys.routes.mu.Unlock()
	delete(rt.subscribers, a)
	if rt.handler == a {
		rt.handler = nil
	}
	rt.changed()
}

func (rt *Route) changed() {
	rt.cached.Store(nil)
	if !rt.isInterface {
		return
	}
	all := &rt.sys.routes
	if all.interfaces == nil {
		all.interfaces = map[*Route]struct{}{}
	}
	all.interfaces[rt] = struct{}{}
	if rt.handler == nil && len(rt.subscribers) == 0 {
		delete(all.interfaces, rt)
	}
	for other := range rt.sys.Routes {
		other.cached.Store(nil)
	}
}
