//go:build unix

package entity_test

import (
	"context"
	"database/sql"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/entity"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

func TestFaults(t *testing.T) {
	onBothDatabases(t, map[string]func(*testing.T, string){
		"AFutureWaitsForTheLastOwner": aFutureWaitsForTheLastOwner,
		"AnEndedSessionLeavesNoState": anEndedSessionLeavesNoState,
		"ARequestOutlastsALostLease":  aRequestOutlastsALostLease,
		"AnOmittedStructKeepsFields":  anOmittedStructKeepsFields,
		"AnOpenTransactionStopsNoKey": anOpenTransactionStopsNoKey,
		"AnIgnoredFailureLeavesNone":  anIgnoredFailureLeavesNone,
		"AStageThatCallsTwiceFails":   aStageThatCallsTwiceFails,
		"FuturesCountThroughJoins":    futuresCountThroughJoins,
		"StagesCanBeGiven":            stagesCanBeGiven,
	})
}

func (n *node) exec(query string) {
	n.t.Helper()
	check.Await(n.t, query, func() bool { return check.Err(n.store.DB().ExecContext(n.t.Context(), query)) == nil })
}

func (n *node) count(query string) (count int) {
	if n.store.DB().QueryRowContext(n.t.Context(), query).Scan(&count) != nil {
		return -1
	}
	return count
}

// within gives what must not happen some time to.
func within(d time.Duration, cond func() bool) {
	for end := time.Now().Add(d); !cond() && time.Now().Before(end); {
		time.Sleep(10 * time.Millisecond)
	}
}

// The first owner's commit is late, and it gives up its shards meanwhile.
func aFutureWaitsForTheLastOwner(t *testing.T, where string) {
	first, next := open(t, where, durable.Lease(time.Minute)), open(t, where)
	mend := `DROP TRIGGER late`
	if where[0] == '/' {
		next.exec(`CREATE TRIGGER late BEFORE DELETE ON mailroom_messages WHEN old.seq = 1 BEGIN SELECT RAISE(ABORT, 'late'); END`)
	} else {
		next.exec(`CREATE FUNCTION late() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE EXCEPTION ''late''; END'`)
		next.exec(`CREATE TRIGGER late BEFORE DELETE ON mailroom_messages FOR EACH ROW WHEN (old.seq = 1) EXECUTE FUNCTION late()`)
		mend += ` ON mailroom_messages`
	}
	var ran atomic.Bool
	old := first.host(func(context.Context, *tally, add) error { ran.Store(true); return nil })
	next.send("a", 1)
	check.Await(t, "the first command", ran.Load)
	go func() { _ = old.Stop(t.Context()) }()
	set := next.host(nil)
	futures := check.Must(durable.NewFutures(next.System, durable.FutureConfig{Store: next.store}))
	id := check.Must(durable.Submit(t.Context(), futures, add{"a", 10}))
	within(1500*time.Millisecond, func() bool { return check.Must(futures.Lookup(t.Context(), id)).State == durable.Succeeded })
	next.exec(mend)
	next.awaitIdle()
	check.Equal(t, check.Must(futures.Lookup(t.Context(), id)).State, durable.Succeeded)
	check.Equal(t, read(t, set, "a").Sum, 11)
}

// A command has run, its commit fails for a while, and another node ends the session.
func anEndedSessionLeavesNoState(t *testing.T, where string) {
	n, other := open(t, where, durable.Lease(time.Minute)), open(t, where)
	var runs atomic.Int32
	hidden := make(chan struct{})
	set := n.host(func(context.Context, *tally, add) error { runs.Add(1); <-hidden; return nil })
	n.send("a", 1)
	check.Await(t, "the command", func() bool { return runs.Load() == 1 })
	other.exec(`ALTER TABLE mailroom_entities RENAME TO hidden`)
	close(hidden)
	time.Sleep(200 * time.Millisecond)
	other.exec(`UPDATE mailroom_sessions SET expires = 0`)
	check.Await(t, "the session to end", func() bool { return other.count(`SELECT count(*) FROM mailroom_messages WHERE state = 4`) == 1 })
	check.Must(actors.Handle(n.System, "other", func(context.Context, added) error { return nil })) // so that it takes a census
	time.Sleep(time.Second)
	other.exec(`ALTER TABLE hidden RENAME TO mailroom_entities`)
	other.awaitIdle()
	check.Equal(t, read(t, set, "a").Seen, []int{1})
}

// The node cannot renew its lease for a while, so the first run's context ends.
func aRequestOutlastsALostLease(t *testing.T, where string) {
	n, other := open(t, where, durable.Lease(4*time.Second)), open(t, where)
	var runs atomic.Int32
	n.host(func(ctx context.Context, _ *tally, _ add) error {
		if runs.Add(1) > 1 {
			return nil
		}
		other.exec(`ALTER TABLE mailroom_sessions RENAME TO hidden`)
		<-ctx.Done()
		other.exec(`ALTER TABLE hidden RENAME TO mailroom_sessions`)
		return ctx.Err()
	})
	check.Equal(t, check.Must(n.ask(add{"a", 1})), 1)
}

type (
	newerState struct {
		Address struct{ City, Zip string } `json:",omitzero"`
	}
	olderState struct {
		Address struct{ City string } `json:",omitzero"`
	}
)

func anOmittedStructKeepsFields(t *testing.T, where string) {
	newer := func() (*node, *entity.Set[newerState]) {
		n := open(t, where)
		return n, check.Must(entity.Start(n.System, entity.Config{Name: "s", Store: n.store},
			entity.Respond(func(s *newerState, _ context.Context, _ add) (int, error) { s.Address.Zip = "123"; return 0, nil })))
	}
	n, _ := newer()
	check.Must(n.ask(add{"a", 1}))
	n.stop()
	n = open(t, where)
	check.Must(entity.Start(n.System, entity.Config{Name: "s", Store: n.store},
		entity.Respond(func(s *olderState, _ context.Context, _ add) (int, error) { s.Address.City = "Oslo"; return 0, nil })))
	check.Must(n.ask(add{"a", 1}))
	n.stop()
	_, set := newer()
	check.Equal(t, read(t, set, "a").Address.Zip, "123")
}

func (n *node) answersSoon(key string) {
	n.t.Helper()
	ctx, cancel := context.WithTimeout(n.t.Context(), 30*time.Second)
	defer cancel()
	check.OK(n.t, check.Err(actors.Request[int](ctx, n.System, add{key, 0})))
}

func anOpenTransactionStopsNoKey(t *testing.T, where string) {
	if where[0] == '/' {
		t.Skip("SQLite has one writer")
	}
	n := open(t, where)
	var ran atomic.Bool
	n.host(func(ctx context.Context, _ *tally, c add) error {
		if c.N == 1 {
			defer ran.Store(true)
			return actors.Send(ctx, n.System, add{"c", 0}, actors.ID("same"))
		}
		return nil
	})
	isOpen, end := make(chan struct{}), make(chan struct{})
	defer close(end)
	check.Must(actors.Handle(n.System, "tx", durable.Transactional(n.store, func(ctx context.Context, _ *sql.Tx, _ added) error {
		check.OK(t, actors.Send(ctx, n.System, add{"c", 0}, actors.ID("same")))
		close(isOpen)
		<-end
		return nil
	})))
	check.OK(t, actors.Send(t.Context(), n.System, added{"x", 1}))
	<-isOpen
	n.send("a", 1)
	check.Await(t, "the command", ran.Load)
	time.Sleep(100 * time.Millisecond)
	n.answersSoon("b")
}

func anIgnoredFailureLeavesNone(t *testing.T, where string) {
	n := intercepted(t, where, func(ctx context.Context, c any, next func(context.Context, any) error) error {
		_ = next(ctx, c)
		return errRefused
	})
	set := n.host(nil, actors.WithSupervisor(supervisor.On(supervisor.Any(), supervisor.Ignore)))
	n.send("a", 1)
	n.awaitIdle()
	check.Equal(t, read(t, set, "a").Sum, 0)
}

func aStageThatCallsTwiceFails(t *testing.T, where string) {
	n := intercepted(t, where, func(ctx context.Context, _ any, next func(context.Context, any) error) error {
		if err := next(ctx, add{"a", 1}); err != nil {
			return err
		}
		return next(ctx, add{"a", 2})
	})
	set := check.Must(entity.Start(n.System, entity.Config{Name: "tallies", Store: n.store},
		entity.Handle(func(s *tally, _ context.Context, c add) error { s.Sum += c.N; return nil })))
	check.Says(t, actors.Send(t.Context(), n.System, add{"a", 3}, actors.Confirm()), "has run a second")
	check.Equal(t, read(t, set, "a").Sum, 0)
}

func intercepted(t *testing.T, where string, around func(context.Context, any, func(context.Context, any) error) error) *node {
	connect := sqlite.Open
	if strings.HasPrefix(where, "postgres://") {
		connect = postgres.Open
	}
	store := check.Must(connect(t.Context(), where))
	n := &node{check.Must(actors.NewSystem(durable.WithStore(store), actors.InterceptHandlers(actors.Around(around)))), t, store}
	t.Cleanup(n.die)
	check.OK(t, actors.Register[add](n.System, "add", actors.Via(store), actors.Key(func(c add) string { return c.Key })))
	return n
}

func stagesCanBeGiven(t *testing.T, where string) {
	n := open(t, where)
	distinct := actors.WithMailbox(mailbox.Distinct(func(c any) string { return fmt.Sprint(c) }, time.Hour))
	check.Says(t, check.Err(entity.Start(n.System, entity.Config{Name: "s", Store: n.store, Options: []actors.Option{distinct}}, ignore[tally, add]())), "actors.ID")
	n.host(nil, actors.WithStages(actors.Around(func(ctx context.Context, _ any, next func(context.Context, any) error) error {
		return next(ctx, add{"a", 5})
	})))
	check.Equal(t, check.Must(n.ask(add{"a", 1})), 5)
}

// Nothing fails here: nodes only join and stop.
func futuresCountThroughJoins(t *testing.T, where string) {
	const keys = 16
	n := open(t, where)
	slow := func(context.Context, *tally, add) error { time.Sleep(time.Millisecond); return nil }
	set := n.host(slow)
	futures := check.Must(durable.NewFutures(n.System, durable.FutureConfig{Store: n.store}))
	var isOver atomic.Bool
	var senders sync.WaitGroup
	var sent [keys]int
	for key := range keys {
		senders.Go(func() {
			for ; !isOver.Load(); sent[key]++ {
				check.Must(durable.Submit(t.Context(), futures, add{fmt.Sprint(key), 1}))
				time.Sleep(10 * time.Millisecond)
			}
		})
	}
	for end := time.Now().Add(3 * time.Second); time.Now().Before(end); {
		other := open(t, where)
		other.host(slow)
		time.Sleep(150 * time.Millisecond)
		other.stop()
	}
	isOver.Store(true)
	senders.Wait()
	n.awaitIdle()
	for key := range keys {
		check.Equal(t, read(t, set, fmt.Sprint(key)).Sum, sent[key])
	}
}
