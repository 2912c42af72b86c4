package tally

import (
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/permits"
)

// entry is all that is known of one ID.
type entry struct {
	id      permits.ID
	claims  []claim // one for each node
	spent   []spent
	board   *Board // that posted this node's claim, while there is one
	changed uint64 // the tally's count when a peer last had news of it

	isSurplus bool // it was made when the tally was full, and this node gets no permits of it until there is room
	isTimed   bool // it is among the expiries
}

type claim struct {
	node          *node
	version, term uint64
	dump          uint64 // of its node's, in or after which it came; 0 if another node relayed it
	per           time.Duration
	held, needs   int
	isContested   bool
	freeAt        clock.Time // 0 until its term has ended
}

func (c *claim) hasEnded() bool { return c.freeAt != 0 }

// spent is all the permits that one node has used, and that are free again at one time.
type spent struct {
	holder uint64
	step   int64 // that time on the holder's own clock
	count  int
	freeAt clock.Time
}

// entry makes one if need be. Its caller must tidy it.
func (t *Tally) entry(id permits.ID) *entry {
	e := t.entries[id]
	if e == nil {
		e = &entry{id: id, isSurplus: t.isFull()}
		if t.entries[id] = e; e.isSurplus {
			t.surplus++
		}
	}
	return e
}

func (t *Tally) isFull() bool { return len(t.entries)-t.surplus >= t.limit }

func (e *entry) claimOf(n *node) *claim {
	for i := range e.claims {
		if e.claims[i].node == n {
			return &e.claims[i]
		}
	}
	return nil
}

// setClaim replaces that of c's node. If its term has ended, what it held of a rate counts as spent for one period.
func (t *Tally) setClaim(e *entry, c claim, now clock.Time) {
	if !c.hasEnded() && t.hasEnded(c.node, c.term) {
		c.freeAt = max(now.Add(c.per), 1)
	}
	if c.hasEnded() {
		c.needs, c.isContested = 0, false
	}
	switch old := e.claimOf(c.node); {
	case c.held == 0 && c.needs == 0, c.hasEnded() && c.per == 0:
		e.dropClaims(func(other claim) bool { return other.node == c.node })
		return
	case old != nil:
		*old = c
	default:
		e.claims = append(e.claims, c)
		c.node.claims++
	}
	if c.hasEnded() {
		t.expireAt(e, c.freeAt)
	} else {
		c.node.noteTerm(c.term)
	}
}

func (e *entry) dropClaims(which func(claim) bool) {
	e.claims = slices.DeleteFunc(e.claims, func(c claim) bool {
		isDropped := which(c)
		if isDropped {
			c.node.claims--
		}
		return isDropped
	})
}

// spentAt returns the record with the holder and step of s. If there is none, it adds s with no count.
func (t *Tally) spentAt(e *entry, s spent) *spent {
	for i := len(e.spent) - 1; i >= 0; i-- {
		if old := &e.spent[i]; old.step == s.step && old.holder == s.holder {
			return old
		}
	}
	s.count = 0
	e.spent = append(e.spent, s)
	t.expireAt(e, s.freeAt)
	return &e.spent[len(e.spent)-1]
}

// prune drops what is free again.
func (e *entry) prune(now clock.Time) {
	e.spent = slices.DeleteFunc(e.spent, func(s spent) bool { return s.freeAt <= now })
	e.dropClaims(func(c claim) bool { return c.hasEnded() && c.freeAt <= now })
}

// tidy is the last step of any change to an entry. It forgets one that is empty.
func (t *Tally) tidy(e *entry) {
	if b := e.board; b != nil {
		own := e.claimOf(t.self)
		b.setDisputed(e.id, own != nil && !own.isContested && slices.ContainsFunc(e.claims, func(c claim) bool { return c.isContested }))
		if own == nil {
			e.board = nil
		}
	}
	if len(e.claims)+len(e.spent) == 0 && !e.isTimed {
		if delete(t.entries, e.id); e.isSurplus {
			t.surplus--
		}
	}
}

// standing leaves out the claim of the board that reads it.
func (t *Tally) standing(e *entry, reader *Board, now clock.Time) (s permits.Standing) {
	first := clock.Never
	count := func(permits int, freeAt clock.Time) {
		if freeAt > now {
			s.Spent, first = min(s.Spent+permits, maxCount), min(first, freeAt)
		}
	}
	for _, sp := range e.spent {
		count(sp.count, sp.freeAt)
	}
	for _, c := range e.claims {
		switch {
		case c.node == t.self && e.board == reader:
		case c.hasEnded():
			count(c.held, c.freeAt)
		default:
			s.Rivals = append(s.Rivals, permits.Rival{Holder: c.node.holder, Held: c.held, Needs: c.needs})
		}
	}
	if s.Spent > 0 {
		s.FreeIn = time.Duration(first - now)
	}
	return s
}
