package mailbox

import (
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/keyset"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/room"
	"github.com/mailroom/mailroom/internal/sentinel"
)

// Arrival is what a mailbox is told of a message.
type Arrival struct {
	From     *message.Context // the handler that sends it, if one does
	Meta     *message.Meta
	Ticket   *Ticket
	Due      clock.Time // zero for now
	Priority int        // zero for none

	IsInside bool // the system sends it, so a drain lets it in
	IsRepeat bool // it is sent again on purpose, so it is no duplicate, and no filter drops it
	IsForced bool // it needs no room
	NoWait   bool // a full mailbox refuses it
	Queues   bool // it has a Sink, and waits for room with no goroutine; if it is refused then, it is turned away

	keys keys
}

// ticketSink gives a ticket to a message that has only a Sink in its Meta.
func (a *Arrival) ticketSink() {
	if a.Ticket == nil {
		a.Ticket = ticketFor(a.Meta)
	}
}

// keys is what the user's functions say of a message.
type keys struct {
	order       string
	lane        keyset.Key // the hash of that
	dedup       keyset.Key
	flow        *flowNames
	share       string // that it lacks, if it does
	isUnwanted  bool   // by a header filter
	isOverdrawn bool
}

// ErrRemembered is the error of Post for a message that has a Sink, and that a filter drops
// or that repeats one which has succeeded. It has been counted; pass it to TurnAway.
var ErrRemembered = errors.New("mailroom: already handled")

// Post accepts or refuses a message. If it must wait for room, Post puts its sender in line and returns that wait.
func (m *Mailbox[T]) Post(msg T, a *Arrival) (wait *Waiter, err error) {
	if m.needsTickets {
		a.ticketSink()
	}
	if m.hasKeys {
		if err := m.findKeys(msg, a); err != nil {
			return nil, err
		}
	}
	m.mu.Lock()
	var lack room.Shortage
	if m.state.IsRefusing || m.state.isDraining() {
		err = m.refusal(a)
	}
	if err == nil {
		lack, err = m.admit(msg, a)
	}
	if lack != room.None {
		wait = m.addSender(msg, a, lack)
	}
	if lack == room.None && err == nil && m.mayGive(a.Ticket) {
		m.unlockAndGive()
	} else {
		m.unlockAndAct()
	}
	if m.hasFlows {
		m.releaseNames(a)
	}
	return wait, err
}

// refusal returns why a mailbox that is stopping cannot take a message, or nil.
func (m *Mailbox[T]) refusal(a *Arrival) error {
	if !m.state.admits(a.From, a.IsInside) {
		return m.errStopped()
	} else if a.Due != 0 {
		return fmt.Errorf("%w: %q is draining, and takes no message for later", sentinel.ErrStopped, m.owner.Name())
	}
	return nil
}

// PostAny is Post for a sender that lacks the message's static type.
func (m *Mailbox[T]) PostAny(msg any, a Arrival) (*Waiter, error) {
	typed, err := m.Cast(msg)
	if err != nil {
		return nil, err
	}
	return m.Post(typed, &a)
}

// Cast returns a message as the mailbox's type.
func (m *Mailbox[T]) Cast(msg any) (T, error) {
	typed, ok := msg.(T)
	if typ := reflect.TypeFor[T](); !ok && (msg != nil || typ.Kind() != reflect.Interface) {
		return typed, sentinel.Invalidf("%q takes %v, not %T", m.owner.Name(), typ, msg)
	}
	return typed, nil
}

// EntityKey returns the key of the entity that a message is for, or "" if the mailbox has no entities.
func (m *Mailbox[T]) EntityKey(msg any) (key string, err error) {
	if typed, ok := msg.(T); ok && m.config.HasEntities {
		err = guard.Call(func() error { key = m.more.orderKey(typed); return nil })
	}
	return key, err
}

func (m *Mailbox[T]) findKeys(msg T, a *Arrival) error {
	c, k, t := m.config, &a.keys, a.Ticket
	*k = keys{}
	err := guard.Call(func() (err error) {
		for _, filter := range c.Filters {
			k.isUnwanted = k.isUnwanted || !a.IsRepeat && !filter.Match(a.Meta.Headers().Get(filter.Name))
		}
		switch {
		case k.isUnwanted || c.OrderKey == nil:
		case t != nil && t.Key != "":
			k.order = t.Key
		default:
			k.order = m.more.orderKey(msg)
		}
		if k.order != "" {
			k.lane = m.more.lanes.KeyOf(k.order)
		}
		if !k.isUnwanted && c.DedupKey != nil && (t == nil || t.Owner == nil) {
			k.dedup = m.more.claims.KeyOf(m.more.dedupKey(msg))
		}
		if !k.isUnwanted && m.hasFlows {
			k.flow, err = m.more.flows.findNames(msg, a)
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("mailroom: a key function or filter of %q failed: %w", m.owner.Name(), err)
	} else if c.HasEntities && k.order == "" {
		return sentinel.Invalidf("a %T for %q has an empty key, so it names no entity", msg, m.owner.Name())
	}
	return nil
}

func (m *Mailbox[T]) errLacks(lack room.Shortage, share string) error {
	if lack == room.OfShare {
		return fmt.Errorf("%w: key %q has its share of %q, which is at most half of its capacity of %d", sentinel.ErrMailboxFull, share[1:], m.name(), m.config.Capacity)
	}
	return fmt.Errorf("%w: %q has no room for the message, at a capacity of %d", sentinel.ErrMailboxFull, m.name(), m.config.Capacity)
}

// admit accepts, drops or refuses a message, or else says what it must wait for.
// A sender that has waited calls it from the front of the line for room.
func (m *Mailbox[T]) admit(msg T, a *Arrival) (room.Shortage, error) {
	var l *lane[T]
	if m.hasKeys {
		if original, is := m.isDuplicate(a); is {
			return room.None, m.dropDuplicate(original, a.Ticket)
		} else if a.keys.order != "" {
			l = m.more.lanes.Get(a.keys.lane)
		}
	}
	if m.hasFlows && m.config.DebounceKey != nil {
		if is, err := m.dropOlder(a); is {
			return room.None, err
		} else if m.burstOf(a) != nil && m.more.senders.IsEmpty() { // or it might pass an older one that waits for room, and be replaced by that
			m.accept(msg, a, l)
			return room.None, nil
		}
	}
	if m.FreeRoom() <= 0 || m.hasWaits || l != nil || a.Due != 0 || m.hasFlows { // or nothing can be short
		if lack := m.shortageFor(a, l); lack != room.None {
			return m.overflow(msg, a, lack)
		}
	}
	m.accept(msg, a, l)
	return room.None, nil
}

// overflow applies the rule for a full mailbox.
func (m *Mailbox[T]) overflow(msg T, a *Arrival, lack room.Shortage) (room.Shortage, error) {
	a.ticketSink()
	switch rule := m.config.Overflow; {
	case a.Due != 0:
		return room.None, fmt.Errorf("%w: %q holds %d messages for later; see mailbox.MaxScheduled",
			sentinel.ErrMailboxFull, m.owner.Name(), m.config.MaxScheduled)
	case (rule == Wait || a.Ticket.mustBeKept()) && !a.NoWait:
		return lack, nil
	case rule == Wait || rule == Reject || a.Ticket.mustBeKept():
		return room.None, m.errLacks(lack, a.keys.share)
	case rule == DropNewest || !m.dropOldest(lack, a):
		m.ledger.countPassing(dropped)
		a.Ticket.end(&m.mu, m.errLacks(lack, a.keys.share))
	default:
		m.accept(msg, a, m.more.lanes.Get(a.keys.lane)) // the oldest may have been the last of its lane
	}
	return room.None, nil
}

func (m *Mailbox[T]) shortageFor(a *Arrival, l *lane[T]) room.Shortage {
	x := m.more
	switch {
	case a.Due != 0 && m.extras().nScheduled >= m.config.MaxScheduled:
		return room.OfRoom
	case a.Due != 0 || a.IsForced:
		return room.None
	case x != nil && x.senders.IsAhead() || !m.hasRoom():
		return room.OfRoom
	case m.lacksShare(a, l):
		return room.OfShare
	}
	return room.None
}

func (m *Mailbox[T]) hasRoom() bool {
	if m.more != nil && m.more.isOverdue {
		m.advance()
	}
	return m.fits()
}

func (m *Mailbox[T]) fits() bool {
	if m.FreeRoom() <= 0 {
		m.collectSpan()
	}
	return m.FreeRoom() > 0
}

// accept gives a message its slot. l is the lane of its key, if that has one already.
func (m *Mailbox[T]) accept(msg T, a *Arrival, l *lane[T]) {
	c := m.config
	m.ledger.Accepted++
	if m.state.IsWatched {
		m.hasChanged = true
	}
	level := c.Levels
	if a.Priority > 0 {
		level = min(a.Priority, level)
	}
	var s slot[T] // see [slot.set]
	s.msg, s.meta, s.ticket, s.rank = msg, a.Meta, a.Ticket, rankOf(level, 0)
	if m.hasKeys && a.keys.order != "" {
		s.lane = m.joinLane(l, &a.keys)
	}
	isBare := s.ticket == nil
	if isBare && (m.hasKeys && a.keys.dedup.IsSet() || c.Overflow == DropOldest || m.hasFlows) {
		s.ticket = m.extras().spareTickets.take(&m.pools.tickets)
		s.ticket.isPrivate = true
	}
	if s.ticket != nil {
		m.track(&s)
		if m.hasKeys {
			s.ticket.dedupKey = a.keys.dedup
		}
		m.claim(s.ticket, a.IsRepeat)
		s.ticket.addWaiter(s.ticket.own)
		if m.hasFlows {
			m.joinFlows(s.ticket, &a.keys)
			s.ticket.lacksSink = isBare && s.meta.Sink() != nil
		}
	}
	if a.Due != 0 {
		m.schedule(&s, a.Due)
		return
	}
	m.takeRoom(s.ticket)
	switch {
	case c.Delay > 0:
		now := m.env.Clock.Now()
		m.delay(&s, max(now, s.ticket.acceptedAt(m.env.Clock, now).Add(c.Delay), m.debounce(s.ticket)))
	case c.DebounceKey != nil:
		m.lineUpOrDebounce(&s)
	default:
		m.lineUp(&s)
	}
}

// acceptedAt returns when a message was first accepted, here or by its carrier. t may be nil.
func (t *Ticket) acceptedAt(clk *clock.Clock, now clock.Time) clock.Time {
	if t == nil || t.Carried == nil || t.Carried.Accepted.IsZero() {
		return now
	}
	return min(now, clk.From(t.Carried.Accepted))
}

// takeRoom counts a message against the capacity.
func (m *Mailbox[T]) takeRoom(t *Ticket) {
	m.size++
	if m.config.Overflow == DropOldest {
		m.listByAge(t)
	}
	if m.hasFlows {
		m.countLoad(t.flow, 1)
	}
}

func (m *Mailbox[T]) listByAge(t *Ticket) {
	x := m.extras()
	if len(x.byAge) > 2*int(m.size)+slack {
		x.byAge = slices.DeleteFunc(x.byAge, isKept)
	}
	x.byAge, t.isPrivate = append(x.byAge, t), false
}

func isKept(t *Ticket) bool { return t.mustBeKept() || t.hasStarted || t.phase >= running }

// dropOldest drops one of the flow key that has its share, if that is what an arrival lacks. It reports false if every such message has started or must be kept.
func (m *Mailbox[T]) dropOldest(lack room.Shortage, a *Arrival) bool {
	if lack == room.OfShare {
		return m.dropOldestOf(a.keys.share)
	}
	for x := m.extras(); len(x.byAge) > 0; {
		t := x.byAge[0]
		x.byAge[0] = nil
		x.byAge = x.byAge[1:]
		if !isKept(t) {
			m.remove(t, outcome{fate: dropped, err: m.errLacks(room.OfRoom, "")})
			return true
		}
	}
	return false
}
