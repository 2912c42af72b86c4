package durable

import (
	"database/sql"
)

// This is how a claim reads the ready rows of flows. A search finds the flows that have any, with one entry of the index for each. It
// is made at the start, and when some have had to be forgotten. After that the rows that have been written since tell of the others; see
// [snapshot]. A database with one writer does not record those, so it is searched whenever it may have new rows.

// searchPage is how many fronts one claim searches for in a queue.
const searchPage = 256

// searchStarts returns where a search of each queue begins.
func searchStarts(queues []string) (starts []flowFront) {
	for _, queue := range queues {
		starts = append(starts, flowFront{queue: queue, place: place{flow: -1}})
	}
	return starts
}

// skipScan takes a page of steps in each queue, and returns, once it has run, where those that have more are to go on.
// step is a condition and an order for the rows that follow the one in "last".
func (t *txn) skipScan(starts []flowFront, step string, found, rest *[]flowFront) {
	*rest = nil
	for _, start := range starts {
		next := t.store.lateral(`flow_key, priority, seq`, sqlf(`FROM @messages WHERE queue = ? AND `+step+` LIMIT 1`, start.queue))
		t.send(sqlf(`WITH RECURSIVE last (steps, flow_key, priority, seq) AS (SELECT 0, CAST(? AS BIGINT), CAST(? AS INTEGER), CAST(0 AS BIGINT)
			UNION ALL SELECT last.steps + 1, m.flow_key, m.priority, m.seq FROM last ? WHERE last.steps < ?)
			SELECT steps, flow_key, priority, seq FROM last WHERE steps > 0`, start.flow, start.priority, next, searchPage), func(scan scanner) {
			front, steps := flowFront{queue: start.queue}, 0
			scan(&steps, &front.flow, &front.priority, &front.seq)
			if *found = append(*found, front); steps == searchPage {
				*rest = append(*rest, front)
			}
		})
	}
}

// findFlows follows a claim's lease. It finds where the fronts that were asked are now, and those that are new.
func (t *txn) findFlows(c *claim) {
	ts := c.turns
	var rows [][]any
	for _, a := range ts.asks {
		rows = append(rows, []any{a.queue, int64(a.priority), a.flow, a.seq})
	}
	q := sqlf(`SELECT v.queue, v.priority, v.flow, (SELECT seq ? LIMIT 1) FROM {rows}`, t.fromFront(sqlf(`v.queue`), sqlf(`v.priority`), sqlf(`v.flow`), sqlf(`v.front`), sqlf(`1 = 1`)))
	t.forRows([]column{{"queue", text}, {"priority", number}, {"flow", number}, {"front", number}}, rows, q.text, q.args, func(scan scanner) {
		var key askKey
		var next sql.NullInt64
		scan(&key.queue, &key.priority, &key.flow, &next)
		if a := ts.asks[key]; a != nil {
			a.next = next.Int64
		}
	})
	if ts.since.isTaken() {
		count := 0
		t.send(sqlf(`SELECT queue, flow_key, priority, min(seq) FROM (?) AS added GROUP BY queue, flow_key, priority ORDER BY priority LIMIT ?`,
			readySince(ts.since, c.own), maxFlows), func(scan scanner) {
			var front flowFront
			scan(&front.queue, &front.flow, &front.priority, &front.seq)
			count++
			ts.found, ts.hasLostFlows = append(ts.found, front), count == maxFlows
		})
	} else if c.cause&readyRows != 0 {
		c.cause |= lostFlows
	}
	if !ts.maySearch {
		return
	}
	if ts.hasBegun = ts.toSearch == nil && c.cause&lostFlows != 0; ts.hasBegun {
		ts.toSearch = searchStarts(c.own)
	}
	t.skipScan(ts.toSearch, `state = 4 AND (flow_key, priority) >= (last.flow_key, last.priority + 1) ORDER BY flow_key, priority, seq`, &ts.found, &ts.toSearch)
}

func readySince(since snapshot, queues []string) query {
	return writtenSince(since, `queue, flow_key, priority, seq`, `@messages`, sqlf(`queue IN (?) AND state + 0 = 4`, listOf(queues)))
}

// fromFront follows SELECT and its columns. It has, in order, the ready rows of a front that meet a condition.
func (t *txn) fromFront(queue, priority, flow, seq any, condition query) query {
	if t.store.dialect.OneWriter { // nothing tells it of a row that goes back, and no deleted one is in its way
		seq = 0
	}
	return sqlf(`FROM `+t.store.messagesBy(`n`, `ready`)+` WHERE queue = ? AND state = 4 AND flow_key = ? AND ? AND ? ORDER BY priority, seq`,
		queue, flow, t.store.equalAndFrom(`priority`, sqlf(`?`, priority), seq), condition)
}

// selectAsked returns a query for the rows that are asked of each front and meet a condition, and for so many more of each.
func (t *txn) selectAsked(ts *turns, condition query, more int) query {
	if t.store.dialect.OneWriter { // its LIMIT cannot differ from row to row
		var seqs []int64
		for _, a := range ts.asks {
			q := sqlf(`SELECT seq ? LIMIT ?`, t.fromFront(a.queue, a.priority, a.flow, a.seq, condition), a.count+more)
			t.query(q.text, q.args, collect(&seqs))
		}
		return sqlf(`SELECT `+sized+` FROM @messages WHERE seq ?`, t.store.amongNumbers(seqs))
	}
	var queues []string
	var priorities, keys, seqs, counts []int64
	for _, a := range ts.asks {
		queues, priorities, keys = append(queues, a.queue), append(priorities, int64(a.priority)), append(keys, a.flow)
		seqs, counts = append(seqs, a.seq), append(counts, int64(a.count+more))
	}
	return sqlf(`SELECT m.* FROM unnest(CAST(? AS TEXT[]), ?, ?, ?, ?) AS ask (queue, priority, flow, front, count), LATERAL (SELECT `+sized+` ? LIMIT ask.count {skip locked}) AS m`,
		queues, arrayOfNumbers(priorities), arrayOfNumbers(keys), arrayOfNumbers(seqs), arrayOfNumbers(counts),
		t.fromFront(sqlf(`ask.queue`), sqlf(`ask.priority`), sqlf(`ask.flow`), sqlf(`ask.front`), condition))
}

// selectTurns returns queries for the ready rows of the flows whose turn it is, and for any fresh ones.
func (t *txn) selectTurns(c *claim, condition query) (parts []query) {
	ts := c.turns
	if len(ts.asks) > 0 {
		parts = append(parts, t.selectAsked(ts, condition, 0))
	}
	if ts.fresh > 0 && ts.since.isTaken() {
		fresh := sqlf(`SELECT seq FROM (?) AS added WHERE priority > 0 ORDER BY priority, seq LIMIT ?`, readySince(ts.since, c.own), maxBatch)
		parts = append(parts, sqlf(`SELECT `+sized+` FROM @messages WHERE seq ? AND state + 0 = 4 AND ? ORDER BY priority, seq LIMIT ? {skip locked}`,
			t.store.among(fresh), condition, ts.fresh))
	}
	return parts
}
