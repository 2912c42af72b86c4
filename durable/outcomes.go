package durable

import (
	"cmp"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
)

// outcome is something to record about a hold. With nothing set, its row is released.
type outcome struct {
	hold                    *hold
	ending                  *ending // if it is done with
	next                    []row   // which then take its place
	isSuccess, isDeadLetter bool
	effect                  *effect // of a durable entity's command that has succeeded

	deferred bool
	wait     time.Duration // before its retry
	attempts int

	newKey string // that of its entity, if the row had another
}

// takeOutcomes returns the first that one transaction can have, and keeps each key's in order. It needs the lock.
func (k *keeper) takeOutcomes() (taken []outcome) {
	size, isLeft := 0, map[*cell]bool{}
	k.outcomes = slices.DeleteFunc(k.outcomes, func(o outcome) bool {
		switch c := o.hold.cell; {
		case o.hold.gone:
			return true
		case o.hold.isDirect() && (c.isVoid || o.ending == nil):
			o.dropDirect()
			broadcast(&k.changed)
			return true
		case c != nil && (isLeft[c] || !o.isDue() || size >= maxBatchBytes):
			isLeft[c] = true
			return false
		case o.effect != nil:
			size += o.effect.size()
		}
		taken = append(taken, o)
		return true
	})
	if size >= maxBatchBytes {
		k.poke()
	}
	return taken
}

// record returns the rows that it has deleted, once it has run.
func (t *txn) record(outcomes []outcome) map[fence]bool {
	var endings []ending
	var next []row
	var releases, returns []fence
	for _, o := range outcomes {
		switch h := o.hold; {
		case o.ending != nil:
			endings, next = append(endings, *o.ending), append(next, o.next...)
		case o.deferred:
			t.timers = true
			t.putBack(t.store.areHeld(h.fence), sqlf(`state = 1, attempts = ?, crashes = 0, due = {now} + ?`, o.attempts, o.wait.Microseconds()))
		case h.isPipelined() && o.newKey == "":
			returns = append(returns, h.fence)
		default:
			if o.newKey != "" {
				t.rekey(h, o.newKey)
			}
			t.touch(h.queue)
			t.others, releases = true, append(releases, h.fence)
		}
	}
	if releases != nil {
		t.putBack(t.store.areHeld(releases...), sqlf(released))
	}
	if returns != nil {
		t.returnToLine(t.store.areHeld(returns...), 0)
	}
	slices.SortStableFunc(next, func(a, b row) int { return cmp.Compare(a.follows.seq, b.follows.seq) })
	t.addRows(next, false)
	deleted := map[fence]bool{}
	t.recordDirect(outcomes, deleted)
	t.applyEffects(outcomes)
	t.finish(endings, deleted)
	return deleted
}

// areHeld is a condition for those of some rows that still have their leases. A row that this node has
// claimed again cannot match another's lease by chance, since the outcome of its earlier hold is then dropped.
func (s *Store) areHeld(fences ...fence) query {
	seqs, leases := make([]int64, len(fences)), make([]int64, len(fences))
	for i, f := range fences {
		seqs[i], leases[i] = f.seq, f.lease
	}
	slices.Sort(leases)
	return sqlf(`seq ? AND lease ?`, s.amongNumbers(seqs), s.amongNumbers(slices.Compact(leases)))
}

// released is the state of a row that is given back.
const released = `state = CASE WHEN crashes > 1 THEN 5 ELSE 4 END`

// putBack ends the leases of the rows that meet a condition, and makes some assignments.
func (t *txn) putBack(condition, assignments query) {
	condition = sqlf(`? AND state + 0 = 2`, condition)
	t.block(condition)
	t.send(sqlf(`UPDATE @messages SET ?, lease = 0, holder = 0, written = {txid} WHERE ?`, assignments, condition), nil)
}

// rekey moves a row to another line. Any block on its old one becomes that of a row which is gone.
func (t *txn) rekey(h *hold, key string) {
	stored := proto.CloneOf(h.stored)
	stored.Envelope.Key, stored.Envelope.KeyIsFinal = []byte(key), true
	held := t.store.areHeld(h.fence)
	t.send(sqlf(`UPDATE @blocks SET seq = -seq, state = 2, written = {txid} WHERE seq = (SELECT seq FROM @messages WHERE ?)`, held), nil)
	t.send(sqlf(`UPDATE @messages SET key_hash = ?, envelope = ? WHERE ?`, hashKey([]byte(key)), encode(stored), held), nil)
	t.unblocks = true
}

// findHeld returns those of some rows that still have their leases, once it has run.
func (t *txn) findHeld(holds []*hold) map[fence]bool {
	found := map[fence]bool{}
	if len(holds) > 0 {
		t.send(sqlf(`SELECT seq, lease FROM @messages WHERE seq ?`, t.store.amongNumbers(seqsOf(holds))), noteFences(found))
	}
	return found
}

func noteFences(into map[fence]bool) func(scanner) {
	return func(scan scanner) {
		var f fence
		scan(&f.seq, &f.lease)
		into[f] = true
	}
}
