package durable

import (
	"time"

	"github.com/mailroom/mailroom/internal/permits"
)

// post is a board's write.
type post struct {
	holder, version int64
	session         int64 // that it must be made under, or 0 if it only withdraws
	claims          []permits.Claim

	hasSession bool // as its transaction found
}

func (p *plan) posts() (posts []*post) {
	for _, w := range p.writes {
		if w.post != nil {
			posts = append(posts, w.post)
		}
	}
	return posts
}

// postAll needs the session's lock, so that whoever ends the session finds every claim. Each post is made whole or not at all.
func (t *txn) postAll(posts []*post) {
	if len(posts) == 0 {
		return
	}
	type rowKey struct {
		id     permits.ID
		holder int64
	}
	var claimed, withdrawn, spent [][]any
	isReplaced := map[rowKey]bool{} // a post whose caller gave up may share a transaction with the next
	for i := len(posts) - 1; i >= 0; i-- {
		p := posts[i]
		if p.hasSession = false; p.session != 0 && p.session != t.claims.id {
			continue
		}
		for _, c := range p.claims {
			for _, s := range c.Spent {
				spent = append(spent, []any{c.ID[:], p.holder, p.session, int64(s.Count), microsUp(s.FreeIn), max(c.Per.Microseconds()/permits.Steps, 1)})
			}
			key := rowKey{c.ID, p.holder}
			switch {
			case isReplaced[key]:
			case c.IsEmpty():
				withdrawn = append(withdrawn, []any{c.ID[:], p.holder, p.session, p.version})
			default:
				claimed = append(claimed, []any{c.ID[:], p.holder, p.session, p.version, microsUp(c.Per), int64(c.Held), int64(c.Needs), onlyIf(c.IsContested, 1)})
			}
			isReplaced[key] = true
		}
	}
	t.send(sqlf(`SELECT 1 WHERE ?`, t.claims.isValid()), func(scanner) {
		for _, p := range posts {
			p.hasSession = p.session == t.claims.id
		}
	})
	mayPost := sqlf(`(v.session = 0 OR ?)`, t.claims.isValid())
	t.addSpent(spent, mayPost)
	t.withdrawPermits(withdrawn, mayPost)
	t.claimPermits(claimed, mayPost)
}

func microsUp(d time.Duration) micros {
	return d.Microseconds() + onlyIf(d%time.Microsecond > 0, 1)
}

// addSpent rounds each expiry up to its step, so that a holder has about [permits.Steps] rows for an ID however often it posts.
func (t *txn) addSpent(rows [][]any, mayPost query) {
	q := sqlf(`INSERT INTO @spent AS s (id, expires, holder, amount)
		SELECT id, ({now} + free_in + step - 1) / step * step, holder, sum(amount) FROM {rows} WHERE ? GROUP BY 1, 2, 3
		ON CONFLICT (id, expires, holder) DO UPDATE SET amount = s.amount + excluded.amount`, mayPost)
	t.forRows([]column{{"id", blob}, {"holder", number}, {"session", number}, {"amount", number}, {"free_in", number}, {"step", number}}, rows, q.text, q.args, nil)
}

// withdrawPermits needs no session, so the version keeps a transaction that arrives late from deleting a newer claim.
func (t *txn) withdrawPermits(rows [][]any, mayPost query) {
	found := sqlf(`SELECT (SELECT p.{row} FROM @permits AS p WHERE p.id = v.id AND p.holder = v.holder AND p.version < v.version) FROM {rows} WHERE ?`, mayPost)
	q := sqlf(`DELETE FROM @permits WHERE {row} ?`, t.store.among(found))
	t.forRows([]column{{"id", blob}, {"holder", number}, {"session", number}, {"version", number}}, rows, q.text, q.args, nil)
}

func (t *txn) claimPermits(rows [][]any, mayPost query) {
	q := sqlf(`INSERT INTO @permits (id, holder, session, version, period, held, needs, contested, written)
		SELECT id, holder, session, version, period, held, needs, contested, contested * {txid} FROM {rows} WHERE ?
		ON CONFLICT (id, holder) DO UPDATE SET session = excluded.session, version = excluded.version, period = excluded.period,
			held = excluded.held, needs = excluded.needs, contested = excluded.contested, written = excluded.written, expires = 0`, mayPost)
	t.forRows([]column{
		{"id", blob}, {"holder", number}, {"session", number}, {"version", number}, {"period", number}, {"held", number}, {"needs", number}, {"contested", number},
	}, rows, q.text, q.args, nil)
}

// endPermits frees a session's slots. It may have used its permits of a rate until now, so those count as spent for one more period.
func (t *txn) endPermits(session int64) {
	t.run(`DELETE FROM @permits WHERE session = ? AND session <> 0 AND (period = 0 OR held = 0)`, session)
	t.run(`UPDATE @permits SET session = 0, needs = 0, contested = 0, written = 0, expires = {now} + period WHERE session = ? AND session <> 0`, session)
}
