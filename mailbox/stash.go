package mailbox

import (
	"fmt"
	"slices"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sentinel"
)

// Stash sets aside the message of the handler that was given c, once that has succeeded.
// It leaves room for one more, since the message that ends the wait could otherwise never get in. An entity leaves as much as it takes.
// One of maxEntities must stay without a stash, so that it can make way for a new key.
func (m *Mailbox[T]) Stash(c *message.Context, maxEntities int) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	all, own, owners := 1, 1, 1
	if x := m.more; x != nil && x.asides != nil {
		all += x.asides.stashed + len(x.asides.wishes)
		owners += len(x.asides.byOwner) + len(x.asides.wishes)
		if owner := x.asides.byOwner[c.Key]; owner != nil {
			own, owners = own+owner.stash.Len(), owners-1
		}
	}
	if m.config.HasEntities && own == 1 && owners >= maxEntities {
		return fmt.Errorf("%w: %q cannot stash, since no entity could then make way for another; raise MaxEntities(%d)", sentinel.ErrMailboxFull, c.Actor.Name(), maxEntities)
	}
	free := m.config.Capacity - all
	if free < 1 || m.config.HasEntities && own > free {
		return fmt.Errorf("%w: %q has stashed all the %d messages that mailbox.Capacity(%d) has room for", sentinel.ErrMailboxFull, c.Actor.Name(), own-1, m.config.Capacity)
	}
	_, err := m.wish("Stash", c, true)
	return err
}

// Unstash puts the stash of an actor, or of the entity with this key, back in line.
func (m *Mailbox[T]) Unstash(owner *message.Key) {
	m.mu.Lock()
	defer m.unlockAndAct()
	m.unstash(m.asidesOf(owner, true))
}

// unstash gives messages their old places, which are before those of all that came later.
func (m *Mailbox[T]) unstash(stash []*aside[T]) {
	if m.state.IsClosed {
		return
	}
	var lanes []*lane[T]
	for _, a := range slices.Backward(stash) { // so that each goes at the head of its lane
		s := m.takeAside(a.ticket)
		s.ticket.isAside = false
		if m.hasFlows {
			m.countLoad(s.ticket.flow, 1)
		}
		l := s.lane
		if l == nil {
			m.makeReady(&s, false)
			continue
		}
		m.insertBehind(&s)
		if l.isReordered = true; l.active == 0 {
			lanes = append(lanes, l)
		}
	}
	for _, l := range lanes {
		if l.active == 0 {
			first := m.promote(l)
			m.makeReady(&first, false)
		}
	}
	m.hasChanged = true
}

// IsOvertaking reports whether a running message must go back, since its key has had earlier ones unstashed since it started.
func (m *Mailbox[T]) IsOvertaking(key string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.more.lanes.Find(key).isReordered
}

// yieldToUnstashed is for the first ready message, if its lane is reordered. It reports whether another has taken its place.
func (m *Mailbox[T]) yieldToUnstashed(first *slot[T]) bool {
	l := first.lane
	if l.isReordered = false; l.waiting == 0 || first.rank.seq() < m.firstBehind(l).rank.seq() {
		return false
	}
	s := *first
	m.dropReady(first, false)
	if m.hasFlows {
		m.stopWaiting(s.ticket, s.ticket.flow)
	}
	m.insertBehind(&s)
	l.active--
	s = m.promote(l)
	m.makeReady(&s, false)
	return true
}
