package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cqrs"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/mailbox"
)

// nodeWorkers is how many tasks a node handles at once, in Mailroom and in River.
const nodeWorkers = 100

// ourNode is a system on a store, in one round of a shared row.
type ourNode struct {
	sys     *actors.System
	store   *durable.Store
	handled func(n int64)
}

func (s site) open(address string) *durable.Store {
	if s.isFile() {
		return must(sqlite.Open(context.Background(), address))
	}
	return must(postgres.Open(context.Background(), address))
}

// ourService runs setUp on each node.
func ourService(setUp func(context.Context, ourNode) (send func(task))) service {
	return service{
		prepare: func(at site, address string) { ok(at.open(address).Close()) },
		start: func(ctx context.Context, at site, address string, handled func(int64)) node {
			store := at.open(address)
			sys := newSystem(durable.WithStore(store))
			return node{setUp(ctx, ourNode{sys, store, handled}), func() { ok(errors.Join(sys.Close(), store.Close())) }}
		},
	}
}

func (s service) withEffects() service {
	s.hasEffects = true
	return s
}

func byKey() actors.TypeOption { return actors.Key(task.AggregateID) }

func manyAtOnce() actors.Option { return actors.WithMailbox(mailbox.Concurrent(nodeWorkers)) }

func (n ourNode) stores(opts ...actors.TypeOption) {
	ok(actors.Register[task](n.sys, "task", append(opts, actors.Via(n.store))...))
}

func (n ourNode) count(_ context.Context, t task) error {
	n.handled(t.N)
	return nil
}

func (n ourNode) responds() {
	must(actors.Respond(n.sys, "worker", func(ctx context.Context, t task) (int64, error) { return t.N, n.count(ctx, t) }, manyAtOnce()))
}

// storedSends is a handler of a stored type. sendOption may be nil.
func storedSends(sendOption func(task) actors.SendOption, opts ...actors.TypeOption) service {
	return ourService(func(ctx context.Context, n ourNode) func(task) {
		n.stores(opts...)
		must(actors.Handle(n.sys, "worker", n.count, manyAtOnce()))
		if sendOption == nil {
			return func(t task) { ok(actors.Send(ctx, n.sys, t)) }
		}
		return func(t task) { ok(actors.Send(ctx, n.sys, t, sendOption(t))) }
	})
}

func plainSends() service { return storedSends(nil) }

func keyedSends() service { return storedSends(nil, byKey()) }

func identifiedSends() service {
	return storedSends(func(t task) actors.SendOption { return actors.ID(t.id()) }, byKey())
}

func confirmedSends() service {
	return storedSends(func(task) actors.SendOption { return actors.Confirm() }, byKey())
}

// transactionalSends counts a task once its transaction has committed.
func transactionalSends() service {
	return ourService(func(ctx context.Context, n ourNode) func(task) {
		n.stores(byKey())
		write := durable.Transactional(n.store, func(ctx context.Context, tx *sql.Tx, t task) error {
			_, err := tx.ExecContext(ctx, insertEffect, t.N)
			return err
		})
		must(actors.Handle(n.sys, "worker", func(ctx context.Context, t task) error {
			ok(write(ctx, t))
			return n.count(ctx, t)
		}, manyAtOnce()))
		return func(t task) { ok(actors.Send(ctx, n.sys, t)) }
	}).withEffects()
}

func storedRequests() service {
	return ourService(func(ctx context.Context, n ourNode) func(task) {
		n.stores(byKey())
		n.responds()
		return func(t task) { expect("the reply", must(actors.Request[int64](ctx, n.sys, t)), t.N) }
	})
}

func awaitedFutures() service {
	return ourService(func(ctx context.Context, n ourNode) func(task) {
		n.stores()
		n.responds()
		futures := must(durable.NewFutures(n.sys, durable.FutureConfig{Store: n.store}))
		return func(t task) {
			id := must(durable.Submit(ctx, futures, t))
			expect("the result", must(durable.Await[int64](ctx, futures, id)), t.N)
		}
	})
}

// outboxEvents publishes each task in a transaction that also writes a row. Its type is not stored.
func outboxEvents() service {
	return ourService(func(ctx context.Context, n ourNode) func(task) {
		ok(actors.Register[task](n.sys, "task", byKey()))
		must(actors.Subscribe(n.sys, "worker", n.count, manyAtOnce()))
		return func(t task) {
			tx := must(n.store.DB().BeginTx(ctx, nil))
			must(tx.ExecContext(ctx, insertEffect, t.N))
			ok(durable.Publish(ctx, n.store, tx, t))
			ok(tx.Commit())
		}
	}).withEffects()
}

// commands loads an aggregate and saves one event for each task, which counts when a projection has that.
func commands() service {
	return ourService(func(ctx context.Context, n ourNode) func(task) {
		command, event := cqrs.Type[task]("task"), cqrs.Type[deposited]("deposited")
		engine := must(cqrs.Start(n.sys, cqrs.Config{Store: n.store},
			cqrs.Context("bank", cqrs.Accepts("commands", command), cqrs.Route("commands", cqrs.RouteConfig{Concurrent: nodeWorkers}),
				cqrs.Publishes("events", event), cqrs.Aggregate[account]("account", event),
				cqrs.Handle(func(ctx context.Context, s *cqrs.Scope, t task) error {
					a, err := cqrs.Load[account](ctx, s, t.Key)
					if err != nil {
						return err
					}
					a.Raise(deposited{Account: t.Key, Amount: int(t.N)})
					return s.Save(ctx, a)
				})),
			cqrs.Context("reports", cqrs.Listens("bank", "events", event),
				cqrs.Projection("total", cqrs.ProjectionConfig{}, cqrs.Project(func(_ context.Context, e cqrs.Event[deposited]) error {
					n.handled(int64(e.Data.Amount))
					return nil
				}))),
			cqrs.DefaultRouting(cqrs.Sends("bank", "commands", command))))
		return func(t task) { ok(engine.Send(ctx, "bank", t)) }
	})
}

// riverService gives each node one client, which inserts and works. Its pool is as large as a
// store's, and like a store it listens on one more connection. River keeps no order for a key.
func riverService(opts *river.InsertOpts, work func(context.Context, *pgxpool.Pool, *river.Job[task]) error) service {
	return service{
		prepare: func(_ site, address string) {
			pool := must(pgxpool.New(context.Background(), address))
			defer pool.Close()
			migrateRiver(riverpgxv5.New(pool))
		},
		start: func(ctx context.Context, at site, address string, handled func(int64)) node {
			ours, _ := at.connect(address)
			pool := must(pgxpool.New(ctx, fmt.Sprint(address, "&pool_max_conns=", ours.Stats().MaxOpenConnections)))
			ok(ours.Close())
			client := riverWorker(riverpgxv5.New(pool), nodeWorkers, func(ctx context.Context, j *river.Job[task]) error {
				ok(work(ctx, pool, j))
				handled(j.Args.N)
				return nil
			})
			ok(client.Start(ctx))
			return node{func(t task) { must(client.Insert(ctx, t, opts)) }, func() { ok(client.Stop(ctx)); pool.Close() }}
		},
	}
}

// riverJobs has unique jobs stand for IDs.
func riverJobs(areUnique bool) service {
	return riverService(&river.InsertOpts{UniqueOpts: river.UniqueOpts{ByArgs: areUnique}},
		func(context.Context, *pgxpool.Pool, *river.Job[task]) error { return nil })
}

func riverTransactions() service {
	return riverService(nil, func(ctx context.Context, pool *pgxpool.Pool, j *river.Job[task]) error {
		return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			if _, err := tx.Exec(ctx, insertEffect, j.Args.N); err != nil {
				return err
			}
			_, err := river.JobCompleteTx[*riverpgxv5.Driver](ctx, tx, j)
			return err
		})
	}).withEffects()
}
