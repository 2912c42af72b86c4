package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/riverdriver/riversqlite"
	"github.com/riverqueue/river/rivermigrate"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/internal/pgtest"
	"github.com/mailroom/mailroom/mailbox"
)

// job is what the store benchmarks send. Both sides encode it as JSON.
type job struct{ N int }

func (job) Kind() string { return "job" }

// jobQueue is Mailroom or River, open on one database.
type jobQueue struct {
	send       func(job)
	fill       func(n int) // with the jobs from 0 to n-1, in any way
	work       func(workers int, handle func(job))
	stop       func() // the workers, and waits until their outcomes are stored
	close      func()
	db         *sql.DB
	unfinished string // a query that counts rows
}

func (q jobQueue) backlog() (n int) {
	ok(q.db.QueryRow(q.unfinished).Scan(&n))
	return n
}

// database is a kind of database, and how each side opens one.
type database struct {
	name            string
	create          func(use func(address string))
	mailroom, river func(address string) jobQueue
}

func sqliteDatabase() database {
	return database{
		name: "SQLite",
		create: func(use func(string)) {
			dir := must(os.MkdirTemp("", "bench"))
			defer os.RemoveAll(dir)
			use(filepath.Join(dir, "store.db"))
		},
		mailroom: func(path string) jobQueue { return mailroomQueue(must(sqlite.Open(context.Background(), path))) },
		river: func(path string) jobQueue {
			db, _, err := sqlite.Connect(context.Background(), path) // so that the settings are the same
			ok(err)
			db.SetMaxOpenConns(1) // as River's driver advises
			return riverQueue(riversqlite.New(db), db, func() { ok(db.Close()) })
		},
	}
}

// pgServer starts with the first row that needs it.
var pgServer *pgtest.Server

func stopPostgres() {
	if pgServer != nil {
		pgServer.Close()
	}
}

func postgresDatabase() database {
	return database{
		name: "PostgreSQL",
		create: func(use func(string)) {
			if pgServer == nil {
				server, err := pgtest.New()
				if errors.Is(err, pgtest.ErrAbsent) && os.Getenv("MAILROOM_TEST_SERVERS") != "required" {
					fmt.Fprintln(os.Stderr, "bench: skipped:", err)
					return
				}
				pgServer = must(server, err)
			}
			url := must(pgServer.NewDatabase())
			use(url)
			db, _, err := postgres.Connect(url)
			ok(err)
			must(db.Exec("DROP SCHEMA public CASCADE")) // or its vacuum would slow the next entrant
			ok(db.Close())
		},
		mailroom: func(url string) jobQueue { return mailroomQueue(must(postgres.Open(context.Background(), url))) },
		river: func(url string) jobQueue {
			pool := must(pgxpool.New(context.Background(), url+"&pool_max_conns=64")) // one for each sender
			db := stdlib.OpenDBFromPool(pool)
			return riverQueue(riverpgxv5.New(pool), db, func() { ok(db.Close()); pool.Close() })
		},
	}
}

func mailroomQueue(store *durable.Store) jobQueue {
	ctx, cancel := context.WithCancel(context.Background())
	sys := newSystem(durable.WithStore(store))
	ok(actors.Register[job](sys, "job", actors.Via(store)))
	send := func(j job) { ok(actors.Send(ctx, sys, j)) }
	return jobQueue{
		send: send,
		fill: func(n int) { sendJobs(min(n, 100), n, send) },
		work: func(workers int, handle func(job)) {
			var opts []actors.Option
			if workers > 1 {
				opts = append(opts, actors.WithMailbox(mailbox.Concurrent(workers)))
			}
			must(actors.Handle(sys, "worker", func(_ context.Context, j job) error { handle(j); return nil }, opts...))
		},
		stop:  func() { ok(sys.Close()) },
		close: func() { ok(errors.Join(sys.Close(), store.Close())); cancel() },
		db:    store.DB(), unfinished: "SELECT count(*) FROM mailroom_messages",
	}
}

func riverQueue[Tx any](driver riverdriver.Driver[Tx], db *sql.DB, closeDB func()) jobQueue {
	ctx, cancel := context.WithCancel(context.Background())
	migrateRiver(driver)
	sender := must(river.NewClient(driver, &river.Config{Logger: slog.New(slog.DiscardHandler)}))
	var worker *river.Client[Tx]
	return jobQueue{
		send: func(j job) { must(sender.Insert(ctx, j, nil)) },
		fill: func(n int) {
			jobs := make([]river.InsertManyParams, n)
			for i := range jobs {
				jobs[i].Args = job{i}
			}
			must(sender.InsertManyFast(ctx, jobs))
		},
		work: func(workers int, handle func(job)) {
			worker = riverWorker(driver, workers, func(_ context.Context, j *river.Job[job]) error { handle(j.Args); return nil })
			ok(worker.Start(ctx))
		},
		stop:  func() { ok(worker.Stop(ctx)) },
		close: func() { cancel(); closeDB() },
		db:    db, unfinished: "SELECT count(*) FROM river_job WHERE state <> 'completed'",
	}
}

func migrateRiver[Tx any](driver riverdriver.Driver[Tx]) {
	migrator := must(rivermigrate.New(driver, &rivermigrate.Config{Logger: slog.New(slog.DiscardHandler)}))
	must(migrator.Migrate(context.Background(), rivermigrate.DirectionUp, nil))
}

// riverWorker returns a client that fetches as eagerly as River allows. It has not been started.
func riverWorker[Tx any, J river.JobArgs](driver riverdriver.Driver[Tx], workers int, work func(context.Context, *river.Job[J]) error) *river.Client[Tx] {
	kinds := river.NewWorkers()
	river.AddWorker(kinds, river.WorkFunc(work))
	return must(river.NewClient(driver, &river.Config{
		Logger: slog.New(slog.DiscardHandler), Workers: kinds, FetchCooldown: time.Millisecond, FetchPollInterval: 5 * time.Millisecond,
		Queues: map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: workers}},
	}))
}
