//go:build unix

package postgres_test

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/pgtest"
	"github.com/mailroom/mailroom/supervisor"
)

func TestOwners(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t)
	for name, test := range map[string]func(*testing.T, string){
		"AShardThatStaysKeepsItsKeysInOrder":    aShardThatStaysKeepsItsKeysInOrder,
		"AHandlersLostCommitIsSettled":          aHandlersLostCommitIsSettled,
		"AStaleOwnerSweepsNoBlock":              aStaleOwnerSweepsNoBlock,
		"AStaleOwnerParksNothing":               aStaleOwnerParksNothing,
		"RetriesUnderASnapshotReadNoDeadBlocks": retriesUnderASnapshotReadNoDeadBlocks,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, check.Must(server.NewDatabase()))
		})
	}
}

type receiver[T any] func(context.Context, T) error

func (r receiver[T]) Receive(ctx context.Context, m T) error { return r(ctx, m) }

func soon(limit time.Duration, cond func() bool) bool {
	for end := time.Now().Add(limit); !cond() && time.Now().Before(end); {
		time.Sleep(10 * time.Millisecond)
	}
	return cond()
}

func retryAfter(wait time.Duration) actors.Option {
	return actors.WithSupervisor(supervisor.Retry(5, supervisor.Delays(wait)))
}

func aShardThatStaysKeepsItsKeysInOrder(t *testing.T, address string) {
	const keys = 300 // so that every shard is busy
	var started atomic.Int32
	var done check.Log[string]
	fail := make(chan struct{})
	host := func(n node) node {
		check.Must(actors.Entities(n.System, "tasks", func(m task) string { return m.Key }, func(context.Context, string) (receiver[task], error) {
			return func(ctx context.Context, _ task) error {
				m := actors.MessageOf(ctx)
				if strings.HasPrefix(m.ID, "first") && m.Attempt == 1 {
					started.Add(1)
					<-fail
					return errors.New("not yet")
				}
				done.Add(m.ID)
				return nil
			}, nil
		}, retryAfter(200*time.Millisecond)))
		return n
	}
	a := host(start(t, address))
	for _, which := range []string{"first", "second"} {
		for i := range keys {
			check.OK(t, actors.Send(t.Context(), a.System, task{strconv.Itoa(i)}, actors.ID(which+strconv.Itoa(i))))
		}
	}
	check.Await(t, "every key to be running", func() bool { return started.Load() == keys })
	host(start(t, address))
	time.Sleep(1900 * time.Millisecond) // the first half of the shards have stayed after all
	leased := scalar[int](t, a.store.DB(), `SELECT count(*) FROM mailroom_messages WHERE state = 2`)
	close(fail)
	check.Await(t, "all to be handled", func() bool { return done.Len() >= 2*keys })
	order, overtaken := done.All(), 0
	for i := range keys {
		if slices.Index(order, "second"+strconv.Itoa(i)) < slices.Index(order, "first"+strconv.Itoa(i)) {
			overtaken++
		}
	}
	check.True(t, overtaken == 0 && leased == keys, "%d of %d keys ran out of order, and %d rows were leased at once", overtaken, keys, leased)
}

// forgetful loses the answer to one commit of a handler's transaction.
type forgetful struct {
	net.Conn
	isArmed *atomic.Bool
	isLost  atomic.Bool
}

func (c *forgetful) Write(b []byte) (int, error) {
	if bytes.Contains(b, []byte("commit\x00")) && len(b) < 16 && c.isArmed.Swap(false) {
		c.isLost.Store(true)
	}
	return c.Conn.Write(b)
}

func (c *forgetful) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if c.isLost.Load() {
		return 0, io.ErrUnexpectedEOF
	}
	return n, err
}

func aHandlersLostCommitIsSettled(t *testing.T, address string) {
	unused, dialect, err := postgres.Connect(address)
	check.OK(t, errors.Join(err, unused.Close()))
	var isArmed atomic.Bool
	config := check.Must(pgx.ParseConfig(address))
	dial := config.DialFunc
	config.DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := dial(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return &forgetful{Conn: conn, isArmed: &isArmed}, nil
	}
	db := stdlib.OpenDB(*config)
	dialect.Close = db.Close
	n := startOn(t, db, dialect, durable.Lease(time.Hour))
	var got check.Log[string]
	check.Must(actors.Handle(n.System, "tasks", durable.Transactional(n.store, func(ctx context.Context, _ *sql.Tx, _ task) error {
		m := actors.MessageOf(ctx)
		if m.ID == "first" && m.Attempt == 1 {
			return errors.New("not yet")
		}
		isArmed.Store(got.Len() == 0)
		got.Add(m.ID)
		return nil
	}), retryAfter(time.Millisecond)))
	for _, id := range []string{"first", "second"} {
		check.OK(t, actors.Send(t.Context(), n.System, task{"a"}, actors.ID(id)))
	}
	isEmpty := soon(30*time.Second, func() bool { return len(check.Must(n.store.Queues(t.Context()))) == 0 })
	check.True(t, isEmpty, "only %v ran, the rows have the states %s, and Health is %v", got.All(),
		scalar[string](t, db, `SELECT coalesce(string_agg(state::text, ' ' ORDER BY seq), '') FROM mailroom_messages`), n.Health(t.Context()))
}

// startHooked calls before ahead of each round trip.
func startHooked(t *testing.T, address string, before func(has func(prefix string) bool), opts ...durable.Option) node {
	db, dialect, err := postgres.Connect(address)
	check.OK(t, err)
	pipeline := dialect.Pipeline
	dialect.Pipeline = func(ctx context.Context, conn *sql.Conn, statements []durable.Statement) (int, error) {
		before(func(prefix string) bool {
			return slices.ContainsFunc(statements, func(s durable.Statement) bool { return strings.HasPrefix(s.SQL, prefix) })
		})
		return pipeline(ctx, conn, statements)
	}
	return startOn(t, db, dialect, opts...)
}

func aStaleOwnerSweepsNoBlock(t *testing.T, address string) {
	var got check.Log[string]
	handle := func(n node) {
		check.Must(actors.Handle(n.System, "tasks", func(ctx context.Context, _ task) error {
			m := actors.MessageOf(ctx)
			if m.ID == "bad" || m.ID == "retried" && m.Attempt == 1 {
				return errors.New("no")
			}
			got.Add(m.ID)
			return nil
		}, parking()))
	}
	frozen, thaw := make(chan struct{}), make(chan struct{})
	var once sync.Once
	stale := startHooked(t, address, func(has func(string) bool) {
		if has("DELETE FROM mailroom_blocks") {
			once.Do(func() { close(frozen); <-thaw })
		}
	}, durable.Lease(time.Second))
	handle(stale)
	operator := start(t, address)
	send := func(key, id string) { check.OK(t, actors.Send(t.Context(), operator.System, task{key}, actors.ID(id))) }
	send("x", "retried")
	<-frozen
	go func() { _ = stale.Shutdown(within(t, 8*time.Second)) }() // so that it takes no shard afterwards

	var pause sync.RWMutex
	owner := startHooked(t, address, func(func(string) bool) { pause.RLock(); defer pause.RUnlock() })
	handle(owner)
	send("a", "bad")
	send("a", "second")
	check.Await(t, "the key to be parked", func() bool {
		return scalar[int](t, operator.store.DB(), `SELECT count(*) FROM mailroom_messages WHERE state = 7`) == 1
	})
	time.Sleep(300 * time.Millisecond)
	pause.Lock() // the owner is a moment late
	time.Sleep(50 * time.Millisecond)
	check.Equal(t, check.Must(operator.DeadLetters().Discard(t.Context(), actors.Filter{ID: "bad"})), 1)
	isSwept := func() bool { return scalar[int](t, operator.store.DB(), `SELECT count(*) FROM mailroom_blocks`) == 0 }
	close(thaw)
	soon(time.Second, isSwept)
	pause.Unlock()
	time.Sleep(time.Second)
	send("a", "third")
	check.True(t, soon(30*time.Second, func() bool { return slices.Contains(got.All(), "second") }), "only %v ran", got.All())
}

func aStaleOwnerParksNothing(t *testing.T, address string) {
	frozen, thaw, running, finish := make(chan struct{}), make(chan struct{}), make(chan struct{}), make(chan struct{})
	var once sync.Once
	var hasFailed atomic.Bool
	stale := startHooked(t, address, func(func(string) bool) {
		if hasFailed.Load() {
			once.Do(func() { close(frozen) })
			<-thaw
		}
	}, durable.Lease(time.Second))
	check.Must(actors.Handle(stale.System, "tasks", func(ctx context.Context, _ task) error {
		if actors.MessageOf(ctx).Attempt > 1 {
			hasFailed.Store(true)
		}
		return errors.New("no")
	}, parking()))
	owner := start(t, address)
	check.OK(t, actors.Send(t.Context(), owner.System, task{"a"}, actors.ID("1")))
	<-frozen
	check.Must(actors.Handle(owner.System, "tasks", func(context.Context, task) error { close(running); <-finish; return nil }, parking()))
	<-running
	close(thaw)
	isParked := soon(2*time.Second, func() bool {
		return scalar[int](t, owner.store.DB(), `SELECT count(*) FROM mailroom_messages WHERE state = 7`) > 0
	})
	close(finish)
	check.True(t, !isParked, "a node whose session had been ended parked a row that another was running")
}

func retriesUnderASnapshotReadNoDeadBlocks(t *testing.T, address string) {
	n, db := start(t, address), ownPool(t, address)
	tx := check.Must(db.BeginTx(t.Context(), &sql.TxOptions{Isolation: sql.LevelRepeatableRead}))
	defer tx.Rollback() //nolint:errcheck // it has done nothing
	check.Must(tx.ExecContext(t.Context(), `SELECT count(*) FROM mailroom_messages`))
	check.Must(actors.Handle(n.System, "tasks", func(ctx context.Context, _ task) error {
		if actors.MessageOf(ctx).Attempt == 1 {
			return errors.New("not yet")
		}
		return nil
	}, retryAfter(time.Millisecond)))
	const count = 300
	for i := range count {
		check.OK(t, actors.Send(within(t, 10*time.Second), n.System, task{strconv.Itoa(i % 5)}, actors.Confirm()))
	}
	check.OK(t, errors.Join(n.Close(), n.store.Close()))
	time.Sleep(500 * time.Millisecond)
	read := scalar[int](t, db, `SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relname = 'mailroom_blocks' AND indexrelname <> 'mailroom_blocks_line'`)
	check.True(t, read < 50*count, "%d messages read %d entries of the blocks' indexes", count, read)
}

func parking() actors.Option {
	return actors.WithSupervisor(supervisor.On(supervisor.Any(), supervisor.Park), supervisor.Retry(2, supervisor.Delays(time.Millisecond)))
}
