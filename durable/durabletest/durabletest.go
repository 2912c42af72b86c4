// Package durabletest is the conformance suite of a store. SQLite and PostgreSQL
// pass it, and it is how to check a durable.Dialect of your own.
package durabletest

import (
	"context"
	"database/sql"
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/check"
)

// Database opens new connections to one database, as another process would.
type Database func() (*sql.DB, durable.Dialect, error)

// Run runs every case, several at once, each on an empty database from create.
func Run(t *testing.T, create func(t *testing.T) Database) {
	t.Helper()
	for _, c := range slices.Concat(queueCases(), subscriptionCases(), limitCases(), leaseCases(), letterCases(),
		schemaCases(), futureCases(), scheduleCases(), outboxCases(), receiverCases(), deployCases(), recipientCases(), ownerCases(), singletonCases(),
		boardCases(), sharedCases(), flowCases(), debounceCases()) {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			c.run(&world{T: t, connect: create(t)})
		})
	}
}

type testCase struct {
	name string
	run  func(w *world)
}

// world is one case's database.
type world struct {
	*testing.T
	connect Database
}

// node stands for one process.
type node struct {
	*actors.System
	store *durable.Store
}

// start opens the database with a system, which lasts until stop or the end of the case.
func (w *world) start(opts ...durable.Option) *node {
	w.Helper()
	db, dialect, err := w.connect()
	check.OK(w.T, err)
	store, err := durable.Open(w.Context(), db, dialect, opts...)
	check.OK(w.T, err)
	sys, err := actors.NewSystem(durable.WithStore(store), actors.WithLogger(slog.New(slog.DiscardHandler)))
	check.OK(w.T, err)
	n := &node{sys, store}
	w.Cleanup(func() { _ = n.stop(time.Second) })
	return n
}

// stop shuts the node down, and gives its handlers that long.
func (n *node) stop(limit time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	defer func() { _ = n.store.Close() }()
	return n.Shutdown(ctx)
}

// await fails the case unless cond comes true.
func (w *world) await(what string, cond func() bool) {
	w.Helper()
	for limit := time.Now().Add(time.Minute); !cond(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(limit) {
			w.Fatal("gave up waiting for " + what)
		}
	}
}

// ownTables connects as the user's own code would, and runs statements.
func (w *world) ownTables(statements ...string) *sql.DB {
	db, _, err := w.connect()
	check.OK(w.T, err)
	w.Cleanup(func() { _ = db.Close() })
	for _, statement := range statements {
		check.Must(db.ExecContext(w.Context(), statement))
	}
	return db
}
