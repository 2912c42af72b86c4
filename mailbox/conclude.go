package mailbox

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/google/uuid"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sentinel"
)

type outcome struct {
	fate      fate
	err       error
	isIgnored bool // a sender that only confirms is not told of err
	parks     bool
}

func (o outcome) senderError() error {
	if o.isIgnored {
		return nil
	}
	return o.err
}

// conclude ends a running message. t and l are its ticket and lane, which may be nil.
func (m *Mailbox[T]) conclude(t *Ticket, l *lane[T], o outcome) {
	wasActive := t == nil || !t.isAside
	if wasActive {
		m.stopRunning(t, l)
	} else {
		l.countDelayed(-1)
	}
	m.size--
	m.finish(t, l, wasActive, o)
}

// finish counts an outcome, frees the message's keys, and only then wakes its senders.
func (m *Mailbox[T]) finish(t *Ticket, l *lane[T], wasActive bool, o outcome) {
	m.ledger.count(o.fate)
	if t != nil {
		m.disclaim(t)
		if o.fate == handled && t.dedupKey.IsSet() && m.config.Remember > 0 {
			m.more.claims.Remember(t.dedupKey, m.env.Clock.Now())
		}
		if t.flow != nil {
			t.phase = ended
			m.leaveFlows(t)
		}
		t.end(&m.mu, o.senderError())
	}
	if l != nil && !m.state.IsClosed {
		m.leaveLane(l, wasActive)
	}
}

// remove ends a message that is found by its ticket, wherever it is. Its slot stays, to be skipped.
func (m *Mailbox[T]) remove(t *Ticket, o outcome) {
	l, _ := t.lane.(*lane[T])
	was, x := t.phase, m.extras()
	if was == running {
		m.conclude(t, l, o)
		return
	}
	if was == scheduled {
		x.nScheduled--
	} else {
		m.size--
	}
	x.removed++
	switch was {
	case delayed:
		l.countDelayed(-1)
	case behind:
		m.countBehind(l, -1)
	case ready:
		m.leaveReady(l)
		x.removedReady++
	case awaitingLimit:
		m.endLimitWait(t)
		x.removed--
	case stashed, unanswered:
		m.takeAside(t)
		x.removed--
		if was == unanswered {
			l.countDelayed(-1)
			t.context.Cancel()
		}
	default:
	}
	m.freeLine(t)
	m.finish(t, l, was >= ready, o)
	m.hasChanged = true
	if x.removed > int(m.pending())+x.lanes.Len()+slack { // filter visits every key, also an idle entity's
		m.filter(func(*slot[T]) bool { return true })
	}
}

// record is conclude for a message that may need a dead letter, or have sinks.
// Those are dealt with first, without the lock and while it still holds its key.
func (m *Mailbox[T]) record(s *slot[T], o outcome) {
	t := s.ticket
	if o.fate != dead && !t.hasSinks() {
		m.conclude(t, s.lane, o)
		return
	}
	defer m.beginSettling()()
	var serial string
	var announce func()
	if o.fate == dead {
		serial, announce = m.deadLetter(s, o)
	}
	if o.fate == dead && announce == nil { // its carrier still has it, which is safer than our memory
		if m.hasOrder(s) && !t.Carried.IsUnordered && !t.isAside { // if it went back, later messages would run before it came again
			m.retry(s, m.env.Clock.Now().Add(time.Second))
			return
		}
		o = outcome{fate: released, err: o.err}
	}
	m.tellSinks(t, o)
	if o.parks {
		m.park(s, o, serial)
	} else {
		m.conclude(t, s.lane, o)
	}
	if announce != nil {
		m.unlocked(announce)
	}
}

// deadLetter has the Owner keep the letter of a failed message, and releases the lock meanwhile.
func (m *Mailbox[T]) deadLetter(s *slot[T], o outcome) (serial string, announce func()) {
	letter, how := m.undelivered(s, o.err), Anywhere
	letter.Serial, letter.Parked = uuid.Must(uuid.NewV7()).String(), o.parks
	if s.ticket.Carried != nil {
		how = NotInMemory
	}
	if o.parks {
		m.expectPark(letter.Serial) // before the letter can be seen, and replayed
	}
	m.unlocked(func() { announce = m.owner.Keep([]message.Undelivered{letter}, how) })
	if announce == nil {
		delete(m.more.parks, letter.Serial)
	}
	return letter.Serial, announce
}

func (m *Mailbox[T]) undelivered(s *slot[T], cause error) message.Undelivered {
	u := message.Undelivered{Message: s.msg, Meta: s.meta, Priority: s.rank.level(), Attempts: s.ticket.attempts(), Err: cause}
	if s.lane != nil {
		u.Key = s.lane.Name
	}
	if m.config.HasEntities { // whatever key its sender gave, since a replay goes by this
		u.Meta = u.Meta.WithKey(u.Key)
	}
	return u
}

// tellSinks releases the lock while it does so. Duplicates may bring more sinks until the message is concluded.
func (m *Mailbox[T]) tellSinks(t *Ticket, o outcome) {
	if t == nil {
		return
	}
	result := message.Outcome{Err: o.senderError(), DeadLettered: o.fate == dead, IsHandled: o.fate == handled}
	if t.reply != nil && o.fate == handled {
		result.Replied, result.Reply = true, t.reply.Boxed()
	}
	if t.Sink != nil && !t.isRevoked {
		m.unlocked(func() { m.tell(t.Sink, o.fate, result) })
	}
	for told := 0; told < len(t.otherSinks); told++ {
		sink := t.otherSinks[told]
		m.unlocked(func() { m.tell(sink, o.fate, result) })
	}
}

// tell is called with no lock held.
func (m *Mailbox[T]) tell(sink message.Sink, f fate, result message.Outcome) {
	var err error
	switch {
	case f == released:
		err = guard.Bookkeep(sink.Release)
	case sink.IsInstant():
		err = sink.Settle(context.Background(), result)
	default:
		err = settleSlowly(sink, result)
	}
	if err != nil {
		m.env.Log(slog.LevelError, "a carrier could not be told of a message's outcome", "actor", m.owner.Name(), "error", err)
	}
}

func settleSlowly(sink message.Sink, result message.Outcome) error {
	return guard.Bookkeep(func(ctx context.Context) error { return sink.Settle(ctx, result) })
}

// TurnAway accounts for a message that Post has refused, and whose sender can neither wait nor be told.
// If its letter cannot be stored, and a store or broker has it, it goes back there.
func (m *Mailbox[T]) TurnAway(msg any, a Arrival, cause error) {
	if a.Queues {
		a.ticketSink()
	}
	f, result, how := dropped, message.Outcome{}, Anywhere
	if t := a.Ticket; t != nil && t.Carried != nil && t.Carried.IsDurable {
		how = NotInMemory
	}
	if a.Queues && errors.Is(cause, sentinel.ErrStopped) { // its sender has other nodes to try
		f = released
	} else if cause != ErrRemembered { //nolint:errorlint // our own mark
		f = released
		entity, _ := m.EntityKey(msg) // whose failure may be the cause
		if announce := m.owner.Keep([]message.Undelivered{{Message: msg, Meta: a.Meta.WithKey(entity), Err: cause}}, how); announce != nil {
			f, result = dead, message.Outcome{Err: cause, DeadLettered: true}
			m.mu.Lock()
			m.ledger.countPassing(dead)
			m.mu.Unlock()
			announce()
		}
	}
	if a.Ticket != nil && a.Ticket.Sink != nil {
		m.tell(a.Ticket.Sink, f, result)
	}
}

// Refuse tells a sink that its request was never posted, since the actor could not answer it.
func (m *Mailbox[T]) Refuse(sink message.Sink, cause error) {
	m.tell(sink, failed, message.Outcome{Err: cause})
}
