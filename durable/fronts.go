package durable

import (
	"database/sql"
	"math"
)

// fronts is where the ready rows of each queue begin, for each priority that has any. See [snapshot].
type fronts struct {
	byQueue map[string][]place
	since   snapshot
}

func (f fronts) isEmpty() bool { return len(f.byQueue) == 0 }

func (f *fronts) add(queue string, p place) {
	if f.byQueue == nil {
		f.byQueue = map[string][]place{}
	}
	f.byQueue[queue] = append(f.byQueue[queue], p)
}

// findFronts reads one entry of the index for each priority.
func (t *txn) findFronts(queues []string) (f fronts) {
	for _, queue := range queues {
		for p, more := (place{priority: math.MinInt32}), true; more; {
			more = false
			t.query(`SELECT priority, seq FROM @messages WHERE queue = ? AND state = 4 AND priority > ? ORDER BY priority, seq LIMIT 1`,
				[]any{queue, p.priority}, func(scan scanner) {
					scan(&p.priority, &p.seq)
					f.add(queue, p)
					more = true
				})
		}
	}
	f.since = t.snapshot
	return f
}

// starts is a table of a queue's fronts, moved back to any rows that have become ready since.
func (t *txn) starts(f fronts, queue string) query {
	var priorities, seqs []int64
	for _, p := range f.byQueue[queue] {
		priorities, seqs = append(priorities, int64(p.priority)), append(seqs, p.seq)
	}
	return sqlf(`(SELECT priority, min(seq) AS seq FROM (SELECT CAST(priority AS INTEGER), seq FROM unnest(?, ?) AS known (priority, seq) UNION ALL ?) AS rows
		GROUP BY priority ORDER BY priority) AS start`, arrayOfNumbers(priorities), arrayOfNumbers(seqs),
		writtenSince(f.since, `priority, seq`, `@messages`, sqlf(`queue = ? AND state + 0 = 4`, queue)))
}

// fromStart picks the ready rows of the priority in start, from its seq on.
const fromStart = `queue = ? AND state = 4 AND (priority, seq) >= (start.priority, start.seq) AND priority <= start.priority`

// selectReady returns queries for the first ready rows of a queue that meet a condition, and have a priority or one of these marks.
func (t *txn) selectReady(f fronts, queue string, marks []int64, condition query, limit int) []query {
	if t.store.dialect.OneWriter {
		const from = `SELECT ` + sized + ` FROM @messages WHERE queue = ? AND state = 4 AND ? AND ? ORDER BY priority, seq LIMIT ?`
		parts := []query{sqlf(from, queue, sqlf(`priority > 0`), condition, limit)}
		if marks != nil {
			parts = append(parts, sqlf(from, queue, sqlf(`priority ?`, t.store.amongNumbers(marks)), condition, limit))
		}
		return parts
	}
	return []query{sqlf(`SELECT m.* FROM ?, LATERAL (SELECT `+sized+` FROM @messages WHERE `+fromStart+` AND (start.priority > 0 OR start.priority = ANY(?)) AND ?
		ORDER BY priority, seq LIMIT ? {skip locked}) AS m LIMIT ?`, t.starts(f, queue), queue, arrayOfNumbers(marks), condition, limit, limit)}
}

// moveFronts finds where they are now.
func (t *txn) moveFronts(f fronts, queues []string, moved *fronts) {
	for _, queue := range queues {
		t.send(sqlf(`SELECT priority, (SELECT seq FROM @messages WHERE `+fromStart+` ORDER BY priority, seq LIMIT 1) FROM ?`, queue, t.starts(f, queue)), func(scan scanner) {
			var priority int
			var seq sql.NullInt64
			if scan(&priority, &seq); seq.Valid {
				moved.add(queue, place{priority, seq.Int64})
			}
		})
	}
}
