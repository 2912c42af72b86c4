package mailbox

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sentinel"
)

// Limit is a rule of your own for when a message may start. Its methods are called
// from the mailbox's workers, several at once, and must not block. A panic in one is a failure of the message.
type Limit[T any] interface {
	// Acquire returns 0 to let a message start. Otherwise the message waits for so long, or until
	// wake is called, and is then offered again. It uses no attempt and no worker, and keeps its place:
	// it holds up its key under [OrderedBy], or the whole of a mailbox that is not [Concurrent].
	Acquire(msg T, wake func()) (wait time.Duration)
	// Release is called once for each Acquire that returned 0: after the attempt, or at once if a later Limit refuses.
	Release(msg T)
}

// Custom is a behaviour of your own. Each mailbox that is given it calls newLimit once.
func Custom[T any](newLimit func() Limit[T]) Behavior {
	return func(c *Config) {
		c.Require(newLimit != nil, "Custom: the function is nil")
		c.Limits = append(c.Limits, newLimit)
	}
}

func (m *Mailbox[T]) makeLimits() error {
	err := guard.Call(func() error {
		for _, given := range m.config.Limits {
			newLimit, _ := given.(func() Limit[T])
			limit := newLimit()
			if limit == nil {
				return errors.New("it returned nil")
			}
			m.more.limits = append(m.more.limits, limit)
		}
		return nil
	})
	if err != nil {
		return sentinel.Invalidf("actor %q: the function of Custom failed: %w", m.name(), err)
	}
	return nil
}

// refusal is the result of a message that a Limit has not let start.
type refusal struct {
	wait    time.Duration
	ticket  atomic.Pointer[Ticket] // once the message waits
	isWoken atomic.Bool
}

func (*refusal) Error() string { return "mailroom: a limit has refused the message" }

// limited is a message that waits for a Limit.
type limited[T any] struct {
	slot[T]
	refusal *refusal
	timer   *time.Timer
}

func (w *worker[T]) handleWithinLimits(c *message.Context) error {
	m, msg, r := w.mailbox, w.current, new(refusal)
	wake := func() { m.wake(r) }
	for _, limit := range m.more.limits {
		r.wait = limit.Acquire(msg, wake)
		if r.wait > 0 {
			return r
		}
		defer limit.Release(msg)
	}
	return m.handle(c, msg)
}

func (m *Mailbox[T]) awaitLimit(s *slot[T], r *refusal) {
	x, t := m.more, s.ticket
	for i := range x.windows {
		x.windows[i].GiveBack(s.at)
	}
	if m.hasFlows {
		m.returnPermits(t, false)
	}
	r.ticket.Store(t)
	if r.isWoken.Load() {
		m.putBack(s, 0)
		return
	}
	m.stopRunning(t, s.lane)
	m.holdLine(s)
	t.enter(awaitingLimit)
	waiting := &limited[T]{slot: *s, refusal: r}
	waiting.at = m.env.Clock.Now().Add(r.wait)
	if waiting.at != clock.Never {
		waiting.timer = time.AfterFunc(r.wait, func() { m.wake(r) })
	}
	if x.limited == nil {
		x.limited = map[*Ticket]*limited[T]{}
	}
	x.limited[t] = waiting
}

func (m *Mailbox[T]) wake(r *refusal) {
	r.isWoken.Store(true)
	m.mu.Lock()
	defer m.unlockAndAct()
	if waiting := m.more.limited[r.ticket.Load()]; waiting != nil && waiting.refusal == r {
		m.endLimitWait(waiting.ticket)
		m.makeReady(&waiting.slot, false)
		m.hasChanged = true
	}
}

func (m *Mailbox[T]) endLimitWait(t *Ticket) {
	if timer := m.more.limited[t].timer; timer != nil {
		timer.Stop()
	}
	delete(m.more.limited, t)
}

// nextUnlimited returns when the first wait for a Limit ends, or any that does by the Horizon. One with no time may be woken now.
func (m *Mailbox[T]) nextUnlimited() clock.Time {
	at := clock.Never
	if m.more != nil {
		for _, waiting := range m.more.limited {
			if waiting.at == clock.Never || waiting.at <= m.state.Horizon {
				return 0
			}
			at = min(at, waiting.at)
		}
	}
	return at
}
