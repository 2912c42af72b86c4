package mailbox

import (
	"container/heap"
	"slices"

	"github.com/mailroom/mailroom/internal/clock"
)

// A message starts only if every one of its keys has a permit, and then takes them all. Otherwise it is held back at
// a key that has none. When that has some again, as many messages are woken: they become ready, and are asked afresh.
// So a message that waits holds no permit, and limits cannot deadlock.
//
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
			h.timerAt, m.hasWaits = max(at, 1), true
			key.Keep()
			heap.Push(&all.timers, keyTimer{h.timerAt, key})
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

func (m *Mailbox[T]) wakeDueKeys() {
	for timers, now := &m.more.flows.timers, m.env.Clock.Now(); len(*timers) > 0 && (*timers)[0].at <= now; {
		due := (*timers)[0]
		heap.Pop(timers)
		if h := due.key.Data.held; h != nil && h.timerAt == due.at {
			h.timerAt = 0
			m.sweepIfFull(h.rule, now)
			m.wakeKey(due.key)
		}
		m.leaveKey(due.key)
	}
}

// sweepIfFull makes room for new keys, if they are waiting for that.
func (m *Mailbox[T]) sweepIfFull(r *rule, now clock.Time) {
	if r.table.IsFull() {
		r.table.Sweep(now)
	}
}

// nextKeyWake returns when wakeDueKeys next has something to do.
func (f *flows[T]) nextKeyWake() clock.Time {
	if f == nil || len(f.timers) == 0 {
		return clock.Never
	}
	return f.timers[0].at
}

// nextPermit returns when a message that a drain waits for may have its permit, or any such time by the Horizon.
func (m *Mailbox[T]) nextPermit() clock.Time {
	if !m.hasFlows || m.more.flows.heldBackInMemory == 0 {
		return clock.Never
	} else if !m.more.flows.sharer.IsSharing() {
		return m.more.flows.nextKeyWake()
	}
	at, now := clock.Never, m.env.Clock.Now()
	for key := range m.more.flows.heldKeys {
		if at = min(at, key.SoonestFree(now)); at <= m.state.Horizon {
			break
		}
	}
	return at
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

// keepsLaneOrder is for a member of a batch that comes back for a retry. Its flow keys may differ from the other
// members', so all but the earliest go back behind that. It reports false if s has, and may make s that earliest.
func (m *Mailbox[T]) keepsLaneOrder(s *slot[T]) bool {
	l := s.lane
	if l == nil || l.active == 1 && (l.waiting == 0 || s.rank.seq() < m.firstBehind(l).rank.seq()) {
		return true
	}
	m.insertBehind(s)
	if l.active--; l.active > 0 {
		return false
	}
	*s = m.promote(l)
	return true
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

// holdersOf returns the running messages that have the permits for which a message waits, if only they can free one.
func (m *Mailbox[T]) holdersOf(t *Ticket) (holders []*worker[T]) {
	f := t.flow
	rule := f.heldBy - 1
	if h := f.keys[rule].Data.held; h.waitsOnward() && f.keys[rule].IsFree(m.env.Clock) {
		rule = h.onwardTo
	}
	if key := f.keys[rule]; key.IsRate() || key.Running() < key.Limit() {
		return nil
	}
	hasPermit := func(s slot[T]) bool {
		other := s.ticket.flow
		return other != nil && other.keys[rule] == f.keys[rule]
	}
	for w := m.workers; w != nil; w = w.next {
		if slices.ContainsFunc(w.taken, hasPermit) {
			holders = append(holders, w)
		}
	}
	return holders
}

type keyTimer struct {
	at  clock.Time
	key *flowKey
}

// keyTimers is a heap.
type keyTimers []keyTimer

func (h keyTimers) Len() int           { return len(h) }
func (h keyTimers) Less(i, j int) bool { return h[i].at < h[j].at }
func (h keyTimers) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *keyTimers) Push(x any)        { *h = append(*h, x.(keyTimer)) } //nolint:forcetypeassert // it holds nothing else

func (h *keyTimers) Pop() any {
	last := len(*h) - 1
	(*h)[last], *h = keyTimer{}, (*h)[:last]
	return nil
}
