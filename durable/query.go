package durable

import (
	"strconv"
	"strings"
)

// query is some SQL with its arguments, from which a longer statement can be made.
type query struct {
	text string
	args []any
}

// sqlf returns text with its parameters. An argument that is a query takes the place of its ?.
func sqlf(text string, args ...any) query {
	size, count := len(text), 0
	for _, arg := range args {
		part, _ := arg.(query)
		size, count = size+len(part.text), count+max(len(part.args), 1)
	}
	q := query{args: make([]any, 0, count)}
	var out strings.Builder
	out.Grow(size)
	for _, arg := range args {
		var before string
		before, text, _ = strings.Cut(text, "?")
		out.WriteString(before)
		if part, ok := arg.(query); ok {
			out.WriteString(part.text)
			q.args = append(q.args, part.args...)
		} else {
			out.WriteByte('?')
			q.args = append(q.args, arg)
		}
	}
	out.WriteString(text)
	q.text = out.String()
	return q
}

// joined puts a separator between the parts that there are for some items.
func joined[E any](separator string, items []E, part func(E) query) query {
	parts := make([]any, len(items))
	for i, item := range items {
		parts[i] = part(item)
	}
	return sqlf(strings.TrimPrefix(strings.Repeat(separator+"?", len(items)), separator), parts...)
}

// listOf returns parameters for IN, of which there are few.
func listOf[E any](items []E) query {
	return joined(", ", items, func(item E) query { return sqlf("?", item) })
}

// unionOf returns the rows of all the parts, each of which may have its own order and limit.
func unionOf(parts []query) query {
	return joined(" UNION ALL ", parts, func(part query) query { return sqlf("SELECT * FROM (?) AS part", part) })
}

func withCommas(list []int64) string {
	text := make([]byte, 0, 12*len(list))
	for i, n := range list {
		if i > 0 {
			text = append(text, ',')
		}
		text = strconv.AppendInt(text, n, 10)
	}
	return string(text)
}

func arrayOfNumbers(list []int64) query { return arrayFrom(withCommas(list)) }

// arrayFrom makes a PostgreSQL array of numbers that have commas between them.
func arrayFrom(list string) query { return sqlf(`CAST(CAST(? AS TEXT) AS BIGINT[])`, "{"+list+"}") }

// among follows a column, and says that it is in a query's result. PostgreSQL must look each
// up: a queue's size changes too quickly for the statistics by which it would plan a join.
func (s *Store) among(rows query) query {
	if s.dialect.OneWriter {
		return sqlf(`IN (?)`, rows)
	}
	return sqlf(`= ANY(ARRAY(?))`, rows)
}

// selectNumbers has the list as one parameter, so the statement's text is the same for any count.
func (s *Store) selectNumbers(list []int64) query {
	if s.dialect.OneWriter {
		return sqlf(`SELECT value FROM json_each(?)`, "["+withCommas(list)+"]")
	}
	return sqlf(`SELECT unnest(?)`, arrayOfNumbers(list))
}

// amongNumbers is among for a list.
func (s *Store) amongNumbers(list []int64) query { return s.among(s.selectNumbers(list)) }

// messagesBy is the table of messages, under a name, to be read by one index. Once SQLite has
// statistics in which most rows are of one flow, it would walk the primary key for the rows of any.
func (s *Store) messagesBy(name, index string) string {
	if s.dialect.OneWriter {
		return `@messages AS ` + name + ` INDEXED BY @messages_` + index
	}
	return `@messages AS ` + name
}

// lateral follows a table, and joins each of its rows to those of messages, as m, that the rest of a SELECT picks for it.
func (s *Store) lateral(columns string, rest query) query {
	if s.dialect.OneWriter {
		return sqlf(`CROSS JOIN @messages AS m ON m.seq IN (SELECT seq ?)`, rest)
	}
	return sqlf(`CROSS JOIN LATERAL (SELECT `+columns+` ?) AS m`, rest)
}

// equalAndFrom is a condition that a column has a value, and seq is at least another. Order by both.
// Given an equality, PostgreSQL may walk the primary key through other rows' backlogs.
func (s *Store) equalAndFrom(column string, value query, seq any) query {
	if s.dialect.OneWriter {
		return sqlf(column+` = ? AND seq >= ?`, value, seq)
	}
	return sqlf(`(`+column+`, seq) >= (?, ?) AND `+column+` <= ?`, value, seq, value)
}
