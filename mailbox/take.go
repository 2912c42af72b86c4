package mailbox

import (
	"slices"

	"github.com/mailroom/mailroom/internal/clock"
)

// next returns the message that is first in line, unless something holds it up.
func (m *Mailbox[T]) next() *slot[T] {
	var s *slot[T]
	if m.hasFlows {
		s = m.firstAllowed()
	} else if m.ready.len() > 0 {
		s = m.peek(&m.ready)
	}
	switch {
	case s == nil || m.soloRuns || m.lineHolds > 0 && !s.rank.holdsLine() || s.ticket.runsAlone() && m.running > 0:
		return nil
	case s.lane != nil && s.lane.isReordered && m.yieldToUnstashed(s):
		return m.next()
	case s.lane != nil && s.lane.running > 0 && s.lane.Turn != m.turn:
		return nil // it is a retried member of a batch, and another of its key runs
	}
	return s
}

// countReady leaves out the slots that are only to be skipped.
func (m *Mailbox[T]) countReady() int {
	if m.more == nil {
		return m.ready.len()
	} else if m.hasFlows {
		return m.ready.len() + m.more.flows.turns.length - m.more.removedReady
	}
	return m.ready.len() - m.more.removedReady
}

// nextStart returns when a free worker could start something: zero for now, and Never
// if a message must first end or fall due. With flush, a batch does not wait to fill.
func (m *Mailbox[T]) nextStart(flush bool) clock.Time {
	if m.spanning != nil { // the front of the line is its worker's
		return 0
	}
	s, x := m.next(), m.more
	if s == nil {
		return clock.Never
	} else if x == nil || x.windows == nil && m.config.BatchSize == 0 {
		return 0
	}
	now := m.env.Clock.Now()
	at := now
	if !flush && !s.rank.holdsLine() && m.countReady()+x.followers < m.config.BatchSize {
		at = max(at, x.flushAt)
	}
	for i := range x.windows {
		at = max(at, x.windows[i].Next(now))
	}
	if at == now {
		return 0
	}
	return at
}

// take appends what one worker should run next: a message, or a batch. Call it when nextStart is zero.
func (m *Mailbox[T]) take(taken []slot[T]) []slot[T] {
	x := m.more
	if x == nil || x.windows == nil && m.config.BatchSize == 0 {
		if s := m.next(); s != nil { // a shared permit may have lapsed since
			taken = m.takeReady(taken, s)
		}
		return taken
	}
	now, limit := m.env.Clock.Now(), max(m.config.BatchSize, 1)
	for i := range x.windows {
		limit = min(limit, x.windows[i].Free(now))
	}
	for len(taken) < limit {
		s := m.next()
		if s == nil {
			break
		}
		taken = m.takeReady(taken, s)
	}
	if m.config.BatchSize > 0 {
		taken = m.fillBatch(taken, limit)
	}
	for i := range taken {
		for j := range x.windows {
			x.windows[j].Take(now)
		}
		if m.config.Limits != nil {
			taken[i].at = now // so that a refusal can give its start back
		}
	}
	return taken
}

func (m *Mailbox[T]) takeReady(taken []slot[T], first *slot[T]) []slot[T] {
	taken = slices.Grow(taken, 1)[:len(taken)+1]
	s := &taken[len(taken)-1]
	s.set(first)
	m.dropReady(first, true)
	m.startRunning(s)
	return taken
}

// fillBatch adds the messages behind the keys that a batch has, and begins the next batch.
func (m *Mailbox[T]) fillBatch(taken []slot[T], limit int) []slot[T] {
	for _, head := range taken {
		l := head.lane
		if l == nil || l.active > 1 || head.ticket.runsAlone() {
			continue
		}
		for len(taken) < limit && l.waiting > 0 && !m.firstBehind(l).ticket.runsAlone() && (!m.hasFlows || m.blocker(m.firstBehind(l), false) < 0) {
			taken = append(taken, m.promote(l))
			m.startRunning(&taken[len(taken)-1])
		}
	}
	x := m.more
	if m.countReady() < m.config.BatchSize { // or else the next is full, whatever its age
		x.flushAt = clock.Never
		m.eachReady(func(s *slot[T]) {
			if !s.isRemoved() {
				x.flushAt = min(x.flushAt, s.at.Add(m.config.BatchWait))
			}
		})
	}
	return taken
}

func (m *Mailbox[T]) startRunning(s *slot[T]) {
	m.freeLine(s.ticket)
	s.rank |= notFirst
	s.ticket.enter(running)
	m.running++
	m.soloRuns = s.ticket.runsAlone()
	if m.hasFlows {
		m.takePermits(s.ticket)
	}
	if l := s.lane; l != nil {
		l.running++
		if !m.state.IsClosed { // or a handler that is stuck may be reading it
			l.Turn = m.turn
		}
	}
}

func (m *Mailbox[T]) stopRunning(t *Ticket, l *lane[T]) {
	m.running--
	m.soloRuns = m.soloRuns && !t.runsAlone()
	if m.hasFlows {
		m.returnPermits(t, true)
	}
	if l != nil {
		l.running--
	}
}
