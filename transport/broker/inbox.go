package broker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/google/uuid"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/internal/wait"
)

// openInbox consumes what is sent To this node, in the broker's turn. A node with a
// made-up name has no inbox, since each start would leave one behind.
func (b *Broker) openInbox(ctx context.Context) (err error) {
	host := b.host.Load()
	if b.inbox != nil || !host.Named {
		return nil
	}
	b.inbox, err = b.startFeed(ctx, b.inboxOf(host.Node), spare, b.deliverFromInbox)
	if b.manual && errors.Is(err, ErrNotFound) {
		return nil // its users have no need of To
	}
	return err
}

// takers returns the endpoints of this node that a targeted message is for.
func (b *Broker) takers(e *envelope) []*listener {
	listeners := b.listening()
	if t := b.catalogue.Load().byName[e.Type]; t != nil {
		e.Type = t.Name
	}
	handler := handlerOf(listeners, e.Type)
	return slices.DeleteFunc(listeners, func(l *listener) bool {
		if e.kind != kindPublish {
			return l != handler
		}
		return l.endpoint.Kind == transport.Handler || !l.takes(e.Type) || e.actor != "" && e.actor != l.endpoint.Name
	})
}

func (b *Broker) deliverFromInbox(ctx context.Context, h *hold) error {
	e := b.unpack(&h.Delivery)
	e.Node = b.host.Load().Node
	takers := b.takers(&e)
	for ; len(takers) == 0 || e.kind == kindPublish && b.isStarting(typeGrace); takers = b.takers(&e) {
		if len(takers) == 0 && !b.isStarting(interfaceGrace) && ctx.Err() == nil && len(b.listening()) > 0 {
			return b.turnAway(ctx, h, &e)
		} else if err := wait.For(ctx, 20*time.Millisecond); err != nil {
			return err
		}
	}
	crashes := h.crashes()
	for _, l := range takers {
		if err := l.give(ctx, h, e, crashes); err != nil {
			return err
		}
	}
	return nil
}

// turnAway accounts for a targeted message that no actor here takes.
func (b *Broker) turnAway(ctx context.Context, h *hold, e *envelope) error {
	cause := &transport.RemoteError{Node: e.Node, Text: fmt.Sprintf("%v for %s", sentinel.ErrNoHandler, e.Type), Code: transport.CodeInvalid}
	if e.Want != transport.Reply {
		l := transport.Letter{Serial: uuid.Must(uuid.NewV7()).String(), Actor: inboxQueue, Err: cause, Time: time.Now()}
		if err := (&receipt{hold: h, typ: e.Type}).Bury(ctx, l); err != nil {
			return err
		}
		b.log(slog.LevelError, "dead letter", "actor", inboxQueue, "id", e.ID(), "error", cause)
	}
	if e.replyTo != "" {
		_ = b.reply(ctx, e.asker(), transport.Result{Err: cause}) // or its sender runs out of time
	}
	return nil
}
