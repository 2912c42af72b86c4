package mailbox

// turns is messages by priority, in which the keys of FairBy take turns. Without FairBy they all have one key.
// It has the ready messages under FairBy, and those that wait for the limit of one key.
type turns[T any] struct {
	levels []ring[T] // the first has the messages that hold up a serial mailbox
	others map[turnID[T]]*turn[T]
	length int
}

type ring[T any] struct{ first, last *turn[T] }

// turn is the messages of one key at one level.
type turn[T any] struct {
	turnID[T]
	slots order[T]
	in    *turns[T]
	next  *turn[T]
}

type turnID[T any] struct {
	key   *flowKey // nil without FairBy
	level int
}

func (r *ring[T]) append(t *turn[T]) {
	if r.first == nil {
		r.first = t
	} else {
		r.last.next = t
	}
	r.last = t
}

func (r *ring[T]) shift() {
	r.first, r.first.next = r.first.next, nil
}

func (s *slot[T]) level() int {
	if s.rank.holdsLine() {
		return 0
	}
	return s.rank.level()
}

// first returns the turn that is next, or nil.
func (q *turns[T]) first() *turn[T] {
	for i := range q.levels {
		if t := q.levels[i].first; t != nil {
			return t
		}
	}
	return nil
}

// find returns nil if the key has no message at that level. Most keys have one turn, which is found with no lookup.
func (q *turns[T]) find(id turnID[T]) *turn[T] {
	if id.key == nil {
		return q.levels[id.level].first
	} else if t, ok := id.key.Data.turn.(*turn[T]); ok && t.in == q && t.level == id.level {
		return t
	}
	return q.others[id]
}

func (m *Mailbox[T]) pushTurn(q *turns[T], s *slot[T]) {
	id := turnID[T]{level: s.level()}
	if m.more.flows.isFair {
		id.key = s.ticket.flow.keys[0]
	}
	for len(q.levels) <= id.level {
		q.levels = append(q.levels, ring[T]{})
	}
	t := q.find(id)
	if t == nil {
		t = m.addTurn(q, id)
	}
	t.slots.push(s, &m.pools.chunks)
	q.length++
}

func (m *Mailbox[T]) addTurn(q *turns[T], id turnID[T]) *turn[T] {
	t := m.more.flows.spareTurns.take(&m.pools.turns)
	t.turnID, t.in, t.slots.isMostlyShort = id, q, true
	q.levels[id.level].append(t)
	if id.key == nil {
		return t
	}
	id.key.Keep() // since the slots of messages that have ended may stay
	switch {
	case id.key.Data.turn == nil:
		id.key.Data.turn = t
	case q.others == nil:
		q.others = map[turnID[T]]*turn[T]{id: t}
	default:
		q.others[id] = t
	}
	return t
}

// endTurn is for one that is empty, and in no ring.
func (m *Mailbox[T]) endTurn(t *turn[T]) {
	if key := t.key; key != nil {
		if key.Data.turn == t {
			key.Data.turn = nil
		} else {
			delete(t.in.others, t.turnID)
		}
		m.leaveKey(key)
	}
	heap := t.slots.heap
	if *t = (turn[T]{}); cap(heap) <= shortOrder {
		t.slots.heap = heap
	}
	m.more.flows.spareTurns.put(t, &m.pools.turns)
}

// peekTurn returns the first message, or nil.
func (m *Mailbox[T]) peekTurn(q *turns[T]) *slot[T] {
	for q.length > 0 {
		s := q.first().slots.peek()
		if !s.isRemoved() {
			return s
		}
		m.dropTurn(q, s, false)
		m.more.removed--
		if q == &m.more.flows.turns {
			m.more.removedReady--
		}
	}
	return nil
}

// dropTurn removes the first message. If that has had its key's turn, the key goes to the back.
func (m *Mailbox[T]) dropTurn(q *turns[T], first *slot[T], hadTurn bool) {
	t := q.first()
	t.slots.drop(first, &m.pools.chunks)
	q.length--
	switch ring := &q.levels[t.level]; {
	case t.slots.len() == 0:
		ring.shift()
		m.endTurn(t)
	case hadTurn:
		ring.shift()
		ring.append(t)
	}
}

func (q *turns[T]) each(visit func(*slot[T])) {
	for _, ring := range q.levels {
		for t := ring.first; t != nil; t = t.next {
			t.slots.each(visit)
		}
	}
}

// filterTurns keeps the slots that keep accepts.
func (m *Mailbox[T]) filterTurns(q *turns[T], keep func(*slot[T]) bool) {
	q.length = 0
	for i, rest := range q.levels {
		for q.levels[i] = (ring[T]{}); rest.first != nil; {
			t := rest.first
			rest.shift()
			if t.slots.filter(keep, &m.pools.chunks); t.slots.len() == 0 {
				m.endTurn(t)
			} else {
				q.levels[i].append(t)
				q.length += t.slots.len()
			}
		}
	}
}
