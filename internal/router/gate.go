package router

import (
	"context"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
)

// gate takes all that is sent with a handler's context, so that none of it is seen before the handler's work is committed.
type gate struct {
	sys  *System
	keep Keep
}

// CloseGate has the sends of ctx's handler go to keep, with their Kind in their address, until open is called.
func (s *System) CloseGate(ctx context.Context, keep Keep) (open func()) {
	note := message.From(ctx).Note()
	before := note.Swap(new(any(&gate{s, keep})))
	return func() { note.Store(before) }
}

func (s *sending) gate() *gate {
	g, _ := s.From.Noted().(*gate)
	return g
}

const ownContext = "give it a context of its own if it need not wait for the commit"

var errRequestAtGate = sentinel.Invalidf("a durable entity's sends go out after its commit, so it cannot await a reply; %s", ownContext)

// take is given a send to an actor or, if that is nil, by its type.
func (g *gate) take(ctx context.Context, sys *System, kind transport.Kind, to *Actor, msg any, opts []SendOption) error {
	if sys != g.sys {
		return sentinel.Invalidf("a durable entity cannot commit a send to another system; %s", ownContext)
	} else if handler, _ := sys.Handler(msg); to != nil && to != handler {
		return sentinel.Invalidf("a durable entity cannot commit a send to the Ref of %q; use Send or Publish, or %s", to.Name(), ownContext)
	}
	return sys.prepare(ctx, msg, opts, func(ctx context.Context, m transport.Message, to transport.Address, via transport.Transport) error {
		to.Kind = kind
		return g.keep(ctx, m, to, via)
	})
}

func takeAll[T any](ctx context.Context, g *gate, sys *System, msgs []T, opts []SendOption) (accepted int, err error) {
	for ; accepted < len(msgs); accepted++ {
		if err = g.take(ctx, sys, transport.Subscription, nil, msgs[accepted], opts); err != nil {
			break
		}
	}
	return accepted, err
}
