//go:build unix

package durable_test

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

const frozenVariable = "MAILROOM_TEST_FROZEN"

// frozenKeys are named for what the frozen process does with them once it thaws.
func frozenKeys(where string) []string {
	keys := []string{"succeeds", "fails", "begins"}
	if strings.HasPrefix(where, "postgres://") { // an open transaction would keep SQLite's one writer
		keys = append(keys, "commits")
	}
	return keys
}

func hasMark(dir, name string) bool { return check.Err(os.Stat(filepath.Join(dir, name))) == nil }

func leaveMark(dir, name string) error { return os.WriteFile(filepath.Join(dir, name), nil, 0o600) }

// bookEntry is a transactional handler that writes in a book, sends an echo, and then calls last.
func bookEntry(s site, book string, last func()) func(context.Context, entry) error {
	return durable.Transactional(s.store, func(ctx context.Context, tx *sql.Tx, e entry) error {
		defer last()
		_, err := tx.ExecContext(ctx, `INSERT INTO effects SELECT $1, $2, $3, count(*) FROM effects WHERE book = $1 AND name = $2`, book, e.Key, e.N)
		return errors.Join(err, actors.Send(ctx, s.System, echo(e)))
	})
}

// Its handlers ignore their contexts, so only the store can stop them.
func TestProcessToFreeze(t *testing.T) {
	where, dir, isChild := strings.Cut(os.Getenv(frozenVariable), "\n")
	if !isChild {
		return // another test runs it
	}
	go func() {
		_, _ = os.Stdin.Read(make([]byte, 1))
		os.Exit(3)
	}()
	s := openSite(t, where, durable.Lease(2*time.Second))
	var returned check.Log[string]
	check.Must(actors.Handle(s.System, "worker", func(ctx context.Context, e entry) error {
		defer returned.Add(e.Key)
		awaitThaw := func() {
			check.Must(0, leaveMark(dir, e.Key))
			for !hasMark(dir, "thawed") {
				time.Sleep(time.Millisecond)
			}
		}
		if e.Key == "commits" {
			return bookEntry(s, "stale", awaitThaw)(context.WithoutCancel(ctx), e)
		}
		switch awaitThaw(); e.Key {
		case "fails":
			return supervisor.Permanent(errors.New("stale"))
		case "begins":
			return bookEntry(s, "stale", func() {})(context.WithoutCancel(ctx), e)
		}
		return nil
	}, actors.WithMailbox(mailbox.Concurrent(4))))
	for returned.Len() < len(frozenKeys(where)) {
		time.Sleep(time.Millisecond)
	}
	check.OK(t, s.Shutdown(t.Context())) // which writes all that it still can
}

// freeze stops a process at a moment when it does not have SQLite's one writer.
func freeze(t *testing.T, p *os.Process, where string) {
	waitUntil(t, "a frozen process", func() bool {
		check.OK(t, p.Signal(syscall.SIGSTOP))
		var status syscall.WaitStatus
		if _, err := syscall.Wait4(p.Pid, &status, syscall.WUNTRACED, nil); err != nil {
			return false
		}
		if strings.HasPrefix(where, "postgres://") {
			return true
		}
		db := check.Must(sql.Open("sqlite", where))
		defer db.Close()
		if _, err := db.ExecContext(t.Context(), `BEGIN IMMEDIATE; ROLLBACK`); err != nil {
			check.OK(t, p.Signal(syscall.SIGCONT))
			return false
		}
		return true
	})
}

func TestFrozenProcessCommitsNothing(t *testing.T) {
	t.Parallel()
	onBothDatabases(t, func(t *testing.T, where string) {
		s, dir, keys := openSite(t, where), t.TempDir(), frozenKeys(where)
		check.Must(s.store.DB().ExecContext(t.Context(), `CREATE TABLE effects (book TEXT, name TEXT, n INTEGER, place INTEGER)`))
		want := map[string][]int{}
		for _, key := range keys {
			want[key] = upTo(2)
			check.OK(t, errors.Join(actors.Send(t.Context(), s.System, entry{key, 0}), actors.Send(t.Context(), s.System, entry{key, 1})))
		}

		ctx, kill := context.WithTimeout(t.Context(), 3*time.Minute)
		cmd, output := exec.CommandContext(ctx, check.Must(os.Executable()), "-test.run=^TestProcessToFreeze$"), new(bytes.Buffer)
		cmd.Env = append(os.Environ(), frozenVariable+"="+where+"\n"+dir, "GORACE=halt_on_error=1")
		cmd.Stdout, cmd.Stderr = output, output
		check.Must(cmd.StdinPipe()) // it closes if the parent dies
		check.OK(t, cmd.Start())
		defer func() { kill(); _ = cmd.Wait() }()
		for _, key := range keys {
			waitUntil(t, "the child's handlers", func() bool { return hasMark(dir, key) })
		}
		freeze(t, cmd.Process, where)

		// The heir keeps the messages unsettled, so that their rows are still there for the child to damage.
		var taken check.Log[entry]
		release := make(chan struct{})
		check.Must(actors.Handle(s.System, "worker", func(ctx context.Context, e entry) error {
			taken.Add(e)
			select {
			case <-release:
			case <-t.Context().Done():
			}
			return bookEntry(s, "heir", func() {})(ctx, e)
		}, actors.WithMailbox(mailbox.Concurrent(4))))
		waitUntil(t, "the takeover", func() bool { return taken.Len() >= len(keys) })

		check.OK(t, errors.Join(leaveMark(dir, "thawed"), cmd.Process.Signal(syscall.SIGCONT)))
		if err := cmd.Wait(); err != nil {
			t.Fatalf("the child ended with %v:\n%s", err, output)
		}
		check.Equal(t, readBook(t, s, "stale"), map[string][]int{})
		check.Equal(t, check.Must(s.store.Queues(t.Context())), map[string]int{"handler:entry": 2 * len(keys)})
		check.Equal(t, taken.Len(), len(keys))

		close(release)
		waitUntil(t, "the heir", func() bool { return check.Must(s.store.Queues(t.Context()))["handler:entry"] == 0 })
		check.Equal(t, readBook(t, s, "heir"), want)
		check.Equal(t, check.Must(s.store.Queues(t.Context())), map[string]int{"handler:echo": 2 * len(keys)})
		check.Equal(t, s.letters(t), nil)
	})
}
