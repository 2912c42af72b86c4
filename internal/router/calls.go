package router

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"reflect"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/transport"
)

// These are the calls that users make, once they have been through the interceptors.
// Each finds the actors that its message may be for, and leaves the rest to dispatch.

// Send gives msg to an actor or, if that is nil, to the one handler of its type.
func Send[T any](ctx context.Context, sys *System, to *Actor, msg T, opts []SendOption) error {
	var s sending
	if err := s.begin(ctx, sys, opts); err != nil {
		return err
	} else if g := s.gate(); g != nil {
		return g.take(ctx, sys, transport.Handler, to, msg, opts)
	}
	return sendToOne(ctx, &s, to, msg, new(leg))
}

// Request is Send that waits for a reply.
func Request[R, Q any](ctx context.Context, sys *System, to *Actor, req Q, opts []SendOption) (zero R, err error) {
	var s sending
	if err := s.begin(ctx, sys, opts); err != nil {
		return zero, err
	} else if s.gate() != nil {
		return zero, errRequestAtGate
	}
	s.want, s.reply, s.room = transport.Reply, reflect.TypeFor[R](), message.RoomFor[R]{}
	var l leg
	switch err := sendToOne(ctx, &s, to, req, &l); {
	case err != nil:
		return zero, err
	case l.to != nil:
		return replyAs[R](l.reply, l.to)
	case s.replied == nil:
		return zero, fmt.Errorf("%w came back for a %v", sentinel.ErrNoReply, s.route.Go)
	default:
		return DecodeReply[R](sys, s.replied)
	}
}

func replyAs[R any](reply message.Reply, from *Actor) (value R, err error) {
	if reply == nil {
		return value, from.errNoReply()
	}
	value, ok := message.ValueOf[R](reply)
	if !ok && (reply.Boxed() != nil || reflect.TypeFor[R]().Kind() != reflect.Interface) {
		return value, fmt.Errorf("%w: %q replied with %T, not %v", sentinel.ErrNoReply, from.Name(), reply.Boxed(), reflect.TypeFor[R]())
	}
	return value, nil
}

// sendToOne returns once the message is accepted or, if its sender wants that, has ended. It goes by the leg l.
func sendToOne[T any](ctx context.Context, s *sending, to *Actor, msg T, l *leg) (err error) {
	if to == nil || to.route.isInterface || to.remote != nil || to.exposure.Load() != nil {
		l.to, err = findOne(s, to, msg)
	} else {
		l.to, s.route = to, to.route
	}
	if err == nil && s.needsPlan() {
		err = s.planOne(l, msg)
	}
	if err != nil {
		return err
	}
	start(ctx, s, l, msg)
	if s.buffer != nil {
		s.recycle()
	}
	if !l.isDone() {
		awaitRoom(ctx, s, l, msg)
		s.awaitOutcome(ctx, l)
	}
	return l.err
}

// findOne gives s its route, and returns the actor of this process that the message may be for, if there is one.
func findOne[T any](s *sending, to *Actor, msg T) (local *Actor, err error) {
	if to != nil {
		s.route = to.route
		if to.route.isInterface && any(msg) != nil {
			s.route = s.sys.Route(reflect.TypeOf(msg))
		}
		if to.remote != nil {
			return nil, to.remote.carry(s, to)
		} else if to.kind != Entities || to.exposure.Load() == nil {
			return to, nil
		}
		if s.via = s.route.Transport(); s.via != nil && (s.sys.refuses(s.From) && !s.address.isStray || to.process.HasEnded()) {
			return nil, mailbox.ErrStopped(to.Name(), to.process.Err() != nil)
		}
		return to, to.checkCommand(s.route)
	}
	if s.route, err = routeToSend(s.sys, msg); err != nil {
		return nil, err
	}
	handlers := s.route.Targets().Handlers
	switch s.via = s.route.Transport(); {
	case s.via != nil && s.sys.refuses(s.From):
		return nil, s.sys.tree.ErrClosing()
	case len(handlers) == 1 && handlers[0].kind == Entities && handlers[0].exposure.Load() != nil:
		return handlers[0], handlers[0].checkCommand(s.route)
	case len(handlers) == 1:
		return handlers[0], nil
	case len(handlers) > 1 || s.via == nil:
		return nil, cmp.Or(s.checkAddress(), s.route.errHandlers(handlers))
	}
	return nil, nil
}

// Publish gives each of msgs, in order, to every subscription to its type. It returns how many came before one
// that some subscriber did not accept. With Confirm, it sends all that stay in memory before it waits for any.
func Publish[T any](ctx context.Context, sys *System, msgs []T, opts []SendOption) (accepted int, refusal, failure error) {
	var s sending
	if err := s.begin(ctx, sys, opts); err != nil {
		return 0, err, nil
	} else if g := s.gate(); g != nil {
		accepted, refusal = takeAll(ctx, g, sys, msgs, opts)
		return accepted, refusal, nil
	} else if sys.refuses(s.From) {
		return 0, sys.tree.ErrClosing(), nil
	}
	s.address.isCopied, s.address.insists = true, s.address.only != ""
	var awaited []leg
	for meta := s.Meta; accepted < len(msgs) && refusal == nil; s.Meta = meta {
		switch s.route, refusal = routeToSend(sys, msgs[accepted]); {
		case refusal != nil:
		case s.address.topic != "" && !s.route.isCarried():
			s.via, s.isPlanned = nil, false
			refusal = publishOnTopic(ctx, &s, msgs[accepted])
		default:
			s.via = s.route.Transport()
			awaited, refusal = publish(ctx, &s, s.route.Targets().Subscribers, msgs[accepted], awaited)
		}
		if refusal == nil {
			accepted++
		}
	}
	return accepted, refusal, s.confirm(ctx, awaited)
}

// publish adds to awaited the legs whose outcomes are still to be confirmed.
func publish[T any](ctx context.Context, s *sending, local []*Actor, msg T, awaited []leg) ([]leg, error) {
	s.reached = 0
	var few [2]leg
	legs, err := dispatch(ctx, s, local, msg, few[:0])
	if err != nil {
		return awaited, err
	}
	var errs []error
	for i := range legs {
		l := &legs[i]
		if s.via != nil {
			s.awaitOutcome(ctx, l)
		} else if l.err == nil && l.call != nil {
			awaited = append(awaited, *l)
		}
		switch {
		case l.err == nil:
			s.reached++
		case errors.Is(l.err, transport.ErrNoSubscriber):
		case l.to == nil || !errors.Is(l.err, sentinel.ErrStopped) || !l.to.process.IsLeaving():
			errs = append(errs, l.err)
		}
	}
	if s.reached == 0 && errs == nil {
		return awaited, s.noSubscriber(len(legs) == 0)
	}
	return awaited, errors.Join(errs...)
}

// confirm waits for outcomes, and joins their errors.
func (s *sending) confirm(ctx context.Context, awaited []leg) error {
	var errs []error
	for _, l := range awaited {
		if _, err := l.call.Outcome(ctx); err != nil {
			errs = append(errs, fmt.Errorf("subscription %q: %w", l.to.Name(), err))
		}
	}
	return errors.Join(errs...)
}

// noSubscriber also looks for one to *T in place of T, or the reverse, which is a common slip.
func (s *sending) noSubscriber(hadNoDestination bool) error {
	rt, twin, to := s.route, s.route.twin(), &s.address
	switch others := twin.Targets().Subscribers; {
	case to.insists && to.only != "":
		return fmt.Errorf("%w: no subscription %q takes %s", sentinel.ErrNoHandler, to.only, rt.Wire().Name)
	case to.insists:
		return fmt.Errorf("%w: nothing subscribes to %s", sentinel.ErrNoHandler, rt.Wire().Name)
	case len(others) > 0 && len(rt.Targets().Subscribers) == 0:
		return sentinel.Invalidf("nothing subscribes to %v, though %q does to %v; publish that", rt.Go, others[0].Name(), twin.Go)
	case hadNoDestination && to.node == "" && s.via != nil && twin.Transport() == s.via:
		if elsewhere, _ := s.via.Route(transport.Address{Kind: transport.Subscription, Type: twin.Wire().Name}); len(elsewhere) > 0 {
			return sentinel.Invalidf("nothing subscribes to %v, though something does to %v; publish that", rt.Go, twin.Go)
		}
	}
	s.sys.unrouted.Add(1)
	if !rt.hasWarned.Swap(true) {
		s.sys.env.Log(slog.LevelWarn, "a message was published with no subscriber", "type", rt.Go.String())
	}
	return nil
}
