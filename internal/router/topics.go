package router

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/transport"
)

// This file finds the listeners of a topic, and keeps a cluster told of which topics have some.

// MaxTopics limits the topics on which one node listens. Each type's count apart.
const MaxTopics = 1_000_000

// Topic is one as other nodes know it. Type is a wire name.
type Topic struct{ Type, Name string }

// Interest is what a node's listeners want of a Topic. The numbers travel.
type Interest uint8

// The kinds of interest.
const (
	NoInterest Interest = iota
	Hears               // a publisher never waits for them
	Waits               // one of them makes publishers wait for room
)

// TopicCarrier is a cluster, as listeners and their publishers use it. It delivers with [System.Hear] and [System.Miss].
type TopicCarrier interface {
	// SetInterest does not block. It is called with a lock held that those two need.
	SetInterest(Topic, Interest)
	// AwaitInterest returns once the nodes that are in touch know this one's interest, or ctx has ended.
	AwaitInterest(context.Context, Topic)
	// RouteTopic returns a queue to each other node that listens, in a slice that the caller must not change. None keeps a body.
	RouteTopic(Topic) []transport.Queue
	// HasListeners reports whether another node listens.
	HasListeners(Topic) bool
}

// topicCarrier returns nil if the type stays in this process.
func (rt *Route) topicCarrier() TopicCarrier {
	c, _ := rt.Transport().(TopicCarrier)
	return c
}

// isCarried reports whether the type goes through a store or broker, whose topics are its own.
func (rt *Route) isCarried() bool {
	settings := rt.Settings()
	return settings != nil && (settings.Via != nil || len(settings.AlsoTo) > 0)
}

// listening is what a system knows of all its listeners.
type listening struct {
	byWireName        sync.Map // to *ListenerSet
	listeners, topics atomic.Int64
}

// ListenerSet is a system's listeners of one type.
type ListenerSet struct {
	route              *Route
	name               string
	defaults, lastSpec atomic.Pointer[Spec]

	mu       sync.Mutex
	topics   map[string]*topic
	stopping map[*listener]struct{} // which have left their topics
	ended    mailbox.Ledger
	carrier  TopicCarrier // that has been told of the topics, or nil
	wireName string       // under which it has
}

// topic is the listeners of one type on one topic. Its set's lock guards it.
type topic struct {
	set              *ListenerSet
	name             string
	listeners        []*listener
	snapshot         []*Actor // of those, for publishers; nil when it is out of date
	exposed, waiting int32    // those that are not Local, and those of them that make publishers wait
}

func (t *topic) interest() Interest {
	switch {
	case t.waiting > 0:
		return Waits
	case t.exposed > 0:
		return Hears
	}
	return NoInterest
}

func (rt *Route) listenerSet() *ListenerSet {
	if rt.listeners.Load() == nil {
		rt.listeners.CompareAndSwap(nil, &ListenerSet{
			route: rt, name: "listeners of " + rt.Go.String(), topics: map[string]*topic{}, stopping: map[*listener]struct{}{},
		})
	}
	return rt.listeners.Load()
}

// ListenerSets yields one for each type that has ever had a listener.
func (s *System) ListenerSets(yield func(*ListenerSet) bool) {
	for rt := range s.Routes {
		if set := rt.listeners.Load(); set != nil && !yield(set) {
			return
		}
	}
}

// Name returns the one that its listeners share.
func (set *ListenerSet) Name() string { return set.name }

// All returns the living listeners, and the sum of all the others.
func (set *ListenerSet) All() (living []*Actor, ended mailbox.Ledger) {
	set.mu.Lock()
	defer set.mu.Unlock()
	for _, t := range set.topics {
		for _, l := range t.listeners {
			living = append(living, l.actor)
		}
	}
	for l := range set.stopping {
		living = append(living, l.actor)
	}
	return living, set.ended
}

// on returns the listeners on a topic, in a slice that never changes. set may be nil.
func (set *ListenerSet) on(name string) []*Actor {
	if set == nil {
		return nil
	}
	set.mu.Lock()
	defer set.mu.Unlock()
	t := set.topics[name]
	if t == nil {
		return nil
	} else if t.snapshot == nil {
		t.snapshot = make([]*Actor, len(t.listeners))
		for i, l := range t.listeners {
			t.snapshot[i] = l.actor
		}
	}
	return t.snapshot
}

// add puts a listener on a topic. open, which puts it in the tree, is called only if there is a place for it.
func (set *ListenerSet) add(l *listener, name string, open func() error) error {
	set.mu.Lock()
	defer set.mu.Unlock()
	if err := set.checkRoute(!l.actor.spec.IsLocal); err != nil {
		return err
	}
	s, t, newTopics := set.route.sys, set.topics[name], int64(0)
	if t == nil {
		t, newTopics = &topic{set: set, name: name}, 1
	}
	var err error
	switch listeners, topics := s.listening.listeners.Add(1), s.listening.topics.Add(newTopics); {
	case listeners > int64(s.config.MaxActors):
		err = sentinel.Invalidf("Listen: the system already has %d listeners; see MaxActors", s.config.MaxActors)
	case topics > MaxTopics && newTopics > 0:
		err = sentinel.Invalidf("Listen: the system already listens on %d topics; spread the listeners over more nodes", MaxTopics)
	default:
		l.topic = t
		err = open()
	}
	if err != nil {
		s.listening.listeners.Add(-1)
		s.listening.topics.Add(-newTopics)
		return err
	}
	set.followRoute()
	l.index, set.topics[name] = len(t.listeners), t
	t.listeners = append(t.listeners, l)
	t.count(l, 1)
	return nil
}

// count follows a listener's coming or going.
func (t *topic) count(l *listener, change int32) {
	before, sp := t.interest(), l.actor.spec
	t.snapshot = nil
	if !sp.IsLocal {
		t.exposed += change
		if sp.Mailbox.Overflow == mailbox.Wait {
			t.waiting += change
		}
	}
	if set := t.set; set.carrier != nil && t.interest() != before {
		set.carrier.SetInterest(Topic{set.wireName, t.name}, t.interest())
	}
}

// withdraw takes a listener off its topic.
func (l *listener) withdraw() {
	t, set := l.topic, l.topic.set
	set.mu.Lock()
	defer set.mu.Unlock()
	end := len(t.listeners) - 1
	last := t.listeners[end]
	t.listeners[l.index], last.index = last, l.index
	t.listeners = slices.Delete(t.listeners, end, end+1)
	t.count(l, -1)
	if end == 0 {
		delete(set.topics, t.name)
		set.route.sys.listening.topics.Add(-1)
	}
	set.stopping[l] = struct{}{}
}

// checkRoute returns why the type cannot have a listener.
func (set *ListenerSet) checkRoute(isExposed bool) error {
	switch rt := set.route; {
	case rt.isCarried():
		return sentinel.Unsupportedf("%v cannot both have listeners and go through a store or broker, which keeps messages for "+
			"subscribers; Subscribe to it, and publish another type to the listeners", rt.Go)
	case !isExposed || rt.topicCarrier() == nil:
		return nil
	case rt.Wire().Lossy != nil:
		return fmt.Errorf("%s: %w", set.name, rt.Wire().Lossy)
	default:
		return rt.Wire().ClaimName()
	}
}

// followRoute moves the topics, if the type has a new cluster or wire name. It needs the lock.
func (set *ListenerSet) followRoute() {
	carrier, wireName := set.route.topicCarrier(), ""
	if carrier != nil {
		wireName = set.route.Wire().Name
	}
	if carrier == set.carrier && wireName == set.wireName {
		return
	}
	byWireName := &set.route.sys.listening.byWireName
	byWireName.CompareAndDelete(set.wireName, set)
	if carrier != nil {
		byWireName.Store(wireName, set)
	}
	for _, t := range set.topics {
		if set.carrier != nil {
			set.carrier.SetInterest(Topic{set.wireName, t.name}, NoInterest)
		}
		if carrier != nil {
			carrier.SetInterest(Topic{wireName, t.name}, t.interest())
		}
	}
	set.carrier, set.wireName = carrier, wireName
}

// exposeListeners brings the cluster up to date after a change of route, or says why some listeners cannot follow that.
func (s *System) exposeListeners() error {
	var problems []error
	for set := range s.ListenerSets {
		problems = append(problems, set.expose())
	}
	return errors.Join(problems...)
}

func (set *ListenerSet) expose() error {
	set.mu.Lock()
	defer set.mu.Unlock()
	if len(set.topics) == 0 {
		return nil
	}
	isExposed := false
	for _, t := range set.topics {
		if isExposed = t.exposed > 0; isExposed {
			break
		}
	}
	err := set.checkRoute(isExposed)
	if err == nil {
		set.followRoute()
	}
	return err
}
