package mailbox

import (
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/room"
)

// sender is one that waits for room.
type sender struct {
	Waiter
	place    room.Sender[*sender]
	from     *message.Context
	isInside bool
	refused  func(error) // if no goroutine waits, but only the message
}

func (m *Mailbox[T]) addSender(msg T, given *Arrival, lack room.Shortage) *Waiter {
	a := *given           // so that only a sender which waits has it on the heap
	given.keys.flow = nil // which the copy keeps
	s := &sender{from: a.From, isInside: a.IsInside}
	s.place = room.Sender[*sender]{Who: s, Key: a.keys.share, Admit: func() (room.Shortage, error) {
		lack, err := m.admit(msg, &a)
		s.place.Key = a.keys.share
		return lack, err
	}}
	s.init(m.env, a.From)
	s.on, s.sender, m.hasWaits = m, s, true
	m.extras().senders.Add(&s.place, lack, m)
	if !a.Queues {
		return &s.Waiter
	}
	a.Ticket.mailbox = m // so that it can be abandoned meanwhile
	s.refused = func(err error) {
		m.inBackground(func() { m.unlocked(func() { m.TurnAway(msg, a, err) }) })
	}
	return nil
}

func (s *sender) leaveLine(err error) {
	if s.refused != nil && err != nil {
		s.refused(err)
	}
	s.finish(err).Wake()
}

// FreeRoom implements room.Space. It needs the lock.
func (m *Mailbox[T]) FreeRoom() int {
	if m.hasFlows {
		return m.config.Capacity - (int(m.size) - m.more.flows.overdrawn)
	}
	return m.config.Capacity - int(m.size)
}

func (m *Mailbox[T]) admitSenders() {
	m.hasRoom() // which first lets in the scheduled messages that are due
	if !m.state.IsRefusing {
		m.more.senders.Admit(m, (*sender).leaveLine)
	}
}

// RefuseSenders fails every wait for room, in a drain that will make no more. It does not call the Owner.
func (m *Mailbox[T]) RefuseSenders() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.refuseSenders(func(*sender) bool { return true })
}

func (m *Mailbox[T]) refuseSenders(which func(*sender) bool) {
	for _, s := range m.waitingSenders() {
		if which(s.Who) {
			m.more.senders.Remove(s)
			s.Who.leaveLine(m.errStopped())
		}
	}
}

func (m *Mailbox[T]) waitingSenders() []*room.Sender[*sender] {
	if m.more == nil || m.more.senders.IsEmpty() {
		return nil
	}
	return m.more.senders.All()
}
