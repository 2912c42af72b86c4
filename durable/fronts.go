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

// readyKinds are conditions for the ready rows that have no flow key, and for those that have one. Each kind
// has an index by priority and seq. The first kind's is also that of each flow, so it costs a type with no FlowKey nothing more.
var readyKinds = []string{`state = 4 AND flow_key = 0`, `state + 0 = 4 AND flow_key <> 0`}

// firstReady selects the first ready rows that meet a condition. The columns include priority and seq, and the lock may be empty.
func firstReady(columns string, condition, limit query, lock string) query {
	var parts []query
	for _, kind := range readyKinds {
		parts = append(parts, sqlf(`SELECT `+columns+` FROM @messages WHERE `+kind+` AND ? ORDER BY priority, seq ? `+lock, condition, limit))
	}
	return sqlf(`? ORDER BY priority, seq ?`, unionOf(parts), limit)
}

// onlyOne is a limit for firstReady.
var onlyOne = sqlf(`LIMIT 1`)

// findFronts reads one entry of each index for each priority.
func (t *txn) findFronts(queues []string) (f fronts) {
	for _, queue := range queues {
		for p, more := (place{priority: math.MinInt32}), true; more; {
			more = false
			q := firstReady(`priority, seq`, sqlf(`queue = ? AND priority > ?`, queue, p.priority), onlyOne, "")
			t.query(q.text, q.args, func(scan scanner) {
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
const fromStart = `queue = ? AND (priority, seq) >= (start.priority, start.seq) AND priority <= start.priority`

// selectReady returns queries for the first ready rows of a queue that meet a condition, and have a priority or one of these marks.
func (t *txn) selectReady(f fronts, queue string, marks []int64, condition query, limit int) []query {
	most := sqlf(`LIMIT ?`, limit)
	if t.store.dialect.OneWriter {
		parts := []query{firstReady(sized, sqlf(`queue = ? AND priority > 0 AND ?`, queue, condition), most, "")}
		if marks != nil {
			parts = append(parts, firstReady(sized, sqlf(`queue = ? AND priority ? AND ?`, queue, t.store.amongNumbers(marks), condition), most, ""))
		}
		return parts
	}
	condition = sqlf(fromStart+` AND (start.priority > 0 OR start.priority = ANY(?)) AND ?`, queue, arrayOfNumbers(marks), condition)
	return []query{sqlf(`SELECT m.* FROM ?, LATERAL (?) AS m ?`, t.starts(f, queue), firstReady(sized, condition, most, `{skip locked}`), most)}
}

// moveFronts finds where they are now.
func (t *txn) moveFronts(f fronts, queues []string, moved *fronts) {
	for _, queue := range queues {
		first := firstReady(`priority, seq`, sqlf(fromStart, queue), onlyOne, "")
		t.send(sqlf(`SELECT priority, (SELECT seq FROM (?) AS first) FROM ?`, first, t.starts(f, queue)), func(scan scanner) {
			var priority int
			var seq sql.NullInt64
			if scan(&priority, &seq); seq.Valid {
				moved.add(queue, place{priority: priority, seq: seq.Int64})
			}
		})
	}
}
