package durable

import (
	"cmp"
	"time"

	"github.com/mailroom/mailroom/internal/wire"
)

// ending is a row that is done with.
type ending struct {
	fence
	queue    string
	mayBlock bool // it may have a block
	ticket   []byte
	forget   []byte // its identity, if it failed
	result   *wire.Ending
	keepFor  time.Duration
}

// finish deletes rows, if they still have their leases. Those are in deleted once it has run.
func (t *txn) finish(endings []ending, deleted map[fence]bool) {
	fences := make([]fence, 0, len(endings))
	var blocking []int64
	for _, e := range endings {
		if !e.isDirect() {
			fences = append(fences, e.fence)
		}
		if e.mayBlock {
			blocking = append(blocking, e.seq)
		}
	}
	t.keepResults(endings)
	if len(fences) > 0 {
		t.send(sqlf(`DELETE FROM @messages WHERE ? RETURNING seq, lease`, t.store.areHeld(fences...)), noteFences(deleted))
	}
	t.unblock(blocking)
}

// ended keeps the result of a row that has been deleted or parked.
func (t *txn) ended(e ending) {
	e.fence = fence{}
	t.keepResults([]ending{e})
}

// ifHeld picks those of some rows whose seq and lease are a row's, which it locks so that this lasts. It takes any that names no lease.
// A direct request names its session, negated, and its generation, and needs the session's lock.
const ifHeld = ` FROM {rows} WHERE CASE WHEN v.lease = 0 THEN 1 = 1 WHEN v.seq < 0 THEN v.lease = (SELECT s.generation FROM @sessions AS s WHERE s.id = -v.seq)
	ELSE v.lease = (SELECT m.lease FROM @messages AS m WHERE m.seq = v.seq {for update}) END`

// keepResults also forgets the IDs of the messages that failed. It passes over a row that has lost its lease, unless it names none.
func (t *txn) keepResults(endings []ending) {
	var forgotten, results [][]any
	var again []ending // a statement can write a row only once
	isListed := map[string]bool{}
	for _, e := range endings {
		if e.ticket != nil && isListed[string(e.ticket)] {
			again = append(again, e)
			continue
		} else if e.ticket != nil {
			isListed[string(e.ticket)], t.results = true, append(t.results, e.ticket)
			t.others = t.others || !e.isDirect() && !t.store.waiters.has(e.ticket) // if there are more elsewhere, their polls find it
			results = append(results, []any{e.seq, e.lease, e.ticket, e.keepFor.Microseconds(), encode(e.result)})
		}
		if e.forget != nil {
			forgotten = append(forgotten, []any{e.seq, e.lease, e.forget})
		}
	}
	columns := []column{{"seq", number}, {"lease", number}, {"id", blob}, {"keep", number}, {"ending", blob}}
	t.forRows(columns[:3], forgotten, `DELETE FROM @seen WHERE id `+t.store.among(sqlf(`SELECT id`+ifHeld)).text, nil, nil)
	t.forRows(columns, results, `INSERT INTO @results (id, expires, ending, written) SELECT id, {now} + keep, ending, CASE WHEN seq < 0 THEN 0 ELSE {txid} END`+ifHeld+`
		ON CONFLICT (id) DO UPDATE SET expires = excluded.expires, ending = excluded.ending, written = excluded.written`, nil, nil)
	if again != nil {
		t.keepResults(again)
	}
}

// cancel ends the rows that meet a condition, unless a handler has committed them or a durable entity has them, and reports whether there
// were any. Their results are kept for so long or, if that is 0, for as long as each has asked.
func (t *txn) cancel(condition query, keep time.Duration) bool {
	var endings []ending
	var seqs []int64
	t.send(sqlf(`DELETE FROM @messages WHERE ? AND state <> 3 AND (state <> 2 OR due >= 0) RETURNING seq, queue, ticket, attempts, envelope`, condition), func(scan scanner) {
		e := ending{result: &wire.Ending{Cancelled: true}}
		var seq int64
		var envelope []byte
		scan(&seq, &e.queue, &e.ticket, &e.result.Attempts, &envelope)
		stored := decodeStored(envelope)
		e.forget, e.keepFor = idToFree(e.queue, stored.GetEnvelope(), e.ticket), cmp.Or(keep, keepFor(stored))
		endings, seqs = append(endings, e), append(seqs, seq)
	})
	t.flush()
	t.keepResults(endings)
	t.unblock(seqs)
	return len(endings) > 0
}

func hasTicket(ticket []byte) query { return sqlf(`ticket = ?`, ticket) }

// keepFor returns how long a message's result is kept.
func keepFor(stored *wire.Stored) time.Duration {
	return cmp.Or(time.Duration(stored.GetKeepNanos()), time.Hour)
}
