package router

import (
	"context"
	"errors"
	"time"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/transport"
)

// leg is a message's way to one place: a mailbox of this process, or a transport's queue.
type leg struct {
	to    *Actor
	stay  *stay // if the transport which chose that actor follows the message
	room  *mailbox.Waiter
	call  *mailbox.Call
	reply message.Reply

	queue   transport.Queue
	sending transport.Sending
	copy    *copied // if it is for AlsoTo

	err error
}

// isDone reports whether a leg that has started has succeeded, and has nothing to wait for.
func (l *leg) isDone() bool {
	return l.err == nil && l.room == nil && l.call == nil && l.sending == nil
}

// dispatch starts a message on its way to every subscription that it is for, and only then waits until
// each has accepted it, so that one which is full keeps it from no other. local is those of this process.
//
// It appends to legs those that have failed or have an outcome to wait for, and may count the others in s.reached.
// If it returns an error, it has sent nothing.
func dispatch[T any](ctx context.Context, s *sending, local []*Actor, msg T, legs []leg) ([]leg, error) {
	if s.needsPlan() {
		var err error
		if local, legs, err = s.plan(transport.Subscription, local, msg, legs); err != nil {
			return nil, err
		}
		for i := range legs {
			start(ctx, s, &legs[i], msg)
		}
		s.recycle()
	}
	for _, to := range local {
		l := leg{to: to}
		if start(ctx, s, &l, msg); l.isDone() {
			s.reached++
		} else {
			legs = append(legs, l)
		}
	}
	for i := range legs {
		awaitRoom(ctx, s, &legs[i], msg)
	}
	return legs, nil
}

// start does not block.
func start[T any](ctx context.Context, s *sending, l *leg, msg T) {
	if l.to == nil {
		s.put(ctx, l)
		return
	}
	s.Ticket = nil
	if s.want != transport.Nothing || s.isPlanned {
		if l.err = s.follow(ctx, l); l.err != nil {
			return
		}
	}
	if box, ok := l.to.Mailbox().(*mailbox.Mailbox[T]); ok && !s.address.isResent {
		l.room, l.err = box.Post(msg, &s.Arrival)
	} else {
		l.room, l.err = s.postAny(l.to, msg)
	}
}

// follow gives the message what its sender and its transport need in order to follow it through a mailbox.
func (s *sending) follow(ctx context.Context, l *leg) error {
	if s.isPlanned {
		s.addKeyAndLease(l)
	}
	if s.want == transport.Reply {
		if err := l.to.checkReply(s.reply); err != nil {
			return err
		} else if err := s.checkRing(l.to); err != nil {
			return err
		}
	}
	if s.want != transport.Nothing {
		l.call = s.sys.env.NewCall(ctx, s.From, s.timeLimit(), s.want == transport.Settlement)
		s.Ticket = &l.call.Ticket
	}
	if s.want == transport.Reply {
		s.Ticket.IsRequest, s.Ticket.First = true, s.room.NewDetailed()
	}
	if l.stay != nil {
		l.stay.watch(ctx, s)
	}
	return nil
}

func (s *sending) addKeyAndLease(l *leg) {
	var lease *message.Lease
	if l.stay != nil {
		lease = l.stay.Lease()
	}
	s.Meta = s.Meta.WithLease(lease)
	if l.to.kind != Entities && s.key != s.Meta.Key() { // the mailbox of those finds it
		s.Meta = s.Meta.WithKey(s.key)
	}
}

func (s *sending) postAny(to *Actor, msg any) (*mailbox.Waiter, error) {
	if fresh, err := s.Meta.Fresh(); err != nil {
		return nil, err
	} else if fresh != nil { // each actor gets its own, as it would from a carrier
		msg = fresh
	}
	return to.Mailbox().PostAny(msg, s.Arrival)
}

func awaitRoom[T any](ctx context.Context, s *sending, l *leg, msg T) {
	s.awaitRoom(ctx, l)
	if l.err != nil && s.via != nil && l.to != nil && errors.Is(l.err, sentinel.ErrStopped) {
		s.reroute(ctx, l, msg)
	}
}

// remoteStall is how long a handler waits for room in a remote queue that does not move.
// No detector sees a ring of full windows, so this is what ends one.
const remoteStall = 30 * time.Second

func (s *sending) awaitRoom(ctx context.Context, l *leg) {
	switch {
	case l.room != nil:
		l.err = l.room.Result(ctx)
	case l.sending == nil:
	case s.From.IsRunning():
		l.err = l.sending.Accepted(ctx, remoteStall)
	default:
		l.err = l.sending.Accepted(ctx, 0)
	}
	if l.err != nil {
		l.giveUp()
	} else if l.sending != nil && s.want != transport.Nothing {
		s.acceptedAt = s.sys.env.Clock.Now()
	}
}

func (l *leg) giveUp() {
	if l.stay != nil {
		l.stay.End()
	}
}

func (s *sending) awaitOutcome(ctx context.Context, l *leg) {
	if l.err == nil && l.call != nil {
		l.reply, l.err = l.call.Outcome(ctx)
		if l.stay != nil {
			l.stay.followMove(s, l)
		}
	}
	if l.err != nil || l.sending == nil || l.copy != nil || s.want == transport.Nothing {
		return
	}
	var result transport.Result
	result, l.err = s.outcomeOf(ctx, l.sending)
	s.replied = result.Reply
	if result.Err != nil && s.want != transport.Settlement {
		l.err = s.sys.types.DecodeError(result.Err)
	}
}

// outcomeOf waits until ctx's deadline or, if it has none, for the type's time limit.
func (s *sending) outcomeOf(ctx context.Context, sent transport.Sending) (transport.Result, error) {
	if _, isLimited := ctx.Deadline(); isLimited {
		return sent.Outcome(ctx)
	}
	until := s.sys.env.Clock.Calendar(s.acceptedAt.Add(s.timeLimit()))
	if timed, ok := sent.(transport.TimedSending); ok {
		return timed.OutcomeBy(ctx, until)
	}
	ctx, cancel := context.WithDeadline(ctx, until)
	defer cancel()
	return sent.Outcome(ctx)
}

// reroute gives another node the message that a stopping actor of this one has refused.
func (s *sending) reroute(ctx context.Context, l *leg, msg any) {
	to := s.addressFor(l.to.endpointKind(), l.to)
	to.Name, to.Elsewhere = l.to.Name(), true
	if s.address.node != "" || to.Kind != transport.Subscription && to.Kind != transport.Handler || !l.to.isRouted(s.route.Wire()) {
		return
	}
	others, _ := s.via.Route(to) // the refusal says enough
	if len(others) == 0 || others[0].Queue == nil {
		return
	}
	*l = leg{queue: others[0].Queue}
	if l.err = s.encode(msg, []leg{*l}, false); l.err == nil {
		s.put(ctx, l)
		s.awaitRoom(ctx, l)
	}
}
