package router

import (
	"context"
	"reflect"
	"time"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/registry"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport"
)

// inbound is a message from a transport. It is the Origin of its Meta, and the mailbox's message.Sink.
type inbound struct {
	meta    message.Meta
	wire    *registry.Wire // nil if it could not be decoded
	actor   *Actor
	receipt transport.Receipt
	origin  string
	serial  uint64
}

// followed is an inbound that somebody waits for, that can be taken back, or whose body is its own. It is the transport's Held.
type followed struct {
	mailbox.Ticket
	inbound
	received *registry.Received // nil if its receipt only lends the body
	want     transport.Want
	carried  mailbox.Carried
}

var _ transport.WatchedHeld = (*followed)(nil)

func (a *Actor) newFollowed(m *transport.Message, receipt transport.Receipt, isLent bool) *followed {
	f := new(followed)
	f.Ticket.Sink, f.Carried = f, &f.carried
	f.want, f.IsRequest = m.Want, m.Want == transport.Reply
	f.carried = mailbox.Carried{
		Accepted: m.Accepted, RunsAlone: m.Crashes > 0, IsDurable: m.Durable, IsRevocable: m.Durable, Askers: m.Askers,
		IsAwaited:   m.Want != transport.Nothing && m.Want != transport.Settlement,
		IsUnordered: m.Durable && m.Key == "", // a store or broker orders only by key
	}
	if a.spec.Mailbox.DedupKey == nil { // or a duplicate could move it
		f.carried.Deadline = m.Deadline
	}
	if m.Attempts > 0 || m.Durable { // a requester wants its error, and not minutes of retries
		f.History = &supervisor.History{Attempts: m.Attempts, Durable: m.Durable && !f.IsRequest, DefaultAttempts: m.Retry.Attempts, DefaultWait: m.Retry.Wait}
	}
	if !isLent {
		f.received = &registry.Received{Payload: m.Payload}
	}
	if m.Durable {
		kept := &registry.Kept{Address: transport.Address{Kind: a.endpointKind(), Name: a.Name(), Node: m.Node, Topic: m.Topic}, Priority: m.Priority}
		kept.Burier, _ = receipt.(transport.Burier)
		f.received.Kept = kept
	}
	return f
}

// Received is for registry.ReceivedOf. It returns nil if the bytes were only lent, and have gone back.
func (in *inbound) Received() *registry.Received {
	if lending, ok := in.receipt.(transport.LendingReceipt); ok {
		if p, ok := lending.Payload(); ok {
			return &registry.Received{Payload: p, Wire: in.wire}
		}
	}
	return nil
}

func (f *followed) Received() *registry.Received {
	if f.received != nil {
		return f.received
	}
	return f.inbound.Received()
}

// These implement message.Origin.

func (in *inbound) Decode() (any, error) { return in.Received().Decode() }
func (f *followed) Decode() (any, error) { return f.Received().Decode() }
func (in *inbound) ID() string {
	return (&transport.Message{Origin: in.origin, Serial: in.serial}).ID()
}
func (*inbound) IsKept() bool          { return false }
func (f *followed) IsKept() bool       { return f.carried.IsDurable }
func (in *inbound) Sink() message.Sink { return in }
func (*followed) Sink() message.Sink   { return nil } // its ticket has it

// These implement message.Sink.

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
	if o.Err != nil || f.want != transport.Reply && (f.want != transport.AnyReply || !o.Replied) {
		return f.settle(ctx, o, nil)
	}
	var buffer *[]byte
	if f.received == nil {
		buffer = f.actor.System().buffer()
		defer f.actor.System().recycle(buffer)
	}
	var reply *transport.Payload
	reply, o.Err = f.encodeReply(o, buffer)
	return f.settle(ctx, o, reply)
}

func (in *inbound) encodeReply(o message.Outcome, buffer *[]byte) (*transport.Payload, error) {
	switch {
	case !o.Replied:
		return nil, registry.Refusal{Err: in.actor.errNoReply()}
	case o.Reply == nil:
		return new(transport.Payload), nil
	}
	sys := in.actor.System()
	p, err := sys.Route(reflect.TypeOf(o.Reply)).Wire().Encode(o.Reply, nil, sys.types.MaxSize, buffer)
	if err != nil {
		return nil, registry.Refusal{Err: err}
	}
	return &p, nil
}

func (in *inbound) Defer(ctx context.Context, until time.Time, attempts int) (bool, error) {
	return in.receipt.Defer(ctx, until, attempts)
}

func (in *inbound) Release(ctx context.Context) error { return in.receipt.Release(ctx) }
