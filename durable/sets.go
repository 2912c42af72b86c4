package durable

import (
	"fmt"
	"slices"
	"strings"
)

// A statement takes any number of rows at once. With a Pipeline they are one array for
// each column, so that its text is always the same. Otherwise they go in chunks.

// column is a name and a type.
type column struct{ name, kind string }

const (
	number = "BIGINT"
	text   = "TEXT"
	blob   = "{bytes}"
)

// forRows queues a statement in which {rows} is a table v. Its values are int64, string or []byte, by their column's kind.
func (t *txn) forRows(columns []column, rows [][]any, statement string, args []any, each func(scanner)) {
	if len(rows) == 0 {
		return
	}
	var names, marks []string
	for i, c := range columns {
		if t.isPipelined() {
			names, marks = append(names, c.name), append(marks, "CAST(? AS "+c.kind+"[])")
		} else {
			names, marks = append(names, fmt.Sprint("column", i+1, " AS ", c.name)), append(marks, "CAST(? AS "+c.kind+")")
		}
	}
	if t.isPipelined() {
		table := "unnest(" + strings.Join(marks, ", ") + ") AS v(" + strings.Join(names, ", ") + ")"
		t.askWith(statement, args, "{rows}", table, arraysOf(columns, rows), each)
		return
	}
	inChunks(rows, "("+strings.Join(marks, ", ")+")", func(rows [][]any, marks string) {
		values := slices.Concat(rows...)
		for i, v := range values {
			if b, ok := v.([]byte); ok {
				values[i] = orNull(b)
			}
		}
		t.askWith(statement, args, "{rows}", "(SELECT "+strings.Join(names, ", ")+" FROM (VALUES "+marks+") AS given) AS v", values, each)
	})
}

func arraysOf(columns []column, rows [][]any) (arrays []any) {
	for i, c := range columns {
		switch c.kind {
		case number:
			arrays = append(arrays, arrayOf[int64](rows, i))
		case text:
			arrays = append(arrays, arrayOf[string](rows, i))
		default:
			arrays = append(arrays, arrayOf[[]byte](rows, i))
		}
	}
	return arrays
}

func arrayOf[V any](rows [][]any, column int) []V {
	array := make([]V, len(rows))
	for i, row := range rows {
		array[i] = row[column].(V) //nolint:forcetypeassert // see forRows
	}
	return array
}

// forList queues a statement in which "{in list}" follows a column, and says that it has one of the values.
func forList[V int64 | []byte](t *txn, list []V, statement string, args []any, each func(scanner)) {
	if len(list) > 0 && t.isPipelined() {
		t.askWith(statement, args, "{in list}", "= ANY(?)", []any{list}, each)
		return
	}
	inChunks(list, "?", func(list []V, marks string) {
		values := make([]any, len(list))
		for i, v := range list {
			values[i] = v
		}
		t.askWith(statement, args, "{in list}", "IN ("+marks+")", values, each)
	})
}

// askWith puts some SQL, and its arguments, in the place of a word.
func (t *txn) askWith(statement string, args []any, word, sql string, values []any, each func(scanner)) {
	before, after, _ := strings.Cut(statement, word)
	at := strings.Count(before, "?")
	t.ask(before+sql+after, slices.Concat(args[:at], values, args[at:]), each)
}

// inChunks calls use with a few items at a time, and a list of so many marks.
// There are only three sizes, so that the statements can be prepared.
func inChunks[E any](items []E, mark string, use func(chunk []E, marks string)) {
	for _, size := range []int{64, 8, 1} {
		for ; len(items) >= size; items = items[size:] {
			use(items[:size], strings.Repeat(", "+mark, size)[2:])
		}
	}
}

// orNull keeps a driver from storing a nil slice as an empty one.
func orNull(b []byte) any {
	if b == nil {
		return nil
	}
	return b
}
