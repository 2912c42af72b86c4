package durable

import (
	"database/sql"
	"math"
	"time"
)

// step bounds the rows that one transaction moves or cleans up, so that sends never wait long.
const step = 500

const never = micros(math.MaxInt64)

// timerFront is where the rows that wait for a time begin. See [snapshot].
type timerFront struct {
	due   micros
	since snapshot
}

// isTimed is a condition for those rows.
func (f timerFront) isTimed() query {
	if !f.since.isTaken() {
		return sqlf(`state < 2`)
	}
	return sqlf(`state < 2 AND due >= least(?, (SELECT min(due) FROM (?) AS added))`, f.due, writtenSince(f.since, `due`, `@messages`, sqlf(`state + 0 < 2`)))
}

// advance moves the rows whose time has come. It needs the lock of chores, so that they join their lines in order.
func (t *txn) advance(front timerFront) {
	var joining []row
	var leaving, retries []int64
	size, placeOf := 0, map[int64]int{}
	t.send(sqlf(`SELECT seq, queue, state, priority, ticket, coalesce(length(body), 0), CASE WHEN state = 0 THEN envelope END FROM @messages
		WHERE ? AND due <= ? ORDER BY due, seq LIMIT ? {skip locked}`, front.isTimed(), t.now, step), func(scan scanner) {
		var r row
		var seq int64
		var state, length int
		switch scan(&seq, &r.queue, &state, &r.priority, &r.ticket, &length, &r.envelope); {
		case state == waiting:
			retries, t.others = append(retries, seq), true
			t.touch(r.queue)
		case size <= maxBatchBytes: // it gets a new seq, and so a place at the back
			r.parcel = &parcel{stored: decodeStored(r.envelope)}
			r.key, placeOf[seq], size = r.parcel.keyHash(), len(joining), size+length
			joining, leaving = append(joining, r), append(leaving, seq)
		}
	})
	if t.flush(); retries != nil {
		t.send(sqlf(`UPDATE @messages SET state = 4, written = {txid} WHERE seq ?`, t.store.amongNumbers(retries)), nil)
	}
	if leaving != nil {
		t.send(sqlf(`DELETE FROM @messages WHERE seq ? RETURNING seq, body`, t.store.amongNumbers(leaving)), func(scan scanner) {
			var seq int64
			var body []byte
			scan(&seq, &body)
			joining[placeOf[seq]].body = body
		})
		t.flush()
		t.addRows(joining)
	}
	t.fireSchedules()
}

// outlook is when there will be something to do, and whether the members have changed.
type outlook struct {
	now, rows, schedules micros
	sessions             micros // when the first of another node runs out
	epoch                micros
}

func (o *outlook) next() micros { return min(o.rows, o.schedules) }

func (o *outlook) until(t micros) time.Duration {
	return time.Duration(min(max(t, o.now)-o.now, time.Hour.Microseconds())) * time.Microsecond
}

// lookAhead has filled in its result once it has run.
func (t *txn) lookAhead(front timerFront) *outlook {
	o := &outlook{rows: never, schedules: never, sessions: never}
	t.send(sqlf(`SELECT {now}, latest, (SELECT min(due) FROM @messages WHERE ?), (SELECT min(due) FROM @schedules WHERE paused = 0),
		(SELECT min(expires) FROM @sessions WHERE id <> ?) FROM @epoch`, front.isTimed(), t.claims.id), func(scan scanner) {
		var times [3]sql.NullInt64
		scan(&o.now, &o.epoch, &times[0], &times[1], &times[2])
		for i, into := range []*micros{&o.rows, &o.schedules, &o.sessions} {
			if times[i].Valid {
				*into = times[i].Int64
			}
		}
	})
	return o
}
