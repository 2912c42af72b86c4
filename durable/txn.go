package durable

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"strings"
	"time"

	"github.com/mailroom/mailroom/actors"
)

// micros is a time by the store's clock.
type micros = int64

func after(t micros, d time.Duration) micros { return t + d.Microseconds() }

// writer is one connection, and the statements that it has prepared.
type writer struct {
	store    *Store
	conn     *sql.Conn
	prepared map[string]*sql.Stmt // the program's own statements bound it
}

// txn is a transaction. After its first error, the rest of its calls do nothing.
type txn struct {
	*writer
	ctx     context.Context
	now     micros
	err     error
	locked  bool
	waited  time.Duration // for the lock
	moreDue bool          // advance stopped at its limit
	news                  // what others should hear of
}

// news is what a transaction has made for somebody to act on.
type news struct {
	queues  map[string]bool // that have new ready rows
	timers  bool
	results bool
}

func (n *news) touch(queue string) {
	if n.queues == nil {
		n.queues = map[string]bool{}
	}
	n.queues[queue] = true
}

// transact runs work in one transaction. If the commit itself fails, its outcome is unknown.
func (w *writer) transact(ctx context.Context, work func(*txn)) error {
	t := &txn{writer: w, ctx: ctx, locked: w.store.dialect.Lock == ""}
	if w.conn == nil {
		if w.conn, t.err = w.store.db.Conn(ctx); t.err != nil {
			return unavailable(t.err)
		}
		if w.prepared = map[string]*sql.Stmt{}; w.store.dialect.Setup != "" {
			if t.execOnce(w.store.dialect.Setup); t.err != nil {
				w.disconnect()
				return unavailable(t.err)
			}
		}
	}
	dialect := &w.store.dialect
	t.begin()
	if t.now = time.Now().UnixMicro(); dialect.Now != "" {
		t.query(dialect.Now, nil, func(scan scanner) { scan(&t.now) })
	}
	if t.err == nil {
		work(t)
	}
	if dialect.Notify != "" && (len(t.queues) > 0 || t.timers || t.results) {
		t.exec(dialect.Notify, w.store.prefix+"wake")
	}
	if t.err == nil {
		if t.exec("COMMIT"); t.err != nil && !dialect.OneWriter {
			t.err = fmt.Errorf("%w: %w", actors.ErrOutcomeUnknown, t.err)
		}
	}
	if t.err != nil {
		w.disconnect()
	}
	return unavailable(t.err)
}

const busyLimit = 5 * time.Second

// begin does not back off, or a process that writes without a pause would keep this one out.
func (t *txn) begin() {
	dialect := &t.store.dialect
	for limit := time.Now().Add(busyLimit); ; time.Sleep(time.Millisecond) {
		if t.exec(dialect.Begin); t.err == nil || dialect.Busy == nil || !dialect.Busy(t.err) || time.Now().After(limit) {
			return
		}
		t.err = nil
	}
}

func (w *writer) disconnect() {
	if w.conn == nil {
		return
	}
	for _, stmt := range w.prepared {
		_ = stmt.Close()
	}
	_ = w.conn.Raw(func(any) error { return driver.ErrBadConn }) // closed, not pooled: that rolls back, and drops its settings
	_ = w.conn.Close()
	w.conn, w.prepared = nil, nil
}

func (t *txn) statement(text string) *sql.Stmt {
	if t.err == nil && t.prepared[text] == nil {
		var stmt *sql.Stmt
		if stmt, t.err = t.conn.PrepareContext(t.ctx, t.store.sql(text)); t.err == nil {
			t.prepared[text] = stmt
		}
	}
	return t.prepared[text]
}

// exec reports whether the statement changed a row.
func (t *txn) exec(text string, args ...any) bool {
	stmt := t.statement(text)
	if t.err != nil {
		return false
	}
	var result sql.Result
	if result, t.err = stmt.ExecContext(t.ctx, args...); t.err != nil {
		return false
	}
	n, _ := result.RowsAffected()
	return n > 0
}

// execOnce is exec for a statement that is not worth preparing.
func (t *txn) execOnce(text string) {
	if t.err == nil {
		_, t.err = t.conn.ExecContext(t.ctx, t.store.sql(text))
	}
}

type scanner func(into ...any)

// collect reads rows of one column into a list.
func collect(list *[]string) func(scanner) {
	return func(scan scanner) {
		var text string
		scan(&text)
		*list = append(*list, text)
	}
}

func (t *txn) query(text string, args []any, each func(scanner)) {
	if stmt := t.statement(text); t.err == nil {
		t.err = readRows(each)(stmt.QueryContext(t.ctx, args...))
	}
}

// has reports whether a query finds a row.
func (t *txn) has(query string, args ...any) (found bool) {
	t.query(query, args, func(scanner) { found = true })
	return found
}

// read is query outside a transaction.
func (s *Store) read(ctx context.Context, text string, args []any, each func(scanner)) error {
	return unavailable(readRows(each)(s.db.QueryContext(ctx, s.sql(text), args...)))
}

func readRows(each func(scanner)) func(*sql.Rows, error) error {
	return func(rows *sql.Rows, err error) error {
		if err != nil {
			return err
		}
		defer rows.Close()
		for scan := func(into ...any) { err = rows.Scan(into...) }; err == nil && rows.Next(); {
			each(scan)
		}
		if err != nil {
			return err
		}
		return rows.Err()
	}
}

// lock takes the store's one lock, under which lines change. A row can then
// neither join a line whose last row is leaving, nor take a place out of order.
func (t *txn) lock() {
	if !t.locked {
		asked := time.Now()
		t.exec(t.store.dialect.Lock, t.store.prefix)
		t.locked, t.waited = true, time.Since(asked)
	}
}

// leaseEnd returns when a row's lease ends if it is taken now. The wait for the lock is not part of it, since a frozen node can make that long.
func (t *txn) leaseEnd() micros { return after(t.now, t.waited+t.store.lease) }

// inChunks calls use with a few items at a time, and a list of so many marks.
// There are only three sizes, so that the statements can be prepared.
func inChunks[E any](items []E, mark string, use func(chunk []E, marks string)) {
	for _, size := range []int{64, 8, 1} {
		for ; len(items) >= size; items = items[size:] {
			use(items[:size], strings.Repeat(", "+mark, size)[2:])
		}
	}
}
