package durable

import (
	"database/sql"
	"time"
)

// outlook is when there will be something to do, and whether the members have changed.
type outlook struct {
	now, rows, schedules micros
	sessions             micros // when the first of another node runs out
	epoch                micros

	arrivals  news // what other transactions have added
	unblocked map[string]shardSet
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

// lookAround finds the queues that have something new, so that a node with many need not look at each.
func (t *txn) lookAround(o *outlook, since snapshot) {
	const shardOrNone = `CASE WHEN state = 6 THEN key_hash % 64 ELSE -1 END AS shard`
	q := sqlf(`SELECT DISTINCT queue, key_hash % 64, 1 = 1 FROM (?) AS ended`, selectEndedBlocks(since, sqlf(`1 = 1`)))
	if since.isTaken() {
		q = sqlf(`? UNION SELECT queue, shard, 1 = 0 FROM (?) AS added`, q, writtenSince(since, `queue, `+shardOrNone, `@messages`, sqlf(`state + 0 BETWEEN 4 AND 6`)))
	}
	o.unblocked = map[string]shardSet{}
	t.send(q, func(scan scanner) {
		var queue string
		var shard int64
		var isUnblocked bool
		switch scan(&queue, &shard, &isUnblocked); {
		case isUnblocked:
			o.unblocked[queue] |= oneShard(int(shard))
		case shard < 0:
			o.arrivals.touch(queue)
		default:
			o.arrivals.touchLine(queue, shard)
		}
	})
}
