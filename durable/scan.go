package durable

import (
	"maps"
	"slices"
)

const (
	scanPage  = 2000 // rows that one scan goes on by
	maxFills  = 128  // lines that it reads more of
	sweepPage = 1000 // blocks that it deletes
	maxKnown  = 1000 // keys that it names
)

// scan is one read of the keyed rows of a consumer's shards, to bring its lines up to date. It reads no message.
type scan struct {
	cursor            int64
	since, sweptSince snapshot
	page              int             // 0 while the lines are full
	toFill            map[int64]int64 // the first unread seq, by key
	depth             int
	known             []int64 // the keys that have lines; nil if they are many, or there is no room for more
	peek              *peek   // or nil

	// What came of it:
	filled    map[int64][]place
	hasSwept  bool
	unblocked []int64
	found     []lineRow
	count     int // of the page's rows, in any shard
	last      int64
}

// newScan needs the keeper's lock.
func newScan(ls *lines, hasRoom bool) *scan {
	s := &scan{cursor: ls.cursor, last: ls.cursor, since: ls.since, sweptSince: ls.sweptSince, depth: ls.depth()}
	if !ls.isFull() {
		s.page = scanPage
	}
	if hasRoom && len(ls.byKey) <= maxKnown {
		s.known = slices.AppendSeq(make([]int64, 0, len(ls.byKey)), maps.Keys(ls.byKey))
	}
	if len(ls.toRead) > 0 {
		s.toFill, s.filled = map[int64]int64{}, map[int64][]place{}
	}
	for key, l := range ls.toRead {
		if len(s.toFill) == maxFills {
			break
		}
		s.toFill[key] = l.unread
	}
	return s
}

// scan reads new rows last. A key's earlier rows committed before its later ones were sent, so it finds every row that must precede one that it has filled a line with.
func (t *txn) scan(s *scan, queues []string, shards shardSet, sweeps bool) {
	t.fill(s, queues)
	if s.peek != nil {
		t.peek(s.peek, s.cursor, queues, shards)
	}
	if s.hasSwept = sweeps && (s.page > 0 || s.peek != nil); s.hasSwept {
		ended := sqlf(`SELECT seq FROM (?) AS ended LIMIT ?`, selectEndedBlocks(s.sweptSince, sqlf(`queue IN (?) AND ?`, listOf(queues), shards.holds())), sweepPage)
		t.send(sqlf(`DELETE FROM @blocks WHERE seq ? AND ? RETURNING key_hash`, t.store.among(ended), t.claims.isValid()), collect(&s.unblocked))
	}
	t.send(sqlf(`SELECT seq, key_hash, priority, flow_key, CASE WHEN ? THEN NOT ? ELSE 1 = 0 END FROM (?) AS found`,
		shards.holds(), isBlockedIn(queues, `found.key_hash`), t.selectNewRows(s, queues)), func(scan scanner) {
		var row lineRow
		var isOwn bool
		if scan(&row.seq, &row.key, &row.priority, &row.flow, &isOwn); isOwn {
			s.found = append(s.found, row)
		}
		if row.seq > s.cursor {
			s.count, s.last = s.count+1, max(s.last, row.seq)
		}
	})
}

// selectNewRows selects the next page, and any rows before it that have committed late.
func (t *txn) selectNewRows(s *scan, queues []string) query {
	const columns = `seq, key_hash, priority, flow_key`
	var pages []query
	for _, queue := range queues {
		pages = append(pages, sqlf(`SELECT `+columns+` FROM @messages WHERE state = 6 AND ? ORDER BY queue, seq LIMIT ?`,
			t.store.equalAndFrom(`queue`, sqlf(`?`, queue), s.cursor+1), s.page))
	}
	rows := []query{sqlf(`? ORDER BY seq LIMIT ?`, unionOf(pages), s.page)}
	if s.since.isTaken() {
		rows = append(rows, writtenSince(s.since, columns, `@messages`, sqlf(`queue IN (?) AND state + 0 = 6 AND seq + 0 <= ?`, listOf(queues), s.cursor)))
	}
	return unionOf(rows)
}

// selectNewLines selects the first row of each key among those that has neither a line nor a block, and so no earlier row.
func (t *txn) selectNewLines(s *scan, queues []string, shards shardSet) query {
	firsts := sqlf(`SELECT min(seq) FROM (?) AS found WHERE ? AND key_hash NOT IN (?) GROUP BY key_hash HAVING NOT ?`,
		t.selectNewRows(s, queues), shards.holds(), t.store.selectNumbers(s.known), isBlockedIn(queues, `found.key_hash`))
	return sqlf(`SELECT `+sized+` FROM @messages WHERE seq ?`, t.store.among(firsts))
}

// fill reads the next rows of the lines that have run out. Those past the cursor are left to the scan.
func (t *txn) fill(s *scan, queues []string) {
	var rows [][]any
	for key, from := range s.toFill {
		for _, queue := range queues {
			rows = append(rows, []any{queue, key, from})
		}
	}
	if rows == nil {
		return
	}
	next := sqlf(`SELECT n.seq FROM @messages AS n WHERE n.state = 6 AND n.key_hash = v.key_hash AND ? AND NOT ?
		ORDER BY n.queue, n.seq LIMIT ?`,
		t.store.equalAndFrom(`n.queue`, sqlf(`v.queue`), sqlf(`v.unread`)), isBlockedIn(queues, `v.key_hash`), s.depth)
	q := sqlf(`SELECT m.seq, m.key_hash, m.priority, m.flow_key FROM {rows} CROSS JOIN @messages AS m WHERE m.seq ?`, t.store.among(next))
	t.forRows([]column{{"queue", text}, {"key_hash", number}, {"unread", number}}, rows, q.text, q.args, func(scan scanner) {
		var row lineRow
		if scan(&row.seq, &row.key, &row.priority, &row.flow); row.seq <= s.cursor {
			s.filled[row.key] = append(s.filled[row.key], row.place)
		}
	})
}

// pass moves the cursor to a row that was leased before the scan could see it, unless the page has ended short of that.
func (s *scan) pass(seq int64) {
	if s.count < s.page {
		s.last = max(s.last, seq)
	}
}

// apply returns the causes that are left. It needs the keeper's lock.
func (s *scan) apply(ls *lines, seen snapshot, left cause) cause {
	for key := range s.toFill {
		ls.fill(key, s.filled[key], s.depth)
	}
	for _, key := range s.unblocked {
		ls.reread(key)
	}
	for _, row := range s.found {
		ls.add(row)
	}
	if s.peek != nil {
		s.peek.apply(ls, s.cursor)
	}
	ls.cursor, ls.since, ls.isBehind = s.last, seen, s.count >= s.page
	if left |= keyedRows; !ls.isBehind {
		left &^= keyedRows
	}
	if s.hasSwept && len(s.unblocked) < sweepPage {
		ls.sweptSince, left = seen, left&^endedBlocks
	}
	return left
}
