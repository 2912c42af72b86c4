package router

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport"
)

// This is how an outbox sends a kept message to one of its recipients.

// RetryError is the error of a forwarded message whose handler has failed, and wants it again.
type RetryError struct {
	At       time.Time
	Attempts int // that have failed
}

func (*RetryError) Error() string { return "mailroom: the message waits for a retry" }

// Forward sends a kept message, whose Value is set, by its type's present route. If it has a body,
// that is what travels. It returns once a store or broker has it or, in memory and the cluster,
// once its handlers have settled it. To have no subscriber is ErrNoHandler.
//
// It makes no copies for AlsoTo, and a subscriber that is Local gets a carried type only by its name.
// The message stays the caller's: an actor that stops gives it back with ErrStopped, and
// one of this process loses it when ctx ends.
func (s *System) Forward(ctx context.Context, to transport.Address, m *transport.Message) error {
	send, err := s.resend(m.Value, s.keptMeta(m), to, m.Priority)
	if err != nil {
		return err
	}
	local, carrier := send.localFor(to.Kind), send.route.carrier()
	if !HasTopics(carrier) {
		send.address.topic = "" // it is for the copies
	}
	if carrier != nil {
		local = slices.DeleteFunc(slices.Clone(local), func(a *Actor) bool {
			return a.endpointKind() != 0 || to.Kind != transport.Handler && a.Name() != to.Name
		})
		if len(local) == 0 {
			return send.again(ctx, to, nil, m.Value)
		}
		send.via, send.address.topic = nil, ""
	}
	send.want = transport.Settlement
	legs, err := send.legsOfKept(to, local, m.Value)
	if err != nil {
		return err
	} else if len(legs) == 0 {
		return send.noSubscriber(true)
	}
	return send.lend(ctx, legs, m)
}

// ForwardCopy is Forward to those carriers of the type's AlsoTo that match.
func (s *System) ForwardCopy(ctx context.Context, to transport.Address, m *transport.Message, matches func(transport.Carrier) bool) error {
	send, err := s.resend(m.Value, s.keptMeta(m), to, m.Priority)
	if err != nil {
		return err
	} else if err := send.findKey(nil, m.Value); err != nil {
		return err
	} else if err := send.findFlowKey(nil, m.Value); err != nil {
		return err
	}
	var legs []leg
	w := send.route.Wire()
	for i, wire := range w.Copies {
		if carrier := w.Settings.AlsoTo[i]; matches(carrier) {
			destinations, err := carrier.Route(send.addressFor(transport.Subscription, nil))
			if err != nil {
				return err
			}
			for _, d := range destinations {
				legs = append(legs, leg{queue: d.Queue, copy: &copied{wire: wire}})
			}
		}
	}
	if err := send.encode(m.Value, legs, false); err != nil {
		return err
	}
	isKept := false
	for i := range legs {
		l := &legs[i]
		send.put(ctx, l)
		if send.awaitRoom(ctx, l); l.err != nil && !errors.Is(l.err, transport.ErrNoSubscriber) {
			return l.err
		}
		isKept = isKept || l.err == nil
	}
	if !isKept {
		return send.noSubscriber(true)
	}
	return nil
}

// carrier returns the store or broker that the type is registered with, or nil.
func (rt *Route) carrier() transport.Carrier {
	if settings := rt.Settings(); settings != nil {
		return settings.Via
	}
	return nil
}

// legsOfKept plans a kept message's way through memory and the cluster.
func (s *sending) legsOfKept(to transport.Address, local []*Actor, msg any) (legs []leg, err error) {
	if to.Kind == transport.Handler {
		var l leg
		if s.via == nil && len(local) == 1 {
			l.to = local[0]
		}
		if l.to, err = findOne(s, l.to, msg); err == nil {
			err = s.planOne(&l, msg)
		}
		return []leg{l}, err
	}
	if s.via != nil && to.Name != "" {
		s.via = everyInstance{s.via}
	}
	local, legs, err = s.plan(transport.Subscription, local, msg, nil)
	for _, a := range local {
		legs = append(legs, leg{to: a})
	}
	return legs, err
}

// lend gives a kept message to its legs, and waits until each has ended.
func (s *sending) lend(ctx context.Context, legs []leg, m *transport.Message) error {
	loans := make([]*loan, len(legs))
	for i := range legs {
		if l := &legs[i]; l.to != nil {
			loans[i] = s.lendHere(l, m, len(legs) == 1)
		} else {
			var out transport.Message
			s.fill(ctx, &out, false)
			out.Redelivered = m.Redelivered
			l.sending, l.err = l.queue.Put(out)
		}
	}
	s.recycle()
	for i := range legs {
		s.awaitRoom(ctx, &legs[i])
	}
	var errs []error
	for i := range legs {
		l := &legs[i]
		if loans[i] == nil {
			s.awaitOutcome(ctx, l)
		} else if l.err == nil {
			l.err = loans[i].await(ctx)
		}
		l.giveUp()
		errs = append(errs, l.err)
	}
	return errors.Join(errs...)
}

func (s *sending) lendHere(l *leg, m *transport.Message, takesRetries bool) *loan {
	o := &loan{ended: make(chan error, 1), takesRetries: takesRetries}
	o.ticket.Sink, o.ticket.History = o, &supervisor.History{Attempts: m.Attempts}
	o.ticket.Carried = &mailbox.Carried{IsRevocable: true, IsUnordered: m.Key == "", Accepted: m.Accepted, RunsAlone: m.Crashes > 0}
	if l.stay != nil {
		o.ticket.Watcher = endWatcher(l.stay.End)
	}
	s.addKeyAndLease(l)
	s.Ticket = &o.ticket
	if l.room, l.err = s.postAny(l.to, m.Value); errors.Is(l.err, mailbox.ErrRemembered) {
		l.to.Mailbox().TurnAway(m.Value, s.Arrival, l.err)
		l.err = nil
	}
	return o
}

// loan is a kept message in a mailbox of this process, and its message.Sink.
type loan struct {
	ticket       mailbox.Ticket
	ended        chan error
	takesRetries bool // no other mailbox has it, which would get it again
}

var errGivenBack = fmt.Errorf("%w: its actor gave the message back", sentinel.ErrStopped)

func (o *loan) end(err error) error {
	select {
	case o.ended <- err:
	default:
	}
	return nil
}

func (*loan) IsInstant() bool                                 { return true }
func (o *loan) Settle(context.Context, message.Outcome) error { return o.end(nil) }
func (o *loan) Release(context.Context) error                 { return o.end(errGivenBack) }

func (o *loan) Defer(_ context.Context, until time.Time, attempts int) (bool, error) {
	if !o.takesRetries {
		return false, nil
	}
	return true, o.end(&RetryError{until, attempts})
}

func (o *loan) await(ctx context.Context) error {
	select {
	case err := <-o.ended:
		return err
	case <-ctx.Done():
		o.ticket.Revoke()
		return ctx.Err()
	}
}
