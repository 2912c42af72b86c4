package durable

import (
	"maps"
	"slices"
	"strings"
)

// A published message is copied for each subscription of its type. To read those first would cost a round trip, so a
// transaction goes by what the last one read, and its insert takes nothing unless that still holds. Its sends then try again.

// subscribedQueues is a query for those that collect a type.
const subscribedQueues = `SELECT '` + subscriptionPrefix + `' || name FROM @subscriptions WHERE type = ?`

// findSubscribers sets those of the published types. It does not guess for parcels that go with an outcome, which cannot try again.
func (t *txn) findSubscribers(parcels, withOutcomes []*parcel) {
	isRemembered := t.isPipelined()
	for _, p := range withOutcomes {
		p.queues(func(typ string) []string {
			t.subscribers[typ], isRemembered = nil, false
			return nil
		})
	}
	for _, p := range parcels {
		queues := p.queues(func(typ string) []string {
			known, _ := t.store.subscribers.Load(typ)
			t.subscribers[typ], _ = known.([]string)
			return t.subscribers[typ]
		})
		isRemembered = isRemembered && queues != nil // or it might have no row to be checked with
	}
	if t.guessesSubscribers = isRemembered && len(t.subscribers) > 0; isRemembered {
		return
	}
	found := map[string]*[]string{}
	for typ := range t.subscribers {
		found[typ] = new([]string)
		t.ask(subscribedQueues, []any{typ}, collect(found[typ]))
	}
	if len(found) > 0 {
		t.flush()
	}
	for typ, queues := range found {
		if t.subscribers[typ] = *queues; t.err == nil {
			t.store.subscribers.Store(typ, *queues)
		}
	}
}

// hasTheseSubscribers is a condition that they are as the transaction has guessed.
func (t *txn) hasTheseSubscribers() query {
	var types, names []string
	for typ, queues := range t.subscribers {
		for _, queue := range queues {
			types, names = append(types, typ), append(names, strings.TrimPrefix(queue, subscriptionPrefix))
		}
	}
	return sqlf(`(SELECT count(*) = ? AND bool_and((type, name) IN (SELECT * FROM unnest(CAST(? AS TEXT[]), CAST(? AS TEXT[]))))
		FROM @subscriptions WHERE type = ANY(CAST(? AS TEXT[])))`, len(names), types, names, slices.Collect(maps.Keys(t.subscribers)))
}

// noteWrongGuess says that none of the transaction's sends were stored.
func (t *txn) noteWrongGuess() {
	t.hasGuessedWrong = true
	for typ := range t.subscribers {
		t.store.subscribers.Delete(typ)
	}
}
