package router

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"

	"github.com/mailroom/mailroom/internal/entitystore"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/registry"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/transport"
)

// An Actor is the transport.Consumer of its endpoints.

// maxCrashes is how many consumers may die with a message. A suspect runs alone.
const maxCrashes = 5

// Deliver implements transport.Consumer.
func (a *Actor) Deliver(ctx context.Context, m *transport.Message, receipt transport.Receipt, wait transport.Wait) (held transport.Held, _ error) {
	msg, w, err := a.decode(&m.Payload)
	if m.Unreadable != nil {
		err = m.Unreadable
	}
	isReadable, key := err == nil, ""

	var arrival mailbox.Arrival
	arrival.Priority, arrival.IsRepeat, arrival.NoWait, arrival.Queues = m.Priority, m.Repeat, wait == transport.NoWait, wait == transport.InLine
	arrival.IsInside = true // a drain lets it in, since that begins by withdrawing the endpoint
	if a.kind == Entities && isReadable {
		var lease *message.Lease
		if key, lease, err = a.findEntity(m, w, msg, receipt); err != nil && !errors.Is(err, sentinel.ErrInvalid) {
			return nil, err
		}
		arrival.Meta = arrival.Meta.WithLease(lease)
	}
	if recording, ok := receipt.(RecordingReceipt); ok && arrival.Queues && m.Want == transport.Nothing && isReadable {
		in := recording.Inbound()
		in.wire, in.receipt = w, recording
		arrival.Meta = arrival.Meta.WithOrigin(in, &in.meta)
	} else {
		f := a.newFollowed(m, w, receipt)
		arrival.Meta, arrival.Ticket, held = arrival.Meta.WithOrigin(f, &f.meta), &f.Ticket, f
	}
	arrival.Meta = a.System().withEnvelope(arrival.Meta, m.GivenID, m)
	if key == "" { // or the mailbox finds it
		arrival.Meta = arrival.Meta.WithKey(m.Key)
	}

	box := a.Mailbox()
	if !isReadable {
		box.TurnAway(registry.ReceivedOf(arrival.Meta).Payload, arrival, err)
		return nil, nil
	} else if m.Want == transport.Reply {
		err = cmp.Or(err, a.checkRequest(m, key))
	}
	switch {
	case err != nil && (m.Want == transport.Reply || m.Want == transport.Outcome):
		box.Refuse(arrival.Ticket.Sink, registry.Refusal{Err: err})
		return nil, nil
	case err != nil:
	case m.Crashes >= maxCrashes:
		err = fmt.Errorf("mailroom: %d consumers died while they had the message", m.Crashes)
	default:
		err = post(ctx, box, msg, arrival)
	}
	switch {
	case err == nil:
		return held, nil
	case wait == transport.NoWait && errors.Is(err, sentinel.ErrMailboxFull):
		return nil, transport.ErrWouldWait
	case errors.Is(err, sentinel.ErrStopped) || errors.Is(err, sentinel.ErrMailboxFull):
		return nil, err
	case m.Want == transport.Reply && errors.Is(err, sentinel.ErrInvalid): // as for an asker in this process
		box.Refuse(arrival.Ticket.Sink, registry.Refusal{Err: err})
		return nil, nil
	}
	box.TurnAway(msg, arrival, err) // it would fail in the same way anywhere
	return nil, nil
}

// findEntity returns the key and lease of a message for Entities. An ErrInvalid says that it can run nowhere.
func (a *Actor) findEntity(m *transport.Message, w *registry.Wire, msg any, receipt transport.Receipt) (key string, lease *message.Lease, err error) {
	key, err = a.entityKey(w, msg)
	leased, isLeased := receipt.(transport.LeasedReceipt)
	switch {
	case errors.Is(err, sentinel.ErrInvalid):
		return "", nil, err
	case key == "": // the mailbox says what is wrong
		return "", nil, nil
	case key != m.Key && m.Key != "" && m.KeyIsFinal:
		return "", nil, sentinel.Invalidf("two nodes take a %s for different entities of %q, %q and %q", m.Type, a.Name(), m.Key, key)
	case key != m.Key && m.Key != "" && !m.Durable:
		return "", nil, &transport.MovedError{Key: key}
	case !isLeased:
		return key, nil, nil
	}
	if lease = leased.Lease(key); lease == nil {
		err = &transport.MovedError{Key: key}
	}
	return key, lease, err
}

// checkRequest returns why the actor must not be given a request.
func (a *Actor) checkRequest(m *transport.Message, key string) error {
	if a.spec.IsDurable {
		if err := entitystore.CheckKey(key); err != nil {
			return err
		}
	}
	if gives := a.spec.Reply; m.ReplyType != "" && gives != nil && gives.Kind() != reflect.Interface {
		if w := a.System().Route(gives).Wire(); !w.IsNamed(m.ReplyType) {
			return fmt.Errorf("%w: %q replies with %s, not %s", sentinel.ErrNoReply, a.Name(), w.Name, m.ReplyType)
		}
	}
	return cmp.Or(a.checkReply(nil), a.checkRing(m.Askers, key))
}

// post returns once a mailbox has accepted or refused a message.
func post(ctx context.Context, box mailbox.Untyped, msg any, a mailbox.Arrival) error {
	room, err := box.PostAny(msg, a)
	if room != nil {
		return room.Result(ctx)
	}
	return err
}

// withEnvelope adds to meta what came with a message, but for its key.
func (s *System) withEnvelope(meta *message.Meta, id string, m *transport.Message) *message.Meta {
	if m.Redelivered {
		meta = meta.AsRedelivered()
	}
	trace := m.Trace
	if len(m.Headers) > 0 {
		meta, trace = meta.WithHeaders(m.Headers), s.propagator.Extract(m.Headers, trace)
	}
	return meta.WithID(id, m.Source).WithSender(m.Sender).WithTrace(trace)
}

// decode returns a message and its type, or else neither.
func (a *Actor) decode(p *transport.Payload) (any, *registry.Wire, error) {
	w, err := a.findType(p.Type)
	if err != nil {
		return nil, nil, err
	}
	msg, err := w.Decode(p)
	if err != nil {
		return nil, nil, err
	}
	return msg, w, nil
}

// findType returns the type that a wire name means to this actor.
func (a *Actor) findType(name string) (*registry.Wire, error) {
	if own := a.route.Wire(); own.Name == name && own.Lossy == nil {
		return own, nil
	} else if w := a.endpoints().decodable[name]; w != nil {
		return w, nil
	}
	return nil, fmt.Errorf("mailroom: %q does not take a %s", a.Name(), name)
}

// Load implements transport.Consumer. The transport may hold a lock that the mailbox's holder needs.
func (a *Actor) Load() int {
	x := a.exposure.Load()
	if x == nil {
		return 0
	}
	if pending, ok := a.Mailbox().TryPending(); ok {
		x.load.Store(pending)
	}
	return int(x.load.Load())
}

// Rebalance implements transport.Consumer.
func (a *Actor) Rebalance() {
	if a.entities != nil {
		a.entities.StopStrays()
		a.Mailbox().HurryMoved()
	}
}

// ReceiptOf returns the receipt with which a transport delivered the message of the handler that was given ctx, or nil.
func (s *System) ReceiptOf(ctx context.Context) transport.Receipt {
	if t := mailbox.TicketOf(s.handlerOf(ctx)); t != nil {
		if in, ok := t.Sink.(*followed); ok {
			return in.receipt
		}
	}
	return nil
}

// IsDurable reports whether a store or broker has the message of the handler that was given ctx.
func (s *System) IsDurable(ctx context.Context) bool {
	c := s.handlerOf(ctx)
	return c != nil && c.Meta.IsKept()
}

// Received returns the bytes in which the message of the handler that was given ctx came, and
// the topic on which it did. They are empty if it was never encoded, or came from no broker.
func (s *System) Received(ctx context.Context) (p transport.Payload, topic string) {
	r := s.receivedBy(ctx)
	if r != nil {
		p = r.Payload
	}
	if r != nil && r.Kept != nil {
		topic = r.Kept.Address.Topic
	}
	return p, topic
}

func (s *System) receivedBy(ctx context.Context) *registry.Received {
	if c := s.handlerOf(ctx); c != nil {
		return registry.ReceivedOf(c.Meta)
	}
	return nil
}
