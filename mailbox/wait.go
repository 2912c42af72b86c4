package mailbox

import (
	"context"
	"sync"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/deadlock"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sleep"
)

// Waiter is a sender that waits for room, or for an outcome.
type Waiter struct {
	env  *Env
	on   tracker
	from *message.Context // nil if the sender is no handler
	end  sleep.Event      // after which err is final
	err  error

	wasWatched bool // by the deadlock detector, which may still look at it

	sender *sender // if it waits for room

	// If it waits for an outcome; guarded by the mailbox's lock:
	isWitness  bool
	ticket     *Ticket
	burst      *burst // in which that has been replaced, if it has
	prev, next *Waiter
	gone       <-chan struct{} // the sender's context
	deadline   clock.Time
	limit      time.Duration // sets the deadline on acceptance; zero if the context has one
}

func (w *Waiter) init(env *Env, from *message.Context) {
	if w.env = env; from.Waiter() != nil {
		w.from = from
	}
}

// addWaiter starts a sender's wait for the outcome of t. w may be nil.
func (t *Ticket) addWaiter(w *Waiter) {
	if w == nil {
		return
	}
	if w.limit > 0 {
		w.deadline = w.env.Clock.Now().Add(w.limit)
	}
	if w.isWitness && t.own == w {
		t.own = nil
	}
	w.on = t.mailbox
	w.ticket, w.next, t.waiters = t, t.waiters, w
	if w.next != nil {
		w.next.prev = w
	}
}

func (t *Ticket) removeWaiter(w *Waiter) {
	if w.prev == nil {
		t.waiters = w.next
	} else {
		w.prev.next = w.next
	}
	if w.next != nil {
		w.next.prev = w.prev
	}
	if t.own == w {
		t.own = nil
	}
}

func (w *Waiter) isWaiting(clk *clock.Clock) bool {
	select {
	case <-w.gone:
		return false
	default:
		return clk.Now() < w.deadline
	}
}

func (w *Waiter) isOver() bool { return w.end.HasHappened() }

// finish ends the wait, and returns who is to be woken, or nil. It is called with the mailbox's lock held.
func (w *Waiter) finish(err error) *sleep.Sleeper {
	if !w.isWitness {
		w.err = err
	}
	return w.end.Happen()
}

// Result waits, and returns the error of the send or of its handler.
func (w *Waiter) Result(ctx context.Context) error {
	until := clock.Never
	if w.limit > 0 {
		until = w.deadline
	}
	var why error
	if w.from == nil || w.isOver() {
		why = w.env.sleepers.Await(ctx, &w.end, w.env.Clock, until, nil)
	} else {
		why = w.sleepInHandler(ctx, until)
	}
	if why != nil {
		return w.on.withdraw(w, why)
	}
	return w.err
}

// sleepInHandler shows the wait to the deadlock detector once it has lasted a while, which few do.
func (w *Waiter) sleepInHandler(ctx context.Context, until clock.Time) error {
	detector := &w.env.Detector
	isSuspect := detector.Suspects(w.from.Actor)
	if !isSuspect {
		patience := w.env.Clock.Now().Add(deadlock.Patience)
		if err := w.env.sleepers.Await(ctx, &w.end, w.env.Clock, min(until, patience), nil); err == nil || until <= patience || ctx.Err() != nil {
			return err
		}
	}
	verdict := make(chan error, 1)
	if by := w.from.Waiter(); by != nil {
		w.wasWatched = true
		defer detector.Watch(&deadlock.Wait{By: by, Actor: w.from.Actor, On: w.on, Subject: w, Verdict: verdict})()
	}
	if isSuspect {
		detector.Check()
	}
	return w.env.sleepers.Await(ctx, &w.end, w.env.Clock, until, verdict)
}

// lock is that of a mailbox. It wakes a sender only once it is free, since that takes longer than all else that is done with it.
type lock struct {
	sync.Mutex
	toWake *sleep.Sleeper
}

func (l *lock) wakeSoon(s *sleep.Sleeper) {
	l.toWake.Wake()
	l.toWake = s
}

// Unlock implements sync.Locker.
func (l *lock) Unlock() {
	s := l.toWake
	if s != nil {
		l.toWake = nil
	}
	l.Mutex.Unlock()
	s.Wake()
}
