package supervisor

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/guard"
)

// PanicError is the failure that a panic or runtime.Goexit in user code
// becomes. Its Value is what was passed to panic, and Stack is where.
type PanicError = guard.PanicError

// Matcher picks errors. Any predicate will do.
type Matcher func(error) bool

// Is matches the errors for which errors.Is finds target.
func Is(target error) Matcher {
	return func(err error) bool { return errors.Is(err, target) }
}

// As matches the errors for which errors.As finds an E.
func As[E error]() Matcher {
	return func(err error) bool {
		_, ok := errors.AsType[E](err)
		return ok
	}
}

// Panics matches a panic or runtime.Goexit.
func Panics() Matcher { return As[*PanicError]() }

// Any matches every error.
func Any() Matcher { return func(error) bool { return true } }

// Directive is what [On] does with an error. All but Restart end the message's attempts.
type Directive uint8

const (
	// Report is what happens when no rule matches: the error goes to the waiting
	// sender, or else the message becomes a dead letter.
	Report Directive = iota
	// Ignore drops the message. A sender that waits with Confirm gets nil; a
	// requester still gets the error, since there is no reply.
	Ignore
	// DeadLetter makes the message a dead letter, even if a waiting sender is
	// told of the error too.
	DeadLetter
	// Park is DeadLetter that also holds up the message's key, or the whole of a
	// default mailbox, until the letter is replayed or discarded.
	Park
	// Restart gives the actor fresh state. The error goes on outwards, so an
	// earlier Retry runs the message again on that state.
	Restart
	// Stop ends the actor. Its queued messages become dead letters.
	Stop
	// Escalate suspends the actor and hands the error to its parent's rules. If
	// none matches, the parent restarts. An actor with no parent stops.
	Escalate
)

type rule struct {
	match Matcher
	do    Directive
}

// On applies a directive to the errors that match.
func On(match Matcher, do Directive) Policy {
	return func(s *Supervisor) {
		s.require(match != nil, "On: the matcher is nil")
		s.require(do >= Ignore && do <= Escalate, "On: %d is not a directive", do)
		if n := len(s.layers); n == 0 || s.layers[n-1].rules == nil {
			s.layers = append(s.layers, layer{})
		}
		last := &s.layers[len(s.layers)-1]
		last.rules = append(last.rules, rule{match, do})
	}
}

// HasRule reports whether some [On] has this directive.
func (s *Supervisor) HasRule(do Directive) bool {
	return slices.ContainsFunc(s.layers, func(l layer) bool {
		return slices.ContainsFunc(l.rules, func(r rule) bool { return r.do == do })
	})
}

// Action is what a [Custom] policy does about a failure. The zero value passes the error on outwards.
type Action struct {
	Retry bool          // run the message again,
	Wait  time.Duration // after so long
	Do    Directive     // as for [On]. With Retry, only Restart counts
}

// Custom is a policy of your own. decide is called for each failure that the policies after it
// have passed on, with how many of the message's attempts have failed. It may be called from several
// goroutines at once. It cannot retry a [Permanent] error. T is as for [OnFailure].
func Custom[T any](decide func(ctx context.Context, msg T, err error, failures int) Action) Policy {
	return func(s *Supervisor) {
		s.require(decide != nil, "Custom: the function is nil")
		s.hookTypes = append(s.hookTypes, reflect.TypeFor[T]())
		s.layers = append(s.layers, layer{custom: func(ctx context.Context, msg any, err error, failures int) Action {
			typed, _ := msg.(T)
			return decide(ctx, typed, err, failures)
		}})
	}
}
