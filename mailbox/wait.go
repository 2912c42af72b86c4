package mailbox

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/deadlock"
	"github.com/mailroom/mailroom/internal/message"
)

// Waiter is a sender that waits for room, or for an outcome.
type Waiter struct {
	env     *Env
	on      tracker
	from    *message.Context        // nil if the sender is no handler
	sleeper atomic.Pointer[sleeper] // &env.over once err is final
	err     error

	wasWatched bool // by the deadlock detector, which may still look at it

	sender *sender // if it waits for room

	// If it waits for an outcome; guarded by the mailbox's lock:
	isWitness  bool
	ticket     *Ticket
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
	w.on, w.ticket, w.next, t.waiters = t.mailbox, t, t.waiters, w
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

func (w *Waiter) isOver() bool { return w.sleeper.Load() == &w.env.over }

// finish ends the wait, and returns who is to be woken, or nil. It is called with the mailbox's lock held.
func (w *Waiter) finish(err error) *sleeper {
	if !w.isWitness {
		w.err = err
	}
	return w.sleeper.Swap(&w.env.over)
}

// Result waits, and returns the error of the send or of its handler.
func (w *Waiter) Result(ctx context.Context) error {
	if w.isOver() {
		return w.err
	}
	s, ok := w.env.sleepers.Get().(*sleeper)
	if !ok {
		s = &sleeper{woken: make(chan struct{}, 1)}
	}
	w.sleeper.CompareAndSwap(nil, s)
	until := clock.Never
	if w.limit > 0 {
		until = w.deadline
	}
	var why error
	if w.from == nil {
		why = w.sleep(ctx, s, until, nil)
	} else {
		why = w.sleepInHandler(ctx, s, until)
	}
	w.env.sleepers.Put(s)
	if why != nil {
		return w.on.withdraw(w, why)
	}
	return w.err
}

// sleepInHandler shows the wait to the deadlock detector once it has lasted a while, which few do.
func (w *Waiter) sleepInHandler(ctx context.Context, s *sleeper, until clock.Time) error {
	detector := &w.env.Detector
	isSuspect := detector.Suspects(w.from.Actor)
	if !isSuspect {
		patience := w.env.Clock.Now().Add(deadlock.Patience)
		if err := w.sleep(ctx, s, min(until, patience), nil); err == nil || until <= patience || ctx.Err() != nil {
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
	return w.sleep(ctx, s, until, verdict)
}

// sleep returns nil once the wait is over, or else why it gave up.
func (w *Waiter) sleep(ctx context.Context, s *sleeper, until clock.Time, verdict <-chan error) error {
	done := ctx.Done()
	for !w.isOver() {
		if !s.wakeBy(w.env.Clock, until) {
			return context.DeadlineExceeded
		}
		if done == nil && verdict == nil {
			<-s.woken
			continue
		}
		select {
		case <-s.woken:
		case <-done:
			return ctx.Err()
		case err := <-verdict:
			return err
		}
	}
	return nil
}

// sleeper is what a goroutine needs in order to wait. A wake-up is only a hint
// to look again, so one sleeper serves wait after wait, and a late one does no harm.
//
// For the same reason its alarm is never stopped, and is moved only to make it
// earlier. A run of requests with the same time limit thus touches no timer.
type sleeper struct {
	woken   chan struct{}
	alarm   *time.Timer
	alarmAt atomic.Int64 // a clock.Time; zero once it has rung
}

// wake can be called on a nil sleeper.
func (s *sleeper) wake() {
	if s == nil {
		return
	}
	select {
	case s.woken <- struct{}{}:
	default:
	}
}

// wakeBy makes sure of a wake-up no later than until. It reports false if that time has come.
func (s *sleeper) wakeBy(clk *clock.Clock, until clock.Time) bool {
	if at := clock.Time(s.alarmAt.Load()); until == clock.Never || at != 0 && at <= until {
		return true
	}
	left := clk.Until(until)
	if left <= 0 {
		return false
	}
	s.alarmAt.Store(int64(until))
	if s.alarm != nil {
		s.alarm.Reset(left)
		return true
	}
	s.alarm = time.AfterFunc(left, func() {
		s.alarmAt.Store(0)
		s.wake()
	})
	return true
}

// lock is that of a mailbox. It wakes a sender only once it is free, since that takes longer than all else that is done with it.
type lock struct {
	sync.Mutex
	toWake *sleeper
}

func (l *lock) wakeSoon(s *sleeper) {
	l.toWake.wake()
	l.toWake = s
}

// Unlock implements sync.Locker.
func (l *lock) Unlock() {
	s := l.toWake
	if s != nil {
		l.toWake = nil
	}
	l.Mutex.Unlock()
	s.wake()
}
