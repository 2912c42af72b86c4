//go:build unix

package durable_test

import (
	"context"
	"database/sql"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/entity"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/permits"
	"github.com/mailroom/mailroom/internal/pgtest"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport"
)

// testdata has a SQLite file and a PostgreSQL dump for each version of the schema.
// Those of a released version never change. To add the current version's:
//
//	go test ./durable -run TestStoredFormats -write-fixtures
var writeFixtures = flag.Bool("write-fixtures", false, "add fixtures of the current schema to testdata")

// The fixtures hold these types, so they never change either.
type (
	fixtureOrder struct{ Item string }
	fixtureJob   struct{ Item string }
	fixtureQuote struct{ Item string }
	fixtureTick  struct{ Item string }
	fixtureNote  struct{ Item string } // routed in memory
	fixtureCount struct{ Item string }

	fixtureCounter struct{}

	fixtureStock struct{ Taken int }
	fixtureTake  struct {
		Item string
		N    int
	}
)

func (s *fixtureStock) take(ctx context.Context, c fixtureTake) (int, error) {
	if s.Taken += c.N; c.N == 0 {
		return s.Taken, entity.CancelReminder(ctx, "restock")
	}
	return s.Taken, entity.Remind(ctx, "restock", twoCenturies, c)
}

func hostStock(t *testing.T, s site) {
	check.OK(t, actors.Register[fixtureTake](s.System, "take", actors.Via(s.store), actors.Key(func(c fixtureTake) string { return c.Item })))
	check.Must(entity.Start(s.System, entity.Config{Name: "stock", Store: s.store}, entity.Respond((*fixtureStock).take)))
}

func (fixtureCounter) Receive(context.Context, fixtureCount) error { return nil }

// No row of a fixture expires, or depends on the clock to be ready.
const twoCenturies = 200 * 365 * 24 * time.Hour

var (
	errOutOfStock = errors.New("out of stock")
	farFuture     = actors.At(time.Date(2200, 1, 1, 0, 0, 0, 0, time.UTC))
	nightly       = durable.Cron("30 2 * * *", "America/New_York")
	fixtureLimit  = permits.ID{1}
)

// boardOf returns a board whose listener takes no messages.
func boardOf(t *testing.T, store *durable.Store) permits.Board {
	listener := check.Must(store.Listen(t.Context(), transport.Endpoint{Kind: transport.Handler, Name: "limits"}, nil))
	return listener.(permits.Boards).NewBoard(func() {})
}

func openFixture(t *testing.T, where string) (site, *durable.Futures) {
	t.Helper()
	store := openStoreAt(t, where, durable.DedupWindow(twoCenturies), durable.InboxWindow(twoCenturies))
	sys := check.Must(actors.NewSystem(durable.WithStore(store), actors.NodeName("fixture"), actors.WithLogger(slog.New(slog.DiscardHandler))))
	s := site{sys, store}
	t.Cleanup(func() { _ = s.close() })
	check.OK(t, errors.Join(
		actors.Register[fixtureOrder](sys, "order", actors.Via(store)), actors.Register[fixtureJob](sys, "job", actors.Via(store)),
		actors.Register[fixtureQuote](sys, "quote", actors.Via(store)), actors.Register[fixtureTick](sys, "tick", actors.Via(store)),
		actors.Register[fixtureNote](sys, "note"), actors.RegisterError(sys, "out of stock", errOutOfStock),
	))
	return s, check.Must(durable.NewFutures(sys, durable.FutureConfig{Store: store, Keep: twoCenturies}))
}

// fillFixture puts rows in every table, and returns the schema's version.
func fillFixture(t *testing.T, where string) (version int) {
	ctx := t.Context()
	s, futures := openFixture(t, where)
	check.Must(actors.Subscribe(s.System, "audit", func(context.Context, fixtureOrder) error { return nil }))
	check.Must(actors.Respond(s.System, "quotes", func(_ context.Context, q fixtureQuote) (int, error) { return len(q.Item), nil }))
	check.Must(durable.Await[int](ctx, futures, check.Must(durable.Submit(ctx, futures, fixtureQuote{"kettle"}, actors.ID("done")))))

	check.Must(actors.Subscribe(s.System, "notes", durable.Transactional(s.store, func(context.Context, *sql.Tx, fixtureNote) error { return nil })))
	check.OK(t, actors.Publish(ctx, s.System, fixtureNote{"seen"}, actors.ID("note-1"), actors.Confirm()))

	check.OK(t, actors.Register[fixtureCount](s.System, "count", actors.Via(s.store), actors.Key(func(c fixtureCount) string { return c.Item })))
	check.Must(actors.Entities(s.System, "counters", func(c fixtureCount) string { return c.Item },
		func(context.Context, string) (fixtureCounter, error) { return fixtureCounter{}, nil }))

	hostStock(t, s)
	check.Must(actors.Request[int](ctx, s.System, fixtureTake{"kettles", 3}, actors.ID("take-1")))

	limits := boardOf(t, s.store)
	check.OK(t, limits.Post(ctx, limits.Term(), []permits.Claim{
		{ID: fixtureLimit, Per: twoCenturies, Held: 2, Spent: []permits.Spent{{Count: 3, FreeIn: twoCenturies}}},
	}))

	retried := make(chan struct{})
	check.Must(actors.Handle(s.System, "jobs", func(ctx context.Context, job fixtureJob) error {
		switch {
		case job.Item == "dead":
			return supervisor.Permanent(fmt.Errorf("no kettles: %w", errOutOfStock))
		case actors.MessageOf(ctx).Attempt < 3:
			return errOutOfStock
		}
		close(retried)
		<-ctx.Done() // and so it is released, with two attempts
		return ctx.Err()
	}, actors.WithMailbox(mailbox.Priorities(3)), actors.WithSupervisor(supervisor.Retry(5, supervisor.Delays(time.Millisecond)))))
	check.OK(t, actors.Send(ctx, s.System, fixtureJob{"dead"}, actors.ID("job-1"), actors.ByKey("dan"), actors.Header("tenant", "acme"), actors.Priority(3)))
	waitUntil(t, "the dead letter", func() bool { return check.Must(s.store.Queues(ctx))["handler:job"] == 0 })
	check.OK(t, actors.Send(ctx, s.System, fixtureJob{"retried"}, actors.ID("job-2"), actors.ByKey("rae")))
	<-retried
	fillCQRSFixture(t, s)
	brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	_ = s.Shutdown(brief) // it reports the handler that it cancelled
	waitUntil(t, "the release", func() bool {
		leased := 0
		return s.store.DB().QueryRowContext(ctx, `SELECT count(*) FROM mailroom_messages WHERE lease <> 0`).Scan(&leased) == nil && leased == 0
	})
	check.OK(t, s.store.Close())

	s, futures = openFixture(t, where) // with no handlers
	check.OK(t, errors.Join(
		actors.Publish(ctx, s.System, fixtureOrder{"first"}, actors.ID("order-1"), actors.ByKey("ann"), actors.Header("tenant", "acme")),
		actors.Publish(ctx, s.System, fixtureOrder{"second"}, actors.ID("order-2"), actors.ByKey("ann"), actors.Priority(1)),
		actors.Publish(ctx, s.System, fixtureOrder{"urgent"}, actors.ID("order-3"), actors.Priority(1)),
		actors.Publish(ctx, s.System, fixtureOrder{"delayed"}, actors.ID("order-4"), farFuture),
		check.Err(durable.Submit(ctx, futures, fixtureQuote{"toaster"}, actors.ID("ready"))),
		check.Err(durable.Submit(ctx, futures, fixtureQuote{"later"}, actors.ID("later"), farFuture)),
		durable.Repeat(ctx, s.store, "nightly", nightly, fixtureTick{"nightly"}), s.store.PauseSchedule(ctx, "nightly"),
		durable.Repeat(ctx, s.store, "often", durable.Every(5*time.Second), fixtureTick{"often"}), s.store.PauseSchedule(ctx, "often"),
		durable.Repeat(ctx, s.store, "rare", durable.Every(twoCenturies), fixtureTick{"rare"}),
	))

	// The outbox's row is committed once no relay is left to try it.
	other := openStoreAt(t, where)
	check.OK(t, other.DB().QueryRowContext(ctx, `SELECT version FROM mailroom_schema`).Scan(&version))
	tx := check.Must(other.DB().BeginTx(ctx, nil))
	check.OK(t, durable.Publish(ctx, s.store, tx, fixtureOrder{"outbox"}, actors.ID("order-5"), actors.ByKey("olga")))
	check.OK(t, s.store.Close()) // as if it had died, so that its session stays
	check.OK(t, errors.Join(tx.Commit(), other.Close()))
	return version
}

// seenBy is what a handler was given.
type seenBy struct {
	item, id, key, tenant string
	attempt               int
}

func checkFixture(t *testing.T, where string, version int) {
	ctx := t.Context()
	s, futures := openFixture(t, where)
	if version >= 2 { // the repeat gets its reply, and the next command cancels the reminder
		hostStock(t, s)
		check.Equal(t, check.Must(actors.Request[int](ctx, s.System, fixtureTake{"kettles", 9}, actors.ID("take-1"))), 3)
		check.Equal(t, check.Must(s.store.Queues(ctx))["handler:take"], 1)
		check.Equal(t, check.Must(actors.Request[int](ctx, s.System, fixtureTake{"kettles", 0})), 3)
		check.Equal(t, check.Must(boardOf(t, s.store).Read(ctx, []permits.ID{fixtureLimit})).Standings[fixtureLimit].Spent, 5) // with the ended session's claim
	}
	queuesAre := func(want map[string]int) {
		t.Helper()
		maps.Copy(want, fixtureTimeouts)
		waitUntil(t, fmt.Sprint("the queues ", want), func() bool { return fmt.Sprint(check.Must(s.store.Queues(ctx))) == fmt.Sprint(want) })
	}
	var log check.Log[seenBy]
	note := func(ctx context.Context, item string) error {
		m := actors.MessageOf(ctx)
		log.Add(seenBy{item, m.ID, m.Key, m.Headers["tenant"], m.Attempt})
		return nil
	}
	read := 0
	next := func(n int) []seenBy {
		t.Helper()
		read += n
		waitUntil(t, "a handler", func() bool { return log.Len() >= read })
		return log.All()[read-n : read]
	}

	// The subscription collects the outbox's row before it runs, and the repeat is dropped.
	check.OK(t, actors.Publish(ctx, s.System, fixtureOrder{"repeat"}, actors.ID("order-1")))
	queuesAre(map[string]int{"subscription:audit": 5, "handler:job": 1, "handler:quote": 2})
	check.Must(actors.Subscribe(s.System, "audit", func(ctx context.Context, o fixtureOrder) error { return note(ctx, o.Item) },
		actors.WithMailbox(mailbox.Priorities(3))))
	orders := next(4)
	check.Equal(t, orders[:2], []seenBy{{"urgent", "order-3", "", "", 1}, {"first", "order-1", "ann", "acme", 1}})
	check.Equal(t, map[seenBy]bool{orders[2]: true, orders[3]: true}, // in either order, as their keys differ
		map[seenBy]bool{{"second", "order-2", "ann", "", 1}: true, {"outbox", "order-5", "olga", "", 1}: true})

	check.Must(actors.Handle(s.System, "jobs", func(ctx context.Context, j fixtureJob) error { return note(ctx, j.Item) }))
	check.Equal(t, next(1), []seenBy{{"retried", "job-2", "rae", "", 3}})

	letters := s.letters(t)
	if len(letters) != 1 {
		t.Fatalf("got the dead letters %v, want one", letters)
	}
	l := letters[0]
	check.Equal(t, []any{l.Actor, l.Message, l.ID, l.Key, l.Headers, l.Priority, l.Attempts},
		[]any{"jobs", fixtureJob{"dead"}, "job-1", "dan", map[string]string{"tenant": "acme"}, 3, 1})
	check.Is(t, l.Err, errOutOfStock)
	check.Says(t, l.Err, "no kettles")
	check.Equal(t, check.Must(s.DeadLetters().Replay(ctx, actors.Filter{ID: "job-1"})), 1)
	check.Equal(t, next(1), []seenBy{{"dead", "job-1", "dan", "acme", 1}})

	check.Must(actors.Subscribe(s.System, "notes", durable.Transactional(s.store, func(ctx context.Context, _ *sql.Tx, n fixtureNote) error { return note(ctx, n.Item) })))
	for _, id := range []string{"note-1", "note-2"} { // the inbox has the first
		check.OK(t, actors.Publish(ctx, s.System, fixtureNote{"new"}, actors.ID(id), actors.Confirm()))
	}
	check.Equal(t, next(1), []seenBy{{"new", "note-2", "", "", 1}})

	check.Equal(t, check.Must(futures.Lookup(ctx, "done")).State, durable.Succeeded)
	check.Must(actors.Respond(s.System, "quotes", func(_ context.Context, q fixtureQuote) (int, error) { return 100 * len(q.Item), nil }))
	queuesAre(map[string]int{"subscription:audit": 1, "handler:quote": 1}) // which are delayed
	check.Equal(t, check.Must(durable.Await[int](ctx, futures, "done")), 6)
	check.Equal(t, check.Must(durable.Await[int](ctx, futures, "ready")), 700)
	check.Equal(t, check.Must(futures.Lookup(ctx, "later")).State, durable.Pending)

	check.OK(t, actors.Register[fixtureCount](s.System, "count", actors.Via(s.store), actors.Key(func(c fixtureCount) string { return c.Item })))
	check.Must(actors.Entities(s.System, "counters", func(c fixtureCount) string { return c.Item },
		func(context.Context, string) (fixtureCounter, error) { return fixtureCounter{}, nil }))
	check.OK(t, actors.Send(ctx, s.System, fixtureCount{"kettles"}, actors.Confirm()))

	checkCQRSFixture(t, s)

	schedules := check.Must(s.store.Schedules(ctx))
	if len(schedules) != 3 {
		t.Fatalf("got the schedules %v, want three", schedules)
	}
	missed := schedules[1].Next
	check.Equal(t, schedules, []durable.ScheduleInfo{
		{Name: "nightly", Timing: nightly, Next: schedules[0].Next, Paused: true},
		{Name: "often", Timing: durable.Every(5 * time.Second), Next: missed, Paused: true},
		{Name: "rare", Timing: durable.Every(twoCenturies), Next: schedules[2].Next},
	})
	check.Equal(t, schedules[0].Next.In(check.Must(time.LoadLocation("America/New_York"))).Format("15:04"), "02:30")
	if time.Until(missed) < 10*time.Second { // or this clock is behind the one that made the fixture
		check.Must(actors.Handle(s.System, "ticks", func(ctx context.Context, tick fixtureTick) error { return note(ctx, tick.Item) }))
		check.OK(t, s.store.ResumeSchedule(ctx, "often"))
		check.Equal(t, next(1), []seenBy{{"often", "often@" + missed.UTC().Format(time.RFC3339Nano), "", "", 1}})
	}
}

func addFixture(t *testing.T, version int, extension string, data []byte) {
	check.OK(t, os.MkdirAll("testdata", 0o755))
	f, err := os.OpenFile(fmt.Sprintf("testdata/v%d.%s", version, extension), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	check.OK(t, err)
	check.OK(t, errors.Join(check.Err(f.Write(data)), f.Close()))
}

// eachFixture fails if a version up to the current one, which where has, lacks its fixture.
func eachFixture(t *testing.T, where, extension string, test func(t *testing.T, version int, data []byte)) {
	current := 0
	check.OK(t, openSite(t, where).store.DB().QueryRowContext(t.Context(), `SELECT version FROM mailroom_schema`).Scan(&current))
	for version := 1; version <= current; version++ {
		t.Run(fmt.Sprint("v", version), func(t *testing.T) {
			data, err := os.ReadFile(fmt.Sprintf("testdata/v%d.%s", version, extension))
			check.OK(t, err)
			test(t, version, data)
		})
	}
}

// checkNoTableIsEmpty takes a query for the names of the tables.
func checkNoTableIsEmpty(t *testing.T, db *sql.DB, query string) {
	defer db.Close()
	names := ""
	check.OK(t, db.QueryRowContext(t.Context(), query).Scan(&names))
	for table := range strings.FieldsSeq(names) {
		rows := 0
		check.OK(t, db.QueryRowContext(t.Context(), `SELECT count(*) FROM `+table).Scan(&rows))
		isReserved := table == "mailroom_controls"
		check.True(t, rows > 0 || isReserved, "%s is empty", table)
	}
}

func sqliteLayout(t *testing.T, path string) []string {
	layout := ""
	check.OK(t, openSite(t, path).store.DB().QueryRowContext(t.Context(),
		`SELECT group_concat(sql, ' ' ORDER BY name) FROM sqlite_schema`).Scan(&layout))
	return strings.Fields(layout)
}

// unportable matches a dump's comments, blank lines, psql commands, and timeouts that older servers lack.
var unportable = regexp.MustCompile(`(?m)^(--.*|\\.*|SET \w+_timeout .*|)\n`)

func TestStoredFormats(t *testing.T) {
	t.Parallel()
	t.Run("sqlite", func(t *testing.T) {
		t.Parallel()
		scratch := filepath.Join(t.TempDir(), "store.db")
		if *writeFixtures {
			version := fillFixture(t, scratch)
			addFixture(t, version, "sqlite", check.Must(os.ReadFile(scratch)))
		}
		eachFixture(t, scratch, "sqlite", func(t *testing.T, version int, data []byte) {
			path := filepath.Join(t.TempDir(), "store.db")
			check.OK(t, os.WriteFile(path, data, 0o600))
			db, _, err := sqlite.Connect(t.Context(), path)
			check.OK(t, err)
			checkNoTableIsEmpty(t, db, `SELECT group_concat(name, ' ') FROM sqlite_schema WHERE type = 'table'`)
			checkFixture(t, path, version)
			check.Equal(t, sqliteLayout(t, path), sqliteLayout(t, scratch)) // or a change lacks its migration
		})
	})
	t.Run("postgres", func(t *testing.T) {
		t.Parallel()
		server := pgtest.Start(t)
		scratch := check.Must(server.NewDatabase())
		if *writeFixtures {
			version := fillFixture(t, scratch)
			dump := check.Must(exec.CommandContext(t.Context(), "pg_dump", "--no-owner", "--no-privileges", "--column-inserts", scratch).Output())
			addFixture(t, version, "sql", unportable.ReplaceAll(dump, nil))
		}
		eachFixture(t, scratch, "sql", func(t *testing.T, version int, dump []byte) {
			url := check.Must(server.NewDatabase())
			conn := check.Must(pgx.Connect(t.Context(), url))
			check.OK(t, errors.Join(check.Err(conn.Exec(t.Context(), string(dump))), conn.Close(t.Context())))
			db, _, err := postgres.Connect(url)
			check.OK(t, err)
			checkNoTableIsEmpty(t, db, `SELECT string_agg(tablename, ' ') FROM pg_tables WHERE schemaname = 'public'`)
			checkFixture(t, url, version)
		})
	})
}
