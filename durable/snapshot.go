package durable

import (
	"strconv"
	"strings"
)

// While any transaction of a PostgreSQL database is open, the rows that were deleted since it began stay in the
// indexes. A read from the start of a queue would pass over ever more of them, so each read starts where the last one ended.
//
// But rows do not commit in the order of their seq, and one may go back into its queue. So a row that begins to wait records
// the transaction that made it so, in written, and each read also takes the rows of those that the last one could not see.
// A database with one writer needs none of this.

// snapshot is the transactions that a read could not see. The zero value is for a reader that has yet to read.
type snapshot struct {
	from int64  // this one, and all later
	open string // and these, with commas between them
}

func (s snapshot) isTaken() bool { return s.from > 0 }

// parseSnapshot reads PostgreSQL's "xmin:xmax:open".
func parseSnapshot(text string) snapshot {
	_, text, _ = strings.Cut(text, ":")
	xmax, open, _ := strings.Cut(text, ":")
	from, _ := strconv.ParseInt(xmax, 10, 64)
	return snapshot{from, open}
}

// writtenSince selects from the rows of a table that a snapshot could not see. Write the condition so that no other
// index can serve it, as "state + 0" does. OFFSET keeps the planner from any other join.
// The upper bound leaves out rows that were restored from another server.
func writtenSince(s snapshot, columns, table string, condition query) query {
	return sqlf(`SELECT since.* FROM (SELECT open AS low, open AS high FROM unnest(?) AS open
			UNION ALL SELECT ?, greatest(txid_snapshot_xmax(txid_current_snapshot()), txid_current_if_assigned())) AS unseen,
		LATERAL (SELECT `+columns+` FROM `+table+` WHERE ? AND written > 0 AND written BETWEEN low AND high OFFSET 0) AS since`,
		arrayFrom(s.open), s.from, condition)
}
