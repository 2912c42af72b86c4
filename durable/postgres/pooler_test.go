//go:build unix

package postgres_test

import (
	"context"
	"database/sql"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/pgtest"
)

func TestNothingLeaksIntoAPoolersSessions(t *testing.T) {
	t.Parallel()
	address := check.Must(pgtest.Start(t).StartPooler(t).NewDatabase())
	const state = `SELECT (SELECT count(*) FROM pg_prepared_statements) + (SELECT count(*) FROM pg_listening_channels())
		+ (SELECT count(*) FROM pg_settings WHERE source = 'session' AND name NOT IN ('application_name', 'client_encoding', 'DateStyle', 'TimeZone'))
		FROM pg_sleep(0.3)`
	n, others := start(t, address), ownPool(t, address)
	check.Must(actors.Handle(n.System, "tasks", durable.Transactional(n.store, func(context.Context, *sql.Tx, task) error { return nil })))
	var all sync.WaitGroup
	for i := range 50 {
		all.Go(func() {
			check.Equal(t, actors.Send(within(t, 30*time.Second), n.System, task{strconv.Itoa(i)}, actors.ID(strconv.Itoa(i)), actors.Confirm()), nil)
		})
	}
	all.Wait()
	for range 16 { // at once, so that they have each of the pooler's sessions
		all.Go(func() { check.Equal(t, scalar[int](t, others, state), 0) })
	}
	all.Wait()
}
