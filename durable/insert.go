package durable

import (
	"slices"
	"time"

	"github.com/mailroom/mailroom/transport"
)

// row is a row of messages that is about to be inserted.
type row struct {
	queue        string
	state        int
	priority     int
	line, ticket []byte
	due          micros
	envelope     []byte
	body         []byte

	id     []byte  // if it is dropped when that has been seen
	parcel *parcel // which is then told so
}

// insert puts parcels in their queues, in order. If any is for later, the clock must have been read.
func (t *txn) insert(parcels []*parcel) {
	t.findSubscribers(parcels)
	var rows []row
	for _, p := range parcels {
		e, due := p.stored.GetEnvelope(), p.due(t.now)
		queues := p.queues(func(typ string) []string { return t.subscribers[typ] })
		p.reached, p.tickets, p.repeats = len(queues), nil, false
		for _, queue := range queues {
			r := row{queue: queue, state: ready, priority: p.priority(), due: due, envelope: encode(p.stored), body: p.body, parcel: p}
			switch {
			case p.isFuture():
				r.ticket = futureTicket(e.GetId())
			case p.want() != transport.Nothing:
				r.ticket = identity(queue, e)
			}
			if r.ticket != nil {
				p.tickets = append(p.tickets, r.ticket)
			}
			if p.dedup {
				r.id = identity(queue, e)
			}
			rows = append(rows, r.placed())
		}
	}
	t.addRows(rows)
}

// findSubscribers reads those of the published types that it has yet to, in one round trip.
func (t *txn) findSubscribers(parcels []*parcel) {
	isAsked := false
	for _, p := range parcels {
		p.queues(func(typ string) []string {
			if _, isKnown := t.subscribers[typ]; !isKnown {
				t.subscribers[typ], isAsked = nil, true
				t.ask(subscribedQueues, []any{typ}, func(scan scanner) {
					queues := t.subscribers[typ]
					collect(&queues)(scan)
					t.subscribers[typ] = queues
				})
			}
			return nil
		})
	}
	if isAsked {
		t.flush()
	}
}

// placed returns the row with its line, or as one for later.
func (r row) placed() row {
	if r.due != 0 {
		r.state = scheduled
	} else if r.parcel.keyed() {
		r.line = digest(r.queue, r.parcel.stored.GetEnvelope().GetKey())
	}
	return r
}

const (
	insertRows = `INSERT INTO @messages (queue, state, priority, line, ticket, created, due, envelope, body) `

	// A row goes behind any other of its line.
	insertGiven = insertRows + `SELECT queue,
		CASE WHEN state = 4 AND line IS NOT NULL AND (SELECT 1 FROM @messages AS m WHERE m.queue = v.queue AND m.line = v.line LIMIT 1) = 1 THEN 6 ELSE state END,
		priority, line, ticket, {now}, due, envelope, body FROM `
)

// recordIDs returns a statement that records those of a table for the time in its parameter, and returns the ones that are new.
func recordIDs(table string) string {
	return `INSERT INTO @seen AS seen (id, expires) SELECT id, {now} + ? FROM ` + table + ` WHERE id IS NOT NULL
		ON CONFLICT (id) DO UPDATE SET expires = excluded.expires WHERE seen.expires <= {now} RETURNING id`
}

func (t *txn) addRows(rows []row) {
	if rows = withoutRepeats(rows); !t.isPipelined() {
		rows = t.withoutSeen(rows)
	}
	var values [][]any
	var tickets [][]byte
	var crowded []ending // lines that get several rows, the first of which may be dropped
	lines, hasIDs := map[string]int{}, false
	for _, r := range rows {
		if r.line != nil {
			t.lock()
			if lines[string(r.line)]++; lines[string(r.line)] > 1 {
				r.state, crowded = behind, append(crowded, ending{queue: r.queue, line: r.line})
			}
		}
		if t.timers = t.timers || r.state == scheduled; r.state == ready {
			t.touch(r.queue)
		}
		if r.ticket != nil && r.parcel.mayReuseID() {
			tickets = append(tickets, r.ticket)
		}
		hasIDs = hasIDs || r.id != nil
		values = append(values, []any{r.queue, int64(r.state), int64(r.priority), r.line, r.ticket, r.due, r.envelope, r.body, r.id})
	}
	columns := []column{{"queue", text}, {"state", number}, {"priority", number}, {"line", blob}, {"ticket", blob}, {"due", number}, {"envelope", blob}, {"body", blob}, {"id", blob}}
	if hasIDs {
		t.beImpatient()
		t.forRows(columns, values, `WITH v AS (SELECT * FROM {rows}),
			fresh AS (`+recordIDs(`v`)+`),
			added AS (`+insertGiven+`v WHERE id IS NULL OR id IN (SELECT id FROM fresh))
			SELECT id FROM v WHERE id NOT IN (SELECT id FROM fresh) AND id IS NOT NULL`, []any{t.store.dedupWindow.Microseconds()}, noteRepeats(rows))
		t.promote(crowded)
	} else {
		t.forRows(columns, values, insertGiven+`{rows}`, nil, nil)
	}
	// The result of an earlier use of a row's ID is not its own.
	forList(t, tickets, `DELETE FROM @results WHERE id `+t.among(`SELECT ticket FROM @messages WHERE ticket {in list}`), nil, nil)
}

// noteRepeats reads the IDs of the rows that were dropped.
func noteRepeats(rows []row) func(scanner) {
	var byID map[string]*parcel
	return func(scan scanner) {
		if byID == nil {
			byID = map[string]*parcel{}
			for _, r := range rows {
				byID[string(r.id)] = r.parcel
			}
		}
		var id []byte
		if scan(&id); byID[string(id)] != nil {
			byID[string(id)].repeats = true
		}
	}
}

// withoutRepeats drops the rows that have the ID of an earlier one among them.
func withoutRepeats(rows []row) []row {
	isListed := map[string]bool{}
	return slices.DeleteFunc(rows, func(r row) bool {
		isRepeat := r.id != nil && isListed[string(r.id)]
		isListed[string(r.id)], r.parcel.repeats = true, r.parcel.repeats || isRepeat
		return isRepeat
	})
}

// withoutSeen records the rows' IDs and drops those that had been seen, for a database whose insert cannot do that too.
func (t *txn) withoutSeen(rows []row) (kept []row) {
	var ids [][]any
	for _, r := range rows {
		if r.id != nil {
			ids = append(ids, []any{r.id})
			t.beImpatient()
		}
	}
	isNew := map[string]bool{}
	t.forRows([]column{{"id", blob}}, ids, recordIDs(`{rows}`), []any{t.store.dedupWindow.Microseconds()}, func(scan scanner) {
		var id []byte
		scan(&id)
		isNew[string(id)] = true
	})
	for _, r := range rows {
		if r.id != nil && !isNew[string(r.id)] {
			r.parcel.repeats = true
		} else {
			r.id = nil
			kept = append(kept, r)
		}
	}
	return kept
}

const firstSight = `INSERT INTO @seen AS seen (id, expires) VALUES (?, ?)
	ON CONFLICT (id) DO UPDATE SET expires = excluded.expires WHERE seen.expires <= ?`

// firstSight records an ID, and reports whether it was new. The clock must have been read.
func (t *txn) firstSight(id []byte, window time.Duration) bool {
	t.beImpatient()
	return t.exec(firstSight, id, after(t.now, window), t.now)
}
