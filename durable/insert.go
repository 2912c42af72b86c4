package durable

import (
	"cmp"
	"slices"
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

	id      []byte        // if it is dropped when that has been seen
	window  time.Duration // for which that is remembered
	parcel  *parcel       // which is then told so
	follows fence         // the row whose place it takes
}

// insert puts parcels in their queues, in order. If any is for later, the clock must have been read.
func (t *txn) insert(parcels []*parcel) { t.addRows(t.rowsOf(parcels), false) }

// insertSends is insert for parcels whose subscribers it has found.
func (t *txn) insertSends(parcels []*parcel) { t.addRows(t.rowsOf(parcels), t.guessesSubscribers) }

func (t *txn) rowsOf(parcels []*parcel) (rows []row) {
	for _, p := range parcels {
		e := p.stored.GetEnvelope()
		each := row{priority: p.priority(), key: p.keyHash(), due: p.due(t.now), envelope: encode(p.stored), body: p.body, parcel: p}
		queues := p.queues(func(typ string) []string { return t.subscribers[typ] })
		p.reached, p.tickets, p.repeats = len(queues), nil, false
		for _, queue := range queues {
			r := each
			if r.queue = queue; p.dedup {
				r.id, r.window = identity(queue, e), t.store.dedupWindowOf(p, t.now)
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
	return rows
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

func (t *txn) addRows(rows []row, checksSubscribers bool) {
	if rows = withoutRepeats(rows); !t.isPipelined() {
		rows = t.withoutSeen(rows)
	}
	var tickets [][]byte
	hasIDs := false
	columns, table := t.tabulate(rows, []column{{"id", blob}, {"keep", number}}, func(r *row, values []any) []any {
		if hasIDs = hasIDs || r.id != nil; r.ticket != nil && r.parcel.mayReuseID() {
			tickets = append(tickets, r.ticket)
		}
		return append(values, r.id, r.window.Microseconds())
	})
	if hasIDs {
		t.beImpatient()
	}
	if hasIDs || checksSubscribers {
		condition := sqlf(`1 = 1`)
		if checksSubscribers {
			condition = t.hasTheseSubscribers()
		}
		q := sqlf(`WITH v AS (SELECT * FROM {rows} WHERE ?),
			fresh AS (`+recordIDs(`v`, mayBeNew)+`),
			added AS (`+insertGiven+` FROM v WHERE id IS NULL OR id IN (SELECT id FROM fresh))
			SELECT id FROM v WHERE id NOT IN (SELECT id FROM fresh) AND id IS NOT NULL UNION ALL SELECT NULL WHERE NOT EXISTS (SELECT 1 FROM v)`, condition)
		t.forRows(columns, table, q.text, q.args, t.noteDropped(rows))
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
