package mailbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sentinel"
)

// Call is a message whose sender waits for the outcome.
type Call struct {
	Ticket Ticket
	waiter Waiter
}

// NewCall returns one whose Ticket is to be posted. If ctx has no deadline, it waits for
// limit from its acceptance. A witness waits only for the end, and a failure is a dead letter as usual.
func (e *Env) NewCall(ctx context.Context, from *message.Context, limit time.Duration, isWitness bool) *Call {
	c := fromPool[Call](&e.calls)
	w := &c.waiter
	w.init(e, from)
	w.gone, w.isWitness = ctx.Done(), isWitness
	if deadline, ok := ctx.Deadline(); ok {
		w.deadline = max(e.Clock.From(deadline), 1)
	} else {
		w.limit = limit
	}
	c.Ticket.values, c.Ticket.own, c.Ticket.isPrivate = ctx, w, true
	return c
}

// ErrExpired is the outcome of a request that was found to have no time left.
var ErrExpired = errors.New("the request expired")

// Outcome waits for a call that has been accepted, and returns its reply if it has one. The Call must not be used again.
func (c *Call) Outcome(ctx context.Context) (message.Reply, error) {
	w := &c.waiter
	switch err := w.Result(ctx); {
	case err == ErrExpired: //nolint:errorlint // our own mark
		why := ctx.Err()
		if why == nil {
			why = context.DeadlineExceeded
		}
		return nil, errGaveUp(w.on.name(), why, w.awaited().hasStarted)
	case err != nil || w.ticket == nil:
		return nil, err
	}
	reply, env := w.awaited().reply, w.env // the original's, if this was a duplicate
	if c.Ticket.isSpent && !w.wasWatched {
		*c = Call{}
		env.calls.Put(c)
	}
	return reply, nil
}

func errGaveUp(actor string, why error, mayRun bool) error {
	if mayRun {
		return fmt.Errorf("%w: gave up waiting for %q: %w", sentinel.ErrOutcomeUnknown, actor, why)
	}
	return fmt.Errorf("mailroom: gave up waiting for %q before it started the request: %w", actor, why)
}

// withdraw ends a wait that its owner has given up, unless it has ended meanwhile.
func (m *Mailbox[T]) withdraw(w *Waiter, why error) error {
	m.mu.Lock()
	defer m.unlockAndAct()
	if w.isOver() {
		return w.err
	} else if w.sender != nil {
		m.more.senders.Remove(&w.sender.place)
		return fmt.Errorf("%w: %w", m.errLacks(w.sender.place.Lack(), w.sender.place.Key), why)
	}
	t := w.awaited()
	t.removeWaiter(w)
	if t.Carried != nil || !t.IsRequest || t.isReliedOn || t.waiters != nil || t.otherSinks != nil {
		return errGaveUp(m.name(), why, true)
	}
	m.giveUp(t)
	return errGaveUp(m.name(), why, t.hasStarted)
}

// giveUp ends a request that nobody waits for, or cancels its handler.
func (m *Mailbox[T]) giveUp(t *Ticket) {
	if t.phase != running {
		m.expire(t)
		return
	}
	t.hasExpired = true
	m.disclaim(t) // a later duplicate must not share a cancelled run
	if t.context != nil {
		t.context.Cancel()
	}
}

// expire ends a request that is not in a handler. Its sink is told afterwards, so that the caller keeps the lock.
func (m *Mailbox[T]) expire(t *Ticket) {
	o := outcome{fate: failed, err: ErrExpired}
	m.remove(t, o)
	if t.hasSinks() {
		m.inBackground(func() { m.tellSinks(t, o) })
	}
}
