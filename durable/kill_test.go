//go:build unix

package durable_test

import (
	"bytes"
	"context"
	"database/sql"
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
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/pgtest"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

// entry is the Nth message of a key.
type entry struct {
	Key string
	N   int
}

// echo is what the transactional handler of an entry sends.
type echo entry

// onBothDatabases gives test the path or URL of an empty database.
func onBothDatabases(t *testing.T, test func(t *testing.T, where string)) {
	t.Run("sqlite", func(t *testing.T) {
		t.Parallel()
		test(t, filepath.Join(t.TempDir(), "store.db"))
	})
	t.Run("postgres", func(t *testing.T) {
		t.Parallel()
		test(t, check.Must(pgtest.Start(t).NewDatabase()))
	})
}

// site is a system and its store.
type site struct {
	*actors.System
	store *durable.Store
}

func openSite(t *testing.T, where string, opts ...durable.Option) site {
	t.Helper()
	return siteOn(t, openStoreAt(t, where, opts...))
}

func openStoreAt(t *testing.T, where string, opts ...durable.Option) *durable.Store {
	t.Helper()
	open := sqlite.Open
	if strings.HasPrefix(where, "postgres://") {
		open = postgres.Open
	}
	return patiently(t, func() (*durable.Store, error) { return open(t.Context(), where, opts...) })
}

// patiently tries again while the store is unavailable, as a file is when another process keeps it busy.
func patiently[V any](t *testing.T, try func() (V, error)) (v V) {
	t.Helper()
	var err error
	waitUntil(t, "the store", func() bool {
		v, err = try()
		return !errors.Is(err, durable.ErrUnavailable)
	})
	check.OK(t, err)
	return v
}

func siteOn(t *testing.T, store *durable.Store) site {
	t.Helper()
	sys, err := actors.NewSystem(durable.WithStore(store), actors.WithLogger(slog.New(slog.DiscardHandler)))
	check.OK(t, err)
	s := site{sys, store}
	t.Cleanup(func() { _ = s.close() })
	check.OK(t, actors.Register[entry](sys, "entry", actors.Via(store), actors.Key(func(e entry) string { return e.Key })))
	check.OK(t, actors.Register[echo](sys, "echo", actors.Via(store), actors.Key(func(e echo) string { return e.Key })))
	return s
}

func (s site) close() error { return errors.Join(s.Close(), s.store.Close()) }

func (s site) drained() bool {
	queues, err := s.store.Queues(context.Background())
	return err == nil && len(queues) == 0
}

func (s site) letters(t *testing.T) []actors.DeadLetter {
	t.Helper()
	list, err := s.DeadLetters().List(t.Context(), actors.Filter{})
	check.OK(t, err)
	return list
}

func waitUntil(t *testing.T, what string, cond func() bool) {
	t.Helper()
	for limit := time.Now().Add(time.Minute); !cond(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(limit) {
			t.Fatal("gave up waiting for " + what)
		}
	}
}

// journal is a file of entries that outlives the processes which add to it.
type journal string

func (j journal) add(_ context.Context, e entry) error {
	f, err := os.OpenFile(string(j), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(f, "\n%s %d;", e.Key, e.N) // a kill can cut a write that spans two pages
	return errors.Join(err, f.Close())
}

func (j journal) entries() (list []entry) {
	data, _ := os.ReadFile(string(j)) // absent until its first entry
	for line := range strings.Lines(string(data)) {
		var e entry
		if _, err := fmt.Sscanf(line, "%s %d;", &e.Key, &e.N); err == nil {
			list = append(list, e)
		}
	}
	return list
}

func journalsIn(dir string) (accepted, handled journal) {
	return journal(filepath.Join(dir, "accepted")), journal(filepath.Join(dir, "handled"))
}

// firstArrivals returns each key's numbers, without repeats.
func firstArrivals(entries []entry) map[string][]int {
	byKey := map[string][]int{}
	for _, e := range entries {
		if !slices.Contains(byKey[e.Key], e.N) {
			byKey[e.Key] = append(byKey[e.Key], e.N)
		}
	}
	return byKey
}

func upTo(n int) (list []int) {
	for i := range n {
		list = append(list, i)
	}
	return list
}

// child is this test binary, running TestChildProcess.
type child struct {
	cmd    *exec.Cmd
	output bytes.Buffer
	ended  chan struct{}
}

const childVariable = "MAILROOM_TEST_CHILD"

func startChild(t *testing.T, role, where, dir string) *child {
	t.Helper()
	c := &child{cmd: exec.CommandContext(t.Context(), check.Must(os.Executable()), "-test.run=^TestChildProcess$", "-test.v"), ended: make(chan struct{})}
	c.cmd.Env = append(os.Environ(), childVariable+"="+role+"\n"+where+"\n"+dir, "GORACE=halt_on_error=1")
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

func (c *child) hasEnded() bool {
	select {
	case <-c.ended:
		return true
	default:
		return false
	}
}

// kill fails the test if the child has ended in any other way.
func (c *child) kill(t *testing.T) {
	t.Helper()
	_ = c.cmd.Process.Kill()
	<-c.ended
	if c.cmd.ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGKILL {
		t.Fatalf("a child ended with %v:\n%s", c.cmd.ProcessState, &c.output)
	}
}

func TestChildProcess(t *testing.T) {
	args := strings.Split(os.Getenv(childVariable), "\n")
	if len(args) != 3 {
		return // other tests run it
	}
	go func() {
		_, _ = os.Stdin.Read(make([]byte, 1))
		os.Exit(3)
	}()
	switch role, where, dir := args[0], args[1], args[2]; role {
	case "worker":
		sendAndHandle(t, where, dir)
	case "victim":
		dieOfPoison(t, where, dir)
	case "holder of permits":
		holdPermits(t, where, dir)
	case "full disk":
		outliveFileSizeLimit(t, where)
	default:
		t.Fatalf("no role is called %q", role)
	}
}

const childLease = 3 * time.Second // long enough for a busy machine to renew it

// keepBooks subscribes a plain handler and a transactional one, whose echoes go to
// another. An effect's place is the number of its key's effects that came before.
func keepBooks(t *testing.T, s site, handled journal) {
	record := func(ctx context.Context, tx *sql.Tx, book string, e entry) error {
		_, err := tx.ExecContext(ctx, `INSERT INTO effects SELECT $1, $2, $3, count(*) FROM effects WHERE book = $1 AND name = $2`, book, e.Key, e.N)
		return err
	}
	opts := []actors.Option{
		actors.WithMailbox(mailbox.Concurrent(4)),
		actors.WithSupervisor(supervisor.Retry(1000, supervisor.Delays(10*time.Millisecond))), // a busy file fails a transaction
	}
	subscribe := func(name string, h func(context.Context, entry) error) {
		patiently(t, func() (*actors.Ref[entry], error) { return actors.Subscribe(s.System, name, h, opts...) })
	}
	subscribe("plain", handled.add)
	subscribe("entries", durable.Transactional(s.store, func(ctx context.Context, tx *sql.Tx, e entry) error {
		return errors.Join(record(ctx, tx, "entries", e), actors.Send(ctx, s.System, echo(e)))
	}))
	check.Must(actors.Handle(s.System, "echoes", durable.Transactional(s.store, func(ctx context.Context, tx *sql.Tx, e echo) error {
		return record(ctx, tx, "echoes", entry(e))
	}), opts...))
}

func readBook(t *testing.T, s site, book string) map[string][]int {
	rows, err := s.store.DB().QueryContext(t.Context(), `SELECT name, n FROM effects WHERE book = $1 ORDER BY place`, book)
	check.OK(t, err)
	defer rows.Close()
	byKey := map[string][]int{}
	for rows.Next() {
		var e entry
		check.OK(t, rows.Scan(&e.Key, &e.N))
		byKey[e.Key] = append(byKey[e.Key], e.N)
	}
	check.OK(t, rows.Err())
	return byKey
}

func sendAndHandle(t *testing.T, where, dir string) {
	s := openSite(t, where, durable.Lease(childLease))
	accepted, handled := journalsIn(dir)
	keepBooks(t, s, handled)
	for k := range 3 {
		go func() {
			for e := (entry{Key: fmt.Sprint(os.Getpid(), "-", k)}); e.N < 25; time.Sleep(15 * time.Millisecond) {
				if err := actors.Publish(t.Context(), s.System, e, actors.ID(fmt.Sprint(e))); err == nil {
					check.Must(0, accepted.add(t.Context(), e))
					e.N++
				}
			}
		}()
	}
	select {}
}

// MAILROOM_TEST_SEED picks other moments.
func TestKilledProcessesLoseNothing(t *testing.T) {
	t.Parallel()
	onBothDatabases(t, func(t *testing.T, where string) {
		seed, _ := strconv.ParseUint(os.Getenv("MAILROOM_TEST_SEED"), 10, 64)
		random, dir := rand.New(rand.NewPCG(seed, 1)), t.TempDir()
		accepted, handled := journalsIn(dir)
		first := openSite(t, where)
		check.Must(first.store.DB().ExecContext(t.Context(), `CREATE TABLE effects (book TEXT, name TEXT, n INTEGER, place INTEGER)`))
		check.OK(t, first.close())

		// Five deaths make a dead letter, so the queues are emptied after every three.
		const rounds, killsInRound = 4, 3
		var last site
		left := 0
		for round := range rounds {
			running := []*child{startChild(t, "worker", where, dir)}
			for kill := range killsInRound {
				if kill < killsInRound-1 {
					running = append(running, startChild(t, "worker", where, dir))
				}
				c := running[0]
				mark := entry{fmt.Sprint(c.cmd.Process.Pid, "-0"), random.IntN(10)}
				waitUntil(t, "a child's sends", func() bool { return c.hasEnded() || slices.Contains(accepted.entries(), mark) })
				time.Sleep(time.Duration(random.Int64N(int64(250 * time.Millisecond))))
				c.kill(t)
				running = running[1:]
			}
			last = openSite(t, where)
			for _, n := range check.Must(last.store.Queues(t.Context())) {
				left += n
			}
			keepBooks(t, last, handled)
			waitUntil(t, "the queues to empty", last.drained)
			if round < rounds-1 {
				check.OK(t, last.close())
			}
		}

		check.Equal(t, len(last.letters(t)), 0)
		sent, effects := firstArrivals(accepted.entries()), readBook(t, last, "entries")
		for key, numbers := range sent {
			check.True(t, len(effects[key]) >= len(numbers), "%s: %d were accepted, and %d took effect", key, len(numbers), len(effects[key]))
		}
		stored := 0
		for key, numbers := range effects {
			stored += len(numbers)
			check.Equal(t, numbers, upTo(len(numbers)))
			// A kill can come between a commit and its entry in the journal.
			check.True(t, len(numbers) <= len(sent[key])+1, "%s: %d were accepted, and %d took effect", key, len(sent[key]), len(numbers))
		}
		check.Equal(t, readBook(t, last, "echoes"), effects)
		check.Equal(t, firstArrivals(handled.entries()), effects)
		check.True(t, left > 0, "no kill left any work behind")
		t.Logf("seed %d: %d kills, %d accepted, %d stored and applied once, %d rows left by the dead, %d repeats in the plain handler",
			seed, rounds*killsInRound, len(accepted.entries()), stored, left, len(handled.entries())-stored)
	})
}

var poison = entry{Key: "b", N: 3}

func dieOfPoison(t *testing.T, where, dir string) {
	_, handled := journalsIn(dir)
	check.Must(actors.Handle(openSite(t, where, durable.Lease(childLease)).System, "victim", func(ctx context.Context, e entry) error {
		if e == poison {
			_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
			select {}
		}
		time.Sleep(10 * time.Millisecond) // so that it is running when the poison does
		return handled.add(ctx, e)
	}, actors.WithMailbox(mailbox.Concurrent(4))))
	select {}
}

func TestMessageThatKillsItsProcessBecomesADeadLetter(t *testing.T) {
	t.Parallel()
	onBothDatabases(t, func(t *testing.T, where string) {
		s, dir := openSite(t, where), t.TempDir()
		_, handled := journalsIn(dir)
		for n := range 6 {
			for _, key := range []string{"a", "b", "c", "d"} {
				check.OK(t, actors.Send(t.Context(), s.System, entry{key, n}))
			}
		}
		deaths := 0
		for {
			c := startChild(t, "victim", where, dir)
			waitUntil(t, "a death or an empty queue", func() bool { return c.hasEnded() || s.drained() })
			died := c.hasEnded()
			if c.kill(t); !died {
				break
			}
			if deaths++; deaths > 5 {
				t.Fatal("the message has killed six processes")
			}
		}
		letters := s.letters(t)
		if len(letters) != 1 {
			t.Fatalf("got the dead letters %v, want one", letters)
		}
		check.Equal(t, letters[0].Message, any(poison))
		check.Says(t, letters[0].Err, "5 consumers died")
		check.Equal(t, firstArrivals(handled.entries()), map[string][]int{"a": upTo(6), "b": {0, 1, 2, 4, 5}, "c": upTo(6), "d": upTo(6)})
		t.Logf("%d deaths, 1 dead letter, 23 neighbours handled in %d calls", deaths, len(handled.entries()))
	})
}
