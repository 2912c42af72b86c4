package router

import (
	"slices"

	"github.com/mailroom/mailroom/transport"
)

// This is how an outbox learns whom a message is for, and whom this process can reach.

// Recipient is an actor in memory or the cluster, or else a Carrier.
type Recipient struct {
	Name        string
	IsEveryNode bool // of a cluster
	IsAbsent    bool // the cluster expects it back

	Carrier transport.Carrier
	IsCopy  bool
}

// actorQueue is a cluster's queue.
type actorQueue interface {
	Actor() (name string, kind transport.Kind, isAbsent bool)
}

// Recipients returns those that a message would have if it were sent now. The carrier of its Via comes before the copies.
func (s *System) Recipients(msg any, to transport.Address) ([]Recipient, error) {
	rt, err := routeOf(s, msg)
	if err != nil {
		return nil, err
	}
	return rt.recipients(to)
}

func (rt *Route) recipients(to transport.Address) (list []Recipient, _ error) {
	send := sending{sys: rt.sys, route: rt, via: rt.Transport(), address: address{node: to.Node, only: to.Name, topic: to.Topic, isResent: true}}
	local, legs, _, err := send.findPlaces(to.Kind, send.localFor(to.Kind), nil)
	if giveUp(legs); err != nil {
		return nil, err
	}
	add := func(r Recipient) {
		if !slices.Contains(list, r) {
			list = append(list, r)
		}
	}
	for _, a := range local {
		legs = append(legs, leg{to: a})
	}
	for _, l := range legs {
		switch queue, isActors := l.queue.(actorQueue); {
		case l.to != nil:
			add(Recipient{Name: l.to.Name(), IsEveryNode: send.via != nil && l.to.endpointKind() == transport.Broadcast})
		case isActors:
			name, kind, isAbsent := queue.Actor()
			add(Recipient{Name: name, IsEveryNode: kind == transport.Broadcast, IsAbsent: isAbsent})
		case rt.carrier() != nil && (to.Name == "" || local == nil):
			add(Recipient{Carrier: rt.carrier()})
		}
	}
	if settings := rt.Settings(); settings != nil && to.Kind != transport.Handler && to.Node == "" && to.Name == "" {
		for _, carrier := range settings.AlsoTo {
			list = append(list, Recipient{Carrier: carrier, IsCopy: true})
		}
	}
	return list, nil
}

// Reach is the running actors, and the carriers, to which this process can forward a type.
type Reach struct {
	WireNames   []string // its own and its aliases
	Subscribers []string
	HasHandler  bool
	Via         transport.Carrier
	AlsoTo      []transport.Carrier
}

// Reaches yields the Reach of each type that this process can decode.
func (s *System) Reaches(yield func(Reach) bool) {
	for rt := range s.Routes {
		here, settings := rt.Targets(), rt.Settings()
		if rt.isInterface || settings == nil && len(here.Subscribers)+len(here.Handlers) == 0 {
			continue
		}
		reach := Reach{WireNames: []string{rt.Wire().Name}, Subscribers: rt.running(transport.Subscription)}
		reach.HasHandler = len(here.Handlers) > 0 || rt.running(transport.Handler) != nil
		for _, a := range here.Subscribers {
			reach.Subscribers = append(reach.Subscribers, a.Name())
		}
		if settings != nil {
			reach.WireNames, reach.Via, reach.AlsoTo = append(reach.WireNames, settings.Aliases...), settings.Via, settings.AlsoTo
		}
		if !yield(reach) {
			return
		}
	}
}

// running returns the names of the type's actors that the cluster has now.
func (rt *Route) running(kind transport.Kind) (names []string) {
	if rt.carrier() != nil || rt.Transport() == nil {
		return nil
	}
	list, _ := rt.recipients(transport.Address{Kind: kind}) // the error is that there is none
	for _, r := range list {
		if r.Carrier == nil && !r.IsAbsent {
			names = append(names, r.Name)
		}
	}
	return names
}

// everyInstance is a cluster in which a name with no node also stands for a subscription that is on EveryNode.
type everyInstance struct{ transport.Transport }

func (t everyInstance) Route(to transport.Address) ([]transport.Destination, error) {
	list, err := t.Transport.Route(to)
	if err != nil || len(list) > 0 {
		return list, err
	}
	wanted := to.Name
	to.Name, to.Key = "", "" // with no key, none has a Stay
	all, err := t.Transport.Route(to)
	return slices.DeleteFunc(slices.Clone(all), func(d transport.Destination) bool {
		if here, ok := d.Here.(*Actor); ok {
			return here.Name() != wanted
		} else if queue, ok := d.Queue.(actorQueue); ok {
			name, _, _ := queue.Actor()
			return name != wanted
		}
		return true
	}), err
}
