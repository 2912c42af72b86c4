package mailbox

import (
	"cmp"
	"slices"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/message"
)

// burst is the messages of one key since it was last quiet. Only the newest is still in the mailbox, where it is held as by a Delay.
type burst struct {
	newest         *Ticket
	first, arrived clock.Time // when its first message was sent, and when that came here
	// opener is the sink of that, if a store has it. It stays unsettled until the burst ends, so that a restart finds when that began.
	opener   message.Sink
	heldBack []watchedSink

	// Once it has ended:
	seq  uint64 // of its message
	next *burst // whose message has taken the place of that
}

// burstOf returns the one that an arriving message would join now, or nil.
func (m *Mailbox[T]) burstOf(a *Arrival) *burst {
	if !m.hasFlows || a.Due != 0 || a.keys.flow == nil {
		return nil
	}
	return m.more.flows.bursts.Get(a.keys.flow.debounce)
}

func (t *Ticket) place() int64 {
	if t == nil || t.Carried == nil {
		return 0
	}
	return t.Carried.Place
}

// debounce makes a message the newest of its burst, and returns when that ends. It returns zero if it is not debounced.
func (m *Mailbox[T]) debounce(t *Ticket) (due clock.Time) {
	if !m.hasFlows || !t.flow.debounceKey.IsSet() {
		return 0
	}
	all, f, now := m.more.flows, t.flow, m.env.Clock.Now()
	sent := t.acceptedAt(m.env.Clock, now)
	b := all.bursts.Get(f.debounceKey)
	if b == nil {
		b = &burst{first: sent, arrived: now}
		all.bursts.Put(f.debounceKey, b)
	} else {
		m.replace(b, t)
	}
	if sink, ok := t.Sink.(watchedSink); ok {
		sink.HoldBack("")
	}
	b.newest, f.burst = t, b
	switch {
	case m.state.isDraining() && !t.isDurable():
		due = now
	case t.Carried != nil && t.Carried.HasMore: // however old it is, its key is not known to be quiet
		due = m.config.Debounce.Due(b.arrived, now)
	default:
		due = m.config.Debounce.Due(b.first, sent)
	}
	return max(due, 1)
}

// replace drops the newest message of a burst that has yet to end.
func (m *Mailbox[T]) replace(b *burst, t *Ticket) {
	old := b.newest
	old.flow.burst = nil
	sink := m.dropFor(b, t)
	if sink == nil {
		return
	}
	watched, isWatched := sink.(watchedSink)
	switch mayForget := old.mayBeForgottenFor(t); {
	case mayForget && b.opener == nil && old.isDurable():
		b.opener = sink
	case mayForget:
		if isWatched {
			watched.Resume()
		}
		m.tellReplaced(sink)
		return
	}
	t.otherSinks = append(t.otherSinks, sink)
	if isWatched {
		b.heldBack = append(b.heldBack, watched)
	}
}

// dropFor drops the newest message of a burst, and has all who follow it follow t. It returns its own sink, which has not been told.
func (m *Mailbox[T]) dropFor(b *burst, t *Ticket) (sink message.Sink) {
	old := b.newest
	t.isReliedOn = t.isReliedOn || old.isReliedOn || !old.IsRequest
	t.IsKept, t.isPrivate = t.IsKept || old.mustBeKept(), t.isPrivate && old.waiters == nil && !old.hasSinks()
	b.passWaiters(t)
	t.otherSinks, old.otherSinks = append(old.otherSinks, t.otherSinks...), nil
	m.remove(old, outcome{fate: dropped})
	sink, old.Sink = old.Sink, nil
	return sink
}

// mayBeForgottenFor reports whether a carrier can settle t at once, since it has a newer message that stands for it.
// A store withdraws one whose sender has given up or cancelled it, so that stands for no other.
func (t *Ticket) mayBeForgottenFor(newer *Ticket) bool {
	switch {
	case t.Carried == nil || t.Carried.HasWaiter || newer.Carried == nil:
		return false
	case t.isDurable():
		return newer.isDurable() && !newer.Carried.HasWaiter
	}
	return true
}

// dropOlder drops an arriving message that its carrier has delivered after a newer one. It reports false if it is no such.
func (m *Mailbox[T]) dropOlder(a *Arrival) (is bool, _ error) {
	t := a.Ticket
	if t.place() == 0 || a.Due != 0 || a.keys.flow == nil {
		return false, nil
	}
	all, key := m.more.flows, a.keys.flow.debounce
	b := cmp.Or(all.bursts.Get(key), all.endedBursts.Get(key))
	if b == nil || t.place() >= b.newest.place() || b.newest.phase == running {
		return false, nil
	} else if t.mayBeForgottenFor(b.newest) {
		m.tellReplaced(t.Sink)
		t.Sink = nil
	}
	return true, m.dropDuplicate(b.newest, t)
}

// lineUpDelayed is for a message whose delay has ended, in a mailbox that has flows. If it ends a burst, and that of the
// key's last burst is still waiting, it takes its place: or the older could run after it. The order of a lane sees to that by itself.
func (m *Mailbox[T]) lineUpDelayed(s *slot[T]) {
	all, t := m.more.flows, s.ticket
	b, key := t.flow.burst, t.flow.debounceKey
	if m.endBurst(t, t.flow); b == nil || s.lane != nil {
		m.lineUp(s)
		return
	}
	last := all.endedBursts.Get(key)
	all.endedBursts.Put(key, b)
	if last == nil || last.newest.phase == running || last.newest.isAside {
		if last != nil {
			last.newest.flow.isSuperseded = true
		}
		m.lineUp(s)
		b.seq = m.seq
		return
	}
	old := last.newest
	if sink := m.dropFor(last, t); sink != nil && old.mayBeForgottenFor(t) {
		m.tellReplaced(sink)
	} else if sink != nil {
		t.otherSinks = append(t.otherSinks, sink)
	}
	last.next, b.seq = b, last.seq
	if s.rank = rankOf(s.rank.level(), b.seq); m.config.BatchSize > 0 {
		s.at = m.env.Clock.Now()
	}
	m.makeReady(s, false)
}

// forgetBurst is called as a message ends.
func (m *Mailbox[T]) forgetBurst(t *Ticket, f *flow) {
	m.endBurst(t, f)
	m.holdBackRetry(t, false)
	if ended := &m.more.flows.endedBursts; f.debounceKey.IsSet() && ended.Get(f.debounceKey) != nil && ended.Get(f.debounceKey).newest == t {
		ended.Remove(f.debounceKey)
	}
}

// holdBackRetry tells a store that a debounced message waits here for its retry, or no longer does.
func (m *Mailbox[T]) holdBackRetry(t *Ticket, waits bool) {
	sink, ok := t.Sink.(watchedSink)
	switch f := t.flow; {
	case !ok || f.awaitsRetry == waits:
	case waits:
		f.awaitsRetry = true
		sink.HoldBack("")
	default:
		f.awaitsRetry = false
		sink.Resume()
	}
}

// passWaiters moves those of its newest message to the end of t's. It visits only those that have not been moved before.
func (b *burst) passWaiters(t *Ticket) {
	first := b.newest.waiters
	if first == nil {
		return
	}
	for w := first; w != nil && w.burst == nil; w = w.next {
		w.burst = b
	}
	end := &t.waiters
	for ; *end != nil; end = &(*end).next {
		first.prev = *end
	}
	*end, b.newest.waiters = first, nil
}

// awaited returns the message whose outcome the sender gets.
func (w *Waiter) awaited() *Ticket {
	b := w.burst
	if b == nil {
		return w.ticket
	}
	for b.next != nil {
		b = b.next
	}
	return b.newest
}

// endBurst is called when a message leaves its burst: to be lined up, or because it has ended.
func (m *Mailbox[T]) endBurst(t *Ticket, f *flow) {
	b := f.burst
	if b == nil {
		return
	}
	m.more.flows.bursts.Remove(f.debounceKey)
	f.burst = nil
	if sink, ok := t.Sink.(watchedSink); ok {
		sink.Resume()
	}
	for _, sink := range b.heldBack {
		sink.Resume()
	}
	if b.opener != nil && t.phase == delayed && t.isDurable() && !t.Carried.HasWaiter {
		if t.otherSinks = slices.DeleteFunc(t.otherSinks, func(s message.Sink) bool { return s == b.opener }); len(t.otherSinks) == 0 {
			t.otherSinks = nil
		}
		m.tellReplaced(b.opener)
	}
}

// tellReplaced settles a message with its carrier, on one goroutine for all that are replaced meanwhile.
func (m *Mailbox[T]) tellReplaced(sink message.Sink) {
	all := m.more.flows
	if all.replaced = append(all.replaced, sink); all.isTelling {
		return
	}
	all.isTelling = true
	m.inBackground(func() {
		for len(all.replaced) > 0 {
			sinks := all.replaced
			all.replaced = nil
			m.unlocked(func() {
				for _, sink := range sinks {
					m.tell(sink, dropped, message.Outcome{})
				}
			})
		}
		all.isTelling = false
	})
}

// flushBursts ends the waits of the messages that a stop would otherwise make dead letters.
func (m *Mailbox[T]) flushBursts() {
	m.hurry(func(s *slot[T]) bool {
		return !s.isRemoved() && s.ticket.flow.burst != nil && !s.ticket.isDurable()
	})
}
