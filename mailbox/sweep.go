package mailbox

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sentinel"
)

// Disown closes the mailbox whatever it is doing. Whatever the running handlers
// return, Sweep takes their messages. It does not call the Owner.
func (m *Mailbox[T]) Disown() (wasRunning bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.state.IsClosed, m.state.IsRefusing = true, true
	m.interruptSpan()
	x := m.extras()
	for w := m.workers; w != nil; w = w.next {
		x.disowned = append(x.disowned, w.taken...)
		w.taken, w.isDisowned = nil, true
	}
	return len(m.handlers()) > 0
}

// Sweep settles every message that is left in a closed mailbox, and returns once all outcomes are recorded.
func (m *Mailbox[T]) Sweep() {
	m.mu.Lock()
	defer m.unlockAndAct()
	if m.pending() > 0 || m.more != nil && len(m.more.detached) > 0 {
		m.settleLeftOver()
	}
	if m.hasFlows && m.more.flows.sweeper != nil {
		m.more.flows.sweeper.Stop()
	}
	for m.more != nil && m.more.settling > 0 {
		m.more.settled.Wait()
	}
}

func (m *Mailbox[T]) settleLeftOver() {
	defer m.beginSettling()()
	m.failUnanswered()
	x := m.more
	unhandled := fmt.Errorf("%w: %q ended before the message was handled", sentinel.ErrStopped, m.name())
	if m.state.HasFailed {
		unhandled = fmt.Errorf("%w, because its supervisor stopped it", unhandled)
	}
	letters := m.cutDetached(fmt.Errorf("%w: its detached work was cancelled: %w", sentinel.ErrOutcomeUnknown, unhandled))
	wereRunning, left := len(x.disowned), slices.Concat(x.disowned, m.evict())
	x.disowned = nil

	outcomes := make([]outcome, len(left))
	for i := range left {
		s, o := &left[i], &outcomes[i]
		m.trackSink(s)
		t := s.ticket
		*o = outcome{fate: dead, err: unhandled}
		if i < wereRunning {
			o.err = fmt.Errorf("%w: its handler was cancelled: %w", sentinel.ErrOutcomeUnknown, unhandled)
		}
		switch {
		case t != nil && t.Carried != nil:
			o.fate = released
		case t != nil && t.Owner != nil, m.config.IsListener && !t.isAwaited():
			o.fate = dropped
		case m.state.IsFinished && i >= wereRunning && t.attempts() == 0 && !t.needsReply():
			*o = outcome{fate: dropped}
		case t.isAwaited():
			m.conclude(t, s.lane, outcome{fate: failed, err: t.withLastError(o.err)}) // now, while the sender is sure to be there
			o.fate = failed
		default:
			letters = append(letters, m.undelivered(s, t.withLastError(o.err)))
		}
	}
	announce := func() {}
	if len(letters) > 0 {
		m.unlocked(func() { announce = m.owner.Keep(letters, LeftOver) })
	}
	for i, s := range left {
		m.tellSinks(s.ticket, outcome{fate: released})
		if outcomes[i].fate != failed {
			m.conclude(s.ticket, s.lane, outcomes[i])
		}
	}
	m.unlocked(announce)
}

// evict starts every message that waits, and returns them in the order in which they would have run.
func (m *Mailbox[T]) evict() []slot[T] {
	x := m.more
	lined := m.evictStashes()
	var notDue []slot[T]
	noteIfNotDue := func(s *slot[T]) bool {
		if !s.isRemoved() && (s.ticket == nil || s.ticket.phase != retrying) {
			notDue = append(notDue, *s)
			return false
		}
		return true
	}
	x.held.filter(noteIfNotDue, &m.pools.chunks)
	x.scheduled.filter(noteIfNotDue, &m.pools.chunks)
	m.filter(func(s *slot[T]) bool { lined = append(lined, *s); return false })
	for t, waiting := range x.limited {
		lined = append(lined, waiting.slot)
		m.endLimitWait(t)
	}
	for l := range x.lanes.Values {
		l.waiting = 0
	}
	m.size, x.nScheduled, x.isOverdue = m.size+int32(x.nScheduled), 0, false

	bySeq := func(a, b slot[T]) int {
		return cmp.Or(cmp.Compare(a.rank&notFirst, b.rank&notFirst), cmp.Compare(a.rank.seq(), b.rank.seq()))
	}
	slices.SortFunc(lined, bySeq)
	slices.SortFunc(notDue, func(a, b slot[T]) int { return cmp.Or(cmp.Compare(a.at, b.at), bySeq(a, b)) })
	all := slices.Concat(lined, notDue)
	for i := range all {
		m.startRunning(&all[i])
	}
	return all
}

// cutDetached gives up the detached work of a closed mailbox, and counts and returns its dead letters.
func (m *Mailbox[T]) cutDetached(cause error) (letters []message.Undelivered) {
	for _, d := range slices.SortedFunc(maps.Values(m.more.detached), func(a, b *detached[T]) int { return cmp.Compare(a.seq, b.seq) }) {
		for _, s := range d.messages {
			if d.pending == nil {
				letters = append(letters, message.Undelivered{Message: s.msg, Meta: s.meta, Err: cause})
				m.ledger.countPassing(dead)
			}
		}
		d.messages = nil
	}
	return letters
}

// withLastError adds why a message that was waiting for a retry had failed. t may be nil.
func (t *Ticket) withLastError(err error) error {
	if t != nil && t.History.Last() != nil {
		return &cutRetryError{err, t.History.Last()}
	}
	return err
}

// cutRetryError is made with the lock held, so it leaves the handler's error, whose methods are user code, until it is read.
type cutRetryError struct{ stop, last error }

func (e *cutRetryError) Unwrap() []error { return []error{e.stop, e.last} }
func (e *cutRetryError) Error() string {
	return fmt.Sprintf("%v; its last attempt failed: %v", e.stop, e.last)
}
