package durable

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// session is the one lease that a node renews. Its members, their shards, its permits and its leased rows
// are its own until the session ends: by its own wish, or by another node's once it has run out.
type session struct {
	pass
	validUntil time.Time       // by this process's clock
	term       *transport.Term // for entities and shared limits, which must have stopped by then
	termEnd    time.Time
	isLost     bool    // it has lapsed or been ended, and its handlers are cancelled
	doubtful   []int64 // the leases of claims that may have committed, though the node was not told
}

// pass is what a claim must show. A session has a new generation after a transaction whose outcome is unknown, so that this cannot claim later.
type pass struct{ id, generation int64 }

func randomID() int64 { return 2 + rand.Int64N(1<<62) }

func sessionLock(id int64) string { return fmt.Sprint("session ", id) }

// isValid is a condition for a statement that follows the session's lock, which whoever ends the session takes too.
func (p pass) isValid() query {
	return sqlf(`EXISTS (SELECT 1 FROM @sessions WHERE id = ? AND generation = ?)`, p.id, p.generation)
}

// renew sets isRenewed, once it has run, unless the session has been ended.
func (t *txn) renew(id int64, isRenewed *bool) {
	t.ask(`UPDATE @sessions SET expires = {now} + ? WHERE id = ? AND generation > 0 RETURNING 1`,
		[]any{t.store.lease.Microseconds(), id}, func(scanner) { *isRenewed = true })
}

// extend notes a renewal that was asked for at a time. A term that is over is followed by a new one.
func (s *session) extend(asked time.Time, lease time.Duration) (isNewTerm bool) {
	s.validUntil, s.termEnd = asked.Add(lease), asked.Add(lease-lease/10)
	if isNewTerm = s.term == nil || !s.term.Renew(s.termEnd); isNewTerm {
		s.term = transport.NewTerm(s.termEnd)
	}
	return isNewTerm
}

// lockedPause is how long after a session's end its rows are looked at again, if a frozen handler's transaction has locked some.
const lockedPause = time.Second

// endSession frees what a session has, if it has run out or is this node's own. Its leased rows count a death.
// It returns the session's client if this is its first end, and otherwise "".
func (t *txn) endSession(id int64, isOwn bool) (client string) {
	t.lock(sessionLock(id))
	t.ask(`SELECT coalesce(client, '') FROM @sessions WHERE id = ? AND generation > 0`, []any{id}, func(scan scanner) { scan(&client) })
	if !t.exec(`UPDATE @sessions SET generation = 0, expires = {now} + ? WHERE id = ? AND (expires <= {now} OR id = ?)`, lockedPause.Microseconds(), id, onlyIf(isOwn, id)) {
		return ""
	}
	t.run(`DELETE FROM @members WHERE session = ?`, id)
	t.endPermits(id)
	held := sqlf(`holder = ? AND holder <> 0`, id)
	t.blockHeld(held)
	var settled []ending
	var lost, behind []int64
	hasFirst := map[[2]int64]bool{} // by the source and key of a durable entity's rows
	t.send(sqlf(`SELECT seq, lease, state, queue, due, coalesce(key_hash, 0), ticket, CASE WHEN state = 3 THEN envelope END
		FROM @messages WHERE ? ORDER BY seq + 0 {skip locked}`, held), func(scan scanner) {
		e, state, envelope := ending{result: new(wire.Ending), mayBlock: true}, 0, []byte(nil)
		var line [2]int64
		switch scan(&e.seq, &e.lease, &state, &e.queue, &line[0], &line[1], &e.ticket, &envelope); {
		case state == committed:
			e.keepFor = keepFor(decodeStored(envelope))
			settled = append(settled, e)
		case hasFirst[line]:
			behind = append(behind, e.seq)
		default:
			hasFirst[line], lost = line[0] < 0 && line[1] != 0, append(lost, e.seq)
			t.touch(e.queue)
		}
	})
	t.flush()
	t.finish(settled, map[fence]bool{})
	t.returnToLine(sqlf(`seq ?`, t.store.amongNumbers(behind)), 1)
	// Most deaths are no message's fault, so it takes two to make a suspect.
	t.putBack(sqlf(`seq ?`, t.store.amongNumbers(lost)), sqlf(`state = CASE WHEN crashes > 0 THEN 5 ELSE 4 END, crashes = crashes + 1`))
	t.send(sqlf(`DELETE FROM @sessions WHERE id = ? AND NOT EXISTS (SELECT 1 FROM @messages WHERE ?)`, id, held), nil)
	return client
}

func onlyIf(condition bool, id int64) int64 {
	if condition {
		return id
	}
	return 0
}

// loseSession returns the holds that must now be revoked. It needs the lock.
func (k *keeper) loseSession() []*hold {
	if k.session.id == 0 || k.session.isLost {
		return nil
	}
	k.session.isLost = true
	k.session.term.End()
	k.wantSync()
	for s := range k.sources {
		for _, c := range s.cells {
			c.void()
		}
	}
	return k.allHolds()
}

// hasLapsed reports whether another node may have ended the session. It needs the lock.
func (k *keeper) hasLapsed() bool {
	now := time.Now()
	if !k.soleWriterSince.IsZero() {
		now = k.soleWriterSince
	}
	return k.session.isLost || !k.session.validUntil.After(now)
}

// watchSession stops the entities and cancels the handlers of a session that has not been renewed.
// It does not depend on the keeper, which may be stuck on the database.
func (k *keeper) watchSession() {
	tick := min(k.store.lease/8, time.Second)
	timer := time.NewTimer(tick)
	defer timer.Stop()
	for stopped := (*transport.Term)(nil); ; {
		select {
		case <-timer.C:
		case <-k.store.ctx.Done():
		}
		var lost []*hold
		var entities []transport.Consumer
		k.mu.Lock()
		isClosed, term, wait := k.store.ctx.Err() != nil, k.session.term, tick
		if isClosed && term != nil {
			term.End()
		} else if k.hasLapsed() {
			lost = k.loseSession()
		}
		if term != stopped && term != nil && term.IsOver() {
			stopped, entities = term, k.allEntities()
		} else if left := time.Until(k.session.termEnd); left > 0 {
			wait = min(wait, left)
		}
		k.check = true
		k.mu.Unlock()
		for _, e := range entities {
			e.Rebalance()
		}
		if isClosed {
			return
		}
		k.poke()
		k.revoke(lost)
		k.failWrites(unavailable(errors.New("a transaction has kept its write lock for too long")), writeLimit)
		timer.Reset(wait)
	}
}

func (k *keeper) allHolds() (holds []*hold) {
	for s := range k.sources {
		for _, h := range s.holds {
			holds = append(holds, h)
		}
	}
	return holds
}

func (k *keeper) allEntities() (all []transport.Consumer) {
	for s := range k.sources {
		if s.tenure != nil {
			all = append(all, s.tenure.entities)
		}
	}
	return all
}
