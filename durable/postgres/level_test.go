//go:build unix

package postgres_test

import (
	"context"
	"database/sql"
	"errors"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
)

// startCounting returns a node, and the count of the index entries and rows that its transactions have read, live or dead.
func startCounting(t *testing.T, address string) (node, *atomic.Int64) {
	db, dialect, err := postgres.Connect(address)
	check.OK(t, err)
	var reads atomic.Int64
	var begun sync.Map // the count as each connection's transaction began
	pipeline := dialect.Pipeline
	dialect.Pipeline = func(ctx context.Context, conn *sql.Conn, statements []durable.Statement) (int, error) {
		count := func(use func(int64)) durable.Statement {
			return durable.Statement{
				SQL: `SELECT CAST(coalesce(sum(pg_stat_get_xact_tuples_returned(indexrelid)), 0) + pg_stat_get_xact_tuples_returned(to_regclass('mailroom_messages')) AS BIGINT)
					FROM pg_index WHERE indrelid IN (to_regclass('mailroom_messages'), to_regclass('mailroom_seen'), to_regclass('mailroom_results'))`,
				Row: func(scan func(...any) error) error {
					var n sql.NullInt64
					defer func() { use(n.Int64) }()
					return scan(&n)
				},
			}
		}
		all := slices.Clone(statements)
		if at := slices.IndexFunc(all, func(s durable.Statement) bool { return s.SQL == "COMMIT" }); at >= 0 {
			all = slices.Insert(all, at, count(func(n int64) { before, _ := begun.Load(conn); reads.Add(n - before.(int64)) }))
		}
		if all[0].SQL == dialect.Begin {
			all = slices.Insert(all, 1, count(func(n int64) { begun.Store(conn, n) }))
		}
		succeeded, err := pipeline(ctx, conn, all)
		return max(succeeded-(len(all)-len(statements)), 0), err
	}
	return startOn(t, db, dialect), &reads
}

func anotherKeysBacklogIsNotWalked(t *testing.T, address string) {
	const backlog, sends = 50_000, 20
	n, reads := startCounting(t, address)
	check.Must(actors.Handle(n.System, "tasks", func(context.Context, task) error { return nil }))
	check.Must(n.store.DB().ExecContext(t.Context(), `INSERT INTO mailroom_messages (queue, state, priority, key_hash, created, due, envelope)
		SELECT 'handler:note', 6, 1, 99, 0, 0, '' FROM generate_series(1, $1::int)`, backlog))
	check.Must(n.store.DB().ExecContext(t.Context(), `ANALYZE`))
	for range sends {
		check.OK(t, actors.Send(t.Context(), n.System, task{"a"}, actors.Confirm()))
	}
	check.True(t, reads.Load() > sends && reads.Load() < backlog/10, "it read %d rows", reads.Load())
}

type event struct{ Key string }

type tenantTask struct{ Tenant string }

func tenantOf(t tenantTask) string { return t.Tenant }

// Each kind of traffic is counted apart, so that one which has become slow is not lost among the others.
func anOpenSnapshotDoesNotSlowTheStore(t *testing.T, address string) {
	n, reads := startCounting(t, address)
	concurrent := actors.WithMailbox(mailbox.Concurrent(16))
	check.Must(actors.Handle(n.System, "tasks", func(context.Context, task) error { return nil }, concurrent))
	check.OK(t, actors.Register[event](n.System, "event", actors.Key(func(e event) string { return e.Key })))
	check.Must(actors.Subscribe(n.System, "events", func(context.Context, event) error { return nil }, concurrent))
	check.OK(t, actors.Register[tenantTask](n.System, "tenant task", actors.Via(n.store), actors.FlowKey(tenantOf)))
	check.Must(actors.Handle(n.System, "tenants", func(context.Context, tenantTask) error { return nil },
		actors.WithMailbox(mailbox.Concurrent(4), mailbox.ConcurrentBy(tenantOf, 1))))

	open := check.Must(ownPool(t, address).BeginTx(t.Context(), &sql.TxOptions{Isolation: sql.LevelRepeatableRead}))
	defer open.Rollback() //nolint:errcheck // it has done nothing
	check.Must(open.ExecContext(t.Context(), `SELECT txid_current()`))

	ctx := within(t, 5*time.Minute)
	var serial atomic.Int64
	for name, send := range map[string]func(key string) error{
		"keyless": func(string) error { return actors.Send(ctx, n.System, task{}, actors.Confirm()) },
		"priorities": func(key string) error {
			return actors.Send(ctx, n.System, task{}, actors.Priority(1+int(key[0]%3)), actors.Confirm())
		},
		"keys and IDs": func(key string) error {
			return actors.Send(ctx, n.System, task{key}, actors.ID(strconv.FormatInt(serial.Add(1), 10)), actors.Confirm())
		},
		"flows": func(key string) error {
			return actors.Send(ctx, n.System, tenantTask{strconv.Itoa(int(key[0] % 3))}, actors.Confirm())
		},
		"delays": func(key string) error {
			return actors.Send(ctx, n.System, task{key}, actors.After(time.Millisecond), actors.Confirm())
		},
		"outbox": func(key string) error {
			tx := check.Must(n.store.DB().BeginTx(ctx, nil))
			return errors.Join(durable.Publish(ctx, n.store, tx, event{key}), tx.Commit())
		},
	} {
		const senders, each, stages = 10, 20, 5
		var costs []int64
		for range stages {
			before := reads.Load()
			var all sync.WaitGroup
			for sender := range senders {
				all.Go(func() {
					for range each {
						check.Equal(t, send(strconv.Itoa(sender)), nil)
					}
				})
			}
			all.Wait()
			check.Await(t, "the queues to empty", func() bool { return len(check.Must(n.store.Queues(ctx))) == 0 })
			costs = append(costs, (reads.Load()-before)/(senders*each))
		}
		t.Log(name, costs)
		check.True(t, min(costs[stages-1], costs[stages-2]) < 60, "%s: for each message, it read %v entries in each stage", name, costs)
	}
}

func noSendWaitsForALock(t *testing.T, address string) {
	a, b := start(t, address), start(t, address)
	check.Must(actors.Handle(b.System, "tasks", func(context.Context, task) error { return nil }))
	check.OK(t, actors.Send(t.Context(), a.System, task{"first"}, actors.Confirm()))
	db := ownPool(t, address)
	check.Await(t, "the nodes to share the outbox", func() bool { // which does take the members' lock
		return scalar[int](t, db, `SELECT count(*) FROM mailroom_members WHERE bit_count(shards::bit(64)) = 32`) == 2
	})
	frozen := check.Must(db.BeginTx(t.Context(), nil))
	defer frozen.Rollback() //nolint:errcheck // it has done nothing
	check.Must(frozen.ExecContext(t.Context(), `SELECT pg_advisory_xact_lock(hashtext('mailroom_' || name)) FROM unnest(ARRAY['members', 'chores', '']) AS name`))
	for i := range 20 {
		check.OK(t, actors.Send(within(t, 8*time.Second), a.System, task{strconv.Itoa(i % 3)}, actors.ID(strconv.Itoa(i)), actors.Confirm()))
	}
}
