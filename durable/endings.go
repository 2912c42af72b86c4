package durable

import (
	"cmp"
	"context"
	"math/bits"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/mailroom/mailroom/internal/wire"
)

// ending is a row that is done with.
type ending struct {
	fence
	queue   string
	line    []byte
	ticket  []byte
	forget  []byte // its identity, if it failed
	result  *wire.Ending
	keepFor time.Duration
}

func (e ending) needsLock() bool { return e.line != nil || e.forget != nil || e.ticket != nil }

// finish deletes rows, if they still have their leases, and moves their lines on. Those are in its result once it has run.
func (t *txn) finish(endings []ending) map[fence]bool {
	if slices.ContainsFunc(endings, ending.needsLock) {
		t.lock() // so a row that has its lease for the first statement has it for all
	}
	t.keepResults(endings)
	deleted := fenced(t, endings, `DELETE FROM @messages`)
	t.promote(endings)
	return deleted
}

// ended does the same for a row that has been deleted or parked.
func (t *txn) ended(e ending) {
	e.fence = fence{}
	t.keepResults([]ending{e})
	t.promote([]ending{e})
}

// keepResults also forgets the IDs of the messages that failed. It passes over a row that has lost its lease, unless it names none.
func (t *txn) keepResults(endings []ending) {
	const ifHeld = ` FROM {rows} WHERE v.lease = 0 OR v.lease = (SELECT m.lease FROM @messages AS m WHERE m.seq = v.seq)`
	var forgotten, results [][]any
	var again []ending // a statement can write a row only once
	isListed := map[string]bool{}
	for _, e := range endings {
		if e.ticket != nil && isListed[string(e.ticket)] {
			again = append(again, e)
			continue
		} else if e.ticket != nil {
			isListed[string(e.ticket)], t.results = true, true
			results = append(results, []any{e.seq, e.lease, e.ticket, e.keepFor.Microseconds(), encode(e.result)})
		}
		if e.forget != nil {
			forgotten = append(forgotten, []any{e.seq, e.lease, e.forget})
		}
	}
	columns := []column{{"seq", number}, {"lease", number}, {"id", blob}, {"keep", number}, {"ending", blob}}
	t.forRows(columns[:3], forgotten, `DELETE FROM @seen WHERE id `+t.among(`SELECT id`+ifHeld), nil, nil)
	t.forRows(columns, results, `INSERT INTO @results (id, expires, ending) SELECT id, {now} + keep, ending`+ifHeld+`
		ON CONFLICT (id) DO UPDATE SET expires = excluded.expires, ending = excluded.ending`, nil, nil)
	if again != nil {
		t.keepResults(again)
	}
}

// isLine picks the rows of v's line, first to last. Given an equality, PostgreSQL may walk the primary key through another line's backlog.
func (t *txn) isLine() string {
	if t.isPipelined() {
		return `m.line BETWEEN v.line AND v.line ORDER BY m.line, m.seq`
	}
	return `m.line = v.line ORDER BY m.seq`
}

// promote makes the first row of each ending's line ready, if that was behind another.
func (t *txn) promote(endings []ending) {
	var lines [][]any
	for _, e := range endings {
		if e.line != nil {
			lines = append(lines, []any{e.queue, e.line})
			t.touch(e.queue)
		}
	}
	t.forRows([]column{{"queue", text}, {"line", blob}}, lines, `UPDATE @messages SET state = 4 WHERE state = 6 AND seq `+
		t.among(`SELECT (SELECT m.seq FROM @messages AS m WHERE m.queue = v.queue AND `+t.isLine()+` LIMIT 1) FROM {rows}`), nil, nil)
}

// cancel ends the rows that have a ticket, whatever their state, and reports whether there were any.
func (t *txn) cancel(ticket []byte, keepFor time.Duration) bool {
	t.lock()
	var endings []ending
	t.query(`DELETE FROM @messages WHERE ticket = ? AND state <> 3 RETURNING queue, line, attempts, envelope`, []any{ticket}, func(scan scanner) {
		e := ending{ticket: ticket, keepFor: keepFor, result: &wire.Ending{Cancelled: true}}
		var envelope []byte
		scan(&e.queue, &e.line, &e.result.Attempts, &envelope)
		e.forget = identity(e.queue, decodeStored(envelope).GetEnvelope())
		endings = append(endings, e)
	})
	for _, e := range endings {
		t.ended(e)
	}
	return len(endings) > 0
}

// keepFor returns how long a message's result is kept.
func keepFor(stored *wire.Stored) time.Duration {
	return cmp.Or(time.Duration(stored.GetKeepNanos()), time.Hour)
}

// progress is what the store has under a ticket.
type progress struct {
	ending   *wire.Ending // nil until it has ended
	state    int
	attempts int
	due      micros
}

// maxLookup is the most tickets that one query can be for.
const maxLookup = 512

// progressOf leaves out the tickets that the store has nothing under.
func (s *Store) progressOf(ctx context.Context, tickets []any) (map[string]progress, error) {
	size := 1 << bits.Len(uint(len(tickets)-1)) //nolint:gosec // there is one at least. Only a few sizes, so that the queries can be prepared
	tickets = slices.Concat(tickets, slices.Repeat(tickets[:1], size-len(tickets)))
	found, marks := map[string]progress{}, strings.Repeat(", ?", size)[2:]
	// One statement, so that a row which is ending is seen in one place or the other.
	return found, s.read(ctx, `SELECT id, -1, 0, expires, ending FROM @results WHERE id IN (`+marks+`)
		UNION ALL SELECT ticket, state, attempts, due, NULL FROM @messages WHERE ticket IN (`+marks+`)`, slices.Concat(tickets, tickets), func(scan scanner) {
		var p progress
		var ticket, ending []byte
		scan(&ticket, &p.state, &p.attempts, &p.due, &ending)
		if _, hasRow := found[string(ticket)]; p.state < 0 && hasRow {
			return
		} else if p.state < 0 {
			p.ending = new(wire.Ending)
			if err := proto.Unmarshal(ending, p.ending); err != nil {
				p.ending.Error = &wire.Error{Text: []byte("its stored result is damaged")}
			}
		}
		found[string(ticket)] = p
	})
}
