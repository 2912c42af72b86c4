package broker

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/transport"
)

// spare is the default prefetch, beyond the messages that a mailbox can run at once.
const spare = 256

// listener is an endpoint, and the feeds of its queues.
type listener struct {
	broker   *Broker
	endpoint transport.Endpoint
	consumer transport.Consumer
	seat     *seat // of Entities, unless the broker shares out their keys
	since    time.Time
	types    atomic.Pointer[[]string]
	feeds    map[Queue]*feed // guarded by the broker's turn
	retired  sync.Map        // each retiredType that it has logged; the roster has them all

	found     sync.Map // its former queues that exist
	endSearch func()   // for the others; guarded by the broker's turn

	sides sync.Map // each side queue that it has read of, to its side; they outlast a loss of the roster
}

// Listen implements transport.Transport. A subscription's queue collects messages
// from then on until [Broker.DeleteSubscription], whether it runs or not.
func (b *Broker) Listen(ctx context.Context, e transport.Endpoint, consumer transport.Consumer) (transport.Listener, error) {
	switch {
	case e.Keyed && !b.profile.Features.Entities:
		return nil, b.unsupportedf("cannot keep a key on one node, which Entities need; use Handle with OrderedBy")
	case e.Kind == transport.Subscription && isReserved(e.Name):
		return nil, b.invalidf("a subscription's name cannot begin with %q or %q", handlerPrefix, broadcastPrefix)
	}
	if err := b.checkTopics(e.Topics...); err != nil {
		return nil, err
	}
	if err := b.declareNow(ctx, b.letterBox()); err != nil {
		return nil, err
	}
	l := &listener{broker: b, endpoint: e, consumer: consumer, since: time.Now(), feeds: map[Queue]*feed{}, endSearch: func() {}}
	l.types.Store(&e.Types)
	if e.Keyed && !b.profile.SharesKeys {
		var err error
		if l.seat, err = l.startSeat(ctx); err != nil {
			return nil, err
		}
	}
	b.mu.Lock()
	b.listeners[l] = struct{}{}
	b.mu.Unlock()
	b.usesRoster.Store(true)
	if err := l.SetTypes(ctx, e.Types); err != nil {
		l.Close(nil)
		return nil, err
	}
	return l, nil
}

func (l *listener) takes(typ string) bool { return slices.Contains(*l.types.Load(), typ) }

func (l *listener) SetTypes(ctx context.Context, types []string) error {
	b := l.broker
	b.turn.Lock()
	defer b.turn.Unlock()
	if err := l.checkOneQueue(types); err != nil {
		return err
	}
	l.types.Store(&types)
	if err := l.awaitRetirements(ctx); err != nil {
		return err
	}
	if err := b.openInbox(ctx); err != nil {
		return err
	}
	b.tellFeeds()
	if err := cmp.Or(b.yield(ctx, l), l.reconcile(ctx)); err != nil {
		return err
	}
	l.startSearch()
	return l.record(ctx)
}

// yield has the handlers of interfaces leave, or take back, the types of a handler.
func (b *Broker) yield(ctx context.Context, to *listener) (err error) {
	for _, l := range b.listening() {
		if to.endpoint.Kind == transport.Handler && l.endpoint.Kind == transport.Handler && l.endpoint.General && l != to {
			err = errors.Join(err, l.reconcile(ctx))
		}
	}
	return err
}

// listening returns the listeners, or none once the system drains.
func (b *Broker) listening() []*listener {
	if b.drain.Err() != nil {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Collect(maps.Keys(b.listeners))
}

// handlerOf returns which of the listeners handles a type, or nil.
func handlerOf(listeners []*listener, typ string) (found *listener) {
	for _, l := range listeners {
		if l.endpoint.Kind == transport.Handler && l.takes(typ) && (found == nil || !l.endpoint.General) {
			found = l
		}
	}
	return found
}

// queues returns what the endpoint should be consuming, each with its type if it is a handler's.
func (l *listener) queues() map[Queue]string { return l.queuesAmong(l.broker.listening()) }

func (l *listener) queuesAmong(others []*listener) map[Queue]string {
	b, e, queues := l.broker, &l.endpoint, map[Queue]string{}
	if !slices.Contains(others, l) {
		return nil
	}
	for _, name := range *l.types.Load() {
		t := b.catalogue.Load().byName[name]
		if e.Kind != transport.Handler {
			name = ""
		} else if e.General && !handlerOf(others, name).endpoint.General {
			continue
		}
		for _, topic := range append([]string{""}, e.Topics...) {
			queues[b.queueOf(e.Kind, e.Name, &t.Type, topic)] = name
		}
		for _, q := range l.formerQueues(&t.Type) {
			if l.hasFound(q) {
				queues[q] = name
			}
		}
	}
	maps.DeleteFunc(queues, func(q Queue, _ string) bool { // one keyed type orders its whole queue
		ordered := q
		ordered.Ordered = true
		_, both := queues[ordered]
		return both && !q.Ordered
	})
	return queues
}

// reconcile starts and withdraws feeds, in the broker's turn.
func (l *listener) reconcile(ctx context.Context) error {
	b, e, wanted := l.broker, &l.endpoint, l.queues()
	for q, f := range l.feeds {
		if f.isSide() {
			continue
		}
		if ordered := (Queue{Topic: q.Topic, Name: q.Name, Ordered: true, Temporary: q.Temporary}); !q.Ordered {
			if _, changes := wanted[ordered]; changes {
				return b.invalidf("%s is in use with no order; Register the types that have a Key before %q subscribes", q, e.Name)
			}
		}
		if _, stays := wanted[q]; !stays {
			f.stop()
		}
	}
	for q, typ := range wanted {
		if err := l.consume(ctx, q, q, typ); err != nil {
			return err
		}
	}
	return nil
}

// consume starts a feed of source, which is q or a side queue of it, unless one runs. It is called in the broker's turn.
func (l *listener) consume(ctx context.Context, q, source Queue, handles string) error {
	if f := l.feeds[source]; f != nil && f.intake.Err() == nil {
		return nil
	}
	e := &l.endpoint
	prefetch := cmp.Or(e.Prefetch, min(e.AtOnce+spare, 65535))
	if e.Delayed && e.Prefetch == 0 { // they wait in the mailbox
		prefetch = min(prefetch+4*spare, 65535)
	}
	f, err := l.broker.startFeed(ctx, q, source, fetching{prefetch, e.Prefetch != 0, l.seat}, func(ctx context.Context, h *hold) error {
		if l.isCopy(h, handles) {
			return nil
		}
		return l.deliver(ctx, h, handles)
	})
	if err == nil {
		l.feeds[source] = f
	}
	return err
}

// Withdraw stops the inbox from keeping messages for a subscription that has been stopped for good.
func (l *listener) Withdraw(ctx context.Context, forGood bool) {
	b := l.broker
	withdraw(ctx, l.leave(ctx))
	if actor := l.inboxActor(); forGood && actor != "" {
		b.roster.RetireSoon(rosterQueueOf(b.inboxOf(b.host.Load().Node)), b.claims(actor, *l.types.Load()))
	}
}

// Close waits for the feeds, so that a successor of the same name finds them gone.
func (l *listener) Close(*transport.RemoteError) {
	ctx, cancel := context.WithTimeout(l.broker.ctx, closeLimit)
	defer cancel()
	feeds := l.leave(ctx)
	withdraw(ctx, feeds)
	finish(ctx, feeds)
	if l.seat != nil {
		l.seat.leave(ctx)
	}
}

func (l *listener) leave(ctx context.Context) []*feed {
	b := l.broker
	b.turn.Lock()
	defer b.turn.Unlock()
	b.mu.Lock()
	delete(b.listeners, l)
	b.mu.Unlock()
	l.endSearch()
	if l.seat != nil {
		l.seat.withdraw()
	}
	for _, f := range l.feeds {
		f.stop()
	}
	b.roster.Changed()
	if err := b.yield(ctx, l); err != nil {
		b.log(slog.LevelError, "a handler of an interface could not take over a type", "actor", l.endpoint.Name, "error", err)
	}
	return slices.Collect(maps.Values(l.feeds))
}
