//go:build unix

package durable_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/pgtest"
	"github.com/mailroom/mailroom/mailbox"
)

// outlive breaks a database under busy senders and a consumer with a backlog,
// whose handlers finish while their outcomes cannot be stored. Then it mends it.
func outlive(t *testing.T, s site, breakIt, mendIt func()) {
	var accepted, refused, handled check.Log[entry]
	var failures check.Log[error]
	broken := make(chan struct{})
	check.Must(actors.Handle(s.System, "consumer", func(ctx context.Context, e entry) error {
		select {
		case <-broken:
			handled.Add(e)
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}, actors.WithMailbox(mailbox.Concurrent(4))))

	const keys = 4
	var stop atomic.Bool
	var senders sync.WaitGroup
	stopSenders := func() { stop.Store(true); senders.Wait() }
	defer stopSenders()
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	for k := range keys {
		senders.Go(func() {
			for e := (entry{Key: fmt.Sprint(k)}); !stop.Load(); e.N++ {
				if err := actors.Send(ctx, s.System, e); err == nil {
					accepted.Add(e)
				} else if failures.Add(err); !errors.Is(err, actors.ErrOutcomeUnknown) {
					refused.Add(e)
				}
				time.Sleep(5 * time.Millisecond)
			}
		})
	}
	waitUntil(t, "a backlog", func() bool { return accepted.Len() >= 40 })
	breakIt()
	waitUntil(t, "sends to fail", func() bool { return failures.Len() > 0 })
	close(broken)
	waitUntil(t, "more sends to fail", func() bool { return failures.Len() >= keys })
	time.Sleep(2 * outageLease)
	before := accepted.Len()
	mendIt()
	waitUntil(t, "sends to succeed again", func() bool { return accepted.Len() >= before+40 })
	stopSenders()
	waitUntil(t, "the queue to empty", s.drained)

	for _, err := range failures.All() {
		check.Is(t, err, durable.ErrUnavailable)
	}
	arrivals := firstArrivals(handled.All())
	for _, e := range accepted.All() {
		check.True(t, slices.Contains(arrivals[e.Key], e.N), "%v was accepted, and lost", e)
	}
	for _, e := range refused.All() {
		check.True(t, !slices.Contains(arrivals[e.Key], e.N), "%v was refused, and handled", e)
	}
	for key, numbers := range arrivals {
		check.True(t, slices.IsSorted(numbers), "%s came in the order %v", key, numbers)
	}
	check.Equal(t, len(s.letters(t)), 0)
	t.Logf("%d accepted, %d refused, %d unknown, %d handler calls; the first error: %v",
		accepted.Len(), refused.Len(), failures.Len()-refused.Len(), handled.Len(), failures.All()[0])
}

// outageLease is short, so that leases run out during an outage.
const outageLease = 500 * time.Millisecond

func TestLockedFile(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "store.db")
	s := openSite(t, path, durable.Lease(outageLease))
	other, _, err := sqlite.Connect(t.Context(), path)
	check.OK(t, err)
	defer other.Close()
	var unlock func() error
	outlive(t, s, func() {
		waitUntil(t, "the lock", func() bool {
			tx, err := other.BeginTx(t.Context(), nil)
			unlock = tx.Rollback
			return err == nil
		})
	}, func() { check.OK(t, unlock()) })
}

func TestLostServer(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t)
	url := check.Must(server.NewDatabase())
	outlive(t, openSite(t, url, durable.Lease(outageLease)), func() {
		server.Crash()
		check.Is(t, check.Err(postgres.Open(t.Context(), url)), durable.ErrUnavailable)
	}, func() { check.OK(t, server.Resume()) })
}

// A limit on the size of files is the whole process's, so this runs in a child.
func TestFileThatCannotGrow(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	c := startChild(t, "full disk", filepath.Join(dir, "store.db"), dir)
	<-c.ended
	check.True(t, c.cmd.ProcessState.Success(), "the child ended with %v", c.cmd.ProcessState)
	t.Log(&c.output)
}

func outliveFileSizeLimit(t *testing.T, path string) {
	var usual syscall.Rlimit
	check.OK(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &usual))
	s := openSite(t, path, durable.Lease(outageLease))
	outlive(t, s, func() {
		check.OK(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 1000, Max: usual.Max}))
	}, func() { check.OK(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &usual)) })
	verdict := ""
	check.OK(t, s.store.DB().QueryRowContext(t.Context(), "PRAGMA integrity_check").Scan(&verdict))
	check.Equal(t, verdict, "ok")
}

func TestFullFileKeepsExactlyWhatItAccepted(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "store.db")
	db, dialect, err := sqlite.Connect(t.Context(), path)
	check.OK(t, err)
	dialect.Setup = "PRAGMA max_page_count = 128"
	full := siteOn(t, check.Must(durable.Open(t.Context(), db, dialect)))
	key, accepted := strings.Repeat("k", 4000), 0
	for ; accepted < 1000; accepted++ {
		if err = actors.Send(t.Context(), full.System, entry{key, accepted}); err != nil {
			break
		}
	}
	check.Is(t, err, durable.ErrUnavailable)
	check.Says(t, err, "full")
	check.True(t, accepted > 0, "nothing fitted")
	check.Says(t, full.Health(t.Context()), "full")
	check.OK(t, full.close())

	s := openSite(t, path)
	var handled check.Log[int]
	check.Must(actors.Handle(s.System, "consumer", func(_ context.Context, e entry) error { handled.Add(e.N); return nil }))
	waitUntil(t, "the queue to empty", s.drained)
	check.Equal(t, handled.All(), upTo(accepted))
}

func TestOpenRefusesWhatCannotBeAStore(t *testing.T) {
	t.Parallel()
	dir, text := t.TempDir(), strings.Repeat("This is not a database.\n", 100)
	notes := filepath.Join(dir, "notes.txt")
	check.OK(t, os.WriteFile(notes, []byte(text), 0o600))
	for _, path := range []string{notes, dir, filepath.Join(dir, "missing", "store.db")} {
		_, err := sqlite.Open(t.Context(), path)
		check.Is(t, err, durable.ErrUnavailable)
		check.Says(t, err, path)
	}
	for _, path := range []string{"", ":memory:"} {
		check.Says(t, check.Err(sqlite.Open(t.Context(), path)), "name of a file")
	}
	check.Equal(t, string(check.Must(os.ReadFile(notes))), text)
	check.Equal(t, len(check.Must(os.ReadDir(dir))), 1)

	_, err := postgres.Open(t.Context(), "postgres://user:hunter2@127.0.0.1:port/db")
	check.Says(t, err, "cannot parse")
	check.True(t, !strings.Contains(fmt.Sprint(err), "hunter2"), "the password is in %q", err)
}

func TestOpenTakesAPathAsItIs(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"two words.db", "what?mode=memory", "no#1.db", "100%41.db", "file:é&.db"} {
		dir := t.TempDir()
		path := filepath.Join(dir, name)
		s := openSite(t, path)
		check.OK(t, actors.Send(t.Context(), s.System, entry{Key: "k"}))
		check.OK(t, s.close())
		var files []string
		for _, file := range check.Must(os.ReadDir(dir)) {
			files = append(files, file.Name())
		}
		check.Equal(t, files, []string{name})
		check.Equal(t, check.Must(openSite(t, path).store.Queues(t.Context())), map[string]int{"handler:entry": 1})
	}
}

func TestAHandlerThatKeepsTheOneWriterPastALeaseCommits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := openSite(t, filepath.Join(t.TempDir(), "store.db"))
		var runs check.Log[int]
		slow := check.Must(actors.Handle(s.System, "slow", durable.Transactional(s.store, func(ctx context.Context, _ *sql.Tx, e entry) error {
			runs.Add(e.N)
			time.Sleep(18 * time.Second)
			return ctx.Err()
		}), actors.Paused()))
		for i := range 3 {
			check.OK(t, actors.Send(t.Context(), s.System, entry{strconv.Itoa(i), i}))
		}
		slow.Resume()
		time.Sleep(5 * time.Minute)
		check.Equal(t, runs.All(), upTo(3))
		check.True(t, s.drained(), "some are still stored")
		check.Equal(t, len(check.Must(s.DeadLetters().List(t.Context(), actors.Filter{}))), 0)
		check.OK(t, s.close())
	})
}
