//go:build unix

package postgres_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/pgtest"
	"github.com/mailroom/mailroom/mailbox"
)

type (
	task struct{ Key string }
	note struct{ Key string }
)

type node struct {
	*actors.System
	store *durable.Store
}

func startOn(t *testing.T, db *sql.DB, dialect durable.Dialect, opts ...durable.Option) node {
	t.Helper()
	store := check.Must(durable.Open(t.Context(), db, dialect, opts...))
	sys := check.Must(actors.NewSystem(durable.WithStore(store), actors.WithLogger(slog.New(slog.DiscardHandler))))
	t.Cleanup(func() { _ = errors.Join(sys.Close(), store.Close()) })
	check.OK(t, actors.Register[task](sys, "task", actors.Via(store), actors.Key(func(m task) string { return m.Key })))
	check.OK(t, actors.Register[note](sys, "note", actors.Via(store), actors.Key(func(m note) string { return m.Key })))
	return node{sys, store}
}

func start(t *testing.T, address string, opts ...durable.Option) node {
	t.Helper()
	db, dialect, err := postgres.Connect(address)
	check.OK(t, err)
	return startOn(t, db, dialect, opts...)
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func scalar[V any](t *testing.T, db *sql.DB, query string) (value V) {
	t.Helper()
	check.OK(t, db.QueryRowContext(t.Context(), query).Scan(&value))
	return value
}

func ownPool(t *testing.T, address string) *sql.DB {
	db, _, err := postgres.Connect(address)
	check.OK(t, err)
	t.Cleanup(func() { _ = db.Close() })
	return db
}

func TestOnPostgreSQL(t *testing.T) {
	server := pgtest.Start(t)
	for name, test := range map[string]func(*testing.T, string){
		"HandlersThatAlsoReadCannotUseUpThePool":              handlersThatAlsoReadCannotUseUpThePool,
		"OnlyTheRepeatOfAStagedIDWaits":                       onlyTheRepeatOfAStagedIDWaits,
		"BlockedRepeatsDoNotStarveRenewals":                   blockedRepeatsDoNotStarveRenewals,
		"AnotherKeysBacklogIsNotWalked":                       anotherKeysBacklogIsNotWalked,
		"AnOpenSnapshotDoesNotSlowTheStore":                   anOpenSnapshotDoesNotSlowTheStore,
		"APublishReachesASubscriptionThatAnotherNodeHasAdded": aPublishReachesASubscriptionThatAnotherNodeHasAdded,
		"NoSendWaitsForALock":                                 noSendWaitsForALock,
		"ALateCommitIsFoundInItsOrder":                        aLateCommitIsFoundInItsOrder,
		"AClaimWhoseAnswerIsLostIsMadeAgain":                  aClaimWhoseAnswerIsLostIsMadeAgain,
		"ACommitWhoseAnswerAPoolerLostIsUnknown":              aCommitWhoseAnswerAPoolerLostIsUnknown,
		"TheDatabasesDefaultsDoNotMatter":                     theDatabasesDefaultsDoNotMatter,
		"AnIdleNodeKeepsFewConnections":                       anIdleNodeKeepsFewConnections,
		"AWriteThatIsRefusedFailsAlone":                       aWriteThatIsRefusedFailsAlone,
		"ACommitOfKeysAndIDsIsOneRoundTrip":                   aCommitOfKeysAndIDsIsOneRoundTrip,
		"ANodeThatIsCutOffInACommitLetsGoOfTheLock":           aNodeThatIsCutOffInACommitLetsGoOfTheLock,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, check.Must(server.NewDatabase()))
		})
	}
}

func handlersThatAlsoReadCannotUseUpThePool(t *testing.T, address string) {
	const handlers = 40
	n := start(t, address)
	futures := check.Must(durable.NewFutures(n.System, durable.FutureConfig{Store: n.store}))
	check.Must(actors.Handle(n.System, "tasks", durable.Transactional(n.store, func(ctx context.Context, tx *sql.Tx, _ task) error {
		check.Must(tx.ExecContext(ctx, `SELECT pg_sleep(0.3)`)) // so that all have begun
		_, err := futures.Lookup(ctx, "none")
		check.Is(t, err, durable.ErrUnknownFuture)
		return nil
	}), actors.WithMailbox(mailbox.Concurrent(handlers))))
	var senders sync.WaitGroup
	for i := range handlers {
		senders.Go(func() {
			check.Equal(t, actors.Send(within(t, 30*time.Second), n.System, task{strconv.Itoa(i)}, actors.Confirm()), nil)
		})
	}
	senders.Wait()
}

func onlyTheRepeatOfAStagedIDWaits(t *testing.T, address string) {
	a, b := start(t, address), start(t, address)
	staged, finish, repeated := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	check.Must(actors.Handle(a.System, "tasks", durable.Transactional(a.store, func(ctx context.Context, _ *sql.Tx, _ task) error {
		err := actors.Send(ctx, a.System, note{"staged"}, actors.ID("same"))
		close(staged)
		select {
		case <-finish:
		case <-t.Context().Done():
		}
		return err
	})))
	check.OK(t, actors.Send(t.Context(), a.System, task{"a"}))
	<-staged
	go func() { repeated <- actors.Send(t.Context(), b.System, note{"repeat"}, actors.ID("same")) }()
	const others = 100
	for i := range others {
		id := strconv.Itoa(i)
		check.OK(t, actors.Send(within(t, 5*time.Second), []node{a, b}[i%2].System, note{id}, actors.ID(id)))
	}
	check.Equal(t, len(repeated), 0)
	close(finish)
	check.OK(t, <-repeated)
	check.Equal(t, check.Must(b.store.Queues(t.Context()))["handler:note"], others+1)
}

func theDatabasesDefaultsDoNotMatter(t *testing.T, address string) {
	db, name := ownPool(t, address), check.Must(url.Parse(address)).Path[1:]
	for _, statement := range []string{
		`ALTER DATABASE ` + name + ` SET synchronous_commit = off`,
		`ALTER DATABASE ` + name + ` SET default_transaction_isolation = 'repeatable read'`,
		`CREATE TABLE effects (synced TEXT)`,
		`CREATE FUNCTION note_sync() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN UPDATE effects SET synced = current_setting('synchronous_commit') WHERE synced IS NULL; RETURN NULL; END $$`,
		`CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON effects INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note_sync()`,
	} {
		check.Must(db.ExecContext(t.Context(), statement))
	}
	n := start(t, address, durable.Lease(4*time.Second))
	var runs atomic.Int32
	write := func(ctx context.Context, tx *sql.Tx) error {
		runs.Add(1)
		_, err := tx.ExecContext(ctx, `INSERT INTO effects SELECT NULL FROM pg_sleep(2.5)`) // its lease is renewed meanwhile
		return err
	}
	check.Must(actors.Handle(n.System, "stored", durable.Transactional(n.store, func(ctx context.Context, tx *sql.Tx, _ task) error { return write(ctx, tx) })))
	check.Must(actors.Handle(n.System, "in memory", durable.Transactional(n.store, func(ctx context.Context, tx *sql.Tx, _ int) error { return write(ctx, tx) })))
	check.OK(t, actors.Send(within(t, 30*time.Second), n.System, task{"a"}, actors.Confirm()))
	check.OK(t, actors.Send(within(t, 30*time.Second), n.System, 1, actors.ID("1"), actors.Confirm()))
	check.Equal(t, runs.Load(), 2)
	check.Equal(t, scalar[string](t, db, `SELECT string_agg(synced, ' ') FROM effects`), "on on")
}

func anIdleNodeKeepsFewConnections(t *testing.T, address string) {
	const limit = 8
	n, db := start(t, address+"&application_name=node", durable.Connections(limit)), ownPool(t, address)
	inUse := func() int {
		return scalar[int](t, db, `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'node'`)
	}
	var users sync.WaitGroup
	for range 3 * limit {
		users.Go(func() { check.Must(n.store.DB().ExecContext(t.Context(), `SELECT pg_sleep(0.2)`)) })
	}
	users.Wait()
	check.Equal(t, inUse(), limit+1) // and the one that listens
	for ctx := within(t, 30*time.Second); inUse() > 3; time.Sleep(100 * time.Millisecond) {
		check.OK(t, ctx.Err())
	}
	check.Is(t, check.Err(postgres.Open(t.Context(), address, durable.Connections(3))), actors.ErrInvalid)
}

func aWriteThatIsRefusedFailsAlone(t *testing.T, address string) {
	n := start(t, address)
	check.Must(n.store.DB().ExecContext(t.Context(), `ALTER TABLE mailroom_messages ADD CHECK (position('bad' IN body) = 0)`))
	var senders sync.WaitGroup
	for i := range 200 {
		senders.Go(func() {
			if key := strconv.Itoa(i); i%50 == 7 {
				check.Is(t, actors.Send(t.Context(), n.System, task{"bad"}, actors.ID(key)), durable.ErrUnavailable)
			} else {
				check.Equal(t, actors.Send(t.Context(), n.System, task{key}, actors.ID(key)), nil)
			}
		})
	}
	senders.Wait()
	check.Equal(t, check.Must(n.store.Queues(t.Context()))["handler:task"], 196)
	check.OK(t, n.Health(t.Context()))
}

func aCommitOfKeysAndIDsIsOneRoundTrip(t *testing.T, address string) {
	db, dialect, err := postgres.Connect(address)
	check.OK(t, err)
	var isCounting atomic.Bool
	var whole, parts atomic.Int32
	pipeline := dialect.Pipeline
	dialect.Pipeline = func(ctx context.Context, conn *sql.Conn, statements []durable.Statement) (int, error) {
		hasCommit := false
		for _, s := range statements {
			hasCommit = hasCommit || s.SQL == "COMMIT"
		}
		if isCounting.Load() && hasCommit && statements[0].SQL == dialect.Begin {
			whole.Add(1)
		} else if isCounting.Load() {
			parts.Add(1)
		}
		return pipeline(ctx, conn, statements)
	}
	n := startOn(t, db, dialect)
	check.Must(actors.Handle(n.System, "tasks", func(context.Context, task) error { return nil }))
	check.Must(actors.Subscribe(n.System, "notes", func(context.Context, note) error { return nil }))
	futures := check.Must(durable.NewFutures(n.System, durable.FutureConfig{Store: n.store}))
	check.OK(t, actors.Publish(t.Context(), n.System, note{"first"}, actors.Confirm()))
	check.OK(t, actors.Send(t.Context(), n.System, task{"first"}, actors.Confirm()))
	isCounting.Store(true)
	var senders sync.WaitGroup
	for i := range 100 {
		senders.Go(func() {
			check.Equal(t, actors.Send(within(t, 30*time.Second), n.System, task{strconv.Itoa(i % 10)}, actors.ID(strconv.Itoa(i)), actors.Confirm()), nil)
			check.Equal(t, actors.Publish(within(t, 30*time.Second), n.System, note{strconv.Itoa(i % 10)}, actors.Confirm()), nil)
			check.Equal(t, check.Err(durable.Submit(t.Context(), futures, task{}, actors.ID(fmt.Sprint("future", i)))), nil)
		})
	}
	senders.Wait()
	check.True(t, whole.Load() >= 10 && parts.Load() == 0, "%d transactions were one round trip, and the others took %d", whole.Load(), parts.Load())
}

func aNodeThatIsCutOffInACommitLetsGoOfTheLock(t *testing.T, address string) {
	db, dialect, err := postgres.Connect(address)
	check.OK(t, err)
	var isCut atomic.Bool
	pipeline, hasLock := dialect.Pipeline, make(chan struct{})
	dialect.Pipeline = func(ctx context.Context, conn *sql.Conn, statements []durable.Statement) (int, error) {
		for i, s := range statements {
			if s.SQL == "SELECT pg_advisory_xact_lock(hashtext($1))" && isCut.Swap(false) {
				succeeded, _ := pipeline(ctx, conn, statements[:i+1])
				close(hasLock)
				<-ctx.Done()
				return succeeded, ctx.Err()
			}
		}
		return pipeline(ctx, conn, statements)
	}
	cut := startOn(t, db, dialect, durable.Lease(time.Second))
	check.Must(actors.Handle(cut.System, "tasks", func(context.Context, task) error { return nil }))
	check.OK(t, actors.Send(t.Context(), cut.System, task{"a"}, actors.Confirm()))
	isCut.Store(true)
	<-hasLock
	other := start(t, address)
	check.Must(actors.Handle(other.System, "tasks", func(context.Context, task) error { return nil }))
	check.OK(t, actors.Send(within(t, 9*time.Second), other.System, task{"a"}, actors.Confirm()))
	check.OK(t, cut.store.Close())
}

func aPublishReachesASubscriptionThatAnotherNodeHasAdded(t *testing.T, address string) {
	a, b := start(t, address), start(t, address)
	subscribe := func(name string) {
		check.OK(t, check.Must(actors.Subscribe(b.System, name, func(context.Context, note) error { return nil })).Stop(t.Context()))
	}
	publish := func(id string, want map[string]int) {
		t.Helper()
		check.OK(t, actors.Publish(t.Context(), a.System, note{"a"}, actors.ID(id)))
		check.Equal(t, check.Must(a.store.Queues(t.Context())), want)
	}
	subscribe("first")
	publish("1", map[string]int{"subscription:first": 1})
	subscribe("second")
	publish("2", map[string]int{"subscription:first": 2, "subscription:second": 1})
	check.OK(t, b.store.DeleteSubscription(t.Context(), "first"))
	subscribe("third")
	publish("3", map[string]int{"subscription:second": 2, "subscription:third": 1})
}

func aLateCommitIsFoundInItsOrder(t *testing.T, address string) {
	n := start(t, address)
	var got check.Log[string]
	check.Must(actors.Handle(n.System, "notes", func(ctx context.Context, _ note) error { got.Add(actors.MessageOf(ctx).ID); return nil }))
	staged, finish := make(chan struct{}), make(chan struct{})
	check.Must(actors.Handle(n.System, "tasks", durable.Transactional(n.store, func(ctx context.Context, _ *sql.Tx, _ task) error {
		err := errors.Join(actors.Send(ctx, n.System, note{"a"}, actors.ID("late")), actors.Send(ctx, n.System, note{}, actors.ID("keyless")),
			actors.Send(ctx, n.System, note{}, actors.ID("timed"), actors.After(time.Millisecond)))
		close(staged)
		<-finish
		return err
	})))
	done := make(chan error, 1)
	go func() { done <- actors.Send(within(t, time.Minute), n.System, task{"a"}, actors.Confirm()) }()
	<-staged
	for i, key := range []string{"a", "", ""} { // so that every reader has passed the rows that are not committed
		check.OK(t, actors.Send(within(t, time.Minute), n.System, note{key}, actors.ID(fmt.Sprint("early", i)), actors.After(time.Duration(i/2)*20*time.Millisecond), actors.Confirm()))
	}
	close(finish)
	check.OK(t, <-done)
	check.OK(t, actors.Send(within(t, time.Minute), n.System, note{"a"}, actors.ID("last"), actors.Confirm()))
	check.Await(t, "all to be handled", func() bool { return got.Len() == 7 })
	check.True(t, slices.Index(got.All(), "late") < slices.Index(got.All(), "last"), "they came in the order %v", got.All())
}

func aClaimWhoseAnswerIsLostIsMadeAgain(t *testing.T, address string) {
	db, dialect, err := postgres.Connect(address)
	check.OK(t, err)
	var losses atomic.Int32
	pipeline := dialect.Pipeline
	dialect.Pipeline = func(ctx context.Context, conn *sql.Conn, statements []durable.Statement) (int, error) {
		hasLeased := false
		for i, s := range statements {
			if strings.HasPrefix(s.SQL, "UPDATE mailroom_messages SET state = 2") {
				statements[i].Row = func(scan func(...any) error) error { hasLeased = true; return s.Row(scan) }
			}
		}
		succeeded, err := pipeline(ctx, conn, statements)
		if hasLeased && losses.Add(1) <= 3 {
			return 0, io.ErrUnexpectedEOF
		}
		return succeeded, err
	}
	sender, n := start(t, address), startOn(t, db, dialect, durable.Lease(time.Hour))
	for _, key := range []string{"a", "a", ""} {
		check.OK(t, actors.Send(t.Context(), sender.System, task{key}))
	}
	var redelivered check.Log[bool]
	check.Must(actors.Handle(n.System, "tasks", func(ctx context.Context, _ task) error {
		redelivered.Add(actors.MessageOf(ctx).Redelivered)
		return nil
	}))
	check.Await(t, "the queue to empty", func() bool { return len(check.Must(sender.store.Queues(t.Context()))) == 0 })
	check.Equal(t, redelivered.All(), []bool{false, false, false})
}

func blockedRepeatsDoNotStarveRenewals(t *testing.T, address string) {
	n := start(t, address, durable.Lease(3*time.Second))
	staged, ended := make(chan struct{}, 9), make(chan error, 9)
	check.Must(actors.Handle(n.System, "tasks", durable.Transactional(n.store, func(ctx context.Context, _ *sql.Tx, _ task) error {
		err := actors.Send(ctx, n.System, note{"staged"}, actors.ID("same"))
		staged <- struct{}{}
		select {
		case <-time.After(7 * time.Second):
		case <-ctx.Done():
		}
		ended <- ctx.Err()
		return err
	})))
	check.OK(t, actors.Send(t.Context(), n.System, task{"a"}))
	<-staged
	var senders sync.WaitGroup
	for range 100 {
		senders.Go(func() {
			check.Equal(t, actors.Send(within(t, time.Minute), n.System, note{"repeat"}, actors.ID("same")), nil)
		})
	}
	check.Equal(t, <-ended, nil)
	senders.Wait()
	check.Equal(t, check.Must(n.store.Queues(t.Context()))["handler:note"], 1)
}

// PgBouncer says this when it loses its server, whatever that has run by then.
func aCommitWhoseAnswerAPoolerLostIsUnknown(t *testing.T, address string) {
	var isLost atomic.Bool
	db, dialect, err := postgres.Connect(address)
	check.OK(t, err)
	pipeline := dialect.Pipeline
	dialect.Pipeline = func(ctx context.Context, conn *sql.Conn, statements []durable.Statement) (int, error) {
		succeeded, err := pipeline(ctx, conn, statements)
		if isLost.Load() && slices.ContainsFunc(statements, func(s durable.Statement) bool { return strings.HasPrefix(s.SQL, "INSERT INTO mailroom_messages") }) {
			return 1, &pgconn.PgError{Severity: "FATAL", Code: "08P01", Message: "server conn crashed?"}
		}
		return succeeded, err
	}
	n := startOn(t, db, dialect)
	check.OK(t, actors.Send(t.Context(), n.System, task{"a"})) // a node's first transactions take several round trips
	isLost.Store(true)
	check.Is(t, actors.Send(t.Context(), n.System, task{"a"}), durable.ErrUnavailable, actors.ErrOutcomeUnknown)
}
