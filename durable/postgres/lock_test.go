//go:build unix

package postgres_test

import (
	"context"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/pgtest"
)

func TestAWaitForTheLockDoesNotUseUpALease(t *testing.T) {
	const lease = 2 * time.Second
	store := check.Must(postgres.Open(t.Context(), check.Must(pgtest.Start(t).NewDatabase()), durable.Lease(lease)))
	sys := check.Must(actors.NewSystem(durable.WithStore(store)))
	defer sys.Close()
	check.OK(t, actors.Register[string](sys, "word", actors.Via(store), actors.Key(func(s string) string { return s })))
	left := make(chan time.Duration, 10)
	check.Must(actors.Handle(sys, "words", func(ctx context.Context, _ string) error {
		var due int64
		err := store.DB().QueryRowContext(ctx, `SELECT due FROM mailroom_messages`).Scan(&due)
		left <- time.Until(time.UnixMicro(due))
		return err
	}))

	frozen := check.Must(store.DB().BeginTx(t.Context(), nil))
	sent := make(chan error, 1)
	check.Must(frozen.ExecContext(t.Context(), `SELECT pg_advisory_xact_lock(hashtext('mailroom_'))`))
	go func() { sent <- actors.Send(t.Context(), sys, "a") }()
	check.Must(frozen.ExecContext(t.Context(), `SELECT pg_sleep($1)`, lease.Seconds()+0.5))
	check.Equal(t, len(sent), 0)
	check.OK(t, frozen.Rollback())
	check.OK(t, <-sent)
	check.True(t, <-left > 0, "the handler started after its lease had ended")
}
