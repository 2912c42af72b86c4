package mailbox

import "github.com/mailroom/mailroom/internal/clock"

// A message that has been accepted is in one of these places: scheduled, delayed or retrying, behind the first
// of its key, ready, held back by a limit (quotas.go), or with a worker. This file moves it between the first four.

// slack is how much garbage a structure may hold before it is worth compacting.
const slack = 64

// stamp gives a message the next sequence number.
func (m *Mailbox[T]) stamp(s *slot[T]) {
	m.seq++
	s.rank = rankOf(s.rank.level(), m.seq)
}

// lineUp gives a message its place, behind everything that came before.
func (m *Mailbox[T]) lineUp(s *slot[T]) {
	m.stamp(s)
	if m.config.BatchSize > 0 {
		s.at = m.env.Clock.Now()
	}
	if l := s.lane; l != nil {
		if l.active > 0 {
			m.putBehind(s)
			return
		}
		l.active++
	}
	m.makeReady(s, true)
}

// makeReady lets a message start in its turn. That is by its rank or, if it
// takes turns with other keys, after all those of its level that are ready.
func (m *Mailbox[T]) makeReady(s *slot[T], goesLast bool) {
	if m.hasFlows && m.config.BatchSize > 0 && !m.keepsLaneOrder(s) {
		return
	} else if m.hasFlows && len(m.more.flows.heldKeys) > 0 {
		if rule := m.blocker(s, true); rule >= 0 {
			m.holdBack(s, rule)
			return
		}
	}
	s.ticket.enter(ready)
	if m.isFair() {
		m.pushTurn(&m.more.flows.turns, s)
	} else if line := &m.ready.line; goesLast && (line.length == 0 || line.back().rank>>seqBits <= s.rank>>seqBits) {
		if line.isFull() { // as push, which is too large to be inlined
			line.extend(&m.pools.chunks)
		}
		line.grow().set(s)
	} else {
		m.interruptSpan()
		m.ready.push(s, &m.pools.chunks)
	}
	if m.config.BatchSize == 0 {
		return
	}
	x := m.more
	x.flushAt = min(x.flushAt, s.at.Add(m.config.BatchWait))
	if l := s.lane; l != nil && l.active == 1 {
		l.isOpen = true
		x.followers += int(l.waiting)
	}
}

func (m *Mailbox[T]) isFair() bool { return m.hasFlows && m.more.flows.isFair }

// hasReady counts the slots that are only to be skipped, too.
func (m *Mailbox[T]) hasReady() bool {
	return m.ready.len() > 0 || m.hasFlows && m.more.flows.turns.length > 0
}

// firstReady returns nil if there is none.
func (m *Mailbox[T]) firstReady() *slot[T] {
	if m.isFair() {
		return m.peekTurn(&m.more.flows.turns)
	}
	return m.peek(&m.ready)
}

// dropReady removes what firstReady returned.
func (m *Mailbox[T]) dropReady(first *slot[T], starts bool) {
	m.leaveReady(first.lane)
	if m.isFair() {
		m.dropTurn(&m.more.flows.turns, first, starts)
	} else {
		m.ready.drop(first, &m.pools.chunks)
	}
}

func (m *Mailbox[T]) eachReady(visit func(*slot[T])) {
	if m.ready.each(visit); m.hasFlows {
		m.more.flows.turns.each(visit)
	}
}

// leaveReady undoes the counting of makeReady.
func (m *Mailbox[T]) leaveReady(l *lane[T]) {
	if l != nil && l.isOpen {
		l.isOpen = false
		m.more.followers -= int(l.waiting)
	}
}

func (m *Mailbox[T]) hold(s *slot[T], why phase, until clock.Time) {
	s.at, m.hasWaits = until, true
	s.ticket.enter(why)
	m.extras().held.push(s, &m.pools.chunks)
}

// delay holds a message that has yet to be lined up.
func (m *Mailbox[T]) delay(s *slot[T], until clock.Time) {
	m.stamp(s)
	s.lane.countDelayed(1)
	m.hold(s, delayed, until)
}

func (m *Mailbox[T]) lineUpOrDebounce(s *slot[T]) {
	if due := m.debounce(s.ticket); due != 0 {
		m.delay(s, due)
	} else {
		m.lineUp(s)
	}
}

// hurry ends the retry waits and delays of some messages.
func (m *Mailbox[T]) hurry(which func(*slot[T]) bool) {
	x, spare := m.extras(), &m.pools.chunks
	var hurried []slot[T]
	x.held.filter(func(s *slot[T]) bool {
		if !which(s) {
			return true
		}
		hurried = append(hurried, *s)
		return false
	}, spare)
	for i := range hurried {
		hurried[i].at = 0
		x.held.push(&hurried[i], spare)
	}
	m.advance()
}

// schedule keeps a message that was sent for later. It takes no room until it is due.
func (m *Mailbox[T]) schedule(s *slot[T], due clock.Time) {
	s.at, m.hasWaits = due, true
	if m.config.Delay > 0 {
		s.at = max(due, m.env.Clock.Now().Add(m.config.Delay))
	}
	m.stamp(s)
	s.ticket.enter(scheduled)
	m.more.scheduled.push(s, &m.pools.chunks)
	m.more.nScheduled++
}

// putBack takes a message from its worker until at, or zero for now. It keeps its key and its rank.
func (m *Mailbox[T]) putBack(s *slot[T], at clock.Time) {
	m.stopRunning(s.ticket, s.lane)
	if s.ticket.Carried == nil || !s.ticket.Carried.IsUnordered {
		m.holdLine(s)
	}
	if at == 0 || s.hasMoved() {
		m.makeReady(s, false)
	} else {
		m.hold(s, retrying, at)
		if m.config.DebounceKey != nil {
			m.holdBackRetry(s.ticket, true)
		}
	}
}

// holdLine makes the whole of a serial mailbox wait for a message.
func (m *Mailbox[T]) holdLine(s *slot[T]) {
	if m.config.isSerial() {
		s.rank &^= notFirst
		s.ticket.holdsLine = true
		m.lineHolds++
		m.interruptSpan() // another worker may have one, if this message waited for detached work
	}
}

func (m *Mailbox[T]) freeLine(t *Ticket) {
	if t != nil && t.holdsLine {
		t.holdsLine = false
		m.lineHolds--
	}
}

// peek returns the first message of an order, or nil.
func (m *Mailbox[T]) peek(o *order[T]) *slot[T] {
	s := o.peek()
	for ; s != nil && s.isRemoved(); s = o.peek() {
		o.pop(s, &m.pools.chunks)
		m.more.removed--
		if o == &m.ready {
			m.more.removedReady--
		}
	}
	return s
}

// advance lines up the messages that are due. A scheduled one also needs room:
// otherwise a stalled handler would let the line grow without limit.
func (m *Mailbox[T]) advance() {
	x, spare, now := m.more, &m.pools.chunks, m.env.Clock.Now()
	for {
		held, later := m.peek(&x.held), m.peek(&x.scheduled)
		heldIsDue, laterIsDue := held != nil && held.at <= now, later != nil && later.at <= now
		x.isOverdue = laterIsDue && !m.fits()
		switch {
		case laterIsDue && !x.isOverdue && (!heldIsDue || x.held.before(later, held)):
			s := x.scheduled.pop(later, spare)
			x.nScheduled--
			m.takeRoom(s.ticket)
			m.lineUpOrDebounce(&s)
		case !heldIsDue:
			return
		case held.ticket != nil && held.ticket.phase == retrying:
			s := x.held.pop(held, spare)
			if m.hasFlows {
				m.holdBackRetry(s.ticket, false)
			}
			m.makeReady(&s, false)
		default:
			s := x.held.pop(held, spare)
			s.lane.countDelayed(-1)
			if m.hasFlows {
				m.lineUpDelayed(&s)
			} else {
				m.lineUp(&s)
			}
		}
	}
}

// nextDue returns when advance next has something to do.
func (m *Mailbox[T]) nextDue() clock.Time {
	at := m.heldUntil()
	if x := m.more; x != nil && x.nScheduled > 0 && !x.isOverdue {
		at = min(at, m.peek(&x.scheduled).at)
	}
	return at
}

// heldUntil is nextDue for the messages that take up room.
func (m *Mailbox[T]) heldUntil() clock.Time {
	if m.more != nil && m.more.held.len() > 0 {
		if s := m.peek(&m.more.held); s != nil {
			return s.at
		}
	}
	return clock.Never
}

// filter visits every message that waits, and drops the slots that keep rejects.
func (m *Mailbox[T]) filter(keep func(*slot[T]) bool) {
	m.interruptSpan()
	x, spare := m.extras(), &m.pools.chunks
	keepLive := func(s *slot[T]) bool { return !s.isRemoved() && keep(s) }
	for _, o := range []*order[T]{&m.ready, &x.held, &x.scheduled} {
		o.filter(keepLive, spare)
	}
	for l := range x.lanes.Values {
		l.filter(keepLive)
	}
	if m.hasFlows {
		m.filterTurns(&x.flows.turns, keepLive)
		for key := range x.flows.heldKeys {
			m.filterTurns(turnsOf[T](key.Data.held), keepLive)
		}
	}
	x.removed, x.removedReady = 0, 0
}
