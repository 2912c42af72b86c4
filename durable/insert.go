package durable

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/mailroom/mailroom/transport"
)

// row is a row of messages that is about to be inserted.
type row struct {
	queue    string
	priority int
	key      int64
	ticket   []byte
	due      micros // 0 for now
	envelope []byte
	body     []byte

	id      []byte  // if it is dropped when that has been seen
	parcel  *parcel // which is then told so
	follows fence   // the row whose place it takes
}

// insert puts parcels in their queues, in order. If any is for later, the clock must have been read.
func (t *txn) insert(parcels []*parcel) {
	t.findSubscribers(parcels)
	var rows []row
	for _, p := range parcels {
		e := p.stored.GetEnvelope()
		each := row{priority: p.priority(), key: p.keyHash(), due: p.due(t.now), envelope: encode(p.stored), body: p.body, parcel: p}
		queues := p.queues(func(typ string) []string { return t.subscribers[typ] })
		p.reached, p.tickets, p.repeats = len(queues), nil, false
		for _, queue := range queues {
			r := each
			if r.queue = queue; p.dedup {
				r.id = identity(queue, e)
			}
			switch {
			case p.isFuture():
				r.ticket = futureTicket(e.GetId())
			case p.want() != transport.Nothing && p.dedup:
				r.ticket = r.id
			case p.want() != transport.Nothing:
				r.ticket = identity(queue, e)
			}
			if r.ticket != nil {
				p.tickets = append(p.tickets, r.ticket)
			}
			rows = append(rows, r)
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

// firstState is that of a row which is due.
func firstState(key int64) int {
	if key != 0 {
		return inLine
	}
	return ready
}

const (
	insertRows  = `INSERT INTO @messages (queue, state, priority, key_hash, ticket, created, due, written, envelope, body) `
	insertGiven = insertRows + `SELECT queue, state, priority, nullif(key_hash, 0), ticket, {now}, due, {txid}, envelope, body`
)

// recordIDs returns a statement that records those of a table for the time in its parameter, and returns the ones that are new.
// It takes them in order, so that two transactions do not wait for each other.
func recordIDs(table string) string {
	return `INSERT INTO @seen AS seen (id, expires) SELECT id, {now} + ? FROM ` + table + ` WHERE id IS NOT NULL ORDER BY id
		ON CONFLICT (id) DO UPDATE SET expires = excluded.expires WHERE seen.expires <= {now} RETURNING id`
}

// tabulate notes that rows are coming, and returns them as a table with some more columns.
func (t *txn) tabulate(rows []row, more []column, valuesOf func(r *row, values []any) []any) (columns []column, table [][]any) {
	columns = append([]column{{"queue", text}, {"state", number}, {"priority", number}, {"key_hash", number}, {"ticket", blob}, {"due", number}, {"envelope", blob}, {"body", blob}}, more...)
	for i := range rows {
		r := &rows[i]
		state := firstState(r.key)
		switch {
		case r.due != 0:
			state, t.timers = scheduled, true
		case r.key != 0:
			t.touchLine(r.queue, r.key)
		default:
			t.touch(r.queue)
		}
		values := append(make([]any, 0, len(columns)), r.queue, int64(state), int64(r.priority), r.key, r.ticket, r.due, r.envelope, r.body)
		table = append(table, valuesOf(r, values))
	}
	return columns, table
}

func (t *txn) addRows(rows []row) {
	if rows = withoutRepeats(rows); !t.isPipelined() {
		rows = t.withoutSeen(rows)
	}
	var tickets [][]byte
	hasIDs := false
	columns, table := t.tabulate(rows, []column{{"id", blob}}, func(r *row, values []any) []any {
		if hasIDs = hasIDs || r.id != nil; r.ticket != nil && r.parcel.mayReuseID() {
			tickets = append(tickets, r.ticket)
		}
		return append(values, r.id)
	})
	if hasIDs {
		t.beImpatient()
		t.forRows(columns, table, `WITH v AS (SELECT * FROM {rows}),
			fresh AS (`+recordIDs(`v`)+`),
			added AS (`+insertGiven+` FROM v WHERE id IS NULL OR id IN (SELECT id FROM fresh))
			SELECT id FROM v WHERE id NOT IN (SELECT id FROM fresh) AND id IS NOT NULL`, []any{t.store.dedupWindow.Microseconds()}, noteRepeats(rows))
	} else {
		t.forRows(columns, table, insertGiven+` FROM {rows}`, nil, nil)
	}
	// The result of an earlier use of a row's ID is not its own.
	forList(t, tickets, `DELETE FROM @results WHERE id `+t.store.among(sqlf(`SELECT ticket FROM @messages WHERE ticket {in list}`)).text, nil, nil)
}

// addSuccessors inserts the rows that take the place of others, in the order of those, unless they have lost their leases.
func (t *txn) addSuccessors(rows []row) {
	slices.SortStableFunc(rows, func(a, b row) int { return cmp.Compare(a.follows.seq, b.follows.seq) })
	columns, table := t.tabulate(rows, []column{{"seq", number}, {"lease", number}}, func(r *row, values []any) []any {
		return append(values, r.follows.seq, r.follows.lease)
	})
	t.forRows(columns, table, insertGiven+ifHeld, nil, nil)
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
		}
	}
	if ids == nil {
		return rows
	}
	t.beImpatient()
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

// firstSight is a statement that records an ID for a time, and changes a row if it was new.
func firstSight(id []byte, window time.Duration) query {
	return sqlf(strings.TrimSuffix(recordIDs(`(SELECT CAST(? AS {bytes}) AS id) AS given`), ` RETURNING id`), window.Microseconds(), id)
}

// firstSight reports whether an ID was new.
func (t *txn) firstSight(id []byte, window time.Duration) bool {
	t.beImpatient()
	q := firstSight(id, window)
	return t.exec(q.text, q.args...)
}

// firstSightIn does the same in a transaction that is not the keeper's.
func (s *Store) firstSightIn(ctx context.Context, tx Tx, id []byte, window time.Duration) (bool, error) {
	return changes(s.execIn(ctx, tx, firstSight(id, window)))
}
