package durable

import (
	"context"
	"database/sql"
	"slices"
	"strings"
)

// Queues returns how many messages each queue that has any holds. The names are
// "outbox", "handler:" and a wire name, or "subscription:" and a name. It reads every row.
func (s *Store) Queues(ctx context.Context) (map[string]int, error) {
	counts := map[string]int{}
	return counts, s.read(ctx, `SELECT queue, count(*) FROM @messages GROUP BY queue`, nil, func(scan scanner) {
		var queue string
		var count int
		scan(&queue, &count)
		if strings.HasPrefix(queue, lanePrefix) {
			queue = outboxQueue
		}
		counts[queue] += count
	})
}

// inEachIndex returns a query for each state of the rows that wait for a consumer, since each has an index of its own.
func inEachIndex(separator string, part func(state string) query) query {
	return joined(separator, []string{"4", "5", "6"}, part)
}

// hasWork reports whether a queue has rows to claim.
func (t *txn) hasWork(queue string) bool {
	q := sqlf(`SELECT 1 WHERE ?`, inEachIndex(` OR `, func(state string) query {
		return sqlf(`EXISTS (SELECT 1 FROM @messages WHERE queue = ? AND state = `+state+`)`, queue)
	}))
	return t.has(q.text, q.args...)
}

// otherQueues returns the queues with a prefix that have rows to claim, but for some that are known.
// It reads one entry of each index between each two of those, and none of their own, which may be many deleted ones.
func (s *Store) otherQueues(ctx context.Context, prefix string, known []string) (found []string, _ error) {
	// In every collation, these come before and after the names that have the prefix.
	bounds := []string{prefix, string(prefix[0] + 1)}
	for _, queue := range known {
		if strings.HasPrefix(queue, prefix) {
			bounds = append(bounds, queue)
		}
	}
	for isNew := true; isNew; {
		gaps := sqlf(`SELECT low, lead(low) OVER (ORDER BY low) AS high FROM (SELECT column1 AS low FROM (VALUES ?) AS given) AS bounds`,
			joined(`, `, bounds, func(bound string) query { return sqlf(`(CAST(? AS TEXT))`, bound) }))
		q := sqlf(`SELECT ? FROM (?) AS gaps WHERE high IS NOT NULL`, inEachIndex(`, `, func(state string) query {
			return sqlf(`(SELECT min(queue) FROM @messages WHERE state = ` + state + ` AND queue > low AND queue < high)`)
		}), gaps)
		isNew = false
		err := s.read(ctx, q.text, q.args, func(scan scanner) {
			var firsts [3]sql.NullString
			scan(&firsts[0], &firsts[1], &firsts[2])
			for _, first := range firsts {
				if strings.HasPrefix(first.String, prefix) && !slices.Contains(found, first.String) {
					found, bounds, isNew = append(found, first.String), append(bounds, first.String), true
				}
			}
		})
		if err != nil {
			return nil, err
		}
	}
	return found, nil
}
