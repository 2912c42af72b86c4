package durable

import (
	"database/sql"
	"hash/fnv"
	"math"
	"slices"
)

// A subscription's row whose type this build does not take is set aside. It stays ready, at
// the head of its line, but its priority becomes a negative mark that stands for its type.
// A node claims only the marks of its own types, and the index of ready rows keeps them apart.

func markOf(wireName string) int {
	sum := fnv.New32a()
	_, _ = sum.Write([]byte(wireName))
	return -1 - int(sum.Sum32()>>2)
}

const belowEveryMark = math.MinInt32

// intake is what a subscription takes in this build. It never changes.
type intake struct {
	name    string
	general bool     // it takes an interface, so it may yet gain any type
	types   []string // and their aliases
}

func (in *intake) lacks(typ string) bool { return typ != "" && !slices.Contains(in.types, typ) }

func (in *intake) hasMark(mark int) bool {
	return slices.ContainsFunc(in.types, func(typ string) bool { return markOf(typ) == mark })
}

// ownMarks returns those of the marks in a queue that this build takes.
func (t *txn) ownMarks(queue string, in *intake) (marks []int) {
	for mark := (sql.NullInt64{Int64: belowEveryMark, Valid: true}); mark.Valid && t.err == nil; {
		t.query(`SELECT min(priority) FROM @messages WHERE queue = ? AND state = 4 AND priority > ? AND priority < 0`,
			[]any{queue, mark.Int64}, func(scan scanner) { scan(&mark) })
		if mark.Valid && in.hasMark(int(mark.Int64)) {
			marks = append(marks, int(mark.Int64))
		}
	}
	return marks
}

// setAside returns the claimed rows that this build can take. If there are others, it sets those
// aside, with any that are next in the queue, so that a backlog of them costs few transactions.
func (t *txn) setAside(queue string, in *intake, holds []*hold) []*hold {
	waits, aside := map[string]bool{}, map[int][]int64{}
	isForAnother := func(seq int64, typ string) bool {
		if !in.lacks(typ) {
			return false
		}
		if _, known := waits[typ]; !known {
			waits[typ] = in.general || t.has(`SELECT 1 FROM @subscriptions WHERE type = ? AND name = ?`, typ, in.name)
		}
		if waits[typ] {
			aside[markOf(typ)] = append(aside[markOf(typ)], seq)
		}
		return waits[typ]
	}
	holds = slices.DeleteFunc(holds, func(h *hold) bool { return isForAnother(h.seq, h.decode().GetEnvelope().GetType()) })
	if len(aside) == 0 {
		return holds
	}
	next := map[int64]string{}
	t.query(`SELECT seq, envelope FROM @messages WHERE queue = ? AND state = 4 AND priority > 0 ORDER BY priority, seq LIMIT ? {skip locked}`,
		[]any{queue, step}, func(scan scanner) {
			var seq int64
			var envelope []byte
			scan(&seq, &envelope)
			next[seq] = decodeStored(envelope).GetEnvelope().GetType()
		})
	for seq, typ := range next {
		isForAnother(seq, typ)
	}
	for mark, seqs := range aside {
		forList(t, seqs, `UPDATE @messages SET state = 4, lease = 0, priority = ? WHERE seq {in list}`, []any{mark}, nil)
	}
	t.touch(queue)
	return holds
}
