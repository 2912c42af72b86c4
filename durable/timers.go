package durable

import (
	"math"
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
			r.key, r.flow = r.parcel.keyHash(), r.parcel.flowHash()
			placeOf[seq], size = len(joining), size+length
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
		t.addRows(joining, false)
	}
	t.fireSchedules()
}
