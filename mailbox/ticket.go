package mailbox

import (
	"context"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/deadlock"
	"github.com/mailroom/mailroom/internal/keyset"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/supervisor"
)

// Ticket follows one message through one mailbox. A message has one only if somebody waits
// for it, or it may have to be found again. Once it is posted, the mailbox's lock guards it.
type Ticket struct {
	Sink    message.Sink
	Carried *Carried
	History *supervisor.History
	Owner   message.Actor // of a timer's or watch's message, which is dropped once that has ended
	Key     string        // in place of the mailbox's own order key
	Watcher Watcher
	// First, if set, is memory for the context of its first attempt.
	First *message.Detailed

	IsRequest bool // it dies with its last waiter
	IsKept    bool // no overflow rule may drop it

	phase      phase
	holdsLine  bool
	hasClaim   bool // on its dedup key
	isReliedOn bool // by a duplicate that is no request
	isRevoked  bool // by its carrier
	hasExpired bool // while it was running
	hasStarted bool
	hasRun     bool // an attempt has ended that no Limit refused
	isAside    bool // so it has no worker, and its key has gone on; see aside.go
	lacksSink  bool // which is still only in its Meta, as for a message with no ticket
	isPrivate  bool // nothing but its own sender has it, if even that
	isSpent    bool // and its message has simply succeeded, so it can serve another

	mailbox    tracker
	lane       any   // a *lane[T]
	flow       *flow // if its mailbox has flows
	dedupKey   keyset.Key
	waiters    *Waiter        // its sender, and those of its duplicates
	own        *Waiter        // its sender, while that waits
	otherSinks []message.Sink // of its duplicates
	values     context.Context
	reply      message.Reply
	context    *message.Context // of the attempt that is running
}

// Watcher follows a message of this process on behalf of a transport.
type Watcher interface {
	// Ended is called with the mailbox's lock held.
	Ended()
	// Move is called before that, with no lock held, if the message's key has moved. It
	// sends the message to the new owner. If it fails, that is the message's failure.
	Move(u message.Undelivered) error
}

// Carried is the part of a Ticket for a message that a cluster, store or broker has brought.
type Carried struct {
	Deadline    time.Time // of a request; zero for none
	Accepted    time.Time // elsewhere, from when a Delay counts; zero for now
	Place       int64     // in its carrier's order; 0 if that does not say
	HasMore     bool      // its carrier had later messages of its flow key
	HasWaiter   bool      // a sender waits for it to end
	IsAwaited   bool      // its sender gets its error, which is then no dead letter
	IsDurable   bool      // a store or broker has it
	IsRevocable bool
	IsUnordered bool // its wait for a retry holds up no serial mailbox
	RunsAlone   bool
	Askers      []message.Asker
}

// tracker is the mailbox of a ticket.
type tracker interface {
	deadlock.Target
	name() string
	withdraw(w *Waiter, why error) error
	abandon(t *Ticket)
	revoke(t *Ticket)
	isMoving(t *Ticket) bool
	lock()
	unlock()
}

func (m *Mailbox[T]) lock()        { m.mu.Lock() }
func (m *Mailbox[T]) unlock()      { m.mu.Unlock() }
func (m *Mailbox[T]) name() string { return m.owner.Name() }

// phase is where a message is. From ready on, it holds its key.
type phase uint8

const (
	unposted  phase = iota
	scheduled       // sent for later, and outside the capacity
	delayed         // by the Delay behaviour
	stashed
	unanswered // its handler has returned, and deferred its reply
	behind     // an earlier message of its key is unfinished
	ready
	held // back, by the limit of a key
	retrying
	awaitingLimit
	running
	ended
)

// track returns the ticket of a message that is arriving or running, and makes one if need be.
func (m *Mailbox[T]) track(s *slot[T]) *Ticket {
	if s.ticket == nil {
		if s.ticket = ticketFor(s.meta); s.ticket == nil {
			s.ticket = new(Ticket)
		}
		s.ticket.phase = running
	} else if t := s.ticket; t.lacksSink {
		t.Sink, t.Carried, t.lacksSink, t.isPrivate = s.meta.Sink(), new(Carried), false, false
	}
	if s.ticket.mailbox == nil {
		s.ticket.mailbox = m
	}
	s.ticket.lane = s.lane
	return s.ticket
}

// ticketFor returns one for the Sink of a Meta, or nil if that has none.
func ticketFor(meta *message.Meta) *Ticket {
	if sink := meta.Sink(); sink != nil {
		return &Ticket{Sink: sink, Carried: new(Carried)}
	}
	return nil
}

// trackSink makes sure that a running message with a Sink has a ticket, since it may not simply succeed.
func (m *Mailbox[T]) trackSink(s *slot[T]) {
	if s.meta.Sink() != nil {
		m.track(s)
	}
}

// tellHandled is all that a message with no ticket needs when it has succeeded. The lock may be held or not.
func tellHandled(meta *message.Meta) {
	if sink := meta.Sink(); sink != nil {
		_ = sink.Settle(context.Background(), message.Outcome{}) // an instant one does not fail
	}
}

// These methods can be called on a nil Ticket.

func (t *Ticket) enter(p phase) {
	if t != nil {
		t.phase = p
	}
}

// end wakes the message's senders.
func (t *Ticket) end(m *lock, err error) {
	if t == nil {
		return
	}
	if t.phase == unposted && t.own != nil {
		t.addWaiter(t.own)
	}
	t.phase = ended
	if t.Watcher != nil {
		t.Watcher.Ended()
	}
	w := t.waiters
	for t.waiters, t.own = nil, nil; w != nil; { // once a sender is woken, the ticket may be another message's
		woken := w
		w = w.next
		m.wakeSoon(woken.finish(err))
	}
}

func (t *Ticket) attempts() int {
	if t == nil || t.History == nil {
		return 0
	}
	return t.History.Attempts
}

func (t *Ticket) hasSinks() bool   { return t != nil && (t.Sink != nil || t.otherSinks != nil) }
func (t *Ticket) mustBeKept() bool { return t != nil && (t.IsKept || t.hasSinks()) }
func (t *Ticket) isDurable() bool  { return t != nil && t.Carried != nil && t.Carried.IsDurable }
func (t *Ticket) runsAlone() bool  { return t != nil && t.Carried != nil && t.Carried.RunsAlone }

// needsReply reports whether a requester counts on it.
func (t *Ticket) needsReply() bool {
	return t != nil && t.IsRequest && (t.Carried != nil || !t.isReliedOn)
}

// isAwaited reports whether the message's own sender would get its error.
func (t *Ticket) isAwaited() bool {
	if t != nil && t.Carried != nil {
		return t.Carried.IsAwaited
	}
	return t != nil && t.own != nil || t.needsReply()
}

// isAbandoned reports whether it is a request whose senders have all run out of
// time or been cancelled, even if they have yet to notice.
func (t *Ticket) isAbandoned(clk *clock.Clock) bool {
	if t == nil || !t.IsRequest || t.isReliedOn || t.otherSinks != nil {
		return false
	}
	for w := t.waiters; w != nil; w = w.next {
		if w.isWaiting(clk) {
			return false
		}
	}
	c := t.Carried
	return c == nil || !c.IsAwaited || !c.Deadline.IsZero() && time.Until(c.Deadline) <= 0
}

// newContext makes the context for an attempt. A duplicate could move a request's deadline, so it may have none.
func (t *Ticket) newContext(actor message.Actor, meta *message.Meta, hasDeadline bool, clk *clock.Clock) *message.Context {
	own := t.First
	if own == nil || t.hasStarted {
		own = new(message.Detailed)
	}
	c := own.Init(actor, meta)
	c.Attempt = int32(t.attempts() + 1)
	d := c.Details
	d.Values, d.IsRequest, d.TakesReply = t.values, t.IsRequest, true
	d.IsCancellable = t.needsReply() || t.Carried != nil && t.Carried.IsRevocable
	if t.Sink != nil || t.Watcher != nil || t.Owner != nil {
		d.Of, t.isPrivate = t, false
	}
	if t.Carried != nil {
		d.Deadline = t.Carried.Deadline
	} else if t.IsRequest && t.own != nil && hasDeadline {
		d.Deadline = clk.Calendar(t.own.deadline)
	}
	t.context, t.hasStarted = c, true
	return c
}

// TicketOf returns the ticket of the message whose handler was given c, if it has a Sink, a Watcher or an Owner.
func TicketOf(c *message.Context) *Ticket {
	if c == nil || c.Details == nil {
		return nil
	}
	t, _ := c.Details.Of.(*Ticket)
	return t
}

// IsDone reports whether a message that was accepted has ended.
func (t *Ticket) IsDone() bool {
	if t.mailbox == nil {
		return true
	}
	t.mailbox.lock()
	defer t.mailbox.unlock()
	return t.phase == ended
}
