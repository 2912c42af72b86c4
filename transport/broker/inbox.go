package broker

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/mailroom/mailroom/transport"
)

// openInbox consumes what is sent To this node, in the broker's turn. A node with a
// made-up name has no inbox, since each start would leave one behind.
func (b *Broker) openInbox(ctx context.Context) (err error) {
	host := b.host.Load()
	if b.inbox != nil || !host.Named {
		return nil
	}
	b.inbox, err = b.startFeed(ctx, b.inboxOf(host.Node), b.inboxOf(host.Node), fetching{prefetch: spare}, b.deliverFromInbox)
	if b.manual && errors.Is(err, ErrNotFound) {
		return nil // its users have no need of To
	}
	return err
}

// wireName returns the name under which a type is registered, given any of its names.
func (b *Broker) wireName(typ string) string {
	if t := b.catalogue.Load().byName[typ]; t != nil {
		return t.Name
	}
	return typ
}

// deliverFromInbox offers a message to each actor that it is for. Those are the ones that take its
// type now, and those that took it under this node's name before, since a program starts them one by one.
func (b *Broker) deliverFromInbox(ctx context.Context, h *hold) error {
	e := b.unpack(&h.Delivery)
	if e.kind == kindReply {
		return nil
	}
	e.Node, e.actor = b.host.Load().Node, cmp.Or(h.movedFor, e.actor)
	actors := []string{""} // the handler
	if e.kind == kindPublish {
		var err error
		if actors, err = b.subscribersInInbox(ctx, h, &e); err != nil {
			return err
		} else if len(actors) == 0 {
			return b.turnAway(ctx, h, &e)
		}
	}
	remaining := len(actors) // that have not been retired; the session's turn guards it
	for _, actor := range actors {
		try := func(ctx context.Context, isBehind bool) error {
			if err := b.giveFromInbox(ctx, h, e, actor, isBehind); !errors.Is(err, errRetired) {
				return err
			}
			if remaining--; remaining > 0 {
				return nil
			}
			return b.turnAway(ctx, h, &e)
		}
		if err := h.session.offer(ctx, waiter{hold: h, lane: lane{Actor: actor, Key: e.Key}, claim: claimOf(actor, e.Type), try: try}); err != nil {
			return err
		}
	}
	return nil
}

func (b *Broker) subscribersInInbox(ctx context.Context, h *hold, e *envelope) (actors []string, err error) {
	q, typ := rosterQueueOf(h.session.feed.queue), b.wireName(e.Type)
	view, err := b.roster.For(ctx, q, h.session.feed.since)
	if err != nil {
		return nil, unsure(err)
	}
	for _, claim := range view.Taken(q) {
		if claim.Type == validText(typ) {
			actors = append(actors, claim.Actor)
		}
	}
	for _, l := range b.listening() {
		if l.takes(typ) {
			actors = append(actors, l.inboxActor())
		}
	}
	if b.drain.Err() != nil {
		return nil, b.errClosed()
	}
	actors = slices.DeleteFunc(actors, func(actor string) bool { return actor == "" || e.actor != "" && actor != e.actor })
	return slices.Compact(slices.Sorted(slices.Values(actors))), nil
}

var errRetired = errors.New("the actor no longer takes the type under this node's name")

// giveFromInbox is a waiter's try, for the handler or one subscription. It may also return errRetired.
func (b *Broker) giveFromInbox(ctx context.Context, h *hold, e envelope, actor string, isBehind bool) error {
	f, listeners := h.session.feed, b.listening()
	e.Type = b.wireName(e.Type)
	taker := handlerOf(listeners, e.Type)
	if actor != "" {
		taker = nil
		if i := slices.IndexFunc(listeners, func(l *listener) bool { return l.inboxActor() == actor && l.takes(e.Type) }); i >= 0 {
			taker = listeners[i]
		}
	}
	switch {
	case taker != nil && isBehind:
		return errBehind
	case taker != nil && taker.endpoint.Keyed:
		return b.sendToOwner(ctx, h, &e)
	case taker != nil:
		return taker.give(ctx, h, &e)
	case b.drain.Err() != nil:
		return errLacking
	case h.hasExpired(&e):
		return nil
	case e.Want == transport.Reply && h.at.Add(-h.Age).After(f.since): // its sender should not wait on a node that is up
		return b.turnAway(ctx, h, &e)
	}
	q := rosterQueueOf(f.queue)
	view, err := b.roster.For(ctx, q, f.since)
	switch {
	case err != nil:
		return unsure(err)
	case view.Takes(q, claimOf(actor, e.Type)):
		return errLacking
	}
	return errRetired
}

// sendToOwner passes a command for Entities on to its type's queue, since its key may be any node's.
func (b *Broker) sendToOwner(ctx context.Context, h *hold, e *envelope) error {
	if h.hasExpired(e) {
		return nil
	} else if e.Want == transport.Reply && e.left > 0 {
		e.Deadline = time.Now().Add(e.left - h.waited())
	}
	q := b.queueOf(transport.Handler, "", &b.catalogue.Load().byName[e.Type].Type, "")
	e.only, e.Node = q.Name, ""
	err := b.send(ctx, q, e, true)
	if isFinal(err) {
		return b.turnAway(ctx, h, e)
	}
	return err
}

// turnAway accounts for a targeted message that no actor here takes.
func (b *Broker) turnAway(ctx context.Context, h *hold, e *envelope) error {
	cause := &transport.RemoteError{Node: e.Node, Text: "no actor there takes " + e.Type, Code: transport.CodeNoHandler}
	if e.Want != transport.Reply {
		if err := h.bury(ctx, e, inboxQueue, cause); err != nil {
			return err
		}
	}
	if e.replyTo != "" {
		_ = b.reply(ctx, e.asker(), transport.Result{Err: cause}) // or its sender runs out of time
	}
	return nil
}
