//go:build unix

package cqrs_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cqrs"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/pgtest"
)

// No handler of the bank looks for repeats, so any that the engine lets through shows in the books.
type (
	order struct {
		ID, From, To string
		Amount       int
	}
	ordered  order
	finish   struct{ ID, Outcome string }
	finished finish

	post struct {
		Account, Transfer, Step string // "open", "withdraw", "deposit" or "refund"
		Amount                  int    // below zero to withdraw
	}
	posted  post
	refused post
)

func (m order) AggregateID() string    { return m.ID }
func (m ordered) AggregateID() string  { return m.ID }
func (m finish) AggregateID() string   { return m.ID }
func (m finished) AggregateID() string { return m.ID }
func (m post) AggregateID() string     { return m.Account }
func (m posted) AggregateID() string   { return m.Account }
func (m refused) AggregateID() string  { return m.Account }

type transfer struct {
	Order    order
	Outcomes []string
}

func (t *transfer) Apply(event cqrs.Message) {
	switch e := event.(type) {
	case ordered:
		t.Order = order(e)
	case finished:
		t.Outcomes = append(t.Outcomes, e.Outcome)
	}
}

type account struct {
	Balance int
	History []post // in which a refusal has no Amount
}

func (a *account) Apply(event cqrs.Message) {
	switch e := event.(type) {
	case posted:
		a.Balance, a.History = a.Balance+e.Amount, append(a.History, post(e))
	case refused:
		a.History = append(a.History, post{e.Account, e.Transfer, e.Step, 0})
	}
}

const (
	accounts       = 12
	openingBalance = 200
	maxDeposit     = 60
	childLease     = 3 * time.Second
)

func accountName(i int) string { return fmt.Sprint("account-", i) }

func handlePost(ctx context.Context, s *cqrs.Scope, c post) error {
	a, err := cqrs.Load[account](ctx, s, c.Account)
	if err != nil {
		return err
	}
	if a.State.Balance+c.Amount < 0 || c.Step == "deposit" && c.Amount > maxDeposit {
		a.Raise(refused(c))
	} else {
		a.Raise(posted(c))
	}
	return s.Save(ctx, a)
}

func raiseOnTransfer(ctx context.Context, s *cqrs.Scope, event cqrs.Message) error {
	t, err := cqrs.Load[transfer](ctx, s, event.AggregateID())
	if err != nil {
		return err
	}
	t.Raise(event)
	return s.Save(ctx, t)
}

// transferSteps has the order as its state: an account's events name only that account.
func transferSteps() []cqrs.Part {
	type saga = *cqrs.Instance[order]
	end := func(ctx context.Context, s saga, outcome string) error {
		s.End()
		return s.Send(ctx, "bank", finish{s.Key, outcome})
	}
	return []cqrs.Part{
		cqrs.Begin(ordered.AggregateID, func(ctx context.Context, s saga, e cqrs.Event[ordered]) error {
			s.State = order(e.Data)
			return s.Send(ctx, "bank", post{s.State.From, s.Key, "withdraw", -s.State.Amount})
		}),
		cqrs.Continue(func(e posted) string { return e.Transfer }, func(ctx context.Context, s saga, e cqrs.Event[posted]) error {
			switch e.Data.Step {
			case "withdraw":
				return s.Send(ctx, "bank", post{s.State.To, s.Key, "deposit", s.State.Amount})
			case "deposit":
				return end(ctx, s, "paid")
			}
			return end(ctx, s, "refunded")
		}),
		cqrs.Continue(func(e refused) string { return e.Transfer }, func(ctx context.Context, s saga, e cqrs.Event[refused]) error {
			if e.Data.Step == "deposit" {
				return s.Send(ctx, "bank", post{s.State.From, s.Key, "refund", s.State.Amount})
			}
			return end(ctx, s, "declined")
		}),
	}
}

func addToTotals(ctx context.Context, e cqrs.Event[cqrs.Message]) error {
	p, _ := e.Data.(posted)
	return check.Err(cqrs.Tx(ctx).ExecContext(ctx, `INSERT INTO totals VALUES ($1, 1, $2)
		ON CONFLICT (id) DO UPDATE SET events = totals.events + 1, balance = totals.balance + excluded.balance`, e.Data.AggregateID(), p.Amount))
}

func bank() []cqrs.Declaration {
	orders, finishes, posts := cqrs.Type[order]("order"), cqrs.Type[finish]("finish"), cqrs.Type[post]("post")
	begun, ended := cqrs.Type[ordered]("ordered"), cqrs.Type[finished]("finished")
	made, notMade := cqrs.Type[posted]("posted"), cqrs.Type[refused]("refused")
	workers, soon := cqrs.RouteConfig{Concurrent: 4}, cqrs.Redelivery(1000, 10*time.Millisecond)
	return []cqrs.Declaration{
		cqrs.DefaultRouting(cqrs.Sends("bank", "commands", orders, posts)),
		cqrs.Context("bank", soon, cqrs.Route("commands", workers),
			cqrs.Accepts("commands", orders, finishes, posts), cqrs.Publishes("events", begun, ended, made, notMade),
			cqrs.Aggregate[transfer]("transfer", begun, ended), cqrs.Aggregate[account]("account", made, notMade), cqrs.Snapshots[account](10, 1),
			cqrs.Handle(handlePost),
			cqrs.Handle(func(ctx context.Context, s *cqrs.Scope, c order) error { return raiseOnTransfer(ctx, s, ordered(c)) }),
			cqrs.Handle(func(ctx context.Context, s *cqrs.Scope, c finish) error { return raiseOnTransfer(ctx, s, finished(c)) })),
		cqrs.Saga("transfers", append(transferSteps(), soon, cqrs.Route("events", workers),
			cqrs.Listens("bank", "events", begun, made, notMade), cqrs.Sends("bank", "commands", posts, finishes))...),
		cqrs.Context("reports", soon, cqrs.Listens("bank", "events", begun, ended, made, notMade),
			cqrs.Projection("totals", cqrs.ProjectionConfig{InTransaction: true, Reset: func(ctx context.Context) error {
				return check.Err(cqrs.Tx(ctx).ExecContext(ctx, `DELETE FROM totals`))
			}}, cqrs.Project(addToTotals))),
	}
}

// openBank returns a node whose engine has yet to run.
func openBank(t *testing.T, where string, opts ...durable.Option) *node {
	openStore := sqlite.Open
	if strings.HasPrefix(where, "postgres:") {
		openStore = postgres.Open
	}
	n := &node{t: t, store: check.Must(openStore(t.Context(), where, opts...))}
	n.sys = check.Must(actors.NewSystem(durable.WithStore(n.store), actors.WithLogger(slog.New(slog.DiscardHandler))))
	t.Cleanup(func() { _ = n.stop() })
	return n
}

func (n *node) count(query string) (count int) {
	n.t.Helper()
	check.OK(n.t, n.store.DB().QueryRowContext(n.t.Context(), query).Scan(&count))
	return count
}

// total is what the projection knows of an aggregate.
type total struct{ events, balance int }

func (n *node) totals() map[string]total {
	rows := check.Must(n.store.DB().QueryContext(n.t.Context(), `SELECT id, events, balance FROM totals`))
	defer rows.Close()
	all := map[string]total{}
	for rows.Next() {
		var id string
		var row total
		check.OK(n.t, rows.Scan(&id, &row.events, &row.balance))
		all[id] = row
	}
	check.OK(n.t, rows.Err())
	return all
}

// ordersOf returns the transfers that a teller sends, if it lives so long.
func ordersOf(seed uint64, teller int) (list []order) {
	random := rand.New(rand.NewPCG(seed, uint64(teller)))
	for i := range 60 {
		from, amount := random.IntN(accounts), 1+random.IntN(maxDeposit*3/2)
		if i == 0 {
			amount = accounts*openingBalance + 1 // which nobody has
		}
		to := (from + 1 + random.IntN(accounts-1)) % accounts
		list = append(list, order{fmt.Sprint("transfer-", teller, "-", i), accountName(from), accountName(to), amount})
	}
	return list
}

// teller is this test binary, running TestTellerProcess. Its receipts file has a byte for each order that was accepted.
type teller struct {
	cmd      *exec.Cmd
	orders   []order
	receipts string
	output   bytes.Buffer
	ended    chan struct{}
}

const tellerVariable = "MAILROOM_TEST_TELLER"

func startTeller(t *testing.T, where string, seed uint64, number int) *teller {
	t.Helper()
	c := &teller{orders: ordersOf(seed, number), receipts: filepath.Join(t.TempDir(), "receipts"), ended: make(chan struct{})}
	check.OK(t, os.WriteFile(c.receipts, nil, 0o600))
	c.cmd = exec.CommandContext(t.Context(), check.Must(os.Executable()), "-test.run=^TestTellerProcess$", "-test.v")
	c.cmd.Env = append(os.Environ(), fmt.Sprintf("%s=%q %q %d %d", tellerVariable, where, c.receipts, seed, number), "GORACE=halt_on_error=1")
	c.cmd.Stdout, c.cmd.Stderr = &c.output, &c.output
	check.Must(c.cmd.StdinPipe()) // it closes if the parent dies
	check.OK(t, c.cmd.Start())
	go func() {
		_ = c.cmd.Wait()
		close(c.ended)
	}()
	t.Cleanup(func() { <-c.ended })
	return c
}

func (c *teller) accepted() int { return int(check.Must(os.Stat(c.receipts)).Size()) }

// killAfter waits for so many accepted orders, and then for a time. It fails the test if the teller ends in any other way.
func (c *teller) killAfter(t *testing.T, orders int, wait time.Duration) {
	t.Helper()
	check.Await(t, "the condition", func() bool {
		select {
		case <-c.ended:
			return true
		default:
			return c.accepted() >= orders
		}
	})
	time.Sleep(wait)
	_ = c.cmd.Process.Kill()
	<-c.ended
	if c.cmd.ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGKILL {
		t.Fatalf("a teller ended with %v:\n%s", c.cmd.ProcessState, &c.output)
	}
}

func TestTellerProcess(t *testing.T) {
	args, isChild := os.LookupEnv(tellerVariable)
	if !isChild {
		return // another test runs it
	}
	go func() {
		_, _ = os.Stdin.Read(make([]byte, 1))
		os.Exit(3)
	}()
	var where, path string
	var seed uint64
	var number int
	check.Must(fmt.Sscanf(args, "%q %q %d %d", &where, &path, &seed, &number))
	receipts := check.Must(os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0))
	n := openBank(t, where, durable.Lease(childLease)).run(cqrs.Config{}, bank()...)
	for _, o := range ordersOf(seed, number) {
		check.Await(t, "the condition", func() bool {
			err := n.Send(t.Context(), "bank", o, actors.ID(o.ID))
			if !errors.Is(err, durable.ErrUnavailable) {
				check.OK(t, err)
			}
			return err == nil
		})
		check.Must(receipts.WriteString("."))
		time.Sleep(20 * time.Millisecond)
	}
	select {}
}

// MAILROOM_TEST_SEED picks other transfers and moments.
func TestKilledBankConservesMoney(t *testing.T) {
	t.Parallel()
	t.Run("sqlite", func(t *testing.T) {
		t.Parallel()
		killTheBank(t, filepath.Join(t.TempDir(), "store.db"), 1)
	})
	t.Run("postgres", func(t *testing.T) {
		t.Parallel()
		killTheBank(t, check.Must(pgtest.Start(t).NewDatabase()), 2)
	})
}

func killTheBank(t *testing.T, where string, processes int) {
	seed, _ := strconv.ParseUint(os.Getenv("MAILROOM_TEST_SEED"), 10, 64)
	random := rand.New(rand.NewPCG(seed, 1<<32))
	n := openBank(t, where)
	check.Must(n.store.DB().ExecContext(t.Context(), `CREATE TABLE totals (id TEXT PRIMARY KEY, events INTEGER, balance INTEGER)`))
	n.run(cqrs.Config{}, bank()...)
	for i := range accounts {
		check.OK(t, n.Send(t.Context(), "bank", post{Account: accountName(i), Step: "open", Amount: openingBalance}, actors.Confirm()))
	}

	// Five deaths make a dead letter, so the queues are emptied after every three.
	const rounds, killsInRound = 4, 3
	const unsettled = `SELECT count(*) FROM mailroom_messages`
	var tellers []*teller
	interrupted := 0
	for round := range rounds {
		check.OK(t, n.stop())
		for kill := round * killsInRound; kill < (round+1)*killsInRound; kill++ {
			for len(tellers) < min(kill+processes, (round+1)*killsInRound) {
				tellers = append(tellers, startTeller(t, where, seed, len(tellers)))
			}
			tellers[kill].killAfter(t, 5+random.IntN(20), time.Duration(random.Int64N(int64(500*time.Millisecond))))
		}
		n = openBank(t, where)
		interrupted += n.count(unsettled)
		n.run(cqrs.Config{}, bank()...)
		check.Await(t, "the condition", func() bool { return n.count(unsettled) == 0 })
	}
	check.True(t, interrupted > 0, "no kill interrupted a transfer")
	check.Equal(t, n.letters(), nil)
	check.Equal(t, n.count(`SELECT count(*) FROM mailroom_sagas`), 0)

	aggregates, outcomes := audit(t, check.Must(n.Scope("bank")), tellers)
	check.True(t, min(outcomes["paid"], outcomes["refunded"], outcomes["declined"]) > 0, "an outcome is missing from %v", outcomes)
	events := n.count(`SELECT count(*) FROM mailroom_events`)
	check.Await(t, "the condition", func() bool { return n.count(`SELECT coalesce(sum(events), 0) FROM totals`) >= events })
	live := n.totals()
	check.Equal(t, live, aggregates)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	check.OK(t, n.Replay(ctx, "reports", "totals", cqrs.Replay{Reset: true}))
	check.Equal(t, n.totals(), live)
	t.Logf("seed %d: %d kills, %d messages left by the dead, %d events, outcomes %v", seed, len(tellers), interrupted, events, outcomes)
}

// audit checks the accounts against the tellers' orders. It returns each aggregate's total, and counts the outcomes.
func audit(t *testing.T, s *cqrs.Scope, tellers []*teller) (totals map[string]total, outcomes map[string]int) {
	totals, outcomes = map[string]total{}, map[string]int{}
	money, postsOf := 0, map[string][]post{}
	for i := range accounts {
		a := check.Must(cqrs.Load[account](t.Context(), s, accountName(i)))
		money, totals[a.ID()] = money+a.State.Balance, total{int(a.Version()), a.State.Balance}
		for _, p := range a.State.History {
			postsOf[p.Transfer] = append(postsOf[p.Transfer], p)
		}
	}
	check.True(t, money == accounts*openingBalance, "the bank has %d, and opened with %d", money, accounts*openingBalance)

	for _, c := range tellers {
		// A kill can come between an order's commit and its receipt.
		for i, o := range c.orders[:min(c.accepted()+1, len(c.orders))] {
			tr := check.Must(cqrs.Load[transfer](t.Context(), s, o.ID))
			if tr.Version() == 0 && i == c.accepted() {
				continue
			} else if tr.Version() != 2 || len(tr.State.Outcomes) != 1 || tr.State.Order != o {
				t.Errorf("%v has %d events, and is %+v", o, tr.Version(), tr.State)
				continue
			}
			outcome, withdrawal := tr.State.Outcomes[0], post{o.From, o.ID, "withdraw", -o.Amount}
			slices.SortFunc(postsOf[o.ID], func(a, b post) int { return strings.Compare(a.Step, b.Step) })
			check.Equal(t, postsOf[o.ID], map[string][]post{
				"declined": {{o.From, o.ID, "withdraw", 0}},
				"paid":     {{o.To, o.ID, "deposit", o.Amount}, withdrawal},
				"refunded": {{o.To, o.ID, "deposit", 0}, {o.From, o.ID, "refund", o.Amount}, withdrawal},
			}[outcome])
			totals[o.ID] = total{events: 2}
			outcomes[outcome]++
		}
	}
	return totals, outcomes
}
