package main

import (
	"context"
	"database/sql"
	"fmt"
	"sync"
	"time"
)

// snapshotRows returns five minutes of keyed messages with IDs, while a transaction stays open in the same database.
func snapshotRows(seed uint64) []row {
	l, at, s := sharedLoad(seed), site{database: postgresDatabase(), nodes: 2}, identifiedSends()
	r := l.row("with a snapshot held open", entrant{"mailroom", func(m *meter) {
		at.create(func(address string) {
			ctx, cancel := context.WithCancel(context.Background())
			defer cancel()
			s.prepare(at, address)
			db, _ := at.connect(address)
			defer db.Close()
			open := must(db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelRepeatableRead}))
			defer open.Rollback() //nolint:errcheck // it has done nothing
			must(open.Exec("SELECT txid_current()"))

			var p progress
			nodes := make([]node, at.nodes)
			spread(at.nodes, at.nodes, new(sync.WaitGroup), func(i int) { nodes[i] = s.start(ctx, at, address, p.count) })
			m.timeCounted(func() (total int) {
				for minute := range 5 {
					count, start := 0, time.Now()
					for time.Since(start) < time.Minute { // in short spans, which keeps the backlog short
						count += l.drive(nodes, &p, 2*time.Second)
					}
					total += count
					m.report(fmt.Sprint("a second in minute ", minute+1), float64(count)/time.Since(start).Seconds())
				}
				return total
			})
			spread(at.nodes, at.nodes, new(sync.WaitGroup), func(i int) { nodes[i].stop() })
			expect("tasks handled", p.handled.Load(), p.sent.Load())
		})
	}})
	r.rounds = 1
	return []row{r}
}
