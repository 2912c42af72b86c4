package durable

import (
	"context"
	"math/bits"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/mailroom/mailroom/internal/wire"
)

// progress is what the store has under a ticket.
type progress struct {
	ending   *wire.Ending // nil until it has ended
	state    int
	attempts int
	due      micros
}

// maxLookup is the most tickets that one query can be for.
const maxLookup = 512

// progressOf reports whether the store has anything under a ticket.
func (s *Store) progressOf(ctx context.Context, ticket []byte) (p progress, isKnown bool, err error) {
	found, q := progressByTicket{}, selectProgress([]string{string(ticket)})
	err = s.read(ctx, q.text, q.args, found.collect)
	p, isKnown = found[string(ticket)]
	return p, isKnown, err
}

// selectProgress is one statement, so that a row which is ending is seen in one place or the other.
func selectProgress(tickets []string) query {
	size := 1 << bits.Len(uint(len(tickets)-1)) //nolint:gosec // there is one at least. Only a few sizes, so that the queries can be prepared
	list := query{text: strings.Repeat(", ?", size)[2:]}
	for i := range size {
		list.args = append(list.args, []byte(tickets[i%len(tickets)]))
	}
	return sqlf(`SELECT id, -1, 0, expires, ending FROM @results WHERE id IN (?)
		UNION ALL SELECT ticket, state, attempts, due, NULL FROM @messages WHERE ticket IN (?)`, list, list)
}

type progressByTicket map[string]progress

func (found progressByTicket) collect(scan scanner) {
	var p progress
	var ticket, ending []byte
	scan(&ticket, &p.state, &p.attempts, &p.due, &ending)
	if _, hasRow := found[string(ticket)]; p.state < 0 && hasRow {
		return
	} else if p.state < 0 {
		p.ending = decodeEnding(ending)
	}
	found[string(ticket)] = p
}

func decodeEnding(data []byte) *wire.Ending {
	ending := new(wire.Ending)
	if err := proto.Unmarshal(data, ending); err != nil {
		ending.Error = &wire.Error{Text: []byte("its stored result is damaged")}
	}
	return ending
}
