package router

import (
	"context"
	"errors"
	"time"

	"github.com/mailroom/mailroom/internal/registry"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/transport"
)

// leg is a message's way to one place: a mailbox of this process, or a transport's queue.
type leg struct {
	to     *Actor
	done   func() // tells the transport which chose that actor that the message has ended
	room   *mailbox.Waiter
	call   *mailbox.Call
	remote *remoteLeg
	err    error
}

// isAccepted reports whether a leg that has started has nothing more to wait for.
func (l *leg) isAccepted() bool {
	return l.err == nil && l.room == nil && l.call == nil && l.remote == nil
}

type remoteLeg struct {
	queue   transport.Queue
	copy    *registry.Wire // if it is for AlsoTo
	message transport.Message
	sending transport.Sending
	limit   time.Time // of its outcome, if that is not up to the context
	result  transport.Result
}

// dispatch starts a message on its way to every place that it is for, and only then waits until
// each has accepted it, so that one which is full keeps it from no other. local is the actors of
// this process that take its type.
//
// It appends to legs those that have failed or have an outcome to wait for, and may count the others in s.reached.
// If it returns an error, it has sent nothing.
func dispatch[T any](ctx context.Context, s *sending, local []*Actor, msg T, legs []leg) ([]leg, error) {
	if s.needsPlan() {
		var err error
		if local, legs, err = s.plan(ctx, transport.Subscription, local, msg, legs); err != nil {
			return nil, err
		}
	}
	for i := range legs {
		start(ctx, s, &legs[i], msg)
	}
	for _, to := range local {
		l := leg{to: to}
		start(ctx, s, &l, msg)
		if l.isAccepted() {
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

func awaitRoom[T any](ctx context.Context, s *sending, l *leg, msg T) {
	s.awaitRoom(ctx, l)
	if l.err != nil && s.via != nil && l.to != nil && errors.Is(l.err, sentinel.ErrStopped) {
		s.reroute(ctx, l, msg)
	}
}

// start does not block.
func start[T any](ctx context.Context, s *sending, l *leg, msg T) {
	if r := l.remote; r != nil {
		r.sending, l.err = r.queue.Put(r.message)
		return
	}
	s.Ticket = nil
	if s.want != transport.Nothing || l.done != nil {
		if s.Ticket, l.err = s.follow(ctx, l); l.err != nil {
			return
		}
	}
	if box, ok := l.to.Mailbox().(*mailbox.Mailbox[T]); ok && !s.address.isResent {
		l.room, l.err = box.Post(msg, &s.Arrival)
	} else {
		l.room, l.err = s.postAny(l.to, msg)
	}
}

// follow returns the ticket of a message whose sender or transport must hear of its end.
func (s *sending) follow(ctx context.Context, l *leg) (*mailbox.Ticket, error) {
	switch s.want {
	case transport.Nothing:
		return &mailbox.Ticket{OnDone: l.done}, nil
	case transport.Reply:
		if err := l.to.checkReply(s.reply); err != nil {
			return nil, err
		}
		l.call = s.call
	default:
		l.call = new(mailbox.Call)
	}
	l.call.Begin(ctx, &s.sys.env, s.From, s.timeLimit(), s.want == transport.Settlement)
	l.call.Ticket.OnDone = l.done
	return &l.call.Ticket, nil
}

func (s *sending) postAny(to *Actor, msg any) (*mailbox.Waiter, error) {
	if fresh, err := s.Meta.Fresh(); err != nil {
		return nil, err
	} else if fresh != nil { // each actor gets its own, as it would from a carrier
		msg = fresh
	}
	return to.Mailbox().PostAny(msg, s.Arrival)
}

// remoteStall is how long a handler waits for a remote queue that does not move.
// No detector sees a ring that crosses nodes, so this is what ends one.
const remoteStall = 30 * time.Second

func (s *sending) awaitRoom(ctx context.Context, l *leg) {
	r := l.remote
	switch {
	case l.room != nil:
		l.err = l.room.Result(ctx)
	case r == nil || r.sending == nil:
	case s.From.IsRunning():
		l.err = r.sending.Accepted(ctx, remoteStall)
	default:
		l.err = r.sending.Accepted(ctx, 0)
	}
	if l.err != nil {
		l.giveUp()
	} else if r != nil && r.message.Want != transport.Nothing {
		if _, isLimited := ctx.Deadline(); !isLimited {
			r.limit = time.Now().Add(s.timeLimit())
		}
	}
}

func (l *leg) giveUp() {
	if l.done != nil {
		l.done()
	}
}

func (s *sending) awaitOutcome(ctx context.Context, l *leg) {
	r := l.remote
	if l.err == nil && l.call != nil {
		l.err = l.call.Outcome(ctx)
	}
	if l.err != nil || r == nil || r.message.Want == transport.Nothing {
		return
	}
	if !r.limit.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, r.limit)
		defer cancel()
	}
	r.result, l.err = r.sending.Outcome(ctx)
	if r.result.Err != nil && s.want != transport.Settlement {
		l.err = s.sys.types.DecodeError(r.result.Err)
	}
}

// reroute gives another node the message that a stopping actor of this one has refused.
func (s *sending) reroute(ctx context.Context, l *leg, msg any) {
	to := transport.Address{Kind: l.to.endpointKind(), Type: s.route.Wire().Name, Key: s.key(), Name: l.to.Name(), Elsewhere: true}
	if s.address.node != "" || to.Kind != transport.Subscription && to.Kind != transport.Handler || !l.to.isRouted(s.route.Wire()) {
		return
	}
	others, _ := s.via.Route(to) // the refusal says enough
	if len(others) == 0 || others[0].Queue == nil {
		return
	}
	legs := []leg{{remote: &remoteLeg{queue: others[0].Queue}}}
	if legs[0].err = s.encode(ctx, msg, legs); legs[0].err == nil {
		start(ctx, s, &legs[0], msg)
		s.awaitRoom(ctx, &legs[0])
	}
	*l = legs[0]
}
