package mailbox

import "github.com/mailroom/mailroom/internal/clock"

// A message starts only if every one of its keys has a permit, and then takes them all. Otherwise it is held back at
// a key that has none. When that has some again, as many messages are woken: they become ready, and are asked afresh.
// So a message that waits holds no permit, and limits cannot deadlock.

// watchedSink is a Sink that hears when its message waits for its key. It is called with the lock held.
type watchedSink interface {
	HoldBack(key string)
	Resume()
}

// blocker returns the rule that keeps a message from starting, or -1. Those that wait for a key already go before
// one that has not been woken, unless it is more urgent. With onlyQueues, it asks only that.
func (m *Mailbox[T]) blocker(s *slot[T], onlyQueues bool) int {
	f := s.ticket.flow
	for i, key := range f.keys {
		if key == nil || m.more.flows.rules[i].isFair {
			continue
		}
		h := key.Data.held
		isBehind := h != nil && h.waiting > 0 && !f.isWoken && s.level() > 0 && turnsOf[T](h).first().level <= s.level()
		if isBehind || !onlyQueues && !key.IsFree(m.env.Clock) {
			if f.isExempt = s.hasMoved(); !f.isExempt {
				return i
			}
			break
		}
	}
	return -1
}

// firstAllowed returns the first ready message that has its permits, and holds back those before it.
func (m *Mailbox[T]) firstAllowed() *slot[T] {
	if len(m.more.flows.timers) > 0 {
		m.wakeDueKeys()
	}
	for {
		first := m.firstReady()
		if first == nil {
			return nil
		}
		rule := m.blocker(first, false)
		if rule < 0 {
			return first
		}
		s := *first
		m.dropReady(first, false)
		m.holdBack(&s, rule)
	}
}

func (m *Mailbox[T]) holdBack(s *slot[T], rule int) {
	all, t, f := m.more.flows, s.ticket, s.ticket.flow
	sentBy := f.sendOnward(rule)
	m.stopWaiting(t, f)
	key := f.keys[rule]
	h := key.Data.held
	if h == nil {
		h = &heldBack{turns: new(turns[T]), rule: all.rules[rule]}
		key.Data.held, all.heldKeys[key] = h, struct{}{}
		key.Keep()
	}
	f.heldBy, f.sentBy = rule+1, sentBy
	h.noteKeys(f.keys)
	t.enter(held)
	m.freeLine(t) // a retry that waits for its key holds up no other, though it keeps its rank
	m.pushTurn(turnsOf[T](h), s)
	m.countWaiting(t, key, 1)
	for i, other := range f.keys {
		if other != nil && h.rule.IsShared {
			other.Want(i != rule)
		}
	}
	m.wakeKey(key)
}

// countWaiting counts a message that waits for a key, or with -1 no longer does.
func (m *Mailbox[T]) countWaiting(t *Ticket, key *flowKey, n int) {
	h := key.Data.held
	h.waiting += n
	if !t.isDurable() {
		m.more.flows.heldBackInMemory += n
	}
	if sink, ok := t.Sink.(watchedSink); ok && h.rule.hasKeys && n > 0 {
		sink.HoldBack(key.Name)
	} else if ok && h.rule.hasKeys {
		sink.Resume()
	}
}

// stopWaiting is for a message that may be held back or woken, and now starts, ends or waits for another key.
func (m *Mailbox[T]) stopWaiting(t *Ticket, f *flow) {
	if f.heldBy == 0 {
		return
	}
	key := f.keys[f.heldBy-1]
	if f.isWoken {
		key.Data.held.countWoken(f.level, -1)
	} else {
		m.countWaiting(t, key, -1)
	}
	f.heldBy, f.isWoken = 0, false
	m.wakeKey(key)
	if f.sentBy != 0 {
		from := f.keys[f.sentBy-1]
		f.sentBy = 0
		from.Data.held.countOnward(f.level, -1)
		m.wakeKey(from)
	}
}

// wakeKey wakes as many messages as a key has permits for, and has itself called when time frees another.
func (m *Mailbox[T]) wakeKey(key *flowKey) {
	all, h := m.more.flows, key.Data.held
	if h == nil || m.state.IsClosed {
		return
	}
	if h.waiting > 0 {
		now := m.env.Clock.Now()
		for free := key.Free(now); free > 0 && h.waiting > 0; {
			first := m.peekTurn(turnsOf[T](h))
			if free <= h.promisedAhead(first.level()) {
				break
			}
			s := *first
			m.dropTurn(turnsOf[T](h), first, true)
			m.wakeMessage(&s, key)
		}
		if at := key.NextFree(now); h.waiting > 0 && at != clock.Never && (h.timerAt == 0 || at < h.timerAt) {
			m.wakeKeyAt(key, at)
		}
	}
	if h.waiting+h.woken+h.onward == 0 {
		m.peekTurn(turnsOf[T](h)) // which drops the slots that are left
		key.Data.held = nil
		delete(all.heldKeys, key)
		m.leaveKey(key)
	}
}

func (m *Mailbox[T]) wakeMessage(s *slot[T], key *flowKey) {
	m.countWaiting(s.ticket, key, -1)
	f := s.ticket.flow
	f.isWoken, f.level = true, s.level()
	key.Data.held.countWoken(f.level, 1)
	m.makeReady(s, false)
}

func (m *Mailbox[T]) takePermits(t *Ticket) {
	f := t.flow
	f.tookAt, f.hasPermits = 0, !f.isExempt && !m.state.IsClosed
	for i, key := range f.keys {
		if key == nil || !f.hasPermits || m.more.flows.rules[i].isFair {
			continue
		} else if key.IsRate() && f.tookAt == 0 {
			f.tookAt = m.env.Clock.Now()
		}
		key.Take(f.tookAt)
	}
	m.stopWaiting(t, f)
}

// returnPermits is called when a message stops running. One that has not run after all gives back those of its rates too.
func (m *Mailbox[T]) returnPermits(t *Ticket, hasRun bool) {
	f := t.flow
	if !f.hasPermits {
		return
	}
	f.hasPermits = false
	for i, key := range f.keys {
		if key == nil || m.more.flows.rules[i].isFair {
			continue
		} else if !hasRun {
			key.GiveBack(f.tookAt)
		}
		if key.Finish() || !hasRun {
			m.wakeKey(key)
		}
	}
}

// wakeMoved wakes the messages whose entities have moved, so that they go back at once.
func (m *Mailbox[T]) wakeMoved() {
	for key := range m.more.flows.heldKeys {
		var moved []slot[T]
		m.filterTurns(turnsOf[T](key.Data.held), func(s *slot[T]) bool {
			hasMoved := !s.isRemoved() && s.hasMoved()
			if hasMoved {
				moved = append(moved, *s)
			}
			return !hasMoved
		})
		for i := range moved {
			m.wakeMessage(&moved[i], key)
		}
	}
}
