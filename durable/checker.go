package durable

import (
	"context"
	"database/sql"
	"time"
)

// checker is the goroutine that lets direct requests run. In one read for all that wait, it gets their entities'
// states, and finds those that must be stored: their ID has been seen, or their key has rows or a block.
type checker struct {
	keeper  *keeper
	reader  writer
	wake    chan struct{}
	waiting []*hold // guarded by the keeper's lock
}

// finding is what the checker has read for one request.
type finding struct {
	isClear  bool
	hasState bool // it was asked for that
	entity   []byte
}

func (c *checker) run() {
	k := c.keeper
	defer c.reader.closeStatements()
	for {
		select {
		case <-c.wake:
		case <-k.store.ctx.Done():
			return
		}
		k.mu.Lock()
		holds, bySource := c.waiting, map[*source][][]any{}
		c.waiting = nil
		findings := make([]finding, len(holds))
		for i, h := range holds {
			if !h.gone {
				var id []byte
				if findings[i].hasState = h.cell.isUnread && h == h.cell.holds[0]; h.stored.GetHasOwnId() {
					id = h.ticket
				}
				bySource[h.source] = append(bySource[h.source], []any{int64(i), h.key, onlyIf(findings[i].hasState, h.key), id})
			}
		}
		var reads []func(*txn)
		for s, rows := range bySource {
			set, queues := s.set, s.queues
			reads = append(reads, func(t *txn) { t.check(set, queues, rows, findings) })
		}
		k.mu.Unlock()
		if reads != nil {
			c.apply(holds, findings, c.read(reads))
		}
	}
}

func (c *checker) read(reads []func(*txn)) error {
	s := c.keeper.store
	work := func(t *txn) {
		for _, read := range reads {
			read(t)
		}
	}
	if s.dialect.Pipeline != nil {
		defer c.reader.release()
		return c.keeper.transact(&c.reader, work)
	}
	if c.reader.prepared == nil { // on no connection of its own, and in no transaction
		c.reader.prepare, c.reader.prepared = s.db.PrepareContext, map[string]*sql.Stmt{}
	}
	ctx, cancel := context.WithTimeout(s.ctx, writeLimit)
	defer cancel()
	t := &txn{writer: &c.reader, ctx: ctx, now: time.Now().UnixMicro()}
	work(t)
	return t.err
}

func (t *txn) check(set *entitySet, queues []string, rows [][]any, findings []finding) {
	q := sqlf(`SELECT n, (SELECT 1 FROM @seen AS s WHERE s.id = v.id) IS NULL AND NOT ?
			AND (SELECT 1 FROM @messages AS m WHERE m.state = 6 AND m.key_hash = v.key_hash AND m.queue || '' IN (?) LIMIT 1) IS NULL,
		(SELECT entity FROM @entities AS e WHERE e.name || '' = ? AND e.key_hash = nullif(v.key_to_read, 0)) FROM {rows}`,
		isBlockedIn(queues, `v.key_hash`), listOf(queues), set.name)
	t.forRows([]column{{"n", number}, {"key_hash", number}, {"key_to_read", number}, {"id", blob}}, rows, q.text, q.args, func(scan scanner) {
		var i int
		var isClear bool
		var entity []byte
		scan(&i, &isClear, &entity)
		findings[i].isClear, findings[i].entity = isClear, entity
	})
}

// apply drops all of them after an error, so that their askers find out for themselves.
func (c *checker) apply(holds []*hold, findings []finding, err error) {
	k := c.keeper
	k.mu.Lock()
	defer k.mu.Unlock()
	for i, h := range holds {
		if err == nil && findings[i].hasState { // also for those behind one that has gone
			h.cell.load(findings[i].entity)
		}
		if h.gone || h.reported {
			continue
		}
		if h.asker.isChecked = true; err == nil && findings[i].isClear && !h.cell.isCut && !h.cell.isUnread {
			h.source.enqueue(h)
		} else {
			h.drop()
		}
	}
	broadcast(&k.changed)
}
