package mailbox

import (
	"container/list"
	"maps"
	"slices"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sentinel"
)

// A handler can set its message aside: in the stash (stash.go), or until it is answered (later.go). The message
// stays pending, with its room, senders and sinks, and gives up only its worker, its permits and its key's turn.

// asides is what a mailbox keeps of those.
type asides[T any] struct {
	wishes   map[*message.Context]*aside[T] // of the handlers that are running
	byTicket map[*Ticket]*aside[T]
	byOwner  map[*message.Key]*ownerAsides // by the key of an entity, or else nil

	stashed, unanswered int
}

// ownerAsides is those of one actor or entity, oldest first.
type ownerAsides struct{ stash, unanswered list.List }

// aside is one message, from when its handler asks for that.
type aside[T any] struct {
	slot[T]
	owner   *message.Key
	isStash bool
	place   *list.Element // nil until the handler has returned, and once it has left
	early   *answer       // that came before then
}

func (o *ownerAsides) listFor(isStash bool) *list.List {
	if isStash {
		return &o.stash
	}
	return &o.unanswered
}

func (all *asides[T]) count(isStash bool, n int) {
	if isStash {
		all.stashed += n
	} else {
		all.unanswered += n
	}
}

// wish notes that the message of a running handler is to be set aside if that succeeds. It needs the lock.
func (m *Mailbox[T]) wish(call string, c *message.Context, isStash bool) (*aside[T], error) {
	m.interruptSpan() // so that its worker comes back
	x := m.extras()
	switch {
	case !c.IsHandling():
		return nil, sentinel.Invalidf("%s needs the context of a handler that has yet to return", call)
	case c.Meta.IsKept():
		return nil, sentinel.Unsupportedf("%s: a store or broker has the message, and delivers no later one of its key until it has ended; keep what is needed in the actor's state, and answer with a message", call)
	case x.asides == nil:
		x.asides = &asides[T]{wishes: map[*message.Context]*aside[T]{}, byTicket: map[*Ticket]*aside[T]{}, byOwner: map[*message.Key]*ownerAsides{}}
	case x.asides.wishes[c] != nil:
		return nil, sentinel.Invalidf("%s: actor %q has stashed this message, or deferred its reply, already", call, c.Actor.Name())
	}
	a := &aside[T]{owner: c.Key, isStash: isStash}
	x.asides.wishes[c] = a
	c.Key.CountAside(1) // from now, or its entity could be found idle before the message is settled
	return a, nil
}

// takeWish returns that of a handler which has returned, or nil.
func (m *Mailbox[T]) takeWish(c *message.Context) *aside[T] {
	if m.more == nil || m.more.asides == nil {
		return nil
	}
	a := m.more.asides.wishes[c]
	delete(m.more.asides.wishes, c)
	return a
}

// Withdraw undoes a Stash or DeferReply, in a handler that has failed and that a stage may call again.
func (m *Mailbox[T]) Withdraw(c *message.Context) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if a := m.takeWish(c); a != nil {
		a.owner.CountAside(-1)
	}
}

// setAside takes a message from its worker.
func (m *Mailbox[T]) setAside(s *slot[T], a *aside[T], c *message.Context) {
	all, t := m.more.asides, m.track(s)
	m.stopRunning(t, s.lane)
	t.isPrivate, t.hasStarted, t.First, t.reply, t.isAside = false, true, nil, nil, true
	if t.phase = stashed; !a.isStash {
		t.phase, t.context = unanswered, c // which lives on, for whoever answers
	}
	if all.byOwner[a.owner] == nil {
		all.byOwner[a.owner] = new(ownerAsides)
	}
	a.slot, all.byTicket[t] = *s, a
	a.place = all.byOwner[a.owner].listFor(a.isStash).PushBack(a)
	all.count(a.isStash, 1)
	a.owner.CountAside(1)
	if !a.isStash {
		s.lane.countDelayed(1)
	} else if m.hasFlows { // a stash is no part of its key's share, or it could shut out the message that it waits for
		m.countLoad(t.flow, -1)
	}
	if s.lane != nil {
		m.passLane(s.lane)
		m.recallSenders(s.lane)
	}
	if a.early != nil {
		m.answer(a, *a.early)
	} else if a.owner != nil && c.Actor.IsEnding() { // its entity has not waited for this
		m.endAsides(a.owner, true)
	}
}

// takeAside removes a message from those that are aside. Its caller gives it another place, or ends it.
func (m *Mailbox[T]) takeAside(t *Ticket) slot[T] {
	all := m.more.asides
	a := all.byTicket[t]
	owner := all.byOwner[a.owner]
	owner.listFor(a.isStash).Remove(a.place)
	if owner.stash.Len()+owner.unanswered.Len() == 0 {
		delete(all.byOwner, a.owner)
	}
	delete(all.byTicket, t)
	all.count(a.isStash, -1)
	a.owner.CountAside(-1)
	s := a.slot
	a.slot, a.place = slot[T]{}, nil // the function that answers may be kept for long
	return s
}

// asidesOf returns those of one kind that an actor or entity has, oldest first.
func (m *Mailbox[T]) asidesOf(owner *message.Key, isStash bool) (found []*aside[T]) {
	if m.more == nil || m.more.asides == nil || m.more.asides.byOwner[owner] == nil {
		return nil
	}
	for e := m.more.asides.byOwner[owner].listFor(isStash).Front(); e != nil; e = e.Next() {
		found = append(found, e.Value.(*aside[T])) //nolint:forcetypeassert // the lists hold nothing else
	}
	return found
}

// EndAsides is called as an entity stops, or an actor restarts. Its stash goes to the next state, which
// would not know to ask for it. A request that waits for an answer outlasts a restart, since its asker limits it.
func (m *Mailbox[T]) EndAsides(owner *message.Key, isStop bool) {
	m.mu.Lock()
	defer m.unlockAndAct()
	m.endAsides(owner, isStop)
}

func (m *Mailbox[T]) endAsides(owner *message.Key, isStop bool) {
	stash := m.asidesOf(owner, true)
	if len(stash) > 0 && (owner == nil || !m.state.isDraining() || stash[0].hasMoved()) { // or no entity follows, and it is for Sweep
		m.unstash(stash)
	}
	for _, a := range m.asidesOf(owner, false) {
		if a.place != nil && (isStop || !a.ticket.needsReply()) {
			m.answer(a, answer{err: m.errUnanswered()})
		}
	}
}

// failUnanswered is for a mailbox that is closed.
func (m *Mailbox[T]) failUnanswered() {
	if m.more.asides != nil {
		for _, owner := range slices.Collect(maps.Keys(m.more.asides.byOwner)) {
			m.endAsides(owner, true)
		}
	}
}

// evictStashes takes out and returns all that a closed mailbox has stashed.
func (m *Mailbox[T]) evictStashes() (all []slot[T]) {
	if m.more.asides != nil {
		for t := range m.more.asides.byTicket {
			all, t.isAside = append(all, m.takeAside(t)), false
		}
	}
	return all
}
