package durable

import (
	"database/sql"
	"math"

	"github.com/mailroom/mailroom/internal/wire"
)

// step bounds the rows that one transaction moves or cleans up, so that sends never wait long.
const step = 500

const never = micros(math.MaxInt64)

// advance moves the rows whose time has come. It needs
// the lock, so that rows join their lines in order, and it is too late to wait for that.
func (t *txn) advance() {
	if !t.isLocked {
		return
	}
	type dueRow struct {
		row
		fence
		retryAt micros
		size    int
	}
	var due []dueRow
	t.query(`SELECT seq, queue, state, priority, line, ticket, retry_at, lease, coalesce(length(body), 0), envelope FROM @messages
		WHERE state < 4 AND due <= ? ORDER BY due, seq LIMIT ? {skip locked}`, []any{t.now, step}, func(scan scanner) {
		var r dueRow
		scan(&r.seq, &r.queue, &r.state, &r.priority, &r.line, &r.ticket, &r.retryAt, &r.lease, &r.size, &r.envelope)
		due = append(due, r)
	})
	size := 0
	var joining []row
	var leaving []int64
	var settled []ending
	placeOf := map[int64]int{}
	for _, r := range due {
		switch {
		case size > maxBatchBytes:
		case r.state == scheduled: // it gets a new seq, and so a place at the back
			r.state, r.due, r.parcel, size = ready, 0, &parcel{stored: decodeStored(r.envelope)}, size+r.size
			placeOf[r.seq] = len(joining)
			joining, leaving = append(joining, r.placed()), append(leaving, r.seq)
		case r.state == committed:
			settled = append(settled, ending{fence: r.fence, queue: r.queue, line: r.line, ticket: r.ticket, result: new(wire.Ending), keepFor: keepFor(decodeStored(r.envelope))})
		case r.state == leased && r.retryAt > t.now: // its worker died while it waited for a retry
			t.run(`UPDATE @messages SET state = 1, due = retry_at, lease = 0 WHERE seq = ?`, r.seq)
		case r.state == leased: // most deaths are no message's fault, so it takes two to make a suspect
			t.run(`UPDATE @messages SET state = CASE WHEN crashes > 0 THEN 5 ELSE 4 END, crashes = crashes + 1, lease = 0 WHERE seq = ?`, r.seq)
			t.touch(r.queue)
		default:
			t.run(`UPDATE @messages SET state = 4 WHERE seq = ?`, r.seq)
			t.touch(r.queue)
		}
	}
	t.moreDue = len(due) == step || size > maxBatchBytes
	t.finish(settled)
	forList(t, leaving, `DELETE FROM @messages WHERE seq {in list} RETURNING seq, body`, nil, func(scan scanner) {
		var seq int64
		var body []byte
		scan(&seq, &body)
		joining[placeOf[seq]].body = body
	})
	t.flush()
	t.addRows(joining)
	t.fireSchedules()
}

func (t *txn) nextDue() micros {
	next := never
	t.askNextDue(func(due, _ micros) { next = due })
	t.flush()
	return next
}

func (t *txn) askNextDue(use func(due, now micros)) {
	t.ask(`SELECT (SELECT min(due) FROM @messages WHERE state < 4), (SELECT min(due) FROM @schedules WHERE paused = 0), {now}`, nil, func(scan scanner) {
		var rows, schedules sql.NullInt64
		var now micros
		scan(&rows, &schedules, &now)
		next := never
		for _, due := range []sql.NullInt64{rows, schedules} {
			if due.Valid {
				next = min(next, due.Int64)
			}
		}
		use(next, now)
	})
}

// cleanUp deletes some expired rows, and notes whether there may be more. It
// takes more at a time than a transaction can add, so it keeps up under load.
func (t *txn) cleanUp(more *bool) {
	for _, table := range []string{"@seen", "@results"} {
		deleted := 0
		t.ask(`DELETE FROM `+table+` WHERE id `+t.among(`SELECT id FROM `+table+` WHERE expires <= {now} LIMIT ? {skip locked}`)+` RETURNING 1`,
			[]any{2 * maxBatch}, func(scanner) {
				deleted++
				*more = *more || deleted == 2*maxBatch
			})
	}
}
