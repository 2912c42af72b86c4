package broker

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/internal/roster"
)

// deliver gives the endpoint a message from one of its queues, passes it over, or
// has it wait. A handler's queue is for one type.
func (l *listener) deliver(ctx context.Context, h *hold, handles string) error {
	s := h.session
	e := l.broker.unpack(&h.Delivery)
	if e.only != "" && e.only != s.feed.queue.Name || e.kind == kindPublish && handles != "" || e.kind == kindReply {
		return nil
	}
	line := lane{Key: e.Key}
	if l.isFor(e.Type, handles) && !s.waiting.blocks(line) {
		if isDiverted, err := h.isDiverted(ctx, line); !isDiverted && err == nil {
			return l.giveFromQueue(ctx, h, &e)
		}
	}
	kept := e // only these need outlive the call
	return s.offer(ctx, waiter{hold: h, lane: line, claim: claimOf("", e.Type), try: func(ctx context.Context, isBehind bool) error {
		return l.sort(ctx, h, kept, handles, isBehind)
	}})
}

func (l *listener) isFor(typ, handles string) bool {
	return l.takes(typ) && (handles == "" || handles == typ)
}

func (l *listener) giveFromQueue(ctx context.Context, h *hold, e *envelope) error {
	q := h.session.feed.queue
	if e.Topic = q.Topic; l.endpoint.Keyed {
		if err := h.findTenure(ctx, l.consumer); err != nil || h.tenure == nil {
			return err
		}
	}
	if host := l.broker.host.Load(); q.Temporary && host.Named {
		e.Node = host.Node
	}
	return l.give(ctx, h, e)
}

// sort is a waiter's try, for a message that was not plainly the endpoint's to run at once.
func (l *listener) sort(ctx context.Context, h *hold, e envelope, handles string, isBehind bool) error {
	c := l.broker.catalogue.Load()
	if e.Type == "" {
		sole, err := l.soleType(ctx, c, h.session.feed)
		if err != nil {
			return err
		}
		e.assumeType(c, sole)
	} else if t := c.byName[e.Type]; t != nil {
		e.Type = t.Name
	}
	if !l.isFor(e.Type, handles) && e.Type != "" {
		if passes, err := l.passesOver(ctx, h, &e, c.byName[e.Type]); passes || err != nil {
			return err
		}
	} else if isBehind && e.Type != "" {
		return errBehind
	}
	return l.giveFromQueue(ctx, h, &e) // and its mailbox makes a dead letter of what it does not take
}

// passesOver judges a message of a type that the endpoint does not take. It is passed over,
// or waits for the reason that is returned, or else becomes a dead letter. t is nil unless
// the type is registered here.
func (l *listener) passesOver(ctx context.Context, h *hold, e *envelope, t *carried) (bool, error) {
	b, q, claim := l.broker, l.rosterQueue(h.session.feed.queue), claimOf("", e.Type)
	isSubscription := l.endpoint.Kind == transport.Subscription
	if t != nil && l.willTake(t) {
		return false, errLacking
	}
	isKnown := func(view *roster.View) bool { return t != nil || b.skipUnknown || view.Knows(q, claim) }
	view := b.roster.Latest()
	if isSubscription || !isKnown(view) { // only a subscription's queue can be for a type that this node lacks
		var err error
		if view, err = b.roster.For(ctx, q, h.at); err != nil {
			return false, unsure(err)
		}
	}
	switch {
	case view.Takes(q, claim):
		return false, errLacking
	case e.only != "":
		return false, nil
	case isKnown(view):
		if view.IsRetired(q, claim) {
			l.logRetired(h.session.feed, e.Type)
		}
		return true, nil
	case isSubscription && l.endpoint.General && !l.endpoint.Narrowed && e.kind != "":
		return false, l.meetNewType(ctx, h, view, q, claim)
	}
	return false, nil
}

// retiredType is a type whose messages a queue drops.
type retiredType struct {
	queue Queue
	name  string
}

func (l *listener) logRetired(f *feed, typ string) {
	if _, logged := l.retired.LoadOrStore(retiredType{f.queue, typ}, nil); !logged {
		f.log(slog.LevelWarn, "dropping the messages of a retired type", "type", typ)
	}
}

// willTake reports whether a type that is being registered is about to be added to the endpoint's.
func (l *listener) willTake(t *carried) bool {
	return !t.IsCopy && l.endpoint.Kind != transport.Handler && l.endpoint.Accepts != nil && l.endpoint.Accepts(t.Go)
}

// meetNewType is for a subscription to an interface that meets a type which no build of it has
// recorded. If that was in its backlog, the program may be about to register it, so it is
// recorded as taken. If it has come since the program subscribed, it is a dead letter, and so
// are later ones: else a type that another program has added could hold up this one's keys.
func (l *listener) meetNewType(ctx context.Context, h *hold, view *roster.View, q roster.Queue, claim roster.Claim) error {
	unreadable := roster.Claim{Type: claim.Type, Unreadable: true}
	if view.Knows(q, unreadable) {
		return nil
	}
	if sent := h.at.Add(-h.Age); sent.After(l.since) || h.Age <= 0 {
		_ = l.broker.roster.Amend(ctx, q, roster.Role{Knows: []roster.Claim{unreadable}}) // or it is noted next time
		return nil
	}
	if err := l.broker.roster.Amend(ctx, q, roster.Role{Takes: []roster.Claim{claim}}); err != nil && !l.broker.lacksRoster(err) {
		return unsure(err)
	}
	return errLacking
}

// soleType returns the type of a message that names none, if there can be no doubt.
func (l *listener) soleType(ctx context.Context, c *catalogue, f *feed) (string, error) {
	names := c.onTopic(f.queue.Topic)
	if len(names) == 0 {
		names = *l.types.Load()
	}
	if len(names) != 1 {
		return "", nil
	}
	if q := l.rosterQueue(f.queue); l.isShared(c, f.queue.Topic) {
		view, err := l.broker.roster.For(ctx, q, f.since)
		isUnregistered := func(taken roster.Claim) bool { return taken.AliasOf == "" && c.byName[taken.Type] == nil }
		if err != nil || slices.ContainsFunc(view.Taken(q), isUnregistered) {
			return "", unsure(err)
		}
	}
	return names[0], nil
}

// hasExpired reports whether a message is a request whose time has run out.
func (h *hold) hasExpired(e *envelope) bool {
	return e.Want == transport.Reply && e.left > 0 && e.left <= h.waited()
}

// waited returns how long ago the broker accepted the message, as far as is known.
func (h *hold) waited() time.Duration { return max(h.Age, 0) + time.Since(h.at) }
