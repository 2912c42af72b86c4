// Package sleep lets a sender wait for its outcome, within a time limit, with no allocation and seldom a timer.
package sleep

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
)

// Event happens once. One goroutine can wait for it.
type Event struct{ sleeper atomic.Pointer[Sleeper] }

// happened marks such an Event. It never changes.
var happened = new(Sleeper)

// Happen returns who must be woken, or nil. It is the last that its caller does with e, which may be used again at once.
func (e *Event) Happen() *Sleeper { return e.sleeper.Swap(happened) }

// HasHappened reports whether Happen has been called.
func (e *Event) HasHappened() bool { return e.sleeper.Load() == happened }

// IsAwaited reports whether a goroutine has begun to wait. Call it before Happen.
func (e *Event) IsAwaited() bool { return e.sleeper.Load() != nil }

// Pool keeps the sleepers of one system or node, since a channel cannot cross synctest bubbles.
type Pool struct{ sleepers sync.Pool }

// Await returns nil once e has happened, or else why it gave up: ctx, the time, or what came from verdict, which may be nil.
func (p *Pool) Await(ctx context.Context, e *Event, clk *clock.Clock, until clock.Time, verdict <-chan error) (why error) {
	before := e.sleeper.Load()
	if before == happened {
		return nil
	}
	s, ok := p.sleepers.Get().(*Sleeper)
	if !ok {
		s = &Sleeper{woken: make(chan struct{}, 1)}
	}
	e.sleeper.CompareAndSwap(before, s)
	for done := ctx.Done(); why == nil && !e.HasHappened(); {
		switch {
		case !s.wakeBy(clk, until):
			why = context.DeadlineExceeded
		case done == nil && verdict == nil:
			<-s.woken
		default:
			select {
			case <-s.woken:
			case <-done:
				why = ctx.Err()
			case why = <-verdict:
			}
		}
	}
	p.sleepers.Put(s)
	return why
}

// Sleeper is what a goroutine needs in order to wait. A wake-up is only a hint
// to look again, so one Sleeper serves wait after wait, and a late one does no harm.
//
// For the same reason its alarm is never stopped, and is moved only to make it
// earlier. A run of requests with the same time limit thus touches no timer.
type Sleeper struct {
	woken   chan struct{}
	alarm   *time.Timer
	alarmAt atomic.Int64 // a clock.Time; zero once it has rung
}

// Wake can be called on a nil Sleeper.
func (s *Sleeper) Wake() {
	if s == nil {
		return
	}
	select {
	case s.woken <- struct{}{}:
	default:
	}
}

// wakeBy makes sure of a wake-up no later than until. It reports false if that time has come.
func (s *Sleeper) wakeBy(clk *clock.Clock, until clock.Time) bool {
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
		s.Wake()
	})
	return true
}
