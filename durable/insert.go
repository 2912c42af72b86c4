package durable

import (
	"slices"
	"time"
)

// row is a row of messages that is about to be inserted.
type row struct {
	queue    string
	priority int
	key      int64
	flow     int64
	ticket   []byte
	due      micros // 0 for now; if it is negative, that long from now
	envelope []byte
	body     []byte

	id      []byte        // if it is dropped when that has been seen
	window  time.Duration // for which that is remembered
	parcel  *parcel       // which is then told so
	follows fence         // if set, it is inserted only while that row is held
}

// insert puts parcels in their queues, in order. If any needs the clock, that must have been read.
func (t *txn) insert(parcels []*parcel) { t.addRows(t.rowsOf(parcels), false) }

// insertSends is insert for parcels whose subscribers it has found.
func (t *txn) insertSends(parcels []*parcel) { t.addRows(t.rowsOf(parcels), t.guessesSubscribers) }

func (t *txn) rowsOf(parcels []*parcel) (rows []row) {
	for _, p := range parcels {
		rows = t.appendRows(rows, p, fence{})
	}
	return rows
}

// appendRows adds one for each of a parcel's queues.
func (t *txn) appendRows(rows []row, p *parcel, follows fence) []row {
	e := p.stored.GetEnvelope()
	each := row{priority: p.priority(), key: p.keyHash(), flow: p.flowHash(), envelope: encode(p.stored), body: p.body, parcel: p, follows: follows}
	if each.due = -p.waitAt(t.now); each.due != 0 && p.needsClock() {
		each.due = p.at.UnixMicro()
	}
	queues := p.queues(func(typ string) []string { return t.subscribers[typ] })
	p.reached, p.tickets, p.repeats = len(queues), nil, false
	for _, queue := range queues {
		r := each
		if r.queue = queue; p.dedup {
			r.id, r.window = identity(queue, e), t.store.dedupWindowOf(p, t.now)
		}
		if r.ticket = p.ticketIn(queue); r.ticket != nil {
			p.tickets = append(p.tickets, r.ticket)
		}
		rows = append(rows, r)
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
	insertRows  = `INSERT INTO @messages (queue, state, priority, key_hash, flow_key, ticket, created, due, written, envelope, body) `
	insertGiven = insertRows + `SELECT queue, state, priority, nullif(key_hash, 0), flow_key, ticket, {now}, CASE WHEN due < 0 THEN {now} - due ELSE due END, {txid}, envelope, body`
)

// noteRow returns the state of a row that is about to be inserted.
func (t *txn) noteRow(r *row) int {
	switch {
	case r.due != 0:
		t.timers = true
		return scheduled
	case r.key != 0:
		t.touchLine(r.queue, r.key)
	default:
		t.touch(r.queue)
	}
	return firstState(r.key)
}

// addRows leaves out the repeats, and the rows that follow one which has lost its lease.
func (t *txn) addRows(rows []row, checksSubscribers bool) {
	if rows = withoutRepeats(rows); !t.isPipelined() {
		rows = t.withoutSeen(rows)
	}
	columns := []column{
		{"queue", text}, {"state", number}, {"priority", number}, {"key_hash", number}, {"flow_key", number},
		{"ticket", blob}, {"due", number}, {"envelope", blob}, {"body", blob},
	}
	from := ` FROM {rows} WHERE 1 = 1`
	hasIDs, follows := slices.ContainsFunc(rows, func(r row) bool { return r.id != nil }), slices.ContainsFunc(rows, func(r row) bool { return r.follows.lease != 0 })
	isPlain := !hasIDs && !checksSubscribers
	if follows {
		columns, from = append(columns, column{"seq", number}, column{"lease", number}), ifHeld
	}
	if !isPlain {
		columns = append(columns, column{"id", blob}, column{"keep", number})
	}
	var tickets [][]byte
	table := make([][]any, len(rows))
	for i := range rows {
		r := &rows[i]
		if r.ticket != nil && r.parcel.mayReuseID() {
			tickets = append(tickets, r.ticket)
		}
		table[i] = append(make([]any, 0, len(columns)), r.queue, int64(t.noteRow(r)), int64(r.priority), r.key, r.flow, r.ticket, r.due, r.envelope, r.body)
		if follows {
			table[i] = append(table[i], r.follows.seq, r.follows.lease)
		}
		if !isPlain {
			table[i] = append(table[i], r.id, r.window.Microseconds())
		}
	}
	if hasIDs {
		t.beImpatient()
	}
	if isPlain {
		t.forRows(columns, table, insertGiven+from, nil, nil)
	} else {
		guess := sqlf(`1 = 1`)
		if checksSubscribers {
			guess = t.hasTheseSubscribers()
		}
		q := sqlf(`WITH guess AS (SELECT ? AS is_right), v AS (SELECT *`+from+` AND (SELECT is_right FROM guess)),
			fresh AS (`+recordIDs(`v`, mayBeNew)+`),
			added AS (`+insertGiven+` FROM v WHERE id IS NULL OR id IN (SELECT id FROM fresh))
			SELECT id FROM v WHERE id NOT IN (SELECT id FROM fresh) AND id IS NOT NULL UNION ALL SELECT NULL FROM guess WHERE is_right IS NOT TRUE`, guess)
		t.forRows(columns, table, q.text, q.args, t.noteDropped(rows))
	}
	// The result of an earlier use of a row's ID is not its own.
	forList(t, tickets, `DELETE FROM @results WHERE id `+t.store.among(sqlf(`SELECT ticket FROM @messages WHERE ticket {in list}`)).text, nil, nil)
}
