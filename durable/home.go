package durable

import (
	"math/rand/v2"
	"time"

	"github.com/mailroom/mailroom/transport"
)

// homeFor is how long a node keeps a queue of Entities once it has none of its rows.
const homeFor = time.Second

// home is a source's claim to be the one that runs a queue of Entities. An entity
// keeps its state between messages, which is right only if it has had them all.
//
// So each stay of the queue here has a lease. Another node can start a key only once this one's row of
// it is free, so the term ends with the first of its rows' leases.
type home struct {
	queue    string // or, for an interface, a name for all its queues
	holder   int64
	entities transport.Consumer

	// Guarded by the keeper's lock:
	term *transport.Term
	stay *transport.Lease // nil while the queue is elsewhere
}

// sighting is what a round has found out about a home.
type sighting struct {
	isInUse                 bool // its source holds rows
	wasElsewhere, isClaimed bool
	at                      micros
}

func newHome(e transport.Endpoint, entities transport.Consumer) *home {
	h := &home{queue: "entities:" + e.Name, holder: 1 + rand.Int64N(1<<62), entities: entities}
	if !e.General && len(e.Types) == 1 {
		h.queue = handlerPrefix + e.Types[0]
	}
	return h
}

func (h *home) add(t *txn) {
	t.exec(`INSERT INTO @homes (queue, holder, expires) VALUES (?, 0, 0) ON CONFLICT DO NOTHING`, h.queue)
}

// takeHome makes the queue's home this source's, if it has rows to claim, and the home is its own already or has lapsed.
func (t *txn) takeHome(c *claim) (isTaken bool) {
	h, queue := c.source.home, c.source.queue
	t.query(`SELECT holder, {now} FROM @homes WHERE queue = ? AND (holder = ? OR expires <= {now})
		AND (`+anySuspect+` OR EXISTS (SELECT 1 FROM @messages WHERE queue = ? AND state = 4)) {skip locked}`, []any{h.queue, h.holder, queue, queue}, func(scan scanner) {
		var holder int64
		scan(&holder, &c.home.at)
		c.home.wasElsewhere, c.home.isClaimed, isTaken = c.home.wasElsewhere || holder != h.holder, true, true
	})
	if isTaken {
		t.run(`UPDATE @homes SET holder = ?, expires = {now} + ? WHERE queue = ?`, h.holder, homeFor.Microseconds(), h.queue)
	}
	return isTaken
}

func (p *plan) sightingOf(h *home) *sighting {
	if p.homes == nil {
		p.homes = map[*home]*sighting{}
	}
	if p.homes[h] == nil {
		p.homes[h] = new(sighting)
	}
	return p.homes[h]
}

// lookAtHomes finds those that another node has taken, and keeps those in use, since a move would cancel their handlers.
func (t *txn) lookAtHomes(p *plan) {
	for h, seen := range p.homes {
		t.ask(`SELECT count(*) FROM @homes WHERE queue = ? AND holder = ?`, []any{h.queue, h.holder}, func(scan scanner) {
			var count int
			scan(&count)
			seen.wasElsewhere = seen.wasElsewhere || count == 0
		})
		if seen.isInUse {
			t.run(`UPDATE @homes SET expires = {now} + ? WHERE queue = ? AND holder = ?`, homeFor.Microseconds(), h.queue, h.holder)
		}
	}
}

// settleHomes begins, renews and ends stays after a round, with the lock held. It returns the entities that have lost one.
func (k *keeper) settleHomes(p *plan, start time.Time, err error) (evicted []transport.Consumer) {
	for h, seen := range p.homes {
		if h.stay != nil && (seen.wasElsewhere || h.term.IsOver()) {
			h.stay.GiveUp()
			h.stay, evicted = nil, append(evicted, h.entities)
		}
		if err != nil || !seen.isClaimed && (!p.look || h.term == nil) {
			continue
		}
		if until := k.firstExpiry(h, start.Add(k.store.lease)); h.term == nil || !h.term.Renew(until) {
			if h.stay != nil {
				evicted = append(evicted, h.entities)
			}
			h.term, h.stay = transport.NewTerm(until), nil
		}
		if h.stay == nil && seen.isClaimed {
			h.stay = transport.NewLease(uint64(seen.at), h.term, nil) //nolint:gosec // it is a time after 1970
		}
	}
	return evicted
}

// firstExpiry returns when the first lease of a row that runs under the home's term ends, or else latest.
func (k *keeper) firstExpiry(h *home, latest time.Time) time.Time {
	for _, s := range k.sources {
		if s.home != h {
			continue
		}
		for _, row := range s.holds {
			if row.validUntil.Before(latest) && !row.stay.HasLapsed() {
				latest = row.validUntil
			}
		}
	}
	return latest
}

// Lease implements transport.LeasedReceipt.
func (h *hold) Lease(string) *transport.Lease { return h.stay }
