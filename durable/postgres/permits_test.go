//go:build unix

package postgres_test

import (
	"context"
	"database/sql"
	"errors"
	"io"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/permits"
	"github.com/mailroom/mailroom/internal/pgtest"
	"github.com/mailroom/mailroom/transport"
)

func TestBoards(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t)
	for name, test := range map[string]func(*testing.T, string){
		"ALatePostChangesNothing":           aLatePostChangesNothing,
		"PollsUnderASnapshotReadNoDeadRows": pollsUnderASnapshotReadNoDeadRows,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, check.Must(server.NewDatabase()))
		})
	}
}

func boardOn(t *testing.T, n node) permits.Board {
	listener := check.Must(n.store.Listen(t.Context(), transport.Endpoint{Kind: transport.Handler, Name: "limits"}, nil))
	board := listener.(permits.Boards).NewBoard(func() {})
	check.Await(t, "a term", func() bool { return board.Term() != nil })
	return board
}

// A post that the network has kept arrives after the next, which claims more. The others must go on seeing that.
func aLatePostChangesNothing(t *testing.T, address string) {
	db, dialect, err := postgres.Connect(address)
	check.OK(t, err)
	var isArmed atomic.Bool
	var kept []durable.Statement
	pipeline := dialect.Pipeline
	dialect.Pipeline = func(ctx context.Context, conn *sql.Conn, statements []durable.Statement) (int, error) {
		isPost := slices.ContainsFunc(statements, func(s durable.Statement) bool { return strings.Contains(s.SQL, "v.session") })
		isWhole := statements[0].SQL == dialect.Begin && slices.ContainsFunc(statements, func(s durable.Statement) bool { return s.SQL == "COMMIT" })
		if isPost && isWhole && isArmed.Swap(false) {
			kept = slices.Clone(statements)
			return 0, io.ErrUnexpectedEOF
		}
		return pipeline(ctx, conn, statements)
	}
	n, id := startOn(t, db, dialect), permits.ID{1}
	board, other := boardOn(t, n), boardOn(t, n)
	post := func(held int) error {
		return board.Post(t.Context(), board.Term(), []permits.Claim{{ID: id, Held: held}})
	}
	for _, stale := range []int{1, 0} {
		isArmed.Store(true)
		check.Await(t, "a post that is one round trip", func() bool { return errors.Is(post(stale), actors.ErrOutcomeUnknown) })
		check.OK(t, post(5))
		for i := range kept {
			kept[i].Row, kept[i].Changed = nil, nil
		}
		conn := check.Must(db.Conn(t.Context()))
		check.OK(t, errors.Join(check.Err(pipeline(t.Context(), conn, kept)), conn.Close()))
		check.Equal(t, check.Must(other.Read(t.Context(), []permits.ID{id})).Standings[id].Rivals, []permits.Rival{{Holder: board.Holder(), Held: 5}})
	}
}

func pollsUnderASnapshotReadNoDeadRows(t *testing.T, address string) {
	n, db := start(t, address), ownPool(t, address)
	tx := check.Must(db.BeginTx(t.Context(), &sql.TxOptions{Isolation: sql.LevelRepeatableRead}))
	defer tx.Rollback() //nolint:errcheck // it has done nothing
	check.Must(tx.ExecContext(t.Context(), `SELECT count(*) FROM mailroom_permits`))
	busy, polling := boardOn(t, n), boardOn(t, n)
	const rounds, each = 100, 10
	for round := range rounds {
		var claims, withdrawals []permits.Claim
		var ids []permits.ID
		for i := range each {
			id := permits.ID{byte(round), byte(i)}
			ids, claims = append(ids, id), append(claims, permits.Claim{ID: id, Per: time.Millisecond, Held: 1, IsContested: true})
			withdrawals = append(withdrawals, permits.Claim{ID: id, Per: time.Millisecond, Spent: []permits.Spent{{Count: 1, FreeIn: time.Millisecond}}})
		}
		check.OK(t, busy.Post(t.Context(), busy.Term(), claims))
		check.Must(busy.Read(t.Context(), ids))
		check.Must(polling.Read(t.Context(), nil))
		check.OK(t, busy.Post(t.Context(), nil, withdrawals))
	}
	check.OK(t, errors.Join(n.Close(), n.store.Close()))
	read := 0
	check.Await(t, "the statistics", func() bool {
		read = scalar[int](t, db, `SELECT sum(coalesce(seq_tup_read, 0)) + sum((SELECT sum(idx_tup_read) FROM pg_stat_user_indexes AS i WHERE i.relid = s.relid))
			FROM pg_stat_user_tables AS s WHERE relname IN ('mailroom_permits', 'mailroom_spent')`)
		return read >= 4*rounds*each
	})
	check.True(t, read < 20*rounds*each, "%d claims read %d rows and entries of indexes", rounds*each, read)
	t.Logf("%d claims read %d rows and entries of indexes", rounds*each, read)
}
