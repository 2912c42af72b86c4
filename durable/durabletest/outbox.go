package durabletest

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/decorators"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport"
)

func outboxCases() []testCase {
	return []testCase{
		{"OutboxFollowsTheCommit", outboxFollowsTheCommit},
		{"OutboxWaitsForASubscriberAndItsOutcome", outboxWaitsForASubscriber},
		{"OutboxToTheStore", outboxToTheStore},
		{"OutboxThroughAnOutageAndADeath", outboxThroughAnOutage},
		{"OutboxDeadLetters", outboxDeadLetters},
		{"OutboxDeadLettersWhatKillsItsRelay", outboxDeadLettersAKiller},
		{"OutboxLevelsOff", outboxLevelsOff},
		{"OutboxWithEveryConnectionTaken", outboxWithEveryConnectionTaken},
		{"OutboxRefusals", outboxRefusals},
		{"TransactionalHoldsItsSends", transactionalHoldsItsSends},
		{"TransactionalSurvivesADeathAfterItsCommit", transactionalSurvivesADeath},
		{"TransactionalRefusesAStaleWorker", transactionalRefusesAStaleWorker},
		{"TransactionalRefusesPartsAndBatches", transactionalRefusesParts},
		{"InboxDropsRepeats", inboxDropsRepeats},
	}
}

// sale is what the outbox carries. All have one key.
type sale struct{ N int }

func (w *world) registerSale(n *node, opts ...actors.TypeOption) *node {
	w.Helper()
	check.OK(w.T, actors.Register[sale](n.System, "sale", append(opts, actors.Key(func(sale) string { return "k" }))...))
	return n
}

// commitTx runs work in a transaction of the user's.
func (w *world) commitTx(n *node, work func(tx *sql.Tx)) {
	w.Helper()
	tx := check.Must(n.store.DB().BeginTx(w.Context(), nil))
	defer tx.Rollback() //nolint:errcheck // after a commit it does nothing
	work(tx)
	check.OK(w.T, tx.Commit())
}

func (w *world) publishSales(n *node, numbers ...int) {
	w.Helper()
	w.commitTx(n, func(tx *sql.Tx) {
		for _, i := range numbers {
			check.OK(w.T, durable.Publish(w.Context(), n.store, tx, sale{i}))
		}
	})
}

func logSales(log *check.Log[int]) func(context.Context, sale) error {
	return func(_ context.Context, s sale) error { log.Add(s.N); return nil }
}

func (w *world) queryNumber(db *sql.DB, query string) (n int) {
	w.Helper()
	check.OK(w.T, db.QueryRowContext(w.Context(), query).Scan(&n))
	return n
}

func outboxFollowsTheCommit(w *world) {
	n, ctx := w.registerSale(w.start()), w.Context()
	var published check.Log[int]
	var sent check.Log[actors.Message]
	check.Must(actors.Subscribe(n.System, "sales", logSales(&published)))
	check.Must(actors.Handle(n.System, "till", func(ctx context.Context, _ sale) error { sent.Add(actors.MessageOf(ctx)); return nil }))

	tx := check.Must(n.store.DB().BeginTx(ctx, nil))
	check.OK(w.T, durable.Publish(ctx, n.store, tx, sale{9}))
	check.OK(w.T, durable.Send(ctx, n.store, tx, sale{9}))
	check.OK(w.T, tx.Rollback())
	start := time.Now()
	w.commitTx(n, func(tx *sql.Tx) {
		check.OK(w.T, durable.Publish(ctx, n.store, tx, sale{3}, actors.After(300*time.Millisecond)))
		check.OK(w.T, durable.Publish(ctx, n.store, tx, sale{1}, actors.At(start.Add(-time.Hour))))
		check.OK(w.T, durable.Publish(ctx, n.store, tx, sale{2}))
		check.OK(w.T, durable.Send(ctx, n.store, tx, sale{4}, actors.ID("four"), actors.Header("h", "v")))
		time.Sleep(50 * time.Millisecond)
		check.Equal(w.T, published.Len()+sent.Len(), 0)
	})
	w.awaitNoRows(n)
	check.True(w.T, time.Since(start) >= 299*time.Millisecond, "the delayed one was early")
	check.Equal(w.T, published.All(), []int{1, 2, 3})
	check.Equal(w.T, sent.All(), []actors.Message{{ID: "four", Key: "k", Headers: map[string]string{"h": "v"}, Attempt: 1}})
}

func outboxWaitsForASubscriber(w *world) {
	db, first := w.ownTables(), w.registerSale(w.start())
	w.publishSales(first, 1, 2, 3)
	w.await("two tries", func() bool { return w.queryNumber(db, `SELECT max(attempts) FROM mailroom_messages`) >= 2 })
	check.OK(w.T, first.stop(time.Minute))

	n := w.start()
	var got check.Log[int]
	finish := make(chan struct{})
	check.Must(actors.Subscribe(w.registerSale(n).System, "sales", func(ctx context.Context, s sale) error {
		got.Add(s.N)
		select {
		case <-finish:
		case <-ctx.Done():
		}
		if s.N == 2 {
			return fmt.Errorf("%w: sale 2", actors.ErrInvalid)
		}
		return nil
	}))
	w.await("the first", func() bool { return got.Len() == 1 })
	time.Sleep(50 * time.Millisecond)
	check.Equal(w.T, check.Must(n.store.Queues(w.Context())), map[string]int{"outbox": 3})
	close(finish)
	w.awaitNoRows(n)
	check.Equal(w.T, got.All(), []int{1, 2, 3})
	dead := w.storedLetters(n, actors.Filter{})
	check.Equal(w.T, len(dead), 1)
	check.Equal(w.T, []any{dead[0].Actor, dead[0].Message}, []any{"sales", sale{2}})
}

func outboxToTheStore(w *world) {
	n := w.start()
	w.registerSale(n, actors.Via(n.store))
	w.publishSales(n, numbersBelow(20)...)
	var got check.Log[int]
	db := w.ownTables()
	w.await("a try", func() bool { return w.queryNumber(db, `SELECT max(attempts) FROM mailroom_messages`) >= 1 })
	check.Must(actors.Subscribe(n.System, "sales", logSales(&got)))
	w.commitTx(n, func(tx *sql.Tx) {
		for range 2 {
			check.OK(w.T, durable.Publish(w.Context(), n.store, tx, sale{20}, actors.ID("twice")))
		}
	})
	w.awaitNoRows(n)
	check.Equal(w.T, got.All(), numbersBelow(21))
}

// saleBroker is a transport whose confirmation is up to a function.
type saleBroker struct {
	transport.Carrier // nobody listens
	confirm           func(ctx context.Context, id string, n int) error
}

type saleSending struct {
	transport.Sending // nobody wants an outcome
	broker            *saleBroker
	m                 transport.Message
}

func (w *world) routeToBroker(n *node, confirm func(ctx context.Context, id string, n int) error) *node {
	broker := &saleBroker{confirm: confirm}
	(*router.System)(n.System).Attach(broker)
	return w.registerSale(n, actors.Via(broker))
}

func (*saleBroker) Carry(context.Context, transport.Type) error { return nil }

func (b *saleBroker) Route(transport.Address) ([]transport.Destination, error) {
	return []transport.Destination{{Queue: b}}, nil
}

func (b *saleBroker) Put(m transport.Message) (transport.Sending, error) {
	return saleSending{broker: b, m: m}, nil
}

func (s saleSending) Accepted(ctx context.Context, _ time.Duration) error {
	value, _ := s.m.Value.(sale)
	return s.broker.confirm(ctx, s.m.ID(), value.N)
}

func outboxThroughAnOutage(w *world) {
	var mu sync.Mutex
	var arrivals []int
	ids, refusals, repeats := map[int]string{}, 0, 0
	doomed := make(chan int, 1)
	var nodes []*node
	for i := range 2 {
		nodes = append(nodes, w.routeToBroker(w.start(durable.Lease(time.Second)), func(ctx context.Context, id string, n int) error {
			mu.Lock()
			if n == 40 && refusals < 4 {
				refusals++
				mu.Unlock()
				return errors.New("the broker is cut off")
			}
			before, repeat := ids[n]
			if !repeat {
				ids[n], arrivals = id, append(arrivals, n)
			} else if repeats++; id != before {
				w.Errorf("%d came as %q, and again as %q", n, before, id)
			}
			mu.Unlock()
			if n == 70 && !repeat {
				doomed <- i
				<-ctx.Done()
				return ctx.Err()
			}
			return nil
		}))
	}
	w.publishSales(nodes[0], numbersBelow(100)...)
	w.await("number 70", func() bool { return len(doomed) > 0 })
	dead := <-doomed
	check.OK(w.T, nodes[dead].store.Close())
	w.awaitNoRows(nodes[1-dead])
	mu.Lock()
	defer mu.Unlock()
	check.Equal(w.T, arrivals, numbersBelow(100))
	check.True(w.T, repeats > 0, "number 70 was not sent again")
}

func outboxDeadLetters(w *world) {
	var got check.Log[int]
	var mended atomic.Bool
	n := w.routeToBroker(w.start(), func(_ context.Context, _ string, n int) error {
		if n == 2 && !mended.Load() {
			return actors.ErrTooLarge
		}
		got.Add(n)
		return nil
	})
	w.commitTx(n, func(tx *sql.Tx) {
		check.OK(w.T, durable.Publish(w.Context(), n.store, tx, sale{0}))
		check.Must(tx.ExecContext(w.Context(), `UPDATE mailroom_messages SET body = 'not JSON'`))
	})
	w.publishSales(n, 1, 2, 3)
	w.awaitNoRows(n)
	check.Equal(w.T, got.All(), []int{1, 3})
	dead := w.storedLetters(n, actors.Filter{Actor: "outbox"})
	check.Equal(w.T, len(dead), 2)
	raw, _ := dead[0].Message.(actors.Undecoded)
	check.Equal(w.T, string(raw.Body), "not JSON")
	check.Says(w.T, dead[1].Err, "too large")
	mended.Store(true)
	check.Equal(w.T, check.Must(n.DeadLetters().Replay(w.Context(), actors.Filter{ID: dead[1].ID})), 1)
	check.Equal(w.T, got.All(), []int{1, 3, 2})
}

func outboxDeadLettersAKiller(w *world) {
	clock := w.useHandClock(time.Now())
	var calls check.Log[int]
	start := func() *node {
		n := w.registerSale(w.start())
		check.Must(actors.Subscribe(n.System, "sales", func(_ context.Context, s sale) error {
			if calls.Add(s.N); s.N == 1 {
				<-w.Context().Done()
			}
			return nil
		}))
		return n
	}
	n := start()
	w.publishSales(n, 1, 2)
	for i := range 5 {
		w.await("the call", func() bool { return calls.Len() > i })
		check.OK(w.T, n.store.Close())
		n = start()
		clock.advance(time.Minute)
		w.readClock(n)
	}
	w.awaitNoRows(n)
	check.Equal(w.T, calls.All(), []int{1, 1, 1, 1, 1, 2})
	check.Says(w.T, w.storedLetters(n, actors.Filter{})[0].Err, "5 relays died")

	// One that was only being put in its lanes, each time that another killed the relay, is not to blame.
	w.commitTx(n, func(tx *sql.Tx) {
		check.OK(w.T, durable.Publish(w.Context(), n.store, tx, sale{3}))
		check.Must(tx.ExecContext(w.Context(), `UPDATE mailroom_messages SET crashes = 5, state = 5`))
	})
	w.awaitNoRows(n)
	check.Equal(w.T, calls.All()[6:], []int{3})
}

func outboxLevelsOff(w *world) {
	clock := w.useHandClock(time.Now())
	n := w.start(durable.DedupWindow(time.Second))
	w.registerSale(n, actors.Via(n.store))
	var got check.Log[int]
	check.Must(actors.Subscribe(n.System, "sales", logSales(&got)))
	const each, periods = 5, 10
	for period := range periods {
		clock.advance(time.Second)
		w.publishSales(n, numbersBelow(each * (period + 1))[each*period:]...)
		w.await("delivery", func() bool { return got.Len() == each*(period+1) })
	}
	w.await("no more rows than one period's", func() bool {
		return w.queryNumber(clock.db, `SELECT (SELECT count(*) FROM mailroom_messages) + (SELECT count(*) FROM mailroom_seen) + (SELECT count(*) FROM mailroom_results)`) <= each
	})
	check.Equal(w.T, got.All(), numbersBelow(each*periods))
}

func outboxWithEveryConnectionTaken(w *world) {
	n := w.registerSale(w.start())
	var got check.Log[int]
	check.Must(actors.Subscribe(n.System, "sales", logSales(&got)))
	w.publishSales(n, 1)
	w.awaitNoRows(n)
	n.store.DB().SetMaxOpenConns(2) // the store's own, and the transaction's
	ctx, cancel := context.WithTimeout(w.Context(), time.Minute)
	defer cancel()
	w.commitTx(n, func(tx *sql.Tx) {
		check.OK(w.T, durable.Publish(ctx, n.store, tx, sale{2}, actors.After(20*time.Millisecond)))
	})
	w.awaitNoRows(n)
	check.Equal(w.T, got.All(), []int{1, 2})
}

func outboxRefusals(w *world) {
	n, ctx := w.registerSale(w.start()), w.Context()
	w.commitTx(n, func(tx *sql.Tx) {
		check.Says(w.T, durable.Publish(ctx, n.store, tx, sum{}), "Register")
		check.Is(w.T, durable.Send(ctx, n.store, tx, sale{}, actors.Confirm()), actors.ErrInvalid)
		check.Is(w.T, durable.Send(ctx, nil, tx, sale{}), actors.ErrInvalid)
	})
	check.Is(w.T, durable.Send(ctx, n.store, nil, sale{}), actors.ErrInvalid)
	check.Is(w.T, durable.Send(ctx, n.store, (*sql.Tx)(nil), sale{}), actors.ErrInvalid)
	check.Equal(w.T, len(check.Must(n.store.Queues(ctx))), 0)
}

const createLedger = `CREATE TABLE ledger (n INTEGER)`

func enterSale(ctx context.Context, tx *sql.Tx, s sale) error {
	_, err := tx.ExecContext(ctx, `INSERT INTO ledger VALUES (`+strconv.Itoa(s.N)+`)`) //nolint:gosec // a number
	return err
}

func transactionalHoldsItsSends(w *world) {
	db, n := w.ownTables(createLedger), w.startFutures(durable.FutureConfig{})
	w.registerSale(n.node, actors.Via(n.store))
	var stored, local check.Log[sum]
	check.Must(actors.Subscribe(n.System, "stored", func(_ context.Context, s sum) error { stored.Add(s); return nil }))
	check.Must(actors.Subscribe(n.System, "local", func(_ context.Context, s sum) error { local.Add(s); return nil }, actors.Local()))
	check.Must(actors.Handle(n.System, "till", durable.Transactional(n.store, func(ctx context.Context, tx *sql.Tx, s sale) error {
		attempt := actors.MessageOf(ctx).Attempt
		if err := errors.Join(enterSale(ctx, tx, s),
			actors.Publish(ctx, n.System, sum{1, attempt}, actors.ID("once")),
			actors.Publish(ctx, n.System, sum{2, attempt}, actors.ID("once")),
			actors.Publish(ctx, n.System, sum{3, attempt}),
			actors.Publish(ctx, n.System, sale{}), // to nobody
		); err != nil {
			w.Error(err)
		}
		if err := actors.Send(ctx, n.System, sum{}, actors.Confirm()); !errors.Is(err, actors.ErrInvalid) {
			w.Errorf("a confirmed send in a transaction: %v", err)
		}
		switch attempt {
		case 1:
			return errOddSum
		case 2:
			panic("after the sends")
		}
		return nil
	}), actors.WithSupervisor(supervisor.Retry(3, supervisor.Delays(time.Millisecond)))))
	check.OK(w.T, actors.Send(w.Context(), n.System, sale{7}))
	w.awaitNoRows(n.node)
	check.OK(w.T, n.stop(time.Minute))
	check.Equal(w.T, w.queryNumber(db, `SELECT sum(n) FROM ledger`), 7)
	check.Equal(w.T, stored.All(), []sum{{1, 3}, {3, 3}})
	check.Equal(w.T, local.Len(), 9) // it is outside the store, so it hears each publish as it is made
}

func transactionalSurvivesADeath(w *world) {
	clock, db := w.useHandClock(time.Now()), w.ownTables(createLedger)
	var committed atomic.Bool
	start := func() *node {
		n := w.start()
		enter := durable.Transactional(n.store, enterSale)
		check.Must(actors.Handle(w.registerSale(n, actors.Via(n.store)).System, "till", func(ctx context.Context, s sale) error {
			err := errors.Join(enter(ctx, s), enter(ctx, s)) // as a Retry stage would
			if err == nil && committed.CompareAndSwap(false, true) {
				<-w.Context().Done()
			}
			return err
		}))
		return n
	}
	first := start()
	check.OK(w.T, actors.Send(w.Context(), first.System, sale{1}))
	check.OK(w.T, actors.Send(w.Context(), first.System, sale{10}))
	w.await("the commit", committed.Load)
	check.OK(w.T, first.store.Close())
	clock.advance(time.Minute)
	second := start()
	w.awaitNoRows(second)
	check.Equal(w.T, w.queryNumber(db, `SELECT sum(n) FROM ledger`), 11)
	check.Equal(w.T, len(w.storedLetters(second, actors.Filter{})), 0)
}

func transactionalRefusesAStaleWorker(w *world) {
	clock, db := w.useHandClock(time.Now()), w.ownTables(createLedger)
	stale, other := w.start(durable.Lease(time.Hour)), w.start()
	var paused atomic.Bool
	var results check.Log[error]
	resume := make(chan struct{})
	enter := durable.Transactional(stale.store, enterSale)
	ref := check.Must(actors.Handle(w.registerSale(stale, actors.Via(stale.store)).System, "till", func(ctx context.Context, s sale) error {
		paused.Store(true)
		select {
		case <-resume:
		case <-w.Context().Done():
		}
		results.Add(enter(context.WithoutCancel(ctx), s))
		return nil
	}))
	check.OK(w.T, actors.Send(w.Context(), stale.System, sale{1}))
	w.await("the call", paused.Load)
	go func() { _ = ref.Stop(w.Context()) }() // so that it claims no more
	check.Must(actors.Handle(w.registerSale(other, actors.Via(other.store)).System, "till", durable.Transactional(other.store, enterSale)))
	clock.advance(2 * time.Hour)
	w.awaitNoRows(other)
	close(resume)
	w.await("the stale worker", func() bool { return results.Len() > 0 })
	check.Is(w.T, results.All()[0], durable.ErrLeaseLost)
	check.Equal(w.T, w.queryNumber(db, `SELECT sum(n) FROM ledger`), 1)
}

func transactionalRefusesParts(w *world) {
	w.ownTables(createLedger)
	n := w.start()
	w.registerSale(n, actors.Via(n.store))
	split := decorators.SelectMany(decorators.For[sale](), func(sale) []sale { return []sale{{1}, {2}} })
	check.Must(actors.Subscribe(n.System, "parts", check.Must(split.Build(durable.Transactional(n.store, enterSale)))))
	check.Must(actors.SubscribeBatch(n.System, "batches", 2, time.Millisecond, durable.Transactional(n.store, func(context.Context, *sql.Tx, []sale) error { return nil })))
	idle := func(context.Context, *sql.Tx, sale) error { return nil }
	first, second := durable.Transactional(n.store, idle), durable.Transactional(n.store, idle)
	check.Must(actors.Subscribe(n.System, "twice", func(ctx context.Context, s sale) error { return errors.Join(first(ctx, s), second(ctx, s)) }))
	check.OK(w.T, actors.Publish(w.Context(), n.System, sale{}, actors.Priority(3)))
	w.awaitNoRows(n)
	dead := w.storedLetters(n, actors.Filter{})
	check.Equal(w.T, len(dead), 3)
	for _, l := range dead {
		check.Says(w.T, l.Err, "one whole message")
		check.Equal(w.T, l.Priority, 3)
	}
}

func inboxDropsRepeats(w *world) {
	clock, db := w.useHandClock(time.Now()), w.ownTables(createLedger)
	nodes := []*node{w.start(), w.start()}
	for _, n := range nodes {
		for _, name := range []string{"a", "b"} {
			check.Must(actors.Subscribe(n.System, name, durable.Transactional(n.store, func(ctx context.Context, tx *sql.Tx, s sale) error {
				if s.N < 0 {
					return errOddSum
				}
				return enterSale(ctx, tx, s)
			}), actors.WithMailbox(mailbox.Concurrent(2))))
		}
	}
	publish := func(n *node, s sale, opts ...actors.SendOption) error {
		return actors.Publish(w.Context(), n.System, s, append(opts, actors.Confirm())...)
	}
	total := func() int { return w.queryNumber(db, `SELECT sum(n) FROM ledger`) }
	check.Is(w.T, publish(nodes[0], sale{-1}, actors.ID("x")), errOddSum)
	var racing sync.WaitGroup
	for _, n := range slices.Repeat(nodes, 3) {
		racing.Go(func() {
			if err := publish(n, sale{1}, actors.ID("x")); err != nil {
				w.Error(err)
			}
		})
	}
	racing.Wait()
	check.Equal(w.T, total(), 2) // once for each subscription
	check.OK(w.T, errors.Join(publish(nodes[0], sale{10}), publish(nodes[0], sale{10})))
	clock.advance(7*24*time.Hour - time.Second)
	for _, n := range nodes {
		check.OK(w.T, publish(n, sale{100}, actors.ID("x")))
	}
	check.Equal(w.T, total(), 42)
	clock.advance(time.Second)
	check.OK(w.T, publish(nodes[1], sale{100}, actors.ID("x")))
	check.Equal(w.T, total(), 242)
}
