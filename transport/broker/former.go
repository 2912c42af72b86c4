package broker

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/internal/roster"
)

// A type's topic and its handler's queue are named after its wire name, so a renamed type
// leaves former queues behind. An alias may as well be only another program's name for
// the type, so those queues are never made: they are consumed once they are found to exist.

// formerQueues returns where the endpoint would have had a type under its aliases.
func (l *listener) formerQueues(t *transport.Type) (queues []Queue) {
	b, e := l.broker, &l.endpoint
	if e.Kind == transport.Broadcast { // its queues end with their nodes
		return nil
	}
	for _, alias := range t.Aliases {
		former := &transport.Type{Name: alias, Topic: alias, Keyed: t.Keyed}
		for _, topic := range append([]string{alias, t.Topic}, e.Topics...) {
			queues = append(queues, b.queueOf(e.Kind, e.Name, former, topic))
		}
		queues = append(queues, b.queueOf(e.Kind, e.Name, t, alias)) // where the dead letters of that topic are replayed
	}
	return slices.DeleteFunc(queues, func(q Queue) bool { return b.checkTopics(q.Topic) != nil })
}

// formerClaims returns the aliases by which the endpoint takes from a topic. The wire name is
// left out, so that retiring the alias retires the whole queue.
func (l *listener) formerClaims(topic string) []roster.Claim {
	return slices.DeleteFunc(l.broker.claims("", *l.types.Load()), func(c roster.Claim) bool { return c.AliasOf == "" || c.Type != validText(topic) })
}

func (l *listener) hasFound(q Queue) bool {
	_, found := l.found.Load(q)
	return found
}

// unfound returns the former queues that the endpoint does not consume.
func (l *listener) unfound() []Queue {
	consumed, queues := l.queues(), map[Queue]struct{}{}
	for _, name := range *l.types.Load() {
		for _, q := range l.formerQueues(&l.broker.catalogue.Load().byName[name].Type) {
			if _, has := consumed[q]; !has && !l.hasFound(q) {
				queues[q] = struct{}{}
			}
		}
	}
	return slices.Collect(maps.Keys(queues))
}

// startSearch is called in the broker's turn, when the types have changed.
func (l *listener) startSearch() {
	b := l.broker
	l.endSearch()
	if len(l.unfound()) == 0 {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if _, listens := b.listeners[l]; listens && b.ctx.Err() == nil {
		ctx, cancel := context.WithCancel(b.drain)
		l.endSearch = cancel
		b.tasks.Go(func() { l.search(ctx) })
	}
}

// search looks once in each deadline, since an old build may make a queue at any time.
func (l *listener) search(ctx context.Context) {
	b, warned := l.broker, map[Queue]bool{}
	for queues := l.unfound(); len(queues) > 0; queues = l.unfound() {
		for _, q := range queues {
			err := guard.Call(func() error { return b.probe(ctx, q) })
			if err == nil {
				err = l.adopt(ctx, q)
			}
			if err != nil && !errors.Is(err, ErrNotFound) && ctx.Err() == nil && !warned[q] {
				warned[q] = true
				b.log(slog.LevelWarn, "the queue of an alias, if there is one, cannot be consumed; trying again", "topic", q.Topic, "queue", q.Name, "error", err)
			}
		}
		if wait.For(ctx, b.deadline) != nil {
			return
		}
	}
}

// probe returns nil if a queue exists and can be consumed.
func (b *Broker) probe(ctx context.Context, q Queue) error {
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	ignore := func(func(any) bool) {}
	s, err := b.driver.Consume(ctx, q, Consumption{Node: b.consumerName(), Prefetch: 1, MaxHeld: 1, Deadline: b.deadline, Lose: ignore, Cede: ignore})
	if err != nil {
		return err
	}
	closing, cancel := context.WithTimeout(b.last, closeLimit)
	defer cancel()
	_ = s.Close(closing, nil) // or what it has fetched comes again after a deadline
	return nil
}

func (l *listener) adopt(ctx context.Context, q Queue) error {
	b := l.broker
	b.turn.Lock()
	defer b.turn.Unlock()
	if err := ctx.Err(); err != nil {
		return err
	}
	l.found.Store(q, nil)
	defer b.roster.Changed()
	err := l.reconcile(ctx)
	if err != nil {
		l.found.Delete(q)
	}
	return err
}

// isCopy reports whether a message in a handler's former queue is surely in its present one
// too. Another program sends to a topic, and so to both. The deadline allows for the clocks.
func (l *listener) isCopy(h *hold, handles string) bool {
	b, f := l.broker, h.session.feed
	if handles == "" || f.queue.Name == handlerPrefix+handles || h.Age <= 0 || !h.at.Add(-h.Age).After(f.since.Add(b.deadline)) {
		return false
	}
	if f.queue.Topic != b.catalogue.Load().byName[handles].Topic && !slices.Contains(l.endpoint.Topics, f.queue.Topic) {
		return false
	}
	e, _ := b.read(&h.Delivery)
	return e.kind == ""
}
