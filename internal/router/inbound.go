package router

import (
	"context"
	"time"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/registry"
	"github.com/mailroom/mailroom/transport"
)

// RecordingReceipt is that of a transport which has its own record of each message until that is settled, as a cluster's
// frame is. If nobody waits for such a message, its mailbox needs no ticket, and the router no memory of its own.
type RecordingReceipt interface {
	transport.LendingReceipt
	transport.InstantReceipt
	// ID returns the one that the message has if its sender gave none.
	ID() string
	// Inbound returns the router's part of the record.
	Inbound() *Inbound
}

// Inbound is a message that has a RecordingReceipt. It is the Origin of its Meta, and the mailbox's message.Sink.
type Inbound struct {
	meta    message.Meta
	wire    *registry.Wire
	receipt RecordingReceipt
}

// Received is for registry.ReceivedOf. It returns nil once the bytes have gone back.
func (in *Inbound) Received() *registry.Received { return borrow(in.receipt, in.wire) }

func borrow(receipt transport.LendingReceipt, w *registry.Wire) *registry.Received {
	if p, ok := receipt.Payload(); ok {
		return &registry.Received{Payload: p, Wire: w}
	}
	return nil
}

// Decode implements message.Origin.
func (in *Inbound) Decode() (any, error) { return in.Received().Decode() }

// ID implements message.Origin.
func (in *Inbound) ID() string { return in.receipt.ID() }

// IsKept implements message.Origin.
func (*Inbound) IsKept() bool { return false }

// Sink implements message.Origin.
func (in *Inbound) Sink() message.Sink { return in }

// IsInstant implements message.Sink.
func (*Inbound) IsInstant() bool { return true }

// Settle implements message.Sink.
func (in *Inbound) Settle(ctx context.Context, o message.Outcome) error {
	result := transport.Result{DeadLettered: o.DeadLettered, IsHandled: o.IsHandled}
	if o.Err != nil {
		result.Err = in.wire.Registry().EncodeError(o.Err)
	}
	return in.receipt.Settle(ctx, result)
}

// Defer implements message.Sink.
func (in *Inbound) Defer(ctx context.Context, until time.Time, attempts int) (bool, error) {
	return in.receipt.Defer(ctx, until, attempts)
}

// Release implements message.Sink.
func (in *Inbound) Release(ctx context.Context) error { return in.receipt.Release(ctx) }
