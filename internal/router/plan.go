package router

import (
	"context"
	"fmt"
	"slices"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/registry"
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
		return sentinel.Unsupportedf("OnTopic(%q): the message does not go to a broker; Register its type with Via one", to.topic)
	}
	return nil
}

// planOne is plan for a message that goes to one place. l has the actor of this process that takes its type, if one does.
func (s *sending) planOne(ctx context.Context, l *leg, msg any) error {
	if s.address.only != "" {
		return sentinel.Invalidf("OnlyFor: only a Publish can take it")
	}
	var local []*Actor
	if l.to != nil {
		local = l.to.self[:]
	}
	local, legs, err := s.plan(ctx, transport.Handler, local, msg, make([]leg, 0, 1))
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
func (s *sending) plan(ctx context.Context, kind transport.Kind, local []*Actor, msg any, legs []leg) ([]*Actor, []leg, error) {
	if err := s.findKey(local, msg); err != nil {
		return nil, nil, err
	} else if err := s.checkAddress(); err != nil {
		return nil, nil, err
	}
	local, legs, err := s.findPlaces(kind, local, legs)
	if err == nil {
		err = s.encode(ctx, msg, legs)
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
	key := ""
	if len(local) == 1 {
		key, err = local[0].Mailbox().EntityKey(msg)
	}
	if settings := s.route.Settings(); key == "" && s.key() == "" && err == nil && settings != nil && settings.Key != nil {
		err = guard.Call(func() error { key = settings.Key(msg); return nil })
	}
	if err != nil {
		return fmt.Errorf("mailroom: the key function of %v failed: %w", s.route.Go, err)
	}
	if key != "" && key != s.key() {
		s.Meta = s.Meta.Copy()
		s.Meta.Key = key
	}
	return nil
}

func (s *sending) key() string {
	if s.Meta == nil {
		return ""
	}
	return s.Meta.Key
}

func (s *sending) findPlaces(kind transport.Kind, all []*Actor, legs []leg) (local []*Actor, _ []leg, _ error) {
	w, given := s.route.Wire(), &s.address
	for _, a := range all {
		if (s.via == nil && !given.isResent || !a.isRouted(w)) && (given.only == "" || given.only == a.Name()) && (given.node == "" || given.node == s.sys.Name()) {
			local = append(local, a)
		}
	}
	to := transport.Address{Kind: kind, Type: w.Name, Key: s.key(), Node: given.node, Name: given.only, Topic: given.topic, Delayed: s.Due != 0}
	if given.endpoint != 0 {
		to.Kind = given.endpoint
	}
	if s.via != nil && (local == nil || kind != transport.Handler) {
		destinations, err := s.via.Route(to)
		for _, d := range destinations {
			switch here, _ := d.Here.(*Actor); {
			case here == nil:
				legs = append(legs, leg{remote: &remoteLeg{queue: d.Queue}})
			case !slices.Contains(local, here):
				legs = append(legs, leg{to: here, done: d.Done})
			case d.Done != nil: // it was exposed just now, and gets the message already
				d.Done()
			}
		}
		if err == nil && len(destinations) > 0 {
			err = w.ClaimName() // or they were found by a name that means another type
		}
		if err != nil {
			return nil, legs, err
		}
	}
	if !s.hasCopies() || given.node != "" || given.only != "" {
		return local, legs, nil
	}
	for i, copied := range w.Copies {
		destinations, err := w.Settings.AlsoTo[i].Route(to)
		if err != nil {
			return nil, legs, err
		}
		for _, d := range destinations {
			legs = append(legs, leg{remote: &remoteLeg{queue: d.Queue, copy: copied}})
		}
	}
	return local, legs, nil
}

// encode gives each leg that leaves the process its message.
func (s *sending) encode(ctx context.Context, msg any, legs []leg) (err error) {
	if !slices.ContainsFunc(legs, func(l leg) bool { return l.remote != nil }) {
		return nil
	}
	m, received := s.envelope(ctx, msg), registry.ReceivedOf(s.Meta)
	room := s.sys.types.MaxSize - len(m.GivenID) - len(m.Source) - len(m.Key) - len(m.Sender)
	for name, value := range m.Headers {
		room -= len(name) + len(value)
	}
	for i := 0; i < len(legs) && err == nil; i++ {
		switch r := legs[i].remote; {
		case r == nil:
		case r.copy != nil:
			r.message = m
			r.message.Want = transport.Nothing
			r.message.Payload, err = r.copy.Encode(msg, received, room)
		case m.Type == "":
			m.Payload, err = s.route.Wire().Encode(msg, received, room)
			fallthrough
		default:
			r.message = m
		}
	}
	return err
}

// envelope returns the message as a transport takes it, but for its payload.
func (s *sending) envelope(ctx context.Context, msg any) transport.Message {
	m := transport.Message{
		Origin: s.sys.id, Serial: s.sys.serial.Add(1), Priority: s.Priority, Want: s.want, Value: msg, Repeat: s.address.isRepeat, At: s.address.at,
	}
	if meta := s.Meta; meta != nil {
		m.GivenID, m.Source, m.Key, m.Sender, m.Headers = meta.FullID(), meta.Source, meta.Key, meta.Sender, s.sys.propagator.Inject(meta)
	}
	if s.Due != 0 {
		m.Due = s.sys.env.Clock.Calendar(s.Due)
	}
	if s.want == transport.Reply {
		if m.Deadline, _ = ctx.Deadline(); m.Deadline.IsZero() {
			m.TimeLimit = s.timeLimit()
		}
	}
	return m
}
