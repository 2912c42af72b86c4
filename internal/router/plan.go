package router

import (
	"fmt"
	"slices"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
)

// needsPlan reports whether the message may go anywhere but to all of its type's actors in this process.
func (s *sending) needsPlan() bool {
	return s.via != nil || s.address.isGiven || s.address.isResent || s.hasCopies()
}

func (s *sending) hasCopies() bool {
	return s.address.isCopied && s.route.Settings() != nil && s.route.Settings().AlsoTo != nil
}

// checkAddress returns why the message cannot go where its options say.
func (s *sending) checkAddress() error {
	to, settings := &s.address, s.route.Settings()
	hasTopics := func() bool {
		return settings != nil && (s.via == settings.Via && HasTopics(settings.Via) || to.isCopied && slices.ContainsFunc(settings.AlsoTo, HasTopics))
	}
	switch {
	case s.via == nil && to.node != "" && to.node != s.sys.Name():
		return s.sys.errUnknownNode(to.node)
	case to.topic != "" && !hasTopics():
		return sentinel.Unsupportedf("OnTopic(%q): only a Publish of a type that no store keeps reaches listeners, "+
			"and any other message has a topic only if its type goes to a broker", to.topic)
	}
	return nil
}

// planOne is plan for a message that goes to one place. l has the actor of this process that takes its type, if one does.
func (s *sending) planOne(l *leg, msg any) error {
	if s.address.only != "" {
		return sentinel.Invalidf("OnlyFor: only a Publish can take it")
	}
	var local []*Actor
	if l.to != nil {
		local = l.to.self[:]
	}
	local, legs, err := s.plan(transport.Handler, local, msg, make([]leg, 0, 1))
	switch {
	case err != nil || len(local) > 0:
	case len(legs) > 0:
		*l = legs[0]
	default:
		err = s.route.errHandlers(nil)
	}
	return err
}

// plan asks the transports where a message goes, and encodes it for those that it leaves by. It returns
// the actors of this process that get it whatever a transport says, and appends a leg for each other place.
func (s *sending) plan(kind transport.Kind, local []*Actor, msg any, legs []leg) ([]*Actor, []leg, error) {
	s.isPlanned = true
	if err := s.findKey(local, msg); err != nil {
		return nil, nil, err
	}
	if err := s.findFlowKey(local, msg); err != nil {
		return nil, nil, err
	}
	if s.address.node != "" || s.address.topic != "" {
		if err := s.checkAddress(); err != nil {
			return nil, nil, err
		}
	}
	local, legs, isKept, err := s.findPlaces(kind, local, legs)
	if err == nil {
		err = s.encode(msg, legs, !isKept)
	}
	if err != nil {
		giveUp(legs)
	}
	return local, legs, err
}

func giveUp(legs []leg) {
	for i := range legs {
		legs[i].giveUp()
	}
}

// findKey gives the message its key, as it would have on another node: an entity's, or else the sender's, or else the type's.
func (s *sending) findKey(local []*Actor, msg any) (err error) {
	s.key = s.Meta.Key()
	if len(local) == 1 && local[0].kind == Entities {
		key, err := local[0].entityKey(s.route.Wire(), msg)
		s.key = key
		return err
	}
	if settings := s.route.Settings(); s.key == "" && settings != nil && settings.Key != nil {
		err = guard.Call(func() error { s.key = settings.Key(msg); return nil })
	}
	if err != nil {
		return fmt.Errorf("mailroom: the key function of %v failed: %w", s.route.Go, err)
	}
	return nil
}

// findFlowKey gives the message the flow key of its type or else, for a cluster's window, that of an actor which takes it here.
func (s *sending) findFlowKey(local []*Actor, msg any) (err error) {
	s.flowKey = ""
	if settings := s.route.Settings(); settings != nil && settings.FlowKey != nil {
		err = guard.Call(func() error { s.flowKey = settings.FlowKey(msg); return nil })
	} else if s.via != nil {
		for _, a := range local {
			if s.flowKey == "" && a.spec.Mailbox.HasFlowKeys() {
				err = guard.Call(func() error { s.flowKey = a.Mailbox().FlowKey(msg); return nil })
			}
		}
	}
	if err != nil {
		return fmt.Errorf("mailroom: the flow key function of %v failed: %w", s.route.Go, err)
	}
	return nil
}

// addressFor returns where the message is going. local, which may be nil, takes its type in this process.
func (s *sending) addressFor(kind transport.Kind, local *Actor) (to transport.Address) {
	given := &s.address
	to = transport.Address{Kind: kind, Type: s.route.Wire().Name, Key: s.key, FlowKey: s.flowKey, Node: given.node, Name: given.only, Topic: given.topic, Delayed: s.Due != 0}
	if given.endpoint != 0 {
		to.Kind = given.endpoint
	}
	if local != nil && local.kind == Entities {
		to.Entities, to.Elsewhere = local.Name(), given.isStray
	}
	return to
}

// findPlaces also reports whether a queue keeps the body that it is given.
func (s *sending) findPlaces(kind transport.Kind, all []*Actor, legs []leg) (local []*Actor, _ []leg, isKept bool, _ error) {
	w, given := s.route.Wire(), &s.address
	var last *Actor
	for _, last = range all {
		isLeftToTransport := last.isRouted(w) && (s.via != nil || given.isResent)
		if !isLeftToTransport && (given.only == "" || given.only == last.Name()) && (given.node == "" || given.node == s.sys.Name()) {
			local = append(local, last)
		}
	}
	to := s.addressFor(kind, last)
	if s.via != nil && (local == nil || kind != transport.Handler) {
		destinations, err := s.via.Route(to)
		for i := range destinations {
			d := &destinations[i]
			switch here, _ := d.Here.(*Actor); {
			case here == nil:
				legs, isKept = append(legs, leg{queue: d.Queue}), isKept || !d.CopiesBody
			case !slices.Contains(local, here):
				legs = append(legs, leg{to: here, stay: newStay(d.Stay)})
			case d.Stay != nil: // it was exposed just now, and gets the message already
				d.Stay.End()
			}
		}
		if err == nil && len(destinations) > 0 {
			err = w.ClaimName() // or they were found by a name that means another type
		}
		if err != nil {
			return nil, legs, false, err
		}
	}
	if !s.hasCopies() || given.node != "" || given.only != "" {
		return local, legs, isKept, nil
	}
	for i, wire := range w.Copies {
		destinations, err := w.Settings.AlsoTo[i].Route(to)
		if err != nil {
			return nil, legs, false, err
		}
		for _, d := range destinations {
			legs = append(legs, leg{queue: d.Queue, copy: &copied{wire: wire}})
		}
	}
	return local, legs, isKept, nil
}
