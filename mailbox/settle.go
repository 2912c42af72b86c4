package mailbox

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/scope"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/supervisor"
)

// attempt is one run of a handler, as one of its messages saw it.
type attempt struct {
	context  *message.Context
	err      error
	reply    message.Reply
	panicked bool
	retryAt  clock.Time // which the members of a batch share, so that they come back together and in order

	isMoot        bool // the message has expired or been revoked
	isInTheWay    bool // a restart is waiting for the handler
	hasLapsed     bool // its node has lost the shared permits under which it ran
	hasBeenRaised bool // the actor has been restarted or stopped for this run
}

// settle decides what becomes of the messages that a handler has just run. It returns with the lock held.
func (w *worker[T]) settle(err error, panicked bool) {
	m, c := w.mailbox, w.runningContext()
	var none T
	w.current, w.batch = none, nil
	if !m.mu.TryLock() {
		m.returning.Add(1)
		m.mu.Lock()
		m.returning.Add(-1)
	}
	m.endSpan(w)
	w.context = nil
	if w.detached != nil {
		err = w.awaitDetached(err)
	}
	c.Returned()

	var run attempt
	run.context, run.err, run.panicked, run.reply = c, err, panicked, c.TakeReply()
	if wish := m.takeWish(c); wish != nil {
		defer wish.owner.CountAside(-1)
		if err == nil && len(w.taken) > 0 && !w.taken[0].ticket.isMoot() {
			w.setAside(wish, c)
			return
		}
	}
	all, results := w.taken, resultsOf(err, c)
	for i := 0; len(w.taken) > 0; i++ {
		if results != nil {
			run.err = results[i]
		}
		w.settleFirst(&run)
	}
	clear(all)
	w.taken = all[:0]
	c.Cancel()
}

// setAside is settle for a handler that has stashed its message, or deferred its reply.
func (w *worker[T]) setAside(wish *aside[T], c *message.Context) {
	s := w.taken[0]
	clear(w.taken)
	if w.taken = w.taken[:0]; s.ticket != nil {
		s.ticket.context = nil
	}
	if wish.isStash {
		defer c.Cancel()
	}
	w.mailbox.setAside(&s, wish, c)
}

// isMoot reports whether a running message has expired or been revoked. t may be nil.
func (t *Ticket) isMoot() bool { return t != nil && (t.hasExpired || t.isRevoked) }

// resultsOf returns the result of each message of a batch, or nil if err stands for all.
func resultsOf(err error, c *message.Context) []error {
	verdict, ok := err.(*scope.Verdict) //nolint:errorlint // wrapped, it is a stage's own failure
	if !ok || c.Batch() == nil {
		return nil
	}
	if n := len(c.Batch()); len(verdict.Results) != n {
		return slices.Repeat([]error{sentinel.Invalidf("the handler gave %d Results for a batch of %d", len(verdict.Results), n)}, n)
	}
	return verdict.Results
}

// settleFirst settles the first message that the worker has. It may release the
// lock for a time, and a stop may then take the message instead.
func (w *worker[T]) settleFirst(run *attempt) {
	m, s := w.mailbox, &w.taken[0]
	t := s.ticket
	run.isMoot = t.isMoot() || run.err != nil && t.isAbandoned(m.env.Clock)

	var d supervisor.Decision
	hasMoved := run.err == message.ErrMoved //nolint:errorlint // our own mark
	if !hasMoved && (run.err != nil || !run.isMoot && m.supervisor.WatchesSuccess()) {
		t = m.track(s)
		_, isLimited := run.err.(*refusal) //nolint:errorlint // our own mark
		t.hasRun = t.hasRun || !isLimited
		t.hasStarted, t.First = t.hasRun, nil // that context is used up
		d = w.askSupervisor(run)
		if w.isDisowned {
			return
		}
	}
	w.taken = w.taken[1:]
	if t != nil {
		t.context, t.reply = nil, run.reply
	}
	switch {
	case hasMoved && !run.isMoot:
		m.handBack(s)
	case t == nil:
		tellHandled(s.meta)
		m.conclude(nil, s.lane, outcome{fate: handled})
	case t.isRevoked:
		m.record(s, outcome{fate: released, err: errRevoked})
	case t.hasExpired || (run.isMoot || d.Retry) && t.isAbandoned(m.env.Clock):
		m.record(s, outcome{fate: failed, err: ErrExpired})
	case d.Retry && t.flow != nil && t.flow.isSuperseded:
		m.record(s, outcome{fate: dropped, err: errSuperseded})
	case d.Retry:
		if refusal, isLimited := run.err.(*refusal); isLimited { //nolint:errorlint // our own mark
			m.awaitLimit(s, refusal)
		} else {
			m.retry(s, run.nextAttempt(m.env.Clock, d))
		}
	case t.isPrivate && !t.hasRun && !t.hasSinks():
		isOurs := t.values == nil // or its sender uses it again
		if t.lacksSink {
			tellHandled(s.meta)
		}
		t.isSpent = true
		if m.conclude(t, s.lane, outcome{fate: handled}); isOurs {
			*t = Ticket{}
			m.more.spareTickets.put(t, &m.pools.tickets)
		}
	default:
		m.record(s, m.outcomeOf(s, d))
	}
}

// askSupervisor runs user code, so it releases the lock meanwhile. It leaves the
// first message with its new history, and decoded afresh if it has failed.
func (w *worker[T]) askSupervisor(run *attempt) (d supervisor.Decision) {
	m, s := w.mailbox, w.taken[0]
	history, hooks := s.ticket.History.Clone(), run.context.Beside()
	hooks.Meta, hooks.Attempt = s.meta, int32(history.Attempts+1)
	run.isInTheWay = m.state.IsRestarting && !run.panicked
	run.hasLapsed = run.context.HasLapsed() && !run.panicked
	w.context = hooks
	m.unlocked(func() {
		d = m.decide(hooks, run, history, s.msg)
		if d.Retry {
			s.msg, d = afresh(&s, d)
		}
	})
	hooks.Returned()
	w.context = nil
	if !w.isDisowned {
		s.ticket.History, w.taken[0].msg = history, s.msg
	}
	return d
}

// afresh returns the value for a message's next attempt. If its codec fails this time, there is none.
func afresh[T any](s *slot[T], d supervisor.Decision) (T, supervisor.Decision) {
	value, err := s.meta.Fresh()
	if err != nil {
		return s.msg, supervisor.Decision{Err: fmt.Errorf("mailroom: the message could not be decoded for a retry: %w", err)}
	} else if fresh, ok := value.(T); ok {
		return fresh, d
	}
	return s.msg, d
}

var errSuperseded = errors.New("mailroom: the message was not tried again, since a newer one of its key has come due")

// errTurnedAway marks the decision on a message that a finished chain did not take.
var errTurnedAway = fmt.Errorf("%w: %w", sentinel.ErrStopped, scope.ErrFinished)

// decide asks the policies what follows a run, and has the actor restarted or stopped if they say so.
func (m *Mailbox[T]) decide(hooks *message.Context, run *attempt, history *supervisor.History, msg T) (d supervisor.Decision) {
	failure := run.err
	if _, isLimited := failure.(*refusal); isLimited { //nolint:errorlint // our own mark
		return supervisor.Decision{Retry: true}
	} else if failure == scope.ErrFinished { //nolint:errorlint // a wrapped one comes from some other chain
		if last := history.Last(); last != nil {
			return supervisor.Decision{Err: last} // it gets no retry, but it did fail
		}
		return supervisor.Decision{Directive: supervisor.Ignore, Err: errTurnedAway}
	}
	isMoot, isInTheWay, hasLapsed := run.isMoot && !run.panicked, run.isInTheWay, run.hasLapsed // or every run would be on the heap
	err := guard.Isolate(func() error {
		later, isPutBack := errors.AsType[*scope.NotNow](failure)
		switch {
		case failure == nil:
			m.supervisor.Succeeded(hooks, history, msg)
		case isPutBack:
			d = supervisor.Decision{Retry: true, Wait: later.Wait, OwnWait: true}
		case isInTheWay && (errors.Is(failure, sentinel.ErrDeadlock) || hooks.Err() != nil):
			d.Retry = true // the restart caused it, so it is no attempt
		case hasLapsed && !isMoot:
			d.Retry = true // nor is this
		case isMoot && (errors.Is(failure, context.Canceled) || errors.Is(failure, context.DeadlineExceeded)):
			d.Err = failure // it is only the cancellation, which is no news for the policies
		default:
			d = m.supervisor.Failed(hooks, history, msg, failure)
		}
		return nil
	})
	if err != nil {
		d = supervisor.Decision{Err: errors.Join(failure, fmt.Errorf("a supervisor's callback failed: %w", err))}
	}
	if run.isMoot && run.panicked {
		m.env.Log(slog.LevelError, "a handler panicked after its message was given up", "actor", m.owner.Name(), "error", failure)
	}
	if m.config.IsListener {
		d.Directive = m.directListener(d, run)
	}
	needsFreshState := d.Restart || run.panicked && m.config.IsStateful
	if !run.hasBeenRaised && (needsFreshState || d.Directive == supervisor.Stop || d.Directive == supervisor.Escalate) {
		run.hasBeenRaised = true
		m.owner.Raise(hooks, d.Directive, needsFreshState, failure)
	}
	return d
}

func (run *attempt) nextAttempt(clk *clock.Clock, d supervisor.Decision) clock.Time {
	switch {
	case d.Wait == 0:
		return 0
	case d.OwnWait:
		return clk.Now().Add(d.Wait)
	case run.retryAt == 0:
		run.retryAt = clk.Now().Add(d.Wait)
	}
	return run.retryAt
}

func (m *Mailbox[T]) outcomeOf(s *slot[T], d supervisor.Decision) outcome {
	switch t := s.ticket; {
	case d.Err == nil:
		return outcome{fate: handled}
	case d.Err == errTurnedAway && t.Carried != nil: //nolint:errorlint // our own mark
		return outcome{fate: released, err: d.Err}
	case d.Directive == supervisor.Ignore && !t.needsReply():
		return outcome{fate: dropped, err: d.Err, isIgnored: true}
	case d.Directive == supervisor.DeadLetter || d.Directive == supervisor.Park:
		return outcome{fate: dead, err: d.Err, parks: d.Directive == supervisor.Park && m.hasOrder(s)}
	case t.isAwaited() || m.config.IsListener:
		return outcome{fate: failed, err: d.Err}
	}
	return outcome{fate: dead, err: d.Err}
}

// hasOrder reports whether later messages must wait for this one.
func (m *Mailbox[T]) hasOrder(s *slot[T]) bool { return s.lane != nil || m.config.isSerial() }
