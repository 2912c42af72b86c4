package mailbox

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sentinel"
)

// Call is a message whose sender waits for the outcome, in one allocation.
type Call struct {
	Ticket Ticket
	waiter Waiter
	first  message.Detailed
}

// Request is a Call with a place for its reply.
type Request[R any] struct {
	Call
	slot reply[R]
}

// NewRequest returns one that has yet to Begin.
func NewRequest[R any]() *Request[R] {
	r := new(Request[R])
	r.Ticket.IsRequest, r.Ticket.reply = true, &r.slot
	return r
}

// Begin prepares a call, before its Ticket is posted. If ctx has no deadline, it waits for
// limit from its acceptance. A witness waits only for the end, and a failure is a dead letter as usual.
func (c *Call) Begin(ctx context.Context, env *Env, from *message.Context, limit time.Duration, isWitness bool) {
	w := &c.waiter
	w.init(env, from)
	w.gone, w.isWitness = ctx.Done(), isWitness
	if deadline, ok := ctx.Deadline(); ok {
		w.deadline = max(env.Clock.From(deadline), 1)
	} else {
		w.limit = limit
	}
	c.Ticket.values, c.Ticket.own, c.Ticket.First = ctx, w, &c.first
}

// ErrExpired is the outcome of a request that was found to have no time left.
var ErrExpired = errors.New("the request expired")

// Outcome waits for a call that has been accepted.
func (c *Call) Outcome(ctx context.Context) error {
	w := &c.waiter
	err := w.Result(ctx)
	if err != ErrExpired { //nolint:errorlint // our own mark
		return err
	}
	why := ctx.Err()
	if why == nil {
		why = context.DeadlineExceeded
	}
	return errGaveUp(w.on.name(), why, w.ticket.hasStarted)
}

func errGaveUp(actor string, why error, mayRun bool) error {
	if mayRun {
		return fmt.Errorf("%w: gave up waiting for %q: %w", sentinel.ErrOutcomeUnknown, actor, why)
	}
	return fmt.Errorf("mailroom: gave up waiting for %q before it started the request: %w", actor, why)
}

// Reply returns the reply of a request whose Outcome was nil.
func (r *Request[R]) Reply(actor string) (value R, err error) {
	t := r.waiter.ticket // the original's, if this was a duplicate
	if !t.hasReplied {
		return value, ErrNoReply(actor)
	}
	if slot, ok := t.reply.(*reply[R]); ok {
		return slot.value, nil
	}
	boxed := t.reply.boxed()
	value, ok := boxed.(R)
	if !ok && (boxed != nil || reflect.TypeFor[R]().Kind() != reflect.Interface) {
		return value, fmt.Errorf("%w: %q replied with %T, not %v", sentinel.ErrNoReply, actor, boxed, reflect.TypeFor[R]())
	}
	return value, nil
}

// ErrNoReply returns the error of a request that an actor has handled without replying.
func ErrNoReply(actor string) error {
	return fmt.Errorf("%w: %q was done with the message without calling Reply", sentinel.ErrNoReply, actor)
}

// withdraw ends a wait that its owner has given up, unless it has ended meanwhile.
func (m *Mailbox[T]) withdraw(w *Waiter, why error) error {
	m.mu.Lock()
	defer m.unlockAndAct()
	if w.isOver.Load() {
		return w.err
	} else if w.sender != nil {
		m.more.senders.Remove(&w.sender.place)
		return fmt.Errorf("%w: %w", m.errLacks(w.sender.place.Lack(), w.sender.place.Key), why)
	}
	t := w.ticket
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
