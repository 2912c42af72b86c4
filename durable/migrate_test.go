//go:build unix

package durable_test

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/transport"
)

// The states of a row in version 1.
const (
	v1Scheduled = iota
	v1Waiting
	v1Leased
	v1Committed
	v1Ready
	v1Suspect
	v1Behind
	v1Parked
)

const (
	v1Queue = "handler:job"
	v1Lease = 77 // of every row that the old node holds
)

// v1Row is a fixtureJob whose Item is its number.
type v1Row struct {
	key                         string
	n, state, attempts, crashes int
	due, retryAt                time.Time
	ticket                      []byte
	isInOutbox                  bool
}

func v1Digest(space, text string) []byte {
	sum := sha256.Sum256([]byte(space + "\x00" + text))
	return sum[:20]
}

func v1Time(t time.Time) int64 { return max(t.UnixMicro(), 0) }

func connectTo(t *testing.T, where string) (db *sql.DB, dialect durable.Dialect) {
	var err error
	if strings.HasPrefix(where, "postgres://") {
		db, dialect, err = postgres.Connect(where)
	} else {
		db, dialect, err = sqlite.Connect(t.Context(), where)
	}
	check.OK(t, err)
	t.Cleanup(func() { _ = db.Close() })
	return db, dialect
}

// restoreV1 makes where the fixture of version 1, with no messages.
func restoreV1(t *testing.T, where string) *sql.DB {
	if strings.HasPrefix(where, "postgres://") {
		conn := check.Must(pgx.Connect(t.Context(), where))
		check.OK(t, errors.Join(check.Err(conn.Exec(t.Context(), string(check.Must(os.ReadFile("testdata/v1.sql"))))), conn.Close(t.Context())))
	} else {
		check.OK(t, os.WriteFile(where, check.Must(os.ReadFile("testdata/v1.sqlite")), 0o600))
	}
	db, _ := connectTo(t, where)
	check.Must(db.ExecContext(t.Context(), `DELETE FROM mailroom_messages`))
	return db
}

func insertV1(t *testing.T, db *sql.DB, rows []v1Row) {
	tx := check.Must(db.BeginTx(t.Context(), nil))
	for _, r := range rows {
		queue, lease := v1Queue, 0
		var line, ticket any
		if r.isInOutbox {
			queue = "outbox"
		}
		if r.key != "" && r.state != v1Scheduled {
			line = v1Digest(queue, r.key)
		}
		if r.state == v1Leased || r.state == v1Committed {
			lease = v1Lease
		}
		if r.ticket != nil {
			ticket = r.ticket
		}
		envelope := check.Must(proto.Marshal(&wire.Stored{
			Envelope: &wire.Envelope{Type: "job", ContentType: "application/json", Id: fmt.Append(nil, r.key, "-", r.n), Key: []byte(r.key)},
			Target:   &wire.Target{Kind: uint32(transport.Handler)},
		}))
		check.Must(tx.ExecContext(t.Context(), `INSERT INTO mailroom_messages
			(queue, state, priority, line, ticket, created, due, retry_at, lease, attempts, crashes, envelope, body)
			VALUES ($1, $2, 1048576, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)`, queue, r.state, line, ticket, v1Time(time.Now()),
			v1Time(r.due), v1Time(r.retryAt), lease, r.attempts, r.crashes, envelope, fmt.Appendf(nil, `{"Item":"%d"}`, r.n)))
	}
	check.OK(t, tx.Commit())
}

// parkV1Letter marks the fixture's dead letter as one that holds up its key.
func parkV1Letter(t *testing.T, db *sql.DB) (serial string) {
	var data []byte
	check.OK(t, db.QueryRowContext(t.Context(), `SELECT serial, letter FROM mailroom_letters`).Scan(&serial, &data))
	letter := new(wire.Letter)
	check.OK(t, proto.Unmarshal(data, letter))
	letter.Parked = true
	check.Must(db.ExecContext(t.Context(), `UPDATE mailroom_letters SET letter = $1`, check.Must(proto.Marshal(letter))))
	return serial
}

// withBacklogs adds rows behind each of the first, in turns, so that every key is on every page of the migration.
func withBacklogs(firsts []v1Row, length int) []v1Row {
	rows := slices.Clone(firsts)
	for n := 1; n < length; n++ {
		for _, first := range firsts {
			rows = append(rows, v1Row{key: first.key, n: n, state: v1Behind, isInOutbox: first.isInOutbox})
		}
	}
	return rows
}

func readyKeys(count int) (rows []v1Row) {
	for key := range count {
		rows = append(rows, v1Row{key: fmt.Sprint("ready", key), state: v1Ready})
	}
	return rows
}

// arrival is a call of the handler of the migrated jobs.
type arrival struct {
	entry
	attempt int
	at      time.Time
}

type arrivals struct{ check.Log[arrival] }

func handleMigrated(s site) *arrivals {
	got := new(arrivals)
	check.Must(actors.Handle(s.System, "jobs", func(ctx context.Context, j fixtureJob) error {
		m := actors.MessageOf(ctx)
		got.Add(arrival{entry{m.Key, check.Must(strconv.Atoi(j.Item))}, m.Attempt, time.Now()})
		return nil
	}, actors.WithMailbox(mailbox.Concurrent(16))))
	return got
}

func (a *arrivals) byKey() map[string][]int {
	byKey := map[string][]int{}
	for _, got := range a.All() {
		byKey[got.Key] = append(byKey[got.Key], got.N)
	}
	return byKey
}

func TestVersion1MigratesWholeAndInOrder(t *testing.T) {
	t.Parallel()
	onBothDatabases(t, func(t *testing.T, where string) {
		const length = 50
		db := restoreV1(t, where)
		serial := parkV1Letter(t, db)
		past, soon, never := time.Now().Add(-time.Hour), time.Now().Add(2*time.Second), time.Now().Add(twoCenturies)
		firsts := append(readyKeys(40),
			v1Row{key: "suspect", state: v1Suspect, crashes: 2},
			v1Row{key: "waiting", state: v1Waiting, due: soon, attempts: 2},
			v1Row{key: "expired", state: v1Leased, due: past},
			v1Row{key: "leased", state: v1Leased, due: soon},
			v1Row{key: "leased for a retry", state: v1Leased, due: past, retryAt: soon, attempts: 2},
			v1Row{key: "committed", state: v1Committed, due: soon},
			v1Row{key: "dan", state: v1Parked, ticket: v1Digest("parked", serial)}, // the key of the fixture's letter
			v1Row{key: "outbox", state: v1Leased, due: soon, isInOutbox: true},
		)
		insertV1(t, db, append(withBacklogs(firsts, length),
			v1Row{key: "ready0", n: length, state: v1Scheduled, due: soon},
			v1Row{key: "ready1", n: length, state: v1Scheduled, due: never},
			v1Row{key: "outbox", n: length, state: v1Scheduled, isInOutbox: true}, // which no relay has seen
			v1Row{n: 0, state: v1Ready}, v1Row{n: 1, state: v1Suspect, crashes: 2}, v1Row{n: 2, state: v1Waiting, due: soon},
			v1Row{n: 3, state: v1Leased, due: soon}, v1Row{n: 4, state: v1Scheduled, due: soon}, v1Row{n: 5, state: v1Committed, due: soon},
		))
		want := map[string][]int{"": upTo(5)}
		for _, first := range firsts {
			want[first.key] = upTo(length)
		}
		want["committed"], want["ready0"], want["outbox"], want["ready2"] = upTo(length)[1:], upTo(length+1), upTo(length+1), upTo(length+1)

		s, _ := openFixture(t, where)
		check.OK(t, actors.Send(t.Context(), s.System, fixtureJob{strconv.Itoa(length)}, actors.ByKey("ready2")))
		got := handleMigrated(s)
		awaitRows := func(rows int) {
			waitUntil(t, fmt.Sprint(rows, " rows"), func() bool {
				queues := check.Must(s.store.Queues(t.Context()))
				return len(queues) == 1 && queues[v1Queue] == rows
			})
		}
		awaitRows(length + 1)
		check.Equal(t, got.byKey()["dan"], nil)
		check.Equal(t, check.Must(s.DeadLetters().Replay(t.Context(), actors.Filter{})), 1)
		awaitRows(1)

		byKey := got.byKey()
		slices.Sort(byKey[""])
		check.Equal(t, byKey, want)
		for _, a := range got.All() {
			switch a.entry {
			case entry{"waiting", 0}, entry{"leased for a retry", 0}:
				check.Equal(t, a.attempt, 3)
				fallthrough
			case entry{"leased", 0}, entry{"outbox", 0}, entry{"ready0", length}, entry{"", 2}, entry{"", 3}, entry{"", 4}:
				check.True(t, v1Time(a.at) >= v1Time(soon), "%v ran %v early", a.entry, soon.Sub(a.at))
			}
		}
		check.Equal(t, len(s.letters(t)), 0)
	})
}

// dumpRows returns a query's rows as text, in order. It connects afresh, since the columns may have changed.
func dumpRows(t *testing.T, where, query string) (dump []string) {
	db, _ := connectTo(t, where)
	defer db.Close()
	rows, err := db.QueryContext(t.Context(), query)
	check.OK(t, err)
	defer rows.Close()
	columns := check.Must(rows.Columns())
	values, targets := make([]any, len(columns)), make([]any, len(columns))
	for i := range values {
		targets[i] = &values[i]
	}
	for rows.Next() {
		check.OK(t, rows.Scan(targets...))
		dump = append(dump, fmt.Sprint(values))
	}
	check.OK(t, rows.Err())
	slices.Sort(dump)
	return dump
}

// dumpStore returns the messages, the version, and the names of the tables and indexes.
func dumpStore(t *testing.T, where string) []string {
	layout := `SELECT name FROM sqlite_schema`
	if strings.HasPrefix(where, "postgres://") {
		layout = `SELECT relname FROM pg_class WHERE relname LIKE 'mailroom%'`
	}
	return slices.Concat(dumpRows(t, where, `SELECT * FROM mailroom_messages`), dumpRows(t, where, `SELECT * FROM mailroom_schema`), dumpRows(t, where, layout))
}

func migrateWithin(t *testing.T, where string, limit time.Duration) error {
	db, dialect := connectTo(t, where)
	defer db.Close()
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	store, err := durable.Open(ctx, db, dialect)
	if err != nil {
		return err
	}
	return store.Close()
}

func TestMigrationThatIsCutOffChangesNothing(t *testing.T) {
	t.Parallel()
	onBothDatabases(t, func(t *testing.T, where string) {
		const keys, length = 100, 22
		db := restoreV1(t, where)
		insertV1(t, db, withBacklogs(append(readyKeys(keys-1), v1Row{key: "leased", state: v1Leased, due: time.Now()}), length))

		// This takes the name of an index that is made once every row has been converted.
		check.Must(db.ExecContext(t.Context(), `CREATE TABLE mailroom_blocks_watched (n INTEGER)`))
		before := dumpStore(t, where)
		check.Says(t, migrateWithin(t, where, time.Minute), "mailroom_blocks_watched")
		check.True(t, slices.Equal(dumpStore(t, where), before), "a migration that failed has changed the store")
		check.Must(db.ExecContext(t.Context(), `DROP TABLE mailroom_blocks_watched`))

		before = dumpStore(t, where)
		for limit := 4 * time.Millisecond; limit < time.Minute && migrateWithin(t, where, limit) != nil; limit *= 2 {
			if !slices.Equal(dumpStore(t, where), before) {
				break // only if the deadline came during the commit, and then all that follows holds
			}
		}
		check.True(t, !slices.Equal(dumpRows(t, where, `SELECT version FROM mailroom_schema`), []string{"[1]"}), "the store is still at version 1")

		s, _ := openFixture(t, where)
		got := handleMigrated(s)
		waitUntil(t, "the queues to empty", s.drained)
		check.Equal(t, len(got.byKey()), keys)
		for _, numbers := range got.byKey() {
			check.Equal(t, numbers, upTo(length))
		}
	})
}

func TestMillionRowsMigrateInBoundedMemory(t *testing.T) {
	onBothDatabasesAtScale(t, func(t *testing.T, where string) {
		db := restoreV1(t, where)
		insertV1(t, db, withBacklogs(readyKeys(1), 2))
		copyLastRow(t, db, million, `queue, state, priority, line, created, due, envelope, body`, `queue, state, priority, line, created, due, envelope, body`)
		start := time.Now()
		heap := peakHeapDuring(func() { check.OK(t, migrateWithin(t, where, 10*time.Minute)) })
		t.Logf("it took %v, and the heap grew by %d MB", time.Since(start), heap>>20)
		check.True(t, heap < 32<<20, "the heap grew by %d MB", heap>>20)
		check.Equal(t, dumpRows(t, where, `SELECT count(*) FROM mailroom_messages WHERE state = 6 AND key_hash > 0`), []string{fmt.Sprint([]int{million + 2})})
	})
}

// v1Statements are those with which version 1 writes messages, with their arguments in place.
func v1Statements() (refused, fenced []string) {
	const every = `(SELECT seq FROM mailroom_messages)`
	held := fmt.Sprint(`lease = `, v1Lease, ` AND seq IN `, every)
	refused = []string{
		`INSERT INTO mailroom_messages (queue, state, priority, line, ticket, created, due, envelope, body) VALUES ('handler:job', 4, 1, NULL, NULL, 0, 0, '', '')`,
		`UPDATE mailroom_messages SET state = 2, lease = 78, due = 1 WHERE seq IN ` + every + ` RETURNING seq, priority, line, ticket, created, attempts, crashes, envelope, body`,
		`UPDATE mailroom_messages SET state = 4 WHERE state = 6 AND seq = (SELECT min(seq) FROM mailroom_messages WHERE queue = 'handler:job' AND line IS NOT NULL)`,
		`UPDATE mailroom_messages SET attempts = 1, crashes = 0, retry_at = 1 WHERE ` + held,
		`UPDATE mailroom_messages SET state = CASE WHEN retry_at > 1 THEN 1 WHEN crashes > 1 THEN 5 ELSE 4 END, due = retry_at, lease = 0 WHERE ` + held + ` AND state = 2`,
		`DELETE FROM mailroom_messages WHERE ticket IS NULL AND state <> 3 RETURNING queue, line, attempts, envelope`,
		// Its timers and parks change rows with no fence, but only after these.
		`SELECT seq, queue, state, priority, line, ticket, retry_at, lease, crashes, envelope FROM mailroom_messages WHERE state < 4 ORDER BY due, seq`,
		`SELECT seq, ticket, envelope FROM mailroom_messages WHERE queue = 'handler:job' AND line IS NOT NULL ORDER BY seq LIMIT 1`,
	}
	fenced = []string{
		`DELETE FROM mailroom_messages WHERE ` + held,
		`UPDATE mailroom_messages SET due = 1 WHERE ` + held,
		`UPDATE mailroom_messages SET state = 3 WHERE ` + held + ` AND state = 2`,
		`UPDATE mailroom_messages SET state = 1, attempts = 1, crashes = 0, due = 1, lease = 0 WHERE ` + held + ` AND state = 2`,
	}
	return refused, fenced
}

func TestVersion1CannotWriteAfterTheMigration(t *testing.T) {
	t.Parallel()
	onBothDatabases(t, func(t *testing.T, where string) {
		db, later := restoreV1(t, where), time.Now().Add(time.Hour)
		insertV1(t, db, append(withBacklogs([]v1Row{
			{key: "ready", state: v1Ready}, {key: "leased", state: v1Leased, due: later}, {key: "committed", state: v1Committed, due: later},
			{key: "leased for a retry", state: v1Leased, due: later, retryAt: later.Add(time.Hour)},
		}, 2), v1Row{state: v1Ready}, v1Row{n: 1, state: v1Leased, due: later}))
		refused, fenced := v1Statements()
		for _, statement := range slices.Concat(refused, fenced) { // each works until then
			tx := check.Must(db.BeginTx(t.Context(), nil))
			result, err := tx.ExecContext(t.Context(), statement)
			check.OK(t, errors.Join(err, tx.Rollback()))
			check.True(t, slices.Contains(refused, statement) || check.Must(result.RowsAffected()) > 0, "this changed no row: %s", statement)
		}

		check.OK(t, migrateWithin(t, where, time.Minute))
		before := dumpStore(t, where)
		for _, statement := range slices.Concat(refused, fenced) {
			_, err := db.ExecContext(t.Context(), statement)
			check.True(t, err != nil || slices.Contains(fenced, statement), "this did not fail: %s", statement)
			check.True(t, slices.Equal(dumpStore(t, where), before), "this changed the store: %s", statement)
		}
	})
}
