package durable

import (
	"cmp"
	"context"
	"slices"

	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
)

// Listen implements transport.Transport. A subscription is recorded, and collects
// messages from then on until [Store.DeleteSubscription], whether it runs or not.
func (s *Store) Listen(ctx context.Context, e transport.Endpoint, consumer transport.Consumer) (transport.Listener, error) {
	if e.Kind != transport.Subscription && e.Kind != transport.Handler {
		return nil, sentinel.Unsupportedf("a store cannot broadcast to every node; leave out EveryNode, or give each node's subscription its own name")
	}
	if e.NoDuplicates {
		return nil, sentinel.Unsupportedf("NoDuplicates cannot see the messages that wait in a store; send them with actors.ID, or use Distinct")
	}
	if candidate, isSingleton := consumer.(router.Candidate); isSingleton {
		return s.listenForSingleton(e, candidate), nil
	}
	l := &listener{store: s, endpoint: e, consumer: consumer}
	l.capacity.most = min(cmp.Or(e.Flow.Capacity, maxHolds), cmp.Or(e.Prefetch, maxHolds), maxHolds)
	if err := l.SetTypes(ctx, e.Types); err != nil {
		l.Close(nil)
		return nil, err
	}
	return l, nil
}

type listener struct {
	store    *Store
	endpoint transport.Endpoint
	consumer transport.Consumer

	// Guarded by the keeper's lock:
	sources  []*source
	capacity capacity
}

func (l *listener) SetTypes(ctx context.Context, types []string) error {
	e := l.endpoint
	if slices.ContainsFunc(append([]string{e.Name}, types...), func(name string) bool { return !storable(name) }) {
		return invalidf("the names of an actor and its types must be 1 to 500 bytes of text")
	}
	if e.Kind == transport.Handler {
		names := l.store.withAliases(types)
		if e.Flow.Debounces && len(names) > 1 {
			return sentinel.Unsupportedf("Debounce cannot tell which message is the newest, since a store gives a handler a queue for each type and Alias, "+
				"and this has %q; use Subscribe and Publish, since a subscription has one queue, or handle one type with no Alias", names)
		}
		for _, typ := range names {
			l.consume(handlerPrefix+typ, nil)
		}
		return nil
	}
	// In this order, so that DeleteSubscription either finds it running, or comes before it is recorded.
	l.consume(subscriptionPrefix+e.Name, &intake{subscription: e.Name, general: e.General, types: l.store.withAliases(types)})
	return l.store.do(ctx, func(t *txn) {
		for _, typ := range types {
			t.run(`INSERT INTO @subscriptions (type, name) VALUES (?, ?) ON CONFLICT DO NOTHING`, typ, e.Name)
		}
	})
}

// consume gives each queue a source, but those of an Entities one for all, so that a key's commands keep their order.
func (l *listener) consume(queue string, in *intake) {
	e, k := l.endpoint, &l.store.keeper
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, s := range l.sources {
		if isKnown := slices.Contains(s.wanted, queue); isKnown || e.Keyed {
			if s.setIntake(in); !isKnown {
				s.wanted = append(slices.Clip(s.wanted), queue)
			}
			return
		}
	}
	s := &source{wanted: []string{queue}, intake: in, base: 2 * min(e.AtOnce, maxAhead), most: e.Prefetch, flows: newFlows(e.Flow, &l.capacity)}
	if e.Keyed {
		s.tenure = &tenure{name: e.Name, entities: l.consumer, onFree: k.wantSync}
		if set, isDurable := l.store.entitySets.Load(e.Name); isDurable {
			s.set, s.cells = set.(*entitySet), map[int64]*cell{} //nolint:forcetypeassert // it holds nothing else
		}
	} else {
		s.isFallback = e.General && e.Kind == transport.Handler
	}
	if e.Delayed || e.Flow.Debounces {
		s.base += maxAhead // they wait in the mailbox
	}
	s.deliver = func(ctx context.Context, h *hold) (transport.Held, error) {
		return l.consumer.Deliver(ctx, h.message(), h, transport.Block)
	}
	l.sources = append(l.sources, s)
	k.add(s)
}

func (l *listener) Close(*transport.RemoteError) { l.close((*source).stop) }

func (l *listener) Withdraw(context.Context, bool) { l.close((*source).close) }

func (l *listener) close(how func(*source)) {
	k := &l.store.keeper
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, s := range l.sources {
		how(s)
	}
}
