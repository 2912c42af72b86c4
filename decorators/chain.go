// Package decorators wraps a plain function in stages: filters, limits, retries
// and more. It needs no actor system, and its result is again a plain function.
//
//	send, err := decorators.For[Mail]().
//		Where(polite).
//		Retry(3, supervisor.Delays(15*time.Second)).
//		Concurrent(10).
//		Build(sendMail)
//
// Stages run in the order written, errors pass back in reverse, and any stage
// may appear twice. A message that a stage filters out returns nil. Every wait
// ends with its context. Stages that change the message's type are functions,
// since a method cannot add a type parameter.
//
// A stage parks the calling goroutine. Where a subscription's mailbox has a twin
// of it, prefer that, which parks only the message.
package decorators

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/scope"
	"github.com/mailroom/mailroom/internal/sentinel"
)

// Handler is what a chain wraps, and what it returns.
type Handler[T any] = func(context.Context, T) error

// Chain is a list of stages that takes an In and hands on an Out. Start one with
// [For]. Adding a stage makes a new Chain, and each Build has its own counters,
// keys and limits, so a Chain can be shared and built again.
type Chain[In, Out any] struct {
	wrap func(Handler[Out]) Handler[In]
	traits
}

// traits is what Build needs to know about the stages.
type traits struct {
	stages   int
	problems []error
	finishes bool   // a stage can finish the chain
	detaches bool   // a stage returns before the handler has run
	notOnce  string // a stage under which one call is not one run of the handler
	lifted   bool   // the next stage has a plain function, which is taken not to wait
	loop     *Loop  // on which the end of the chain is known to run

	sharesResults bool // a stage gives one call the result of another
}

// ErrInvalid is matched by the error of Build for a stage that cannot be used as given.
// It is actors.ErrInvalid.
var ErrInvalid = sentinel.ErrInvalid

// For starts a chain for messages of type T.
func For[T any]() Chain[T, T] {
	return Chain[T, T]{wrap: func(h Handler[T]) Handler[T] { return h }}
}

// Build wraps h in the stages. The result is safe for concurrent use if h is.
func (c Chain[In, Out]) Build(h Handler[Out]) (Handler[In], error) {
	err := errors.Join(slices.Concat(c.problems, []error{
		need(c.wrap != nil, "start a chain with For"),
		need(h != nil, "the handler is nil"),
	})...)
	var built Handler[In]
	if err == nil {
		if c.detaches {
			h = afterTurn(h)
		}
		err = guard.Call(func() error { built = guard.CheckedHandler(c.wrap(h)); return nil })
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	if c.finishes {
		built = untilFinished(built)
	}
	return built, nil
}

// MustBuild is Build that panics on an error.
func (c Chain[In, Out]) MustBuild(h Handler[Out]) Handler[In] {
	built, err := c.Build(h)
	if err != nil {
		panic(err)
	}
	return built
}

// Use adds a stage of your own. It is called once for each Build. The handler
// that it returns must give next its context, or one derived from it.
func (c Chain[In, Out]) Use(stage func(next Handler[Out]) Handler[Out]) Chain[In, Out] {
	return Use(c, stage)
}

// Use is [Chain.Use] for a stage that changes the message's type.
func Use[In, Mid, Out any](c Chain[In, Mid], stage func(next Handler[Out]) Handler[Mid]) Chain[In, Out] {
	c.loop = nil
	return extendWaiting(c, "Use", given(stage != nil), func(next Handler[Out]) Handler[Mid] {
		h := stage(next)
		if h == nil {
			panic("a stage given to Use returned a nil handler")
		}
		return h
	})
}

func extend[In, Mid, Out any](c Chain[In, Mid], name string, problem error, stage func(Handler[Out]) Handler[Mid]) Chain[In, Out] {
	longer := Chain[In, Out]{traits: c.traits}
	if longer.stages++; problem != nil {
		longer.problems = append(slices.Clip(c.problems), fmt.Errorf("stage %d, %s: %w", longer.stages, name, problem))
	}
	if c.wrap != nil {
		longer.wrap = func(h Handler[Out]) Handler[In] { return c.wrap(stage(guard.CheckedHandler(h))) }
	}
	return longer
}

// extendWaiting is extend for a stage whose function may wait, and cannot say so.
func extendWaiting[In, Mid, Out any](c Chain[In, Mid], name string, problem error, stage func(Handler[Out]) Handler[Mid]) Chain[In, Out] {
	waits := c.detaches && !c.lifted
	if c.lifted = false; !waits {
		return extend(c, name, problem, stage)
	}
	return extend(c, name, problem, func(next Handler[Out]) Handler[Mid] { return afterTurn(stage(next)) })
}

func (c Chain[In, Out]) plain() Chain[In, Out] {
	c.lifted = true
	return c
}

func need(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}

func given(ok bool) error { return need(ok, "its function is nil") }

func atLeastOne(n int) error { return need(n > 0, "give at least 1, not %d", n) }

// lift gives a plain function the form that takes a context and can fail.
func lift[T, R any](fn func(T) R) func(context.Context, T) (R, error) {
	if fn == nil {
		return nil
	}
	return func(_ context.Context, msg T) (R, error) { return fn(msg), nil }
}

// isSignal reports whether err is no failure, but news for the mailbox or the
// caller that every stage passes on untouched.
func isSignal(err error) bool {
	_, verdict := err.(*scope.Verdict) //nolint:errorlint // joined with a failure, it is one
	return verdict || isFinished(err)
}
