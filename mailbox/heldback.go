package mailbox

import "github.com/mailroom/mailroom/internal/clock"

// A woken message may go onward, to wait for another key. If all those behind it need that key too, no other is woken
// in its place. Otherwise the whole backlog would go to and fro between two limits for each message that starts.

// heldBack is the messages that wait for one key.
type heldBack struct {
	turns   any // a *turns[T]
	rule    *rule
	waiting int
	woken   int // and have yet to start or be held back again
	byLevel []promises
	timerAt clock.Time

	common   []*flowKey // by rule, the key that all who wait here have; or nil
	onward   int        // messages that have gone from here to one of those, and have yet to start or be held back again
	onwardTo int        // the rule of that
}

// promises counts the messages of one level for which a key's free permits are meant.
type promises struct{ woken, onward int }

func (h *heldBack) countWoken(level, n int) {
	for len(h.byLevel) <= level {
		h.byLevel = append(h.byLevel, promises{})
	}
	h.woken += n
	h.byLevel[level].woken += n
}

// promisedAhead leaves out the messages that are less urgent than a level, since those may not be asked for a long time.
func (h *heldBack) promisedAhead(level int) (n int) {
	for _, p := range h.byLevel[:min(level+1, len(h.byLevel))] {
		if n += p.woken; h.waitsOnward() {
			n += p.onward
		}
	}
	return n
}

func (h *heldBack) countOnward(level, n int) {
	h.onward += n
	h.byLevel[level].onward += n
}

// waitsOnward reports whether all its messages are behind some that wait for another key.
func (h *heldBack) waitsOnward() bool { return h.onward > 0 && h.common[h.onwardTo] != nil }

// noteKeys is given those of a message that is about to wait.
func (h *heldBack) noteKeys(keys []*flowKey) {
	if h.waiting+h.onward == 0 {
		h.common = append(h.common[:0], keys...)
	}
	for i, key := range keys {
		if h.common[i] != key {
			h.common[i] = nil
		}
	}
}

// sendOnward counts a woken message that must now wait for a rule, if it may. It returns the rule that woke it, from 1, or else 0.
func (f *flow) sendOnward(rule int) (sentBy int) {
	if !f.isWoken || f.heldBy == rule+1 {
		return 0
	}
	from, to := f.keys[f.heldBy-1].Data.held, f.keys[rule].Data.held
	switch {
	case from.common[rule] != f.keys[rule], from.onward > 0 && from.onwardTo != rule:
		return 0
	case to != nil && to.onward > 0: // or keys could wait for each other in a circle
		return 0
	case from.rule.IsShared: // or the node would claim permits for messages that cannot start
		return 0
	}
	from.onwardTo = rule
	from.countOnward(f.level, 1)
	return f.heldBy
}

func turnsOf[T any](h *heldBack) *turns[T] { return h.turns.(*turns[T]) } //nolint:forcetypeassert // holdBack has made it
