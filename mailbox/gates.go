package mailbox

import (
	"slices"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/deadlock"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/room"
)

// Gates tells the deadlock detector which handlers hold up each sender.
func (m *Mailbox[T]) Gates(waits []*deadlock.Wait) []*deadlock.Gate {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.collectSpan()
	all := &deadlock.Gate{Holders: m.handlers()}
	byTicket, byLane := map[*Ticket]*deadlock.Gate{}, map[*lane[T]]*deadlock.Gate{}
	isBlocked := m.state.Blocker != nil && len(all.Holders) == 0
	if isBlocked {
		all.Holders = []*message.Context{m.state.Blocker}
	}
	for w := m.workers; w != nil && !isBlocked; w = w.next {
		c := w.runningContext()
		if c == nil {
			all = nil // this one is between messages, and will take the next
			continue
		}
		own := &deadlock.Gate{Holders: []*message.Context{c}}
		for _, s := range w.taken {
			byTicket[s.ticket], byLane[s.lane] = own, own
		}
	}
	delete(byLane, nil)
	isSaturated := isBlocked || m.active >= m.maxWorkers || m.state.Blocker != nil

	gateOf := func(w *Waiter) *deadlock.Gate {
		var l *lane[T]
		switch s, t := w.sender, w.awaited(); {
		case w.isOver(), s == nil && t.isAside && t.phase != stashed: // no handler here holds that up
			return nil
		case s != nil && m.more.asides != nil && m.more.asides.unanswered > 0: // an answer from anywhere makes room
			return nil
		case s == nil && t.phase == running && !isBlocked:
			return byTicket[t]
		case s == nil && t.phase == held && !isBlocked:
			return gateOfWorkers(m.holdersOf(t))
		case s == nil:
			l, _ = t.lane.(*lane[T])
		case s.place.Lack() == room.OfShare && s.place.Key[:1] == laneMark && 2*m.LoadOf(s.place.Key) >= m.config.Capacity: // no other key can make it room
			l = m.more.lanes.Find(s.place.Key[1:])
		case m.nextStart(true) == clock.Never && m.heldUntil() == clock.Never && len(m.more.limited) == 0 && !m.mayGetPermit():
			return all
		}
		if byLane[l] != nil {
			return byLane[l]
		} else if isSaturated {
			return all
		}
		return nil
	}
	gates := make([]*deadlock.Gate, len(waits))
	for i, w := range waits {
		waiter, _ := w.Subject.(*Waiter)
		gates[i] = gateOf(waiter)
	}
	return gates
}

// gateOfWorkers returns nil unless there are some, and all are in their handlers.
func gateOfWorkers[T any](workers []*worker[T]) *deadlock.Gate {
	var holders []*message.Context
	for _, w := range workers {
		holders = append(holders, w.runningContext())
	}
	if holders == nil || slices.Contains(holders, nil) {
		return nil
	}
	return &deadlock.Gate{Holders: holders}
}

// mayGetPermit reports whether time, or another node, may let a message start that is held back.
func (m *Mailbox[T]) mayGetPermit() bool {
	f := m.more.flows
	return f != nil && len(f.heldKeys) > 0 && (len(f.timers) > 0 || f.sharer.IsSharing())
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
