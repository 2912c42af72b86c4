package mailbox

import (
	"context"
	"fmt"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/deadlock"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/permits"
	"github.com/mailroom/mailroom/internal/sentinel"
)

// Untyped is a [Mailbox] of any type of message.
type Untyped interface {
	deadlock.Target

	PostAny(msg any, a Arrival) (*Waiter, error)
	EntityKey(msg any) (string, error)
	FlowKey(msg any) string
	TurnAway(msg any, a Arrival, cause error)
	Refuse(sink message.Sink, cause error)
	Replay(ctx context.Context, serial string, msg any, a Arrival, isCarried bool) (taken bool, err error)
	Unpark(serial string)
	HurryMoved()
	Share(ctx context.Context, boards permits.Boards)
	Detach(c *message.Context) (work *message.Context, done func(error))
	OriginalBatch(c *message.Context) (batch any, isCarried bool)

	Stash(c *message.Context, maxEntities int) error
	Unstash(owner *message.Key)
	DeferReply(c *message.Context) (give func(message.Reply, error), err error)
	Withdraw(c *message.Context)
	EndAsides(owner *message.Key, isStop bool)
	IsOvertaking(key string) bool

	KeepKey(key string)
	ReleaseKey(key string)

	Set(State)
	CloseIfUnchanged(Status) bool
	RefuseSenders()
	Disown() (wasRunning bool)
	Sweep()

	Status() Status
	Handlers() []*message.Context
	Ledger() Ledger
	TryPending() (int64, bool)
	Survey() Survey
}

// State is what a mailbox's Owner decides.
type State struct {
	Actor message.Actor // whose handlers run; nil between two incarnations
	// Blocker is the lifecycle work that has the actor to itself, or that must end before messages start.
	Blocker *message.Context
	// Insiders is set while the actor drains. Only they can then send to it.
	Insiders interface{ Contains(message.Actor) bool }
	Horizon  clock.Time // of the drain, which waits for no message that is due later
	Held     Cause      // why no message may start, if none may

	IsWatched    bool // see [Owner]
	IsRestarting bool // and that is waiting for the handlers
	IsRefusing   bool // it accepts nothing more
	IsClosed     bool // and what it has is for Sweep
	IsFinished   bool // its chain of stages is, so what is left is dropped
	HasFailed    bool // its supervisor is stopping it
}

func (s *State) isWorking() bool  { return s.Held == 0 && s.Actor != nil && !s.IsClosed }
func (s *State) isDraining() bool { return s.Insiders != nil }

// admits reports whether an arrival may enter.
func (s *State) admits(from *message.Context, isInside bool) bool {
	return !s.IsRefusing && (s.Insiders == nil || isInside || from.IsRunning() && s.Insiders.Contains(from.Actor))
}

// Set changes the state. It does not call the Owner, which may hold its own lock.
func (m *Mailbox[T]) Set(s State) {
	m.mu.Lock()
	defer m.unlockAndAct()
	s.IsClosed = s.IsClosed || m.state.IsClosed
	s.IsRefusing = s.IsRefusing || s.IsClosed
	narrows := s.IsRefusing || s.Insiders != m.state.Insiders
	beginsDrain, resumes := s.isDraining() && !m.state.isDraining(), s.isWorking() && !m.state.isWorking()
	m.state = s
	if beginsDrain && m.config.DebounceKey != nil && !s.IsClosed {
		m.flushBursts()
	}
	if resumes && m.hasFlows {
		m.wantAgain()
	}
	if !s.isWorking() {
		m.interruptSpan()
	}
	if narrows && m.hasWaits {
		m.refuseSenders(func(one *sender) bool { return !s.admits(one.from, one.isInside) })
	}
	m.hasChanged = false
}

// Status is what an Owner needs to know in order to drain or restart.
type Status struct {
	IsBusy   bool // it has a worker
	Pending  int64
	NextWork clock.Time // when a message could next start if nothing held the mailbox, or else a time no later than the Horizon
	accepted int64
}

// Status does not call the Owner.
func (m *Mailbox[T]) Status() Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	s := Status{IsBusy: m.workers != nil, Pending: m.pending(), accepted: m.ledger.Accepted}
	s.NextWork = clock.Never
	if s.Pending > 0 {
		s.NextWork = min(m.nextStart(true), m.nextDue(), m.nextUnlimited(), m.nextPermit())
	}
	return s
}

// CloseIfUnchanged closes the mailbox, unless it has accepted a message since it had that Status.
func (m *Mailbox[T]) CloseIfUnchanged(s Status) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ledger.Accepted == s.accepted && m.workers == nil {
		m.state.IsClosed, m.state.IsRefusing = true, true
	}
	return m.state.IsClosed
}

// ErrStopped returns the error of a send to an actor that takes no more.
func ErrStopped(name string, hasFailed bool) error {
	if hasFailed {
		return fmt.Errorf("%w: %q was stopped by its supervisor", sentinel.ErrStopped, name)
	}
	return fmt.Errorf("%w: %q takes no more messages", sentinel.ErrStopped, name)
}

func (m *Mailbox[T]) errStopped() error { return ErrStopped(m.owner.Name(), m.state.HasFailed) }
