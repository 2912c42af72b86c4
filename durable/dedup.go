package durable

import (
	"context"
	"database/sql"
	"slices"
	"time"
)

// recordIDs returns a statement that records each id of a table v for the time in its keep, if it meets a condition,
// and returns the ones that are new. It takes them in order, so that two transactions do not wait for each other.
func recordIDs(table, condition string) string {
	return `INSERT INTO @seen AS seen (id, expires) SELECT id, {now} + keep FROM ` + table + ` WHERE ` + condition + ` ORDER BY id
		ON CONFLICT (id) DO UPDATE SET expires = excluded.expires WHERE seen.expires <= {now} RETURNING id`
}

// mayBeNew leaves out a future that is still there, even if its ID has expired. Only a future's ticket differs from its id.
const mayBeNew = `id IS NOT NULL AND (ticket IS NULL OR ticket = id OR (SELECT 1 FROM @messages AS m WHERE m.ticket = v.ticket LIMIT 1) IS NULL)`

const century = 100 * 365 * 24 * time.Hour

// dedupWindowOf returns how long a parcel's ID is remembered. A future's is until it is due, and then for as long as its result.
func (s *Store) dedupWindowOf(p *parcel, now micros) time.Duration {
	if !p.isFuture() {
		return s.dedupWindow
	}
	wait := min(p.waitAt(now), century.Microseconds())
	return time.Duration(wait)*time.Microsecond + min(keepFor(p.stored), century)
}

// noteDropped reads the IDs of the rows that were repeats, or a null if the subscribers were not as guessed.
func (t *txn) noteDropped(rows []row) func(scanner) {
	var byID map[string]*parcel
	return func(scan scanner) {
		if byID == nil {
			byID = map[string]*parcel{}
			for _, r := range rows {
				byID[string(r.id)] = r.parcel
			}
		}
		var id []byte
		if scan(&id); id == nil {
			t.noteWrongGuess()
		} else if p := byID[string(id)]; p != nil {
			p.repeats = true
		}
	}
}

// withoutRepeats drops the rows that have the ID of an earlier one among them.
func withoutRepeats(rows []row) []row {
	isListed := map[string]bool{}
	return slices.DeleteFunc(rows, func(r row) bool {
		if r.id == nil {
			return false
		}
		isRepeat := isListed[string(r.id)]
		isListed[string(r.id)], r.parcel.repeats = true, r.parcel.repeats || isRepeat
		return isRepeat
	})
}

// withoutSeen records the rows' IDs and drops those that had been seen, for a database whose insert cannot do that too.
func (t *txn) withoutSeen(rows []row) (kept []row) {
	var ids [][]any
	for _, r := range rows {
		if r.id != nil {
			ids = append(ids, []any{r.id, r.window.Microseconds(), r.ticket, r.follows.seq, r.follows.lease})
		}
	}
	if ids == nil {
		return rows
	}
	t.beImpatient()
	isNew := map[string]bool{}
	t.forRows([]column{{"id", blob}, {"keep", number}, {"ticket", blob}, {"seq", number}, {"lease", number}}, ids, recordIDs(`(SELECT *`+ifHeld+`) AS v`, mayBeNew), nil, func(scan scanner) {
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

// firstSightIn records an ID in a transaction that is not the keeper's, and reports whether it was new.
func (s *Store) firstSightIn(ctx context.Context, tx *sql.Tx, id []byte, window time.Duration) (isNew bool, _ error) {
	q := sqlf(recordIDs(`(SELECT CAST(? AS {bytes}) AS id, CAST(? AS BIGINT) AS keep) AS v`, `1 = 1`), id, window.Microseconds())
	err := readRows(func(scanner) { isNew = true })(tx.QueryContext(ctx, s.sql(q.text), s.withTime(q.text, q.args, time.Now().UnixMicro())...))
	return isNew, unavailable(err)
}
