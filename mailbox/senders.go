package mailbox

import (
	"container/list"
	"math"

	"github.com/mailroom/mailroom/internal/message"
)

// sender is one that waits for room: in the mailbox's line, or in that of its key.
type sender struct {
	Waiter
	from     *message.Context
	isInside bool
	key      string
	number   uint64
	admit    func() (shortage, error)

	lack  shortage
	line  *list.List
	place *list.Element
}

func senderAt(e *list.Element) *sender { return e.Value.(*sender) } //nolint:forcetypeassert // the lines hold nothing else

func (m *Mailbox[T]) addSender(msg T, given *Arrival, lack shortage) *Waiter {
	a := *given // so that only a sender which waits has it on the heap
	m.extras().nSenders++
	m.hasWaits = true
	a.number = m.more.nSenders
	s := &sender{from: a.From, isInside: a.IsInside, key: a.keys.order, number: a.number, admit: func() (shortage, error) { return m.admit(msg, &a) }}
	s.init(m.env, a.From)
	s.on, s.sender = m, s
	s.lack, s.line = lack, m.lineFor(s, lack)
	s.place = s.line.PushBack(s)
	return &s.Waiter
}

func (m *Mailbox[T]) lineFor(s *sender, lack shortage) *list.List {
	x := m.extras()
	if lack == lacksRoom {
		return &x.senders
	}
	l := x.lanes[s.key]
	x.leastLoad = min(x.leastLoad, l.load())
	if x.keySenders == nil {
		x.keySenders = map[*lane[T]]*list.List{}
	}
	if x.keySenders[l] == nil {
		x.keySenders[l] = list.New()
	}
	return x.keySenders[l]
}

func (m *Mailbox[T]) removeSender(s *sender) {
	s.line.Remove(s.place)
	if x := m.more; s.line != &x.senders && s.line.Len() == 0 {
		delete(x.keySenders, x.lanes[s.key])
	}
}

// move puts a sender in the line for what it lacks, which stays in order of arrival.
func (m *Mailbox[T]) move(s *sender, lack shortage) {
	m.removeSender(s)
	s.lack, s.line = lack, m.lineFor(s, lack)
	if last := s.line.Back(); last == nil || senderAt(last).number < s.number {
		s.place = s.line.PushBack(s)
		return
	}
	later := s.line.Front()
	for senderAt(later).number < s.number {
		later = later.Next()
	}
	s.place = s.line.InsertBefore(s, later)
}

// admitSenders lets in those for whom there is room, first come first served.
func (m *Mailbox[T]) admitSenders() {
	m.hasRoom() // which first lets in the scheduled messages that are due
	for line := &m.more.senders; !m.state.IsRefusing && (line.Len() > 0 || m.recallKeySender()); {
		s := senderAt(line.Front())
		switch lack, err := s.admit(); lack {
		case lacksRoom:
			return
		case lacksShare:
			m.move(s, lack)
		default:
			m.removeSender(s)
			s.finish(err)
		}
	}
}

// recallKeySender puts in line a sender whose key's share has grown since other keys have made room, if there is one.
func (m *Mailbox[T]) recallKeySender() bool {
	x, free, least := m.more, m.config.Capacity-m.size, math.MaxInt
	if free <= x.leastLoad {
		return false
	}
	for l, line := range x.keySenders {
		if l.load() < free {
			m.move(senderAt(line.Front()), lacksRoom)
			return true
		}
		least = min(least, l.load())
	}
	x.leastLoad = least
	return false
}

// admitToLane is called as a message of a key ends. It has the key's first sender try
// again, or all of them if no message is left whose end would do that for the next.
func (m *Mailbox[T]) admitToLane(l *lane[T]) {
	if len(m.more.keySenders) == 0 || m.more.keySenders[l] == nil {
		return
	}
	line := m.more.keySenders[l]
	m.more.leastLoad = min(m.more.leastLoad, l.load())
	for l.load() == 0 && line.Len() > 1 {
		m.move(senderAt(line.Back()), lacksRoom)
	}
	m.move(senderAt(line.Front()), lacksRoom)
}

// RefuseSenders fails every wait for room, in a drain that will make no more. It does not call the Owner.
func (m *Mailbox[T]) RefuseSenders() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.refuseSenders(func(*sender) bool { return true })
}

func (m *Mailbox[T]) refuseSenders(which func(*sender) bool) {
	for _, line := range m.senderLines() {
		for e := line.Front(); e != nil; {
			s := senderAt(e)
			e = e.Next()
			if which(s) {
				m.removeSender(s)
				s.finish(m.errStopped())
			}
		}
	}
}

func (m *Mailbox[T]) senderLines() (lines []*list.List) {
	if x := m.more; x != nil {
		for _, line := range x.keySenders {
			lines = append(lines, line)
		}
		lines = append(lines, &x.senders)
	}
	return lines
}

func (m *Mailbox[T]) countSenders() (n int) {
	for _, line := range m.senderLines() {
		n += line.Len()
	}
	return n
}
