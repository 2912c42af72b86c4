package durable

import (
	"cmp"
	"slices"
)

// A scan reads keyed rows in the order of their seq, so it is slow to pass one flow's backlog, and stops if that fills the lines. While it is
// behind, a source that has flows peeks past its cursor. One claim searches for flows, and the next reads the first rows of those that have few lines.
//
// A key's rows may be of several flows. So a row joins its line only if the one before it has, or is not past the cursor.

// peekDepth is the most rows of one flow that a peek reads.
const peekDepth = 256

// peek is a part of a scan.
type peek struct {
	toSearch []flowFront
	toRead   []flowFront

	// What came of it:
	flows []flowFront
	rows  []peekedRow
}

type peekedRow struct {
	lineRow
	before int64 // the seq of the row that is before it in its line, or 0
}

// isPeeking reports whether a peek has left work for the next.
func (ls *lines) isPeeking() bool {
	return ls.mayPeek() && len(ls.lastPeek.toSearch)+len(ls.lastPeek.toRead) > 0
}

func (ls *lines) mayPeek() bool {
	return ls.flows != nil && (ls.isBehind || ls.isFull()) && ls.flows.countWaiting() < maxFlows && len(ls.byKey) < 2*maxLines
}

// newPeek returns nil if none is called for. It needs the keeper's lock.
func newPeek(ls *lines, queues []string) *peek {
	switch {
	case ls.isPeeking():
		return &peek{toSearch: ls.lastPeek.toSearch, toRead: ls.lastPeek.toRead}
	case ls.mayPeek():
		return &peek{toSearch: searchStarts(queues)}
	}
	return nil
}

func (t *txn) peek(p *peek, cursor int64, queues []string, shards shardSet) {
	const inFlow = `state + 0 = 6 AND flow_key <> 0`
	t.skipScan(p.toSearch, inFlow+` AND flow_key > last.flow_key ORDER BY flow_key, seq`, &p.flows, &p.toSearch)
	if len(p.toRead) == 0 {
		return
	}
	var rows [][]any
	for _, f := range p.toRead {
		rows = append(rows, []any{f.queue, f.flow})
	}
	next := t.store.lateral(`seq, key_hash, priority`, sqlf(`FROM `+t.store.messagesBy(`n`, `in_flow`)+` WHERE queue = v.queue AND `+inFlow+` AND ? ORDER BY flow_key, seq LIMIT ?`,
		t.store.equalAndFrom(`flow_key`, sqlf(`v.flow`), cursor+1), min(max(scanPage/len(rows), 4), peekDepth)))
	q := sqlf(`SELECT m.seq, m.key_hash, m.priority, v.flow, ? FROM {rows} ? WHERE ? AND NOT ?`,
		joined(", ", queues, t.selectRowBefore), next, shards.holds(), isBlockedIn(queues, `m.key_hash`))
	t.forRows([]column{{"queue", text}, {"flow", number}}, rows, q.text, q.args, func(scan scanner) {
		var row peekedRow
		into, before := []any{&row.seq, &row.key, &row.priority, &row.flow}, make([]int64, len(queues))
		for i := range before {
			into = append(into, &before[i])
		}
		scan(into...)
		row.before = slices.Max(before)
		p.rows = append(p.rows, row)
	})
}

// selectRowBefore is the seq of the last row in a queue that has the key of m and is before it, or 0.
func (t *txn) selectRowBefore(queue string) query {
	from := ` FROM ` + t.store.messagesBy(`n`, `line`) + ` WHERE n.state = 6 AND n.key_hash IS NOT NULL AND `
	if t.store.dialect.OneWriter {
		return sqlf(`coalesce((SELECT n.seq`+from+`n.key_hash = m.key_hash AND n.queue = ? AND n.seq < m.seq ORDER BY n.seq DESC LIMIT 1), 0)`, queue)
	}
	// With no equality, only the index of lines can serve it.
	return sqlf(`coalesce((SELECT CASE WHEN n.queue = ? THEN n.seq END`+from+`(n.key_hash, n.queue, n.seq) < (m.key_hash, ?, m.seq) AND n.key_hash >= m.key_hash
		ORDER BY n.key_hash DESC, n.queue DESC, n.seq DESC LIMIT 1), 0)`, queue, queue)
}

// apply follows the rest of its scan, which began at the cursor. It needs the keeper's lock.
func (p *peek) apply(ls *lines, cursor int64) {
	slices.SortFunc(p.rows, func(a, b peekedRow) int { return cmp.Compare(a.seq, b.seq) })
	for _, row := range p.rows {
		if row.before <= cursor || ls.has(row.key, row.before) {
			ls.add(row.lineRow)
		}
	}
	ls.lastPeek = peek{toSearch: p.toSearch, toRead: slices.DeleteFunc(p.flows, func(found flowFront) bool {
		f := ls.flows.byKey[found.flow]
		if f == nil {
			return false
		}
		_, isFull := ls.flows.full[f]
		return isFull || len(f.lines) >= min(max(maxBatch/len(ls.flows.byKey), 1), peekDepth)
	})}
}
