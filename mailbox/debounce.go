package mailbox

import (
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

// isOlder reports whether a carrier has delivered t after a message that was sent later.
func (b *burst) isOlder(t *Ticket) bool { return t.place() != 0 && t.place() < b.newest.place() }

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

// replace drops the newest message of a burst, and has all who follow it follow t.
func (m *Mailbox[T]) replace(b *burst, t *Ticket) {
	old := b.newest
	old.flow.burst = nil
	t.isReliedOn = t.isReliedOn || old.isReliedOn || !old.IsRequest
	t.IsKept, t.isPrivate = t.IsKept || old.mustBeKept(), t.isPrivate && old.waiters == nil && !old.hasSinks()
	b.passWaiters(t)
	t.otherSinks, old.otherSinks = append(old.otherSinks, t.otherSinks...), nil
	sink := old.Sink
	old.Sink = nil
	m.remove(old, outcome{fate: dropped})
	if sink == nil {
		return
	}
	// A carrier may forget a message only if it has the one that stands for it.
	mayForget := old.Carried != nil && !old.Carried.HasWaiter && t.Sink != nil && (t.isDurable() || !old.isDurable())
	isOpener := mayForget && b.opener == nil && old.isDurable()
	watched, isWatched := sink.(watchedSink)
	switch {
	case mayForget && !isOpener:
		if isWatched {
			watched.Resume()
		}
		m.tellReplaced(sink)
		return
	case isOpener:
		b.opener = sink
	}
	t.otherSinks = append(t.otherSinks, sink)
	if isWatched {
		b.heldBack = append(b.heldBack, watched)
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
	if w.burst != nil {
		return w.burst.newest
	}
	return w.ticket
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
	if b.opener != nil && t.phase == delayed {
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
