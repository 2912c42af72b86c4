package broker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/internal/roster"
)

// A side queue has messages that were moved out of a subscription's queue or an inbox, since no
// running node took them. There is one for each type's messages with no key, as move.go explains,
// and ordered ones for the rest, as divert.go does. Each has a record of its
// own in the roster, and lasts as long as its main queue: no driver can say that it is empty,
// or that no node is about to add to it. Its messages are handled as if they came from the main queue.

const sideInfix = ".waiting." // between the prefix and a hash

// side is what a side queue is for.
type side struct {
	main Queue
	typ  string // as the roster has it; empty for an ordered one
}

func (b *Broker) sideQueue(main roster.Queue, typ string) Queue {
	hash := xxhash.Sum64String(fmt.Sprintf("%d:%s%d:%s%s", len(main.Topic), main.Topic, len(main.Name), main.Name, typ))
	return Queue{Topic: fmt.Sprintf("%s%s%016x", b.prefix, sideInfix, hash), Name: main.Name, Sole: true}
}

// maxDepth is how many ordered side queues can follow one another. Each type that comes back before the others takes one more.
const maxDepth = 8

// orderedSides returns those that a queue can have, each the side queue of the one before.
func (b *Broker) orderedSides(main roster.Queue) []Queue {
	sides := make([]Queue, maxDepth)
	for i := range sides {
		q := b.sideQueue(main, "")
		if q.Ordered = true; b.isInbox(main) {
			q.Name = broadcastPrefix + inboxQueue // which no subscription can be called
		}
		sides[i], main = q, rosterQueueOf(q)
	}
	return sides
}

// chain is a feed's place among the ordered side queues of its queue, whether those exist or not.
type chain struct {
	previous roster.Queue   // from which its messages were diverted, if they were
	next     Queue          // to which it diverts them
	later    []roster.Queue // that one and the rest; empty if it cannot divert
}

func (b *Broker) chainOf(main, source Queue) (c chain) {
	all := append([]Queue{main}, b.orderedSides(rosterQueueOf(main))...)
	at := slices.Index(all, source)
	if at > 0 {
		c.previous = rosterQueueOf(all[at-1])
	}
	if at < 0 || at == maxDepth || main.Temporary || main.ForHandler() || !b.profile.Features.Order {
		return c
	}
	c.next = all[at+1]
	for _, q := range all[at+1:] {
		c.later = append(c.later, rosterQueueOf(q))
	}
	return c
}

func (b *Broker) isSide(topic string) bool { return strings.HasPrefix(topic, b.prefix+sideInfix) }

func (f *feed) isSide() bool { return f.source != f.queue }

// recordedSides returns the side queues of a queue, each with its type.
func (b *Broker) recordedSides(view *roster.View, main roster.Queue) map[Queue]string {
	sides := map[Queue]string{}
	for _, c := range view.Known(main) {
		if q := b.sideQueue(main, c.Type); len(view.Known(rosterQueueOf(q))) > 0 {
			sides[q] = c.Type
		}
	}
	for _, q := range b.orderedSides(main) {
		if len(view.Known(rosterQueueOf(q))) > 0 {
			sides[q] = ""
		}
	}
	return sides
}

// sidesOf returns the side queues that the endpoint should consume, given its main ones: the ordered ones,
// those whose type it takes, and those whose type has been retired, which any node can dispose of.
func (l *listener) sidesOf(mains map[Queue]string) map[Queue]side {
	if l.endpoint.Kind != transport.Subscription {
		return nil
	}
	b, wanted := l.broker, map[Queue]side{}
	view := b.roster.Latest()
	for main := range mains {
		for q, typ := range b.recordedSides(view, rosterQueueOf(main)) {
			l.sides.Store(q, side{main, typ})
		}
	}
	for key, value := range l.sides.Range {
		q, _ := key.(Queue)
		s, _ := value.(side)
		if _, consumes := mains[s.main]; consumes && (q.Ordered || l.claimsIn(s) != nil || view.IsRetired(rosterQueueOf(s.main), claimOf("", s.typ))) {
			wanted[q] = s
		}
	}
	return wanted
}

// claimsIn returns what the endpoint takes from a side queue, or nil.
func (l *listener) claimsIn(s side) []roster.Claim {
	claims := l.broker.claims("", *l.types.Load())
	if i := slices.IndexFunc(claims, claimOf("", s.typ).Matches); i >= 0 {
		return claims[i : i+1]
	}
	return nil
}

// watchSides starts and withdraws the feeds of side queues, after each refresh of the roster.
func (b *Broker) watchSides() {
	for {
		select {
		case <-b.sideNews:
		case <-b.drain.Done():
			return
		}
		err := guard.Call(func() error { return b.consumeInboxSides(b.drain) })
		for _, l := range b.listening() {
			err = errors.Join(err, guard.Call(func() error { return l.reconcileSides(b.drain) }))
		}
		if err == nil || b.drain.Err() != nil {
			b.sideTrouble.Store(nil)
		} else if b.sideTrouble.Swap(&err) == nil {
			b.log(slog.LevelWarn, "not consuming a side queue; trying again", "error", err)
		}
	}
}

func (l *listener) reconcileSides(ctx context.Context) (err error) {
	hasAny := false
	l.sides.Range(func(_, _ any) bool { hasAny = true; return false }) // the refresh has noted them, for the roles
	if !hasAny {
		return nil
	}
	b := l.broker
	b.turn.Lock()
	defer b.turn.Unlock()
	wanted := l.sidesOf(l.queues())
	for q, f := range l.feeds {
		if _, stays := wanted[q]; f.isSide() && !stays {
			f.stop()
		}
	}
	for q, s := range wanted {
		if failure := l.consume(ctx, s.main, q, ""); failure != nil {
			err = failure
		}
	}
	return err
}

// consumeInboxSides starts the feeds of the inbox's side queues, once there are any.
func (b *Broker) consumeInboxSides(ctx context.Context) error {
	inbox := b.inboxOf(b.host.Load().Node)
	for _, side := range b.orderedSides(rosterQueueOf(inbox)) {
		if len(b.roster.Latest().Known(rosterQueueOf(side))) == 0 {
			continue
		} else if err := b.consumeInboxSide(ctx, inbox, side); err != nil {
			return err
		}
	}
	return nil
}

func (b *Broker) consumeInboxSide(ctx context.Context, inbox, side Queue) error {
	b.turn.Lock()
	defer b.turn.Unlock()
	if b.inbox == nil || slices.Contains(b.inboxSides, side) || ctx.Err() != nil {
		return nil
	}
	_, err := b.startFeed(ctx, inbox, side, fetching{prefetch: spare}, b.deliverFromInbox)
	if err == nil {
		b.inboxSides = append(b.inboxSides, side)
	}
	return err
}
