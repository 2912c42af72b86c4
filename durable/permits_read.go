package durable

import (
	"context"
	"database/sql"
	"time"

	"github.com/mailroom/mailroom/internal/permits"
)

// reading is the rows of one ID, as one statement saw them. A permit that moves from a claim to spent is in just one of those.
type reading struct {
	permits.Standing
	isQuiet     bool // the reader has a claim that is not contested
	isContested bool // another's claim is
}

type readings map[permits.ID]*reading

func (b *board) Read(ctx context.Context, ids []permits.ID) (permits.View, error) {
	rows, asked := b.idsToRead(ids)
	room := permits.MaxBatch - max(len(rows)-len(ids), 0)
	given, found := readings{}, readings{}
	t, err := b.store.readTogether(ctx, func(t *txn) {
		q := b.selectStandings(sqlf(`SELECT id FROM {rows}`))
		t.forRows([]column{{"id", blob}}, rows, q.text, q.args, b.collect(t, given))
		t.send(b.selectStandings(b.selectContested(room)), b.collect(t, found))
	})
	if err != nil {
		return permits.View{}, err
	}
	if len(found) < room {
		b.since = t.snapshot
	}
	for id := range asked {
		delete(b.watched, id)
	}
	view := permits.View{Now: t.now, Standings: make(map[permits.ID]permits.Standing, len(given)+len(found))}
	for _, all := range []readings{given, found} {
		for id, r := range all {
			if view.Standings[id] = r.Standing; r.isQuiet && r.isContested {
				b.watched[id] = struct{}{}
			}
		}
	}
	return view, nil
}

// idsToRead adds up to a batch of the watched IDs, and returns each ID once.
func (b *board) idsToRead(ids []permits.ID) (rows [][]any, asked map[permits.ID]bool) {
	asked = make(map[permits.ID]bool, len(ids))
	add := func(id permits.ID) {
		if !asked[id] {
			asked[id], rows = true, append(rows, []any{id[:]})
		}
	}
	for _, id := range ids {
		add(id)
	}
	most := len(rows) + permits.MaxBatch
	for id := range b.watched {
		if len(rows) == most {
			break
		}
		add(id)
	}
	return rows, asked
}

// selectContested finds the IDs on which another's claim has been contested since the last Read, and the board's own is not.
func (b *board) selectContested(limit int) query {
	isOthers := sqlf(`contested = 1 AND holder <> ?`, b.holder)
	contested := sqlf(`SELECT id FROM @permits WHERE ?`, isOthers)
	if b.since.isTaken() {
		contested = writtenSince(b.since, "id", "@permits", isOthers)
	}
	return sqlf(`SELECT DISTINCT id FROM (?) AS other
		WHERE (SELECT 1 FROM @permits AS own WHERE own.id = other.id AND own.holder = ? AND own.contested + own.expires = 0) = 1 LIMIT ?`, contested, b.holder, limit)
}

// selectStandings gives spent permits the form of a claim whose session has ended.
func (b *board) selectStandings(ids query) query {
	isWanted := b.store.among(sqlf(`SELECT id FROM wanted`))
	return sqlf(`WITH wanted AS (?)
		SELECT id, holder, held, needs, contested, expires FROM @permits WHERE id ?
		UNION ALL SELECT id, 0, CAST(sum(amount) AS BIGINT), 0, 0, min(expires) FROM @spent WHERE id ? AND expires > {now} GROUP BY id`, ids, isWanted, isWanted)
}

// collect takes the time from before the statement, by which no permit is free too soon.
func (b *board) collect(t *txn, into readings) func(scanner) {
	return func(scan scanner) {
		var key []byte
		var holder, contested, expires int64
		var held, needs int
		scan(&key, &holder, &held, &needs, &contested, &expires)
		var id permits.ID
		copy(id[:], key)
		r := into[id]
		if r == nil {
			r = new(reading)
			into[id] = r
		}
		switch freeIn := time.Duration(expires-t.now) * time.Microsecond; {
		case expires > t.now:
			if r.Spent == 0 || freeIn < r.FreeIn {
				r.FreeIn = freeIn
			}
			r.Spent += held
		case expires != 0: // it waits to be cleaned up
		case holder == b.holder:
			r.isQuiet = contested == 0
		default:
			r.Rivals = append(r.Rivals, permits.Rival{Holder: uint64(holder), Held: held, Needs: needs}) //nolint:gosec // it is positive
			r.isContested = r.isContested || contested != 0
		}
	}
}

// readTogether runs queries in one round trip, on a connection of those that handlers leave free. It waits for no writer.
func (s *Store) readTogether(ctx context.Context, work func(*txn)) (t *txn, err error) {
	if s.ctx.Err() != nil {
		return nil, errClosed
	}
	ctx, cancel := context.WithTimeout(ctx, writeLimit)
	defer cancel()
	reader := &writer{store: s}
	if !s.dialect.OneWriter {
		defer reader.release()
		err = reader.transact(ctx, func(begun *txn) {
			t = begun
			work(t)
		})
		return t, err
	}
	reader.prepare, reader.prepared = s.db.PrepareContext, map[string]*sql.Stmt{}
	defer reader.closeStatements()
	t = &txn{writer: reader, ctx: ctx, now: time.Now().UnixMicro()}
	t.noteMoment()
	work(t)
	return t, unavailable(t.err)
}
