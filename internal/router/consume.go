package router

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/registry"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport"
)

// An Actor is the transport.Consumer of its endpoints.

// maxCrashes is how many consumers may die with a message. A suspect runs alone.
const maxCrashes = 5

// inbound is a message from a transport. It is the Origin of its Meta, and the mailbox's message.Sink.
type inbound struct {
	meta     message.Meta
	wire     *registry.Wire     // nil if it could not be decoded
	received *registry.Received // nil if its receipt only lends the body
	actor    *Actor
	receipt  transport.Receipt
}

// followed is an inbound that somebody waits for, or can take back, in one allocation. It is the transport's Held.
type followed struct {
	mailbox.Ticket
	inbound
	want    transport.Want
	carried mailbox.Carried
	history supervisor.History
	context message.Detailed
}

var _ transport.WatchedHeld = (*followed)(nil)

// Deliver implements transport.Consumer.
func (a *Actor) Deliver(ctx context.Context, m *transport.Message, receipt transport.Receipt, wait transport.Wait) (held transport.Held, _ error) {
	// A drain lets it in, since that begins by withdrawing the endpoint.
	arrival := mailbox.Arrival{Priority: m.Priority, IsRepeat: m.Repeat, IsInside: true, NoWait: wait == transport.NoWait, Queues: wait == transport.InLine}
	var in *inbound
	if wait == transport.InLine && m.Want == transport.Nothing {
		in = new(inbound)
	} else {
		f := a.newFollowed(m)
		in, arrival.Ticket, held = &f.inbound, &f.Ticket, f
	}
	in.read(a, m, receipt)
	arrival.Meta, in.meta.HasSink = &in.meta, held == nil

	box := a.Mailbox()
	msg, err := in.decode(&m.Payload)
	if err != nil || m.Unreadable != nil {
		box.TurnAway(in.Received().Payload, arrival, cmp.Or(m.Unreadable, err))
		return nil, nil
	}
	if a.kind == Entities {
		if err = in.findLease(m, msg); err != nil && !errors.Is(err, sentinel.ErrInvalid) {
			return nil, err
		}
	}
	if m.Want == transport.Reply {
		err = cmp.Or(err, a.checkRequest(m, in.meta.Key))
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
	}
	box.TurnAway(msg, arrival, err) // it would fail in the same way anywhere
	return nil, nil
}

// findLease gives a message for Entities its key and its lease. An ErrInvalid says that it can run nowhere.
func (in *inbound) findLease(m *transport.Message, msg any) error {
	key, err := in.actor.entityKey(in.wire, msg)
	leased, isLeased := in.receipt.(transport.LeasedReceipt)
	switch {
	case errors.Is(err, sentinel.ErrInvalid):
		return err
	case key == "": // the mailbox says what is wrong
		return nil
	case key != m.Key && m.Key != "" && m.KeyIsFinal:
		return sentinel.Invalidf("two nodes take a %s for different entities of %q, %q and %q", m.Type, in.actor.Name(), m.Key, key)
	case key != m.Key && m.Key != "" && !m.Durable:
		return &transport.MovedError{Key: key}
	case !isLeased:
		return nil
	}
	in.meta.Key, in.meta.Lease = key, leased.Lease(key)
	if in.meta.Lease == nil {
		return &transport.MovedError{Key: key}
	}
	return nil
}

// checkRequest returns why the actor must not be given a request.
func (a *Actor) checkRequest(m *transport.Message, key string) error {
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

func (a *Actor) newFollowed(m *transport.Message) *followed {
	f := new(followed)
	f.Sink, f.Carried, f.History, f.First = f, &f.carried, &f.history, &f.context
	f.want, f.IsRequest = m.Want, m.Want == transport.Reply
	f.carried = mailbox.Carried{
		Waited: m.Waited, RunsAlone: m.Crashes > 0, IsDurable: m.Durable, IsRevocable: m.Durable, Askers: m.Askers,
		IsAwaited:   m.Want != transport.Nothing && m.Want != transport.Settlement,
		IsUnordered: m.Durable && m.Key == "", // a store or broker orders only by key
	}
	if a.spec.Mailbox.DedupKey == nil { // or a duplicate could move it
		f.carried.Deadline = m.Deadline
	}
	if m.Attempts > 0 || m.Durable { // a requester wants its error, and not minutes of retries
		f.history.Attempts, f.history.Durable = m.Attempts, m.Durable && !f.IsRequest
		f.history.DefaultAttempts, f.history.DefaultWait = m.Retry.Attempts, m.Retry.Wait
	}
	return f
}

func (in *inbound) read(a *Actor, m *transport.Message, receipt transport.Receipt) {
	in.actor, in.receipt, in.meta.Origin = a, receipt, in
	a.System().readEnvelope(m, &in.meta)
	if _, isLent := receipt.(transport.LendingReceipt); !isLent {
		in.received = &registry.Received{Payload: m.Payload}
	}
	if m.Durable {
		kept := &registry.Kept{Address: transport.Address{Kind: a.endpointKind(), Name: a.Name(), Node: m.Node, Topic: m.Topic}, Priority: m.Priority}
		kept.Burier, _ = receipt.(transport.Burier)
		in.received.Kept, in.meta.IsKept = kept, true
	}
}

// Received is for registry.ReceivedOf. It returns nil if the bytes were only lent, and have gone back.
func (in *inbound) Received() *registry.Received {
	if lending, ok := in.receipt.(transport.LendingReceipt); ok {
		if p, ok := lending.Payload(); ok {
			return &registry.Received{Payload: p, Wire: in.wire}
		}
	}
	return in.received
}

// Decode implements message.Origin.
func (in *inbound) Decode() (any, error) { return in.Received().Decode() }

// readEnvelope fills in an empty Meta.
func (s *System) readEnvelope(m *transport.Message, into *message.Meta) {
	into.ID, into.Source, into.Key, into.Sender = m.GivenID, m.Source, m.Key, m.Sender
	into.Headers, into.Trace, into.Redelivered = m.Headers, m.Trace, m.Redelivered
	if m.GivenID == "" {
		into.ID, into.Serial = m.Origin, m.Serial
	}
	s.propagator.Extract(into)
}

func (in *inbound) decode(p *transport.Payload) (any, error) {
	w, err := in.actor.findType(p.Type)
	if err != nil {
		return nil, err
	}
	msg, err := w.Decode(p)
	if err != nil {
		return nil, err
	}
	if in.wire = w; in.received != nil {
		in.received.Wire = w
	}
	return msg, nil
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

func (in *inbound) IsInstant() bool {
	_, is := in.receipt.(transport.InstantReceipt)
	return is
}

func (in *inbound) Settle(ctx context.Context, o message.Outcome) error {
	return in.settle(ctx, o, nil)
}

func (in *inbound) settle(ctx context.Context, o message.Outcome, reply *transport.Payload) error {
	result := transport.Result{DeadLettered: o.DeadLettered, Reply: reply}
	if o.Err != nil {
		result.Err = in.actor.System().types.EncodeError(o.Err)
	}
	return in.receipt.Settle(ctx, result)
}

func (f *followed) Settle(ctx context.Context, o message.Outcome) error {
	var reply *transport.Payload
	if o.Err == nil && (f.want == transport.Reply || f.want == transport.AnyReply && o.Replied) {
		reply, o.Err = f.encodeReply(&f.actor.System().types, o)
	}
	return f.settle(ctx, o, reply)
}

func (in *inbound) encodeReply(types *registry.Registry, o message.Outcome) (*transport.Payload, error) {
	switch {
	case !o.Replied:
		return nil, registry.Refusal{Err: in.actor.errNoReply()}
	case o.Reply == nil:
		return new(transport.Payload), nil
	}
	p, err := in.actor.System().Route(reflect.TypeOf(o.Reply)).Wire().Encode(o.Reply, nil, types.MaxSize, nil)
	if err != nil {
		return nil, registry.Refusal{Err: err}
	}
	return &p, nil
}

func (in *inbound) Defer(ctx context.Context, until time.Time, attempts int) (bool, error) {
	return in.receipt.Defer(ctx, until, attempts)
}

func (in *inbound) Release(ctx context.Context) error { return in.receipt.Release(ctx) }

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
	return c != nil && c.Meta != nil && c.Meta.IsKept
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
