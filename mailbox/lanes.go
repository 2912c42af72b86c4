package mailbox

import "github.com/mailroom/mailroom/internal/message"

// lane is the messages of one key. It exists while the key has one, or an owner.
type lane[T any] struct {
	message.Key
	head, tail *link[T] // those behind the first

	uses        int32 // by messages in any phase, and by an owner
	active      int32 // past the backlog: one, or the members of one batch
	running     int32
	waiting     int32 // in the backlog
	delayed     int32 // by Delay or Debounce, or until they are answered
	isReordered bool  // earlier messages may have been put behind the active one
	isOpen      bool  // its only active message is ready, so a batch could take the backlog with it
}

type link[T any] struct {
	slot[T]
	next *link[T]
}

// load returns how much of the mailbox the key takes. l may be nil.
func (l *lane[T]) load() int {
	if l == nil {
		return 0
	}
	return int(l.active + l.waiting + l.delayed)
}

// countDelayed can be called on a nil lane.
func (l *lane[T]) countDelayed(n int32) {
	if l != nil {
		l.delayed += n
	}
}

func (m *Mailbox[T]) joinLane(l *lane[T], k *keys) *lane[T] {
	if l == nil {
		if m.config.HasEntities { // a handler's context keeps it, so it cannot be used again
			l = new(lane[T])
		} else {
			l = m.more.spareLanes.take(&m.pools.lanes)
		}
		l.Name = k.order
		m.more.lanes.Put(k.lane, l)
	}
	l.uses++
	return l
}

// leaveLane gives up a message's key. If the message was active, the next of that key becomes ready.
func (m *Mailbox[T]) leaveLane(l *lane[T], wasActive bool) {
	if wasActive {
		m.passLane(l)
	}
	m.recallSenders(l)
	m.unuseLane(l)
}

// recallSenders is called when a key takes less of the mailbox.
func (m *Mailbox[T]) recallSenders(l *lane[T]) {
	if m.more.senders.HasKeys() {
		m.more.senders.MessageEnded(laneMark+l.Name, m)
	}
}

// passLane is called for a message that is no longer active.
func (m *Mailbox[T]) passLane(l *lane[T]) {
	l.active--
	if l.active == 0 && l.waiting > 0 {
		next := m.promote(l)
		m.makeReady(&next, m.config.Workers > 1 && !l.isReordered)
	}
}

func (m *Mailbox[T]) unuseLane(l *lane[T]) {
	l.uses--
	if l.uses > 0 {
		return
	}
	m.more.lanes.Remove(m.more.lanes.KeyOf(l.Name))
	if !m.config.HasEntities {
		*l = lane[T]{}
		m.more.spareLanes.put(l, &m.pools.lanes)
	}
}

func (m *Mailbox[T]) putBehind(s *slot[T]) {
	l, added := s.lane, m.more.spareLinks.take(&m.pools.links)
	added.slot = *s
	l.append(added)
	s.ticket.enter(behind)
	m.countBehind(l, 1)
}

// insertBehind is putBehind for a message that has been active, and goes before those that came later.
func (m *Mailbox[T]) insertBehind(s *slot[T]) {
	l := s.lane
	at := &l.head
	for *at != nil && (*at).rank.seq() < s.rank.seq() {
		at = &(*at).next
	}
	*at = &link[T]{slot: *s, next: *at}
	if (*at).next == nil {
		l.tail = *at
	}
	s.ticket.enter(behind)
	m.countBehind(l, 1)
}

func (l *lane[T]) append(added *link[T]) {
	if l.tail == nil {
		l.head = added
	} else {
		l.tail.next = added
	}
	l.tail = added
}

func (m *Mailbox[T]) countBehind(l *lane[T], n int32) {
	l.waiting += n
	if l.isOpen {
		m.more.followers += int(n)
	}
}

// firstBehind returns the first message of a backlog that is not empty.
func (m *Mailbox[T]) firstBehind(l *lane[T]) *slot[T] {
	for l.head.isRemoved() {
		l.head = l.head.next
		m.more.removed--
	}
	return &l.head.slot
}

// promote takes that message out of the backlog, and counts it as active.
func (m *Mailbox[T]) promote(l *lane[T]) slot[T] {
	s, used := *m.firstBehind(l), l.head
	l.head = used.next
	if l.head == nil {
		l.tail = nil
	}
	*used = link[T]{}
	m.more.spareLinks.put(used, &m.pools.links)
	l.waiting--
	l.active++
	return s
}

func (l *lane[T]) filter(keep func(*slot[T]) bool) {
	rest := l.head
	l.head, l.tail = nil, nil
	for rest != nil {
		one := rest
		rest, one.next = one.next, nil
		if keep(&one.slot) {
			l.append(one)
		}
	}
}

// KeepKey keeps a key and its Owner until ReleaseKey. The handler that has the key calls it.
func (m *Mailbox[T]) KeepKey(key string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.more.lanes.Find(key).uses++
}

// ReleaseKey undoes KeepKey.
func (m *Mailbox[T]) ReleaseKey(key string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.unuseLane(m.more.lanes.Find(key))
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
