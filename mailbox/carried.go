package mailbox

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/supervisor"
)

var errRevoked = fmt.Errorf("%w: its carrier took the message back", sentinel.ErrOutcomeUnknown)

// Revoke takes a carried message back, and cancels its handler. Its sink is not told.
func (t *Ticket) Revoke() {
	if t.mailbox != nil {
		t.mailbox.revoke(t)
	}
}

// Abandon says that the sender of a carried message no longer waits. A request is
// cancelled, and the failure of any other message becomes a dead letter.
func (t *Ticket) Abandon() {
	if t.mailbox != nil {
		t.mailbox.abandon(t)
	}
}

func (m *Mailbox[T]) revoke(t *Ticket) {
	m.mu.Lock()
	defer m.unlockAndAct()
	if t.phase == ended {
		return
	}
	t.isRevoked = true
	m.disclaim(t) // its redelivery is no duplicate
	if t.context != nil {
		t.context.Cancel()
	}
	if t.phase != running {
		defer m.beginSettling()()
		o := outcome{fate: released, err: errRevoked}
		m.remove(t, o)
		m.tellSinks(t, o) // those of its duplicates
	}
}

func (m *Mailbox[T]) abandon(t *Ticket) {
	m.mu.Lock()
	defer m.unlockAndAct()
	t.Carried.IsAwaited = false
	if t.phase != unposted && t.phase != ended && t.isAbandoned(m.env.Clock) {
		m.giveUp(t)
	}
}

// retry puts a failed message back until at: with its carrier, if that will have it.
func (m *Mailbox[T]) retry(s *slot[T], at clock.Time) {
	t := s.ticket
	if t.Carried == nil || t.flow != nil && t.flow.debounceKey.IsSet() { // where a newer one can still replace it
		m.putBack(s, at)
		return
	}
	defer m.beginSettling()()
	attempts, isTaken := t.attempts(), false
	m.unlocked(func() {
		err := guard.Bookkeep(func(ctx context.Context) (err error) {
			isTaken, err = t.Sink.Defer(ctx, time.Now().Add(max(m.env.Clock.Until(at), 0)), attempts)
			return err
		})
		if err != nil {
			isTaken = false
			m.env.Log(slog.LevelWarn, "a carrier could not defer a message, so the mailbox holds it", "actor", m.name(), "error", err)
		}
	})
	t.isRevoked = t.isRevoked || isTaken
	switch {
	case t.isRevoked || m.state.IsClosed:
		m.record(s, outcome{fate: released, err: errRevoked})
	case t.hasExpired: // its asker gave up meanwhile
		m.record(s, outcome{fate: failed, err: ErrExpired})
	default:
		m.putBack(s, at)
	}
}

// handBack ends a message whose key has moved. It goes back to its carrier or, if it has none, on to the new owner.
func (m *Mailbox[T]) handBack(s *slot[T]) {
	t, o := m.track(s), outcome{fate: released, err: message.ErrMoved}
	if t.Watcher != nil {
		defer m.beginSettling()()
		u := m.undelivered(s, nil)
		var err error
		m.unlocked(func() { err = guard.Isolate(func() error { return t.Watcher.Move(u) }) })
		if err != nil {
			o = m.outcomeOf(s, supervisor.Decision{Err: err})
		}
	}
	m.record(s, o)
}

// hasMoved reports whether the message's key has gone to another owner since it came.
func (s *slot[T]) hasMoved() bool { return !s.meta.Lease().IsHeld() }

// HurryMoved ends the retry waits, delays and parks of the keys that have moved, so that their messages go back at once.
func (m *Mailbox[T]) HurryMoved() {
	m.mu.Lock()
	defer m.unlockAndAct()
	for serial, p := range m.extras().parks {
		p.isDiscarded = p.isDiscarded || p.place.hasMoved()
		m.liftIfDiscarded(serial)
	}
	if m.hasFlows && !m.state.IsClosed {
		m.wakeMoved()
	}
	m.hurry((*slot[T]).hasMoved)
}
