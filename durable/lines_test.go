//go:build unix

package durable_test

import (
	"context"
	"database/sql"
	"path/filepath"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/check"
)

// A worker died after its handler's commit. The next finds, in one look, that row and a newer one of its key.
func TestKeyGoesOnWhenItsLastRowLeavesAsAnotherFallsDue(t *testing.T) {
	t.Parallel()
	onBothDatabases(t, func(t *testing.T, where string) {
		s := openSite(t, where)
		check.OK(t, actors.Send(t.Context(), s.System, entry{"a", 0}))
		check.OK(t, actors.Send(t.Context(), s.System, entry{"a", 1}, actors.After(time.Hour)))
		check.OK(t, s.Close())
		check.Must(s.store.DB().ExecContext(t.Context(), `UPDATE mailroom_messages SET state = 3, holder = 7, lease = 7 WHERE state <> 0;
			UPDATE mailroom_messages SET due = 1 WHERE state = 0; INSERT INTO mailroom_sessions (id, generation, expires) VALUES (7, 1, 0)`))
		check.OK(t, s.store.Close())

		s = openSite(t, where)
		_, handled := journalsIn(t.TempDir())
		check.Must(actors.Handle(s.System, "entries", handled.add))
		waitUntil(t, "the queue to empty", s.drained)
		check.Equal(t, handled.entries(), []entry{{"a", 1}})
	})
}

func TestASendWaitsBehindAllThatATransactionSentForItsKey(t *testing.T) {
	t.Parallel()
	onBothDatabases(t, func(t *testing.T, where string) {
		const many = 600 // more than its owner keeps of one key
		s := openSite(t, where)
		sendMany := durable.Transactional(s.store, func(ctx context.Context, _ *sql.Tx, _ string) (err error) {
			for n := 0; n < many && err == nil; n++ {
				err = actors.Send(ctx, s.System, echo{"a", n})
			}
			return err
		})
		ref := check.Must(actors.Handle(s.System, "many", sendMany))
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		check.OK(t, ref.Tell(ctx, "", actors.Confirm()))
		patiently(t, func() (int, error) { return 0, actors.Send(ctx, s.System, echo{"a", many}, actors.ID("last")) })

		var handled check.Log[int]
		check.Must(actors.Handle(s.System, "echoes", func(_ context.Context, e echo) error { handled.Add(e.N); return nil }))
		waitUntil(t, "the queue to empty", s.drained)
		check.Equal(t, handled.All(), upTo(many+1))
	})
}

func TestASubscriptionThatWasHalfDeletedStillRuns(t *testing.T) {
	t.Parallel()
	s := openSite(t, filepath.Join(t.TempDir(), "store.db"))
	_, handled := journalsIn(t.TempDir())
	check.OK(t, check.Must(actors.Subscribe(s.System, "s", handled.add)).Stop(t.Context()))
	check.OK(t, actors.Publish(t.Context(), s.System, entry{"a", 0}))
	check.OK(t, actors.Publish(t.Context(), s.System, entry{"a", 1}))
	// A deletion takes 10,000 rows at a time. From either end, its second step fails.
	check.Must(s.store.DB().ExecContext(t.Context(), `
		WITH RECURSIVE copies (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < 20100)
		INSERT INTO mailroom_messages (queue, state, priority, key_hash, created, due, envelope, body)
		SELECT queue, state, priority, key_hash, created, due, envelope, body FROM copies, (SELECT * FROM mailroom_messages WHERE seq = 2);
		CREATE TRIGGER halt BEFORE DELETE ON mailroom_messages WHEN old.seq = 10050 BEGIN SELECT raise(ABORT, 'halted'); END`))
	check.Says(t, s.store.DeleteSubscription(t.Context(), "s"), "halted")

	ref := check.Must(actors.Subscribe(s.System, "s", handled.add))
	waitUntil(t, "the key to move", func() bool { return len(handled.entries()) > 1 })
	check.OK(t, ref.Stop(t.Context()))
	check.Equal(t, handled.entries()[:2], []entry{{"a", 0}, {"a", 1}})
}
