//go:build unix

package postgres_test

import (
	"context"
	"database/sql"
	"sync"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/pgtest"
)

// A node freezes in a handler that has written a row, which the next run of its message needs too.
func TestAFrozenHandlersLocksEndWithItsLease(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t)
	pooler := server.StartPooler(t)
	for name, newDatabase := range map[string]func() (string, error){"Directly": server.NewDatabase, "ThroughAPooler": pooler.NewDatabase} {
		t.Run(name+"/Stored", func(t *testing.T) { takeOverFromFrozen[task](t, check.Must(newDatabase()), durable.ErrLeaseLost) })
		t.Run(name+"/InTheInbox", func(t *testing.T) { takeOverFromFrozen[unstored](t, check.Must(newDatabase()), nil) })
	}
}

type unstored struct{ Key string }

func takeOverFromFrozen[T any](t *testing.T, address string, wantAfterThaw error) {
	own := ownPool(t, address)
	check.Must(own.ExecContext(t.Context(), `CREATE TABLE invoices (id TEXT PRIMARY KEY, node TEXT)`))
	handle := func(n node, name string, then func(), ended func(error)) {
		check.OK(t, actors.Register[unstored](n.System, "unstored"))
		bill := durable.Transactional(n.store, func(ctx context.Context, tx *sql.Tx, _ T) error {
			_, err := tx.ExecContext(ctx, `INSERT INTO invoices VALUES ('one', $1)`, name)
			then()
			return err
		})
		check.Must(actors.Handle(n.System, "billing", func(ctx context.Context, m T) error {
			err := bill(context.WithoutCancel(ctx), m) // a frozen process cancels nothing
			ended(err)
			return err
		}))
	}
	var freeze sync.RWMutex
	isFrozen, result, thaw := make(chan struct{}), make(chan error, 1), sync.OnceFunc(freeze.Unlock)
	awaitThaw := func() { freeze.RLock(); defer freeze.RUnlock() }
	frozen := startHooked(t, address, func(func(string) bool) { awaitThaw() }, durable.Lease(time.Hour))
	handle(frozen, "frozen", func() { freeze.Lock(); close(isFrozen); awaitThaw() }, func(err error) { result <- err })
	tx := check.Must(own.BeginTx(t.Context(), nil))
	check.OK(t, durable.Send(t.Context(), frozen.store, tx, *new(T)))
	check.OK(t, tx.Commit())
	<-isFrozen
	defer thaw()

	check.Must(own.ExecContext(t.Context(), `UPDATE mailroom_sessions SET expires = 0`))
	handle(start(t, address), "survivor", func() {}, func(error) {})
	check.Await(t, "the survivor's commit", func() bool { return scalar[int](t, own, `SELECT count(*) FROM invoices WHERE node = 'survivor'`) == 1 })
	thaw()
	check.Is(t, <-result, wantAfterThaw)
}
