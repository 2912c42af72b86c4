package actors

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/sentinel"
)

// Publish gives msg to every subscription to its concrete type, or to an
// interface that it implements, and returns once all have accepted it.
//
// One full subscriber does not keep the message from the others; if ctx ends
// first, the error matches [ErrMailboxFull] and names who missed it. With no
// subscriber it succeeds, and is counted in [SystemStats].
func Publish[T any](ctx context.Context, s *System, msg T, opts ...SendOption) error {
	if s.core().HasInterceptors() && router.Intercepts[T](s.core()) {
		return s.core().Intercept(ctx, "publish", msg, opts, func(ctx context.Context, msg any, opts []SendOption) error {
			return publishOne(ctx, s, msg, opts)
		})
	}
	return publishOne(ctx, s, msg, opts)
}

func publishOne[T any](ctx context.Context, s *System, msg T, opts []SendOption) error {
	_, refusal, failure := router.Publish(ctx, s.core(), []T{msg}, opts)
	if failure != nil {
		return errors.Join(refusal, failure)
	}
	return refusal
}

// PublishAll publishes msgs in order, each with the same options. It stops at
// the first that some subscriber does not accept, and returns how many came
// before that one. With Confirm, it sends all before it waits for any,
// unless the system is connected to others, or an interceptor has to see each outcome.
func PublishAll[T any](ctx context.Context, s *System, msgs []T, opts ...SendOption) (accepted int, err error) {
	if len(msgs) > 1 && slices.ContainsFunc(opts, func(o SendOption) bool { return o.Kind == router.ID && o.Name != "" }) {
		return 0, sentinel.Invalidf("ID: %d messages cannot share one; publish them one by one", len(msgs))
	}
	var failure error
	if s.core().HasInterceptors() && router.Intercepts[T](s.core()) {
		for accepted < len(msgs) && err == nil {
			if err = Publish(ctx, s, msgs[accepted], opts...); err == nil {
				accepted++
			}
		}
	} else {
		accepted, err, failure = router.Publish(ctx, s.core(), msgs, opts)
	}
	if err != nil {
		err = fmt.Errorf("message %d of %d: %w", accepted+1, len(msgs), err)
	}
	return accepted, errors.Join(err, failure)
}

// Send gives msg to the one handler of its type, and returns once it is
// accepted. With no handler, the error is [ErrNoHandler].
func Send[T any](ctx context.Context, s *System, msg T, opts ...SendOption) error {
	if s.core().HasInterceptors() && router.Intercepts[T](s.core()) {
		return interceptSend(ctx, s.core(), "send", nil, msg, opts)
	}
	return router.Send(ctx, s.core(), nil, msg, opts)
}

// Tell gives msg to the actor, and returns once it is accepted. If the mailbox
// is full it waits, for as long as ctx allows.
func (r *Ref[T]) Tell(ctx context.Context, msg T, opts ...SendOption) error {
	to := r.actor()
	if to.System().HasInterceptors() && router.Intercepts[T](to.System()) {
		return interceptSend(ctx, to.System(), "tell", to, msg, opts)
	}
	return router.Send(ctx, to.System(), to, msg, opts)
}

func interceptSend(ctx context.Context, s *router.System, call string, to *router.Actor, msg any, opts []SendOption) error {
	return s.Intercept(ctx, call, msg, opts, func(ctx context.Context, msg any, opts []SendOption) error {
		return router.Send(ctx, s, to, msg, opts)
	})
}

// Request gives req to the one handler of its type, and waits for the reply.
//
// The wait lasts until ctx's deadline or, if it has none, for the type's
// [TimeLimit]. A request dies with its waiter: if it has not started it never
// will, and if it has, its handler is cancelled and the error also matches
// [ErrOutcomeUnknown].
func Request[R, Q any](ctx context.Context, s *System, req Q, opts ...SendOption) (R, error) {
	if s.core().HasInterceptors() && router.Intercepts[Q](s.core()) {
		return interceptRequest[R](ctx, s.core(), "request", nil, req, opts)
	}
	return router.Request[R](ctx, s.core(), nil, req, opts)
}

// Ask is [Request] for a given actor: one made by Respond, or a stateful one
// that answers with [Reply].
func Ask[R, T any](ctx context.Context, ref *Ref[T], msg T, opts ...SendOption) (R, error) {
	to := ref.actor()
	if to.System().HasInterceptors() && router.Intercepts[T](to.System()) {
		return interceptRequest[R](ctx, to.System(), "ask", to, msg, opts)
	}
	return router.Request[R](ctx, to.System(), to, msg, opts)
}

func interceptRequest[R any](ctx context.Context, s *router.System, call string, to *router.Actor, req any, opts []SendOption) (zero R, err error) {
	var reply atomic.Pointer[R]
	err = s.Intercept(ctx, call, req, opts, func(ctx context.Context, req any, opts []SendOption) error {
		value, err := router.Request[R](ctx, s, to, req, opts)
		if err == nil {
			reply.Store(&value)
		}
		return err
	})
	if err != nil {
		return zero, err
	} else if value := reply.Load(); value != nil {
		return *value, nil
	}
	return zero, fmt.Errorf("%w: an interceptor stopped the request, or swallowed its error", ErrNoReply)
}
