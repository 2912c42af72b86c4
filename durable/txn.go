package durable

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"slices"
	"time"

	"github.com/mailroom/mailroom/actors"
)

// writer is one connection, and the statements that it has prepared.
type writer struct {
	store         *Store
	needsNoMoment bool // see noteMoment
	conn          *sql.Conn
	prepare       func(context.Context, string) (*sql.Stmt, error)
	prepared      map[string]*sql.Stmt // the program's own statements bound it
}

// txn is a transaction. After its first error, the rest of its calls do nothing.
//
// run and ask only queue a statement, where the database has a Pipeline. It goes with the next
// that needs an answer, or with the commit. So a transaction that needs none is one round trip.
type txn struct {
	*writer
	ctx    context.Context
	queued []Statement
	err    error

	subscribers                         map[string][]string // the queues of the types that it has looked up
	guessesSubscribers, hasGuessedWrong bool

	now         micros   // at its beginning; see readClock
	snapshot    snapshot // likewise
	locks       []string
	isImpatient bool
	claims      claimant
	news        // what others should hear of
}

// claimant is what the claims of one transaction lease rows under.
type claimant struct {
	pass
	lease int64
}

func (w *writer) connect(ctx context.Context) (err error) {
	if w.conn != nil {
		return nil
	} else if w.conn, err = w.store.db.Conn(ctx); err != nil {
		return unavailable(err)
	}
	if w.prepare, w.prepared = w.conn.PrepareContext, map[string]*sql.Stmt{}; w.store.dialect.Setup != "" {
		if _, err = w.conn.ExecContext(ctx, w.store.sql(w.store.dialect.Setup)); err != nil {
			w.disconnect()
		}
	}
	return unavailable(err)
}

// transact runs work in one transaction. If the commit itself fails, its outcome is unknown.
func (w *writer) transact(ctx context.Context, work func(*txn)) error {
	if err := w.connect(ctx); err != nil {
		return err
	}
	t := &txn{writer: w, ctx: ctx, subscribers: map[string][]string{}}
	if t.begin(); !w.needsNoMoment {
		t.noteMoment()
	}
	if t.err == nil {
		work(t)
	}
	if t.err == nil {
		t.commitAndNotify()
	}
	if t.err != nil && (!isOwnFault(t.err) || !t.rollBack()) {
		w.disconnect()
	}
	return unavailable(t.err)
}

const busyLimit = 5 * time.Second

// begin does not back off, or a process that writes without a pause would keep this one out.
func (t *txn) begin() {
	dialect := &t.store.dialect
	for limit := time.Now().Add(busyLimit); ; time.Sleep(time.Millisecond) {
		if t.run(dialect.Begin); t.err == nil || dialect.Busy == nil || !dialect.Busy(t.err) || time.Now().After(limit) {
			break
		}
		t.err = nil
	}
	if dialect.Settings != "" {
		t.run(dialect.Settings)
	}
	t.now = time.Now().UnixMicro()
}

// noteMoment asks for now and the snapshot.
func (t *txn) noteMoment() {
	switch dialect := &t.store.dialect; {
	case !dialect.OneWriter:
		t.ask(`SELECT {now}, CAST(txid_current_snapshot() AS TEXT)`, nil, func(scan scanner) {
			var text string
			scan(&t.now, &text)
			t.snapshot = parseSnapshot(text)
		})
	case dialect.Now != "":
		t.ask(dialect.Now, nil, func(scan scanner) { scan(&t.now) })
	}
}

// commitAndNotify wakes the other nodes afterwards, since commits that have a notice in them take turns.
func (t *txn) commitAndNotify() {
	dialect, commit := &t.store.dialect, len(t.queued)
	t.run("COMMIT")
	isCommitted := t.err == nil && !t.isPipelined()
	if dialect.Notify != "" && t.concernsOthers() {
		t.run(dialect.Notify, t.store.prefix+"wake")
	}
	switch succeeded := t.flush(); {
	case t.err == nil:
	case isCommitted || succeeded > commit: // the others' polls stand in for the notice
		t.err = nil
		t.disconnect()
	case !dialect.OneWriter && (succeeded == commit || succeeded == 0 && !isOwnFault(t.err) || isCutOff(t.err)):
		t.err = fmt.Errorf("%w: %w", actors.ErrOutcomeUnknown, t.err)
	}
}

// rollBack reports whether the connection can be used again.
func (t *txn) rollBack() bool {
	_, err := t.conn.ExecContext(t.ctx, "ROLLBACK")
	return err == nil
}

// release gives the connection back to the pool, unless it has had a Setup.
func (w *writer) release() { w.end(w.store.dialect.Setup == "") }

// disconnect closes the connection. That rolls back, and drops its settings.
func (w *writer) disconnect() { w.end(false) }

func (w *writer) end(isReusable bool) {
	if w.conn == nil {
		return
	}
	if w.closeStatements(); !isReusable {
		_ = w.conn.Raw(func(any) error { return driver.ErrBadConn })
	}
	_ = w.conn.Close()
	w.conn, w.prepared = nil, nil
}

func (w *writer) closeStatements() {
	for _, stmt := range w.prepared {
		_ = stmt.Close()
	}
}

func (t *txn) isPipelined() bool { return t.store.dialect.Pipeline != nil }

// run queues a statement.
func (t *txn) run(text string, args ...any) { t.queue(text, args, nil, nil) }

// ask queues a query. each has been called for all its rows once the transaction has ended, or been flushed.
func (t *txn) ask(text string, args []any, each func(scanner)) { t.queue(text, args, each, nil) }

// send is ask for a query that has been put together. each may be nil.
func (t *txn) send(q query, each func(scanner)) { t.queue(q.text, q.args, each, nil) }

func (t *txn) queue(text string, args []any, each func(scanner), changed *int64) {
	if t.err != nil {
		return
	}
	s := Statement{SQL: t.store.sql(text), Args: t.store.withTime(text, args, t.now), Changed: changed}
	if each != nil {
		s.Row = rowReader(each)
	}
	if t.isPipelined() {
		t.queued = append(t.queued, s)
	} else {
		t.err = t.runPrepared(s)
	}
}

func (t *txn) runPrepared(s Statement) (err error) {
	stmt := t.prepared[s.SQL]
	if stmt == nil {
		if stmt, err = t.prepare(t.ctx, s.SQL); err != nil {
			return err
		}
		t.prepared[s.SQL] = stmt
	}
	if s.Row != nil {
		rows, err := stmt.QueryContext(t.ctx, s.Args...)
		return eachRow(rows, err, s.Row)
	}
	result, err := stmt.ExecContext(t.ctx, s.Args...)
	if err == nil && s.Changed != nil {
		*s.Changed, _ = result.RowsAffected()
	}
	return err
}

// flush runs the queued statements, and returns how many succeeded.
func (t *txn) flush() (succeeded int) {
	if t.err == nil && len(t.queued) > 0 {
		succeeded, t.err = t.store.dialect.Pipeline(t.ctx, t.conn, t.queued)
	}
	t.queued = nil
	return succeeded
}

// readClock makes sure of now. Call it before a lock is taken, so that this is not held for a round trip.
func (t *txn) readClock() { t.flush() }

// exec runs a statement at once, and reports whether it changed a row.
func (t *txn) exec(text string, args ...any) bool {
	var changed int64
	t.queue(text, args, nil, &changed)
	t.flush()
	return changed > 0
}

// execEach is exec for statements that are not worth preparing.
func (t *txn) execEach(statements ...string) {
	for _, text := range statements {
		if t.flush(); t.err == nil {
			_, t.err = t.conn.ExecContext(t.ctx, t.store.sql(text))
		}
	}
}

// query is ask that runs at once.
func (t *txn) query(text string, args []any, each func(scanner)) {
	t.ask(text, args, each)
	t.flush()
}

// has reports whether a query finds a row.
func (t *txn) has(query string, args ...any) (found bool) {
	t.query(query, args, func(scanner) { found = true })
	return found
}

// The locks, in the order in which a transaction takes them. That of a session comes second. No send takes any.
const (
	membersLock = "members"
	choresLock  = "chores" // for timers, schedules, parks and an operator's changes
	eventsLock  = ""       // so that events have their positions in the order of their commits
)

// lock takes one until the transaction ends. Take it before any row is locked.
func (t *txn) lock(name string) {
	if t.hasLock(name) {
		return
	}
	t.locks = append(t.locks, name)
	t.run(t.store.dialect.Lock, t.store.prefix+name)
}

func (t *txn) hasLock(name string) bool {
	return t.store.dialect.Lock == "" || slices.Contains(t.locks, name)
}

// beImpatient comes before a write that may have to wait for a handler's transaction, which all that shares this one would wait for.
func (t *txn) beImpatient() {
	if !t.isImpatient && t.store.dialect.NoWait != "" {
		t.isImpatient = true
		t.run(t.store.dialect.NoWait)
	}
}
