package router

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"unicode/utf8"

	"github.com/mailroom/mailroom/internal/process"
	"github.com/mailroom/mailroom/internal/registry"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
)

// CheckTopic returns why a setting cannot have this topic.
func CheckTopic(setting, name string) error {
	return sentinel.Require(name != "" && len(name) <= 500 && utf8.ValidString(name), "%s: a topic is 1 to 500 bytes of text", setting)
}

// HasTopics reports whether a carrier, which may be nil, is a broker.
func HasTopics(c transport.Carrier) bool { return c != nil && c.Features().Topics }

// Register gives a type its settings, has its stores and brokers make what it needs, and tells them who takes it.
func (s *System) Register(settings *registry.Settings) error {
	if err := s.types.Claim(settings); err != nil {
		return err
	}
	rt := s.Route(settings.Go)
	before := rt.Transport()
	err := s.carry(settings)
	if err == nil {
		s.types.Commit(settings)
		err = s.exposeListeners()
		if err == nil && (before != nil || rt.Transport() != nil) {
			err = s.exposeAll(context.Background(), settings.Go)
		}
	}
	if err != nil {
		s.types.Undo(settings)
		_ = s.exposeListeners() // back to the route that they had
	}
	return err
}

func (s *System) carry(t *registry.Settings) error {
	for _, c := range append([]transport.Carrier{t.Via}, t.AlsoTo...) {
		if c == nil {
			continue
		}
		w := t.WireOn(c)
		if w.Lossy != nil {
			return w.Lossy
		}
		err := s.startUsing(c)
		if err == nil {
			err = c.Carry(context.Background(), transport.Type{
				Name: t.Name, Aliases: t.Aliases, Topic: t.Topic, Go: t.Go, Keyed: t.Key != nil, ContentType: w.ContentType, Resembles: w.Resembles,
				IsCopy: c != t.Via,
			})
		}
		if err != nil {
			return fmt.Errorf("mailroom: registering %v: %w", t.Go, err)
		}
	}
	return nil
}

// Attach says that a store is this system's. A transport.Service needs no such call.
func (s *System) Attach(c transport.Carrier) { s.attached.Store(c, nil) }

// startUsing starts a broker the first time that it is used.
func (s *System) startUsing(c transport.Carrier) error {
	s.starting.Lock()
	defer s.starting.Unlock()
	service, isService := c.(transport.Service)
	if _, isAttached := s.attached.Load(c); isAttached {
		return nil
	} else if !isService {
		return sentinel.Invalidf("the store is not this system's; give it to NewSystem first")
	}
	name := service.Name()
	for n := 2; s.tree.Extensions.Has(name); n++ {
		name = fmt.Sprintf("%s-%d", service.Name(), n)
	}
	err := s.tree.Extensions.Add(process.Extension{
		Name: name, Drain: service.Drain, Flush: service.Stop, Close: service.Stop, Health: func(context.Context) error { return service.Health() },
	}, func() error {
		return service.Start(transport.Host{ID: s.id, Node: s.Name(), Named: s.config.Name != "", Logger: s.env.Logger})
	})
	if err == nil {
		s.Attach(c)
	}
	return err
}

// membership is the cluster that a system has joined.
type membership struct{ transport.Transport }

func (s *System) clusterTransport() transport.Transport {
	if m := s.cluster.Load(); m != nil {
		return m.Transport
	}
	return nil
}

// IsClustered reports whether the system has joined a cluster.
func (s *System) IsClustered() bool { return s.cluster.Load() != nil }

// Connect sends the system's messages through a cluster, and listens on it for every actor, present and
// future, that is not Local. If one of them cannot be reached from outside as it is, nothing changes and the error says why.
func (s *System) Connect(ctx context.Context, t transport.Transport) error {
	if err := s.setCluster(t); err != nil {
		return err
	}
	err := s.exposeListeners()
	if err == nil {
		err = s.exposeAll(ctx, nil)
	}
	if err != nil {
		s.Disconnect(t, nil)
	}
	return err
}

// Disconnect undoes Connect. The transport must have stopped delivering.
// If there is a cause, the actors whose keys or permits it gave out are stopped for that, since other nodes have those.
// So are the listeners that are not Local.
func (s *System) Disconnect(t transport.Transport, cause error) {
	for _, a := range s.Actors() {
		if cause != nil && (a.isShared() && a.endpoints().listeners[t] != nil || a.sharesThrough(t)) {
			a.process.Halt(cause)
		} else if a.kind == Singleton && a.listeners()[t] != nil {
			a.process.Halt(cmp.Or(cause, errNoCluster))
		}
	}
	if m := s.cluster.Load(); m != nil && m.Transport == t {
		s.cluster.CompareAndSwap(m, nil)
	}
	if cause != nil {
		s.endExposedListeners(cause)
	}
	_ = s.exposeListeners() // any can stay in this process
	for _, a := range s.Actors() {
		if a.forgetTransport(t); cause == nil && a.sharesThrough(t) {
			a.stopSharing()
		}
	}
}

// Actors returns those that are living, in no order.
func (s *System) Actors() []*Actor {
	living, _ := s.tree.Directory.All()
	actors := make([]*Actor, len(living))
	for i, p := range living {
		actors[i] = Of(p)
	}
	return actors
}

// exposeAll brings up to date the endpoints that could take a type, or all if it is nil.
func (s *System) exposeAll(ctx context.Context, typ reflect.Type) error {
	actors := slices.DeleteFunc(s.Actors(), func(a *Actor) bool {
		return a.kind == Singleton || typ != nil && a.Type() != typ && (a.Type().Kind() != reflect.Interface || !typ.Implements(a.Type()))
	})
	var problems []error
	for _, a := range actors {
		_, err := a.wireTypes()
		problems = append(problems, err)
	}
	if err := errors.Join(problems...); err != nil {
		return err
	}
	for _, a := range actors {
		if err := a.expose(ctx); err != nil {
			return err
		}
	}
	return nil
}
