package durable

import (
	"context"
	"database/sql"
	"errors"
	"slices"
	"strings"
)

// Dialect is what differs between databases. The database must have partial indexes,
// window functions, ON CONFLICT and RETURNING, and sync a commit before it returns.
// Package durabletest checks one of your own.
type Dialect struct {
	// Serial and Bytes are the types of a rising 64-bit primary key that is never
	// used twice, and of a byte string.
	Serial, Bytes string
	// Placeholder returns the text of the nth parameter, from 1.
	Placeholder func(n int) string
	// Setup, if set, is run on the connection that the store keeps for its own writes.
	Setup string
	// Begin starts a transaction that will write. Settings, if set, is run next, and must last only as long.
	Begin, Settings string
	// Sync, if set, is a condition that always holds, and that makes a handler's transaction sync its commit.
	Sync string
	// Busy, if set, reports whether Begin failed because of another writer. The
	// store then tries again every millisecond, for 5 s.
	Busy func(error) bool
	// Now is a query for the time in Unix microseconds. Leave it empty if every
	// user of the database has the same clock.
	Now string
	// OneWriter says that a transaction keeps all others from writing.
	OneWriter bool

	// A database with several writers must have PostgreSQL's arrays, lateral joins, ctid and txid functions, and needs these. Lock is a statement that takes
	// a lock, named by its parameter, until the end of the transaction. SkipLocked
	// is the clause with which a SELECT locks rows, and passes over locked ones.
	Lock, SkipLocked string
	// NoWait, if set, is a statement after which the transaction fails, with the SQL state 55P03, rather than wait long for a row.
	NoWait string

	// Client, if set, is a name by which the database knows this pool's connections, and no others. Evict is
	// a statement that ends the open transactions of the Client in its parameter. It is run when a node's lease runs out.
	Client, Evict string

	// Pipeline, if set, runs statements in order in one round trip, and returns how many succeeded
	// before its error. The database must then have PostgreSQL's WITH clauses that write.
	Pipeline func(ctx context.Context, conn *sql.Conn, statements []Statement) (succeeded int, err error)

	// Notify is a statement that wakes those who Listen on the channel in its parameter, once
	// it is committed. Listen calls wake once it is listening and at each notice,
	// and returns when it fails or ctx ends. Without them, the store polls.
	Notify string
	Listen func(ctx context.Context, channel string, wake func()) error

	// Close, if set, is called by the store's Close.
	Close func() error
}

// Statement is one of a [Dialect]'s Pipeline.
type Statement struct {
	SQL  string
	Args []any
	// Row, if set, is called for each row of the result. Changed, if set, gets the count of rows that were changed.
	Row     func(scan func(into ...any) error) error
	Changed *int64
}

// sql fills in a statement: @ is the prefix, ? a parameter, and {names} the dialect's words.
// {now} is the time by the store's clock; see [Store.withTime]. {txid} is for the column written; see [snapshot].
// {row} is the column by which one statement can find a row again, in a table whose key has several columns.
func (s *Store) sql(statement string) string {
	if done, ok := s.statements.Load(statement); ok {
		return done.(string) //nolint:forcetypeassert // it holds nothing else
	}
	d, now, synced := &s.dialect, "CAST(? AS BIGINT)", "1 = 1"
	if d.Now != "" {
		now = "(" + d.Now + ")"
	}
	if d.Sync != "" {
		synced = d.Sync
	}
	txid, forUpdate, row := "txid_current()", "FOR UPDATE", "ctid"
	if d.OneWriter {
		txid, forUpdate, row = "0", "", "rowid"
	}
	// SQLite would prepare a statement afresh each time that its LIMIT is a bare parameter.
	rest := strings.NewReplacer("LIMIT ?", "LIMIT CAST(? AS BIGINT)", "@", s.prefix, "{serial}", d.Serial, "{bytes}", d.Bytes, "{skip locked}", d.SkipLocked, "{for update}", forUpdate,
		"{now}", now, "{txid}", txid, "{sync}", synced, "{row}", row).Replace(statement)
	var out strings.Builder
	for n, found := 1, true; found; n++ {
		var before string
		before, rest, found = strings.Cut(rest, "?")
		if out.WriteString(before); found {
			out.WriteString(d.Placeholder(n))
		}
	}
	s.statements.Store(statement, out.String())
	return out.String()
}

// withTime adds an argument for each {now} of a statement, unless the database has a clock of its own.
func (s *Store) withTime(statement string, args []any, now micros) []any {
	for at := 0; s.dialect.Now == ""; at++ {
		before, rest, found := strings.Cut(statement, "{now}")
		if !found {
			break
		}
		at, statement = at+strings.Count(before, "?"), rest
		args = slices.Insert(slices.Clip(args), at, any(now))
	}
	return args
}

// sqlState returns the code with which the database has refused a statement, or "" for any other error.
func sqlState(err error) string {
	if refusal, ok := errors.AsType[interface {
		error
		SQLState() string
	}](err); ok {
		return refusal.SQLState()
	}
	return ""
}

// isCutOff reports whether the database may have done more than it has answered. A pooler that loses its server says so with class 08.
func isCutOff(err error) bool { return sqlState(err) == "" || strings.HasPrefix(sqlState(err), "08") }

// isBlocked reports whether a transaction gave up waiting for another's row.
func isBlocked(err error) bool { return sqlState(err) == "55P03" || sqlState(err) == "40P01" }

// isOwnFault reports whether a transaction failed for something that one of its writes had, and not for the state of the database.
func isOwnFault(err error) bool {
	state := sqlState(err)
	return isBlocked(err) || len(state) == 5 && slices.Contains([]string{"22", "23", "54", "P0"}, state[:2])
}
