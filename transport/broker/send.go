package broker

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport"
)

// Route implements transport.Transport.
func (b *Broker) Route(to transport.Address) ([]transport.Destination, error) {
	t := b.catalogue.Load().byName[to.Type]
	if t == nil {
		return nil, b.invalidf("%s is not registered with it", to.Type)
	}
	if to.Kind == transport.Subscription && isReserved(to.Name) {
		return nil, b.invalidf("%q is no subscription's name", to.Name)
	}
	if err := b.checkTopics(to.Topic); err != nil {
		return nil, err
	}
	s, ok := b.spare.Get().(*sending)
	if !ok {
		s = new(sending)
	}
	s.broker, s.to, s.keyed = b, b.queueOf(to.Kind, to.Name, &t.Type, to.Topic), t.Keyed
	if s.kind = kindPublish; to.Kind == transport.Handler {
		s.kind = kindSend
	} else if !t.isPublished.Load() {
		t.isPublished.Store(true)
	}
	if to.Node != "" {
		s.to, s.node, s.actor = b.inboxOf(to.Node), to.Node, to.Name
	}
	return []transport.Destination{{Queue: s}}, nil
}

// sending is one message on its way, and its own transport.Queue.
type sending struct {
	envelope
	broker *Broker
	to     Queue
	node   string // if it is targeted
	keyed  bool   // its type is
	answer chan transport.Result
}

func (s *sending) Put(m transport.Message) (transport.Sending, error) {
	b, features := s.broker, &s.broker.profile.Features
	s.Message, s.only = m, s.to.Name
	switch delayed := !m.Due.IsZero(); {
	case m.Want != transport.Nothing && s.kind == kindPublish && (s.only == "" || s.to.Sole):
		return nil, b.unsupportedf("cannot Confirm a Publish, since it does not know the subscribers; use Send")
	case m.Key != "" && !s.keyed && !features.AnyKey && !m.Repeat:
		return nil, b.unsupportedf("keeps order only for a type that has a Key; Register %s with one", m.Type)
	case delayed && features.MaxDelay == 0:
		return nil, b.unsupportedf("cannot delay a message; send it through a store's outbox")
	case delayed && s.to.Ordered && !features.DelayKeyed:
		return nil, b.unsupportedf("cannot delay a message whose type has a Key, or that goes To a node; send it through a store's outbox")
	case delayed && time.Until(m.Due) > features.MaxDelay:
		return nil, b.unsupportedf("delays a message for up to %v; send it through a store's outbox", features.MaxDelay)
	}
	if s.node != "" && m.Key != "" {
		b.usesRoster.Store(true)
	} else if s.to.ForHandler() && !b.sentTo.has(s.to.unordered()) {
		b.sentTo.add(s.to.unordered())
		b.usesRoster.Store(true)
	}
	if err := b.checkRoom(s.to, &s.Message); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *sending) Accepted(ctx context.Context, _ time.Duration) error {
	b := s.broker
	if s.Want != transport.Nothing {
		if err := b.expect(ctx, s); err != nil {
			return err
		}
	}
	err := b.send(ctx, s.to, &s.envelope, !s.to.Sole && !s.to.Temporary)
	if err != nil && s.answer != nil {
		b.requests.take(s.correlation)
	}
	switch {
	case err == nil && s.answer == nil: // its caller has no more use for it
		*s = sending{}
		b.spare.Put(s)
		return nil
	case !errors.Is(err, ErrNotFound):
		return err
	case s.node != "":
		return fmt.Errorf("%w %q: %s has no inbox for it; a node has one once it has listened there with that NodeName", sentinel.ErrUnknownNode, s.node, b.Name())
	case !b.manual && s.to.Name != "":
		return fmt.Errorf("%w for %s: %s has no %s; start its actor once", sentinel.ErrNoHandler, s.Type, b.Name(), s.to)
	}
	return b.explain("sending to", s.to, err)
}

// send tries until the broker has confirmed the message. It may return ErrNotFound, unexplained.
func (b *Broker) send(ctx context.Context, to Queue, e *envelope, declare bool) error {
	return b.persist(ctx, to, declare, func(ctx context.Context) (err error) {
		out := Outgoing{To: to, ID: e.ID(), Key: e.Key}
		if !e.Due.IsZero() {
			out.Delay = max(time.Until(e.Due), 0)
		}
		if e.Want == transport.Reply {
			if e.left = e.TimeLimit; !e.Deadline.IsZero() {
				e.left = max(time.Until(e.Deadline), 1)
			}
			out.TTL = e.left
		}
		if out.Record, err = b.pack(e, out.ID); err != nil {
			return err
		}
		return b.driver.Send(ctx, out)
	})
}

// persist repeats a write through an outage, declaring its queue again each time.
func (b *Broker) persist(parent context.Context, to Queue, declare bool, write func(context.Context) error) error {
	ctx := wait.Within(parent, b.sendLimit)
	defer ctx.End()
	var unsure, cause error
	for failures, missed := 0, false; b.ctx.Err() == nil; failures++ {
		err := b.checkStays(ctx, to)
		if err == nil && declare {
			err = b.ensure(ctx, to)
		}
		written := err == nil
		if written {
			err = write(ctx)
		}
		notFound := errors.Is(err, ErrNotFound)
		switch {
		case err == nil || errors.Is(err, transport.ErrNoSubscriber):
			return err
		case errors.Is(err, sentinel.ErrTooLarge):
			return errors.Join(b.explain("sending to", to, err), unsure)
		case isFinal(err):
			return errors.Join(b.explain("sending to", to, fmt.Errorf("%w: %w", transport.ErrSetUp, err)), unsure)
		case notFound && (missed || !declare || b.manual):
			return errors.Join(fmt.Errorf("%w: %w", transport.ErrSetUp, err), unsure)
		case written && !notFound:
			unsure = sentinel.ErrOutcomeUnknown
		}
		if ctx.Err() == nil {
			b.topology.forget()
		}
		if cause == nil || ctx.Err() == nil {
			cause = err
		}
		if missed = notFound; !notFound && !backOff(ctx, min(failures, 4)) {
			return errors.Join(fmt.Errorf("%w: %s: sending to %s: %w", ErrUnavailable, b.Name(), to, cause), unsure, ctx.Err())
		}
	}
	return errors.Join(b.errClosed(), unsure)
}
