package mailbox

import "github.com/mailroom/mailroom/internal/room"

// An entity's key and each flow key may take no more of a mailbox than they leave free. Their senders
// wait in package room under a name, which is a byte that says whose key it is, and then the key.

const laneMark = "\xff"

func shareName(rule int, key string) string { return string([]byte{byte(rule)}) + key }

// LoadOf implements room.Space. It needs the lock.
func (m *Mailbox[T]) LoadOf(share string) int {
	if share[:1] == laneMark {
		return m.more.lanes.Find(share[1:]).load()
	}
	table := m.more.flows.rules[share[0]].table
	if key := table.Get(table.KeyOf(share[1:])); key != nil {
		return int(key.Data.load)
	}
	return 0
}

// lacksShare reports whether a message must wait for one of its keys, and notes which. l is its lane, or nil.
func (m *Mailbox[T]) lacksShare(a *Arrival, l *lane[T]) bool {
	switch {
	case !m.config.HasEntities && !m.hasFlows, a.Ticket.mustBeKept() && !a.Queues: // a store or broker has its own limit for a key
		return false
	case !a.Queues && (m.config.Overflow == DropOldest || m.config.Overflow == DropNewest): // nothing of an entity is dropped while there is room
		return m.hasFlows && m.lacksFlowShare(a)
	case m.hasFlows && a.From.IsRunning() && a.From.Actor == m.state.Actor, l != nil && a.From.IsRunning() && a.From.Key == &l.Key:
		return false // a handler that waited for its own share would wait for itself
	case l != nil && m.config.HasEntities && m.isOverShare(a, laneMark, l.Name, l.load()):
		return true
	}
	return m.hasFlows && m.lacksFlowShare(a)
}

// lacksFlowShare lets in a message from another node that has an order to keep, since a later one with other flow
// keys would pass it. It is then overdrawn: it takes no room, and its sender's window is what limits it.
func (m *Mailbox[T]) lacksFlowShare(a *Arrival) bool {
	if int(m.size) < m.FreeRoom() && !m.more.senders.HasKeys() {
		return false
	}
	for i, r := range m.more.flows.rules {
		name := &a.keys.flow.byRule[i]
		if !r.hasKeys || name.text == noKey {
			continue
		}
		if key := r.table.Get(name.hash); key != nil && m.isOverShare(a, shareName(i, ""), name.text, int(key.Data.load)) {
			a.keys.isOverdrawn = a.Queues && a.keys.order != ""
			return !a.keys.isOverdrawn
		}
	}
	return false
}

func (m *Mailbox[T]) isOverShare(a *Arrival, mark, key string, load int) bool {
	senders, free := &m.more.senders, m.FreeRoom()
	if load < free && !senders.HasKeys() {
		return false
	}
	a.keys.share = mark + key
	return senders.LacksShare(a.keys.share, load, free)
}

func (m *Mailbox[T]) dropOldestOf(share string) bool {
	x, rule := m.more, int(share[0])
	for len(x.byAge) > 0 && isKept(x.byAge[0]) {
		x.byAge[0], x.byAge = nil, x.byAge[1:]
	}
	for _, t := range x.byAge {
		if !isKept(t) && t.flow.keys[rule] != nil && t.flow.keys[rule].Name == share[1:] {
			m.remove(t, outcome{fate: dropped, err: m.errLacks(room.OfShare, share)})
			return true
		}
	}
	return false
}

// countLoad counts a message that takes room, or with -1 no longer does.
func (m *Mailbox[T]) countLoad(f *flow, n int32) {
	if f.takesRoom = n > 0; f.isOverdrawn {
		m.more.flows.overdrawn += int(n)
		return
	}
	for i, key := range f.keys {
		if key == nil {
			continue
		}
		if key.Data.load += n; n < 0 && m.more.senders.HasKeys() {
			m.more.senders.MessageEnded(shareName(i, key.Name), m)
		}
	}
}
