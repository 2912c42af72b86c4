package durable

import (
	"context"
	"database/sql"
	"time"
)

type scanner func(into ...any)

// collect reads rows of one column into a list.
func collect[V any](list *[]V) func(scanner) {
	return func(scan scanner) {
		var value V
		scan(&value)
		*list = append(*list, value)
	}
}

// read runs a query outside a transaction.
func (s *Store) read(ctx context.Context, text string, args []any, each func(scanner)) error {
	return unavailable(readRows(each)(s.db.QueryContext(ctx, s.sql(text), s.withTime(text, args, time.Now().UnixMicro())...)))
}

// execIn runs a statement in a transaction that is not the keeper's.
func (s *Store) execIn(ctx context.Context, tx Tx, q query) (sql.Result, error) {
	return tx.ExecContext(ctx, s.sql(q.text), s.withTime(q.text, q.args, time.Now().UnixMicro())...)
}

func readRows(each func(scanner)) func(*sql.Rows, error) error {
	return func(rows *sql.Rows, err error) error { return eachRow(rows, err, rowReader(each)) }
}

func rowReader(each func(scanner)) func(func(...any) error) error {
	return func(scan func(...any) error) (err error) {
		each(func(into ...any) { err = scan(into...) })
		return err
	}
}

func eachRow(rows *sql.Rows, err error, read func(func(...any) error) error) error {
	if err != nil {
		return err
	}
	defer rows.Close()
	for scan := rows.Scan; rows.Next(); {
		if err := read(scan); err != nil {
			return err
		}
	}
	return rows.Err()
}
