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

// followed is a message from a transport that somebody waits for, that can be taken back, or whose
// body is its own. It is the Origin of its Meta, the Sink of its ticket, and the transport's Held.
type followed struct {
	mailbox.Ticket
	meta       message.Meta
	wire       *registry.Wire // nil if it could not be decoded
	actor      *Actor
	receipt    transport.Receipt
	origin     string
	serial     uint64
	received   *registry.Received // nil if its receipt only lends the body
	want       transport.Want
	keepsReply bool
	carried    mailbox.Carried
}

var _ transport.WatchedHeld = (*followed)(nil)

func (a *Actor) newFollowed(m *transport.Message, w *registry.Wire, receipt transport.Receipt) *followed {
	f := &followed{wire: w, actor: a, receipt: receipt, origin: m.Origin, serial: m.Serial, want: m.Want, keepsReply: m.KeepsReply}
	f.Ticket.Sink, f.Carried, f.IsRequest = f, &f.carried, m.Want == transport.Reply
	f.carried = mailbox.Carried{
		Accepted: m.Accepted, RunsAlone: m.Crashes > 0, IsDurable: m.Durable, IsRevocable: m.Durable, Askers: m.Askers,
		Place: m.Place, HasMore: m.HasMore, HasWaiter: m.Want != transport.Nothing,
		IsAwaited:   m.Want != transport.Nothing && m.Want != transport.Settlement,
		IsUnordered: m.Durable && m.Key == "", // a store or broker orders only by key
	}
	if !a.spec.Mailbox.JoinsMessages() { // or another sender could move it
		f.carried.Deadline = m.Deadline
	}
	if m.Attempts > 0 || m.Durable { // a requester wants its error, and not minutes of retries
		f.History = &supervisor.History{Attempts: m.Attempts, Durable: m.Durable && !f.IsRequest, DefaultAttempts: m.Retry.Attempts, DefaultWait: m.Retry.Wait}
	}
	if _, isLent := receipt.(transport.LendingReceipt); !isLent {
		f.received = &registry.Received{Payload: m.Payload, Wire: w}
	}
	if m.Durable {
		kept := &registry.Kept{Address: transport.Address{Kind: a.endpointKind(), Name: a.Name(), Node: m.Node, Topic: m.Topic}, Priority: m.Priority}
		kept.Receipt = receipt
		f.received.Kept = kept
	}
	return f
}

// Received is for registry.ReceivedOf. It returns nil if the bytes were only lent, and have gone back.
func (f *followed) Received() *registry.Received {
	if lending, isLent := f.receipt.(transport.LendingReceipt); isLent {
		return borrow(lending, f.wire)
	}
	return f.received
}

// These implement message.Origin.

func (f *followed) Decode() (any, error) { return f.Received().Decode() }
func (f *followed) ID() string           { return (&transport.Message{Origin: f.origin, Serial: f.serial}).ID() }
func (f *followed) IsKept() bool         { return f.carried.IsDurable }
func (*followed) Sink() message.Sink     { return nil } // its ticket has it

// These implement message.Sink.

func (f *followed) IsInstant() bool {
	_, is := f.receipt.(transport.InstantReceipt)
	return is
}

func (f *followed) Settle(ctx context.Context, o message.Outcome) error {
	sys, result := f.actor.System(), transport.Result{DeadLettered: o.DeadLettered, IsHandled: o.IsHandled}
	isAwaited := f.want == transport.Reply || f.want == transport.AnyReply && o.Replied
	if o.Err == nil && (isAwaited || f.keepsReply && o.Replied) {
		var buffer *[]byte
		if f.received == nil {
			buffer = sys.buffer()
			defer sys.recycle(buffer)
		}
		var err error
		if result.Reply, err = f.encodeReply(o, buffer); isAwaited { // or nobody would hear that the message had failed
			o.Err = err
		}
	}
	if o.Err != nil {
		result.Err = sys.types.EncodeError(o.Err)
	}
	return f.receipt.Settle(ctx, result)
}

func (f *followed) encodeReply(o message.Outcome, buffer *[]byte) (*transport.Payload, error) {
	switch {
	case !o.Replied:
		return nil, registry.Refusal{Err: f.actor.errNoReply()}
	case o.Reply == nil:
		return new(transport.Payload), nil
	}
	sys := f.actor.System()
	p, err := sys.Route(reflect.TypeOf(o.Reply)).Wire().Encode(o.Reply, nil, sys.types.MaxSize, buffer)
	if err != nil {
		return nil, registry.Refusal{Err: err}
	}
	return &p, nil
}

func (f *followed) Defer(ctx context.Context, until time.Time, attempts int) (bool, error) {
	return f.receipt.Defer(ctx, until, attempts)
}

// HoldBack and Resume pass on that the message waits for its key.
func (f *followed) HoldBack(key string) {
	if r, ok := f.receipt.(transport.FlowReceipt); ok {
		r.HoldBack(key)
	}
}

func (f *followed) Resume() {
	if r, ok := f.receipt.(transport.FlowReceipt); ok {
		r.Resume()
	}
}

func (f *followed) Release(ctx context.Context) error { return f.receipt.Release(ctx) }
