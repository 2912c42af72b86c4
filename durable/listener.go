package durable

import (
	"context"
	"slices"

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
	l := &listener{store: s, endpoint: e, consumer: consumer, sources: map[string]*source{}}
	if e.Keyed && storable(e.Name) {
		l.home = newHome(s, e.Name, consumer)
	}
	return l, l.SetTypes(ctx, e.Types)
}

type listener struct {
	store    *Store
	endpoint transport.Endpoint
	consumer transport.Consumer
	home     *home

	// Guarded by the keeper's lock:
	sources map[string]*source
	closed  bool
}

func (l *listener) SetTypes(ctx context.Context, types []string) error {
	e, k := l.endpoint, &l.store.keeper
	if slices.ContainsFunc(append([]string{e.Name}, types...), func(name string) bool { return !storable(name) }) {
		return invalidf("the names of an actor and its types must be 1 to 500 bytes of text")
	}
	var queues []string
	var in *intake
	if e.Kind == transport.Handler {
		for _, typ := range l.store.withAliases(types) {
			queues = append(queues, handlerPrefix+typ)
		}
	} else {
		queues, in = []string{subscriptionPrefix + e.Name}, &intake{name: e.Name, general: e.General, types: l.store.withAliases(types)}
		err := l.store.do(ctx, func(t *txn) {
			for _, typ := range types {
				t.exec(`INSERT INTO @subscriptions (type, name) VALUES (?, ?) ON CONFLICT DO NOTHING`, typ, e.Name)
			}
			t.addTaker(in)
		})
		if err != nil {
			return err
		}
	}
	if l.home != nil {
		l.home.setQueues(queues)
	}
	for _, queue := range queues {
		s := &source{queue: queue, intake: in, home: l.home, base: 2 * min(e.AtOnce, maxAhead), most: e.Prefetch, fallback: e.General && e.Kind == transport.Handler}
		if e.Delayed {
			s.base += maxAhead // they wait in the mailbox
		}
		s.deliver = func(ctx context.Context, h *hold) (transport.Held, error) {
			return l.consumer.Deliver(ctx, h.message(), h, transport.Block)
		}
		k.mu.Lock()
		known := l.sources[queue]
		if known == nil {
			l.sources[queue] = s
		} else {
			known.intake = in
		}
		k.mu.Unlock()
		if known == nil {
			k.consume(s)
		} else {
			k.hear() // rows may have been set aside for its new types
		}
	}
	return nil
}

func (l *listener) Close(*transport.RemoteError) {
	if l.Withdraw(context.Background(), false); l.home != nil {
		l.store.keeper.mu.Lock()
		defer l.store.keeper.mu.Unlock()
		l.home.close()
	}
}

func (l *listener) Withdraw(context.Context, bool) {
	k := &l.store.keeper
	k.mu.Lock()
	wasOpen := !l.closed
	l.closed = true
	for _, s := range l.sources {
		s.closed = true
	}
	broadcast(&k.changed)
	k.mu.Unlock()
	if wasOpen && l.endpoint.Kind == transport.Subscription {
		k.later(func(t *txn) { t.removeTaker(l.endpoint.Name) })
	}
}
