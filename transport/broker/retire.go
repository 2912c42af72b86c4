package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport/internal/roster"
)

// RetireType says that no build of a subscription takes a type any more. It fails while
// a running node takes the type. A queue from which the subscription then takes nothing is
// emptied and deleted, which takes more than an [AckDeadline]. In any other, the type's messages stay
// until a node reaches them, so a build that takes the type again handles those that are left.
// Either way they are dropped, but one that was sent to this subscription alone becomes a dead letter.
// A node that starts to consume one of the queues waits for the call, and a send to one that is being emptied is refused.
//
// An empty subscription stands for the type's handler. What waits in its queues, or has been
// sent To nodes that no longer have one, becomes dead letters.
func (b *Broker) RetireType(ctx context.Context, subscription, wireName string) error {
	if b.ctx.Err() != nil {
		return b.errClosed()
	}
	pick := func(view *roster.View, q roster.Queue) []roster.Claim {
		actor := ""
		if b.isInbox(q) {
			actor = subscription
		} else if q.Name != subscription && (subscription != "" || !strings.HasPrefix(q.Name, handlerPrefix)) {
			return nil
		}
		return slices.DeleteFunc(view.Known(q), func(c roster.Claim) bool {
			return c.Actor != actor || c.Type != wireName && c.AliasOf != wireName
		})
	}
	doing := "retiring " + wireName + " in"
	if err := b.roster.CheckNoTaker(ctx, pick); err != nil { // first, so that no other node waits for a call that fails
		return b.explain(doing, b.rosterBox(), err)
	}
	view := b.roster.Latest()
	queues := slices.DeleteFunc(view.Queues(), func(q roster.Queue) bool { return len(pick(view, q)) == 0 })
	if len(queues) == 0 {
		return b.invalidf("no build of subscription %q has recorded a type %q; Health gives the names of what waits", subscription, wireName)
	}
	var deletionErr error
	err := b.roster.WhileRetiring(ctx, queues, pick, func() error {
		if err := b.roster.Retire(ctx, pick); err != nil {
			return err
		}
		b.tellFeeds()
		deletionErr = b.deleteUntaken(ctx, queues)
		return nil
	})
	return cmp.Or(b.explain(doing, b.rosterBox(), err), deletionErr)
}

// deleteUntaken empties and deletes those of the queues from which no build takes anything, and their side queues.
func (b *Broker) deleteUntaken(ctx context.Context, queues []roster.Queue) error {
	view := b.roster.Latest()
	for _, q := range queues {
		if b.isInbox(q) || b.isSide(q.Topic) || len(view.Taken(q)) > 0 {
			continue
		}
		sides := b.recordedSides(view, q)
		if err := b.salvageTopic(ctx, Queue{Topic: q.Topic, Name: q.Name}, sides); err != nil {
			return err
		}
		unwanted := []string{q.Topic}
		for side := range sides {
			unwanted = append(unwanted, side.Topic)
		}
		if err := b.removeQueues(ctx, q.Name, unwanted); err != nil {
			return err
		}
	}
	return nil
}

// awaitRetirements is called before the endpoint consumes a queue that RetireType could be about to delete.
func (l *listener) awaitRetirements(ctx context.Context) error {
	var queues []roster.Queue
	for q := range l.queues() {
		if !q.Temporary {
			queues = append(queues, rosterQueueOf(q))
		}
	}
	if queues == nil {
		return nil
	}
	return l.broker.explain("waiting for a call of RetireType in", l.broker.rosterBox(), l.broker.roster.AwaitRetirements(ctx, queues))
}

// checkStays refuses a message for one queue alone, if that would be deleted with it.
func (b *Broker) checkStays(ctx context.Context, q Queue) error {
	if q.Name == "" || q.Sole || q.Temporary {
		return nil
	}
	if !b.roster.IsBeingDeleted(ctx, rosterQueueOf(q)) {
		return nil
	}
	b.topology.forget()
	return sentinel.Invalidf("%w: a call of RetireType is deleting the queue", sentinel.ErrNoHandler)
}

// DeleteSubscription stops a subscription from collecting, and deletes what it has: on the
// topics that any build of it has recorded, on those of the registered types, and on these.
// It fails while a running node has the subscription.
func (b *Broker) DeleteSubscription(ctx context.Context, name string, topics ...string) error {
	if name == "" || isReserved(name) {
		return b.invalidf("%q is no subscription's name", name)
	}
	view, err := b.roster.Read(ctx)
	if err != nil {
		return b.explain("reading", b.rosterBox(), err)
	}
	if err := b.checkStopped(ctx, view, name); err != nil {
		return err
	}
	topics = slices.AppendSeq(slices.Clip(topics), maps.Keys(b.catalogue.Load().byTopic))
	for _, q := range view.Queues() {
		if q.Name == name && !b.isInbox(q) {
			topics = append(topics, q.Topic)
		}
	}
	if err := b.removeQueues(ctx, name, topics); err != nil {
		return err
	}
	err = b.roster.Retire(ctx, func(view *roster.View, q roster.Queue) []roster.Claim { // only an inbox's claims name their actor
		return slices.DeleteFunc(view.Taken(q), func(c roster.Claim) bool { return c.Actor != name })
	})
	b.tellFeeds()
	return b.explain("writing to", b.rosterBox(), err)
}

// checkStopped fails if a node runs a subscription, since it would miss what is published while its queues are gone.
func (b *Broker) checkStopped(ctx context.Context, view *roster.View, name string) error {
	isIts := func(q roster.Queue) bool { return q.Name == name && !b.isInbox(q) }
	if !slices.ContainsFunc(view.Queues(), isIts) && !slices.ContainsFunc(slices.Collect(maps.Keys(b.roles())), isIts) {
		return nil // with no write to the roster, which there may be none of
	}
	err := b.roster.CheckNoTaker(ctx, func(view *roster.View, q roster.Queue) []roster.Claim {
		if !isIts(q) {
			return nil
		}
		return view.Known(q)
	})
	if errors.Is(err, sentinel.ErrInvalid) && !errors.Is(err, ErrNotFound) {
		return fmt.Errorf("%s: deleting subscription %q: %w, or call RetireType if only one of its types is gone", b.Name(), name, err)
	}
	return b.explain("deleting "+name+" from", b.rosterBox(), err)
}

// removeQueues deletes a subscription's queues on some topics, and their records.
func (b *Broker) removeQueues(ctx context.Context, name string, topics []string) error {
	defer b.topology.forget()
	for _, topic := range slices.Compact(slices.Sorted(slices.Values(topics))) {
		for _, ordered := range slices.Compact([]bool{false, b.profile.Features.Order}) {
			q := Queue{Topic: topic, Name: name, Ordered: ordered, Sole: b.isSide(topic)}
			if err := b.driver.Remove(ctx, q); err != nil {
				return b.explain("removing", q, err)
			}
		}
	}
	err := b.roster.Forget(ctx, func(q roster.Queue) bool { return q.Name == name && slices.Contains(topics, q.Topic) })
	return b.explain("deleting from", b.rosterBox(), err)
}
