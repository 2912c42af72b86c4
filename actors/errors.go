package actors

import (
	"context"
	"fmt"
	"strings"

	"github.com/mailroom/mailroom/internal/process"
	"github.com/mailroom/mailroom/internal/sentinel"
)

var (
	// ErrStopped says that the actor or system takes no more messages.
	ErrStopped = sentinel.ErrStopped
	// ErrMailboxFull says that a mailbox had no room for the message.
	ErrMailboxFull = sentinel.ErrMailboxFull
	// ErrNoHandler says that nothing handles the message's type.
	ErrNoHandler = sentinel.ErrNoHandler
	// ErrNoReply says that the handler gave no reply of the type asked for.
	ErrNoReply = sentinel.ErrNoReply
	// ErrDeadlock says that a wait could never have ended.
	ErrDeadlock = sentinel.ErrDeadlock
	// ErrOutcomeUnknown says that a wait ended while its message may have run, or still may.
	ErrOutcomeUnknown = sentinel.ErrOutcomeUnknown
	// ErrUnknownNode says that no node has the name given to To.
	ErrUnknownNode = sentinel.ErrUnknownNode
	// ErrNodeLost says that the node which had the message has gone. It is an unknown outcome.
	ErrNodeLost = fmt.Errorf("%w: node lost", ErrOutcomeUnknown)
	// ErrTooLarge says that a message or reply is over the limit for leaving the process.
	ErrTooLarge = sentinel.ErrTooLarge
	// ErrNameTaken says that an actor name, wire name or handled type is in use.
	ErrNameTaken = sentinel.ErrNameTaken
	// ErrInvalid says that a setting, option or message cannot be used as given.
	ErrInvalid = sentinel.ErrInvalid
	// ErrWaiting is what [System.Health] gives when messages wait for a build that takes
	// them, as they may during a deploy, and that nothing else is wrong.
	ErrWaiting = sentinel.ErrWaiting
	// ErrMissed says that a listener was ended because it, or its node, did not keep up; see [Listen].
	ErrMissed = sentinel.ErrMissed
	// ErrRestartLimit says that an actor stopped because it passed supervisor.MaxRestarts.
	ErrRestartLimit = sentinel.ErrRestartLimit
)

// RegisterError gives a sentinel error a name, so that errors.Is still finds it
// in the error of a handler in another process. Both sides must register it.
func RegisterError(s *System, name string, sentinel error) error {
	return s.core().Types().RegisterError(name, sentinel)
}

// StopError is what Shutdown, Close and Stop return when they could not finish cleanly.
type StopError struct {
	Stuck   []string     // the actors whose code was still running when time ran out
	Letters []DeadLetter // the messages that were left
	Errs    []error      // of the context, if it cut the drain short, and of stop hooks
}

func (e *StopError) Error() string {
	var parts []string
	if len(e.Stuck) > 0 {
		parts = append(parts, "still running: "+someNames(e.Stuck))
	}
	if len(e.Letters) > 0 {
		var names []string
		for i, l := range e.Letters {
			if i == 0 || l.Actor != e.Letters[i-1].Actor {
				names = append(names, l.Actor)
			}
		}
		parts = append(parts, fmt.Sprintf("%d unhandled, now dead letters of %s", len(e.Letters), someNames(names)))
	}
	for _, err := range e.Errs[:min(len(e.Errs), namesShown)] {
		parts = append(parts, err.Error())
	}
	return "mailroom: stopped with work left: " + strings.Join(parts, "; ")
}

// Unwrap returns Errs.
func (e *StopError) Unwrap() []error { return e.Errs }

const namesShown = 10

func someNames(names []string) string {
	if len(names) > namesShown {
		return fmt.Sprintf("%q and %d more", names[:namesShown], len(names)-namesShown)
	}
	return fmt.Sprintf("%q", names)
}

func stop(ctx context.Context, p *process.Process) error {
	result, err := p.Stop(ctx)
	if result != nil {
		return (*StopError)(result)
	}
	return err
}
