package actors

import (
	"context"

	"github.com/mailroom/mailroom/internal/router"
)

// Stages wraps a handler. The Build method of a decorator chain is one, and
// [Around] makes one from a function.
type Stages[T any] = func(next func(context.Context, T) error) (func(context.Context, T) error, error)

// Around returns Stages that call fn for each message. fn may give next another
// message, or a context from [WithHeader], or stop the message by not calling it.
func Around[T any](fn func(ctx context.Context, msg T, next func(context.Context, T) error) error) Stages[T] {
	if fn == nil {
		return nil
	}
	return func(next func(context.Context, T) error) (func(context.Context, T) error, error) {
		return func(ctx context.Context, msg T) error { return fn(ctx, msg, next) }, nil
	}
}

// InterceptSends runs stages, on the sender's goroutine, around every Publish,
// Send, Request, Tell and Ask of a T. With T as any, that is every message, and
// one that is replaced is routed by its new type. Replays and timers are no sends.
// The stages have no subscription to end or pause, even if a handler is sending.
//
// Interceptors nest in the order given, the first outermost. Each is built once,
// so its limits are shared by the whole system.
func InterceptSends[T any](stages Stages[T]) SystemOption {
	return func(c *systemConfig) error {
		router.AddInterceptor(&c.Sends, "InterceptSends", stages)
		return nil
	}
}

// InterceptHandlers is [InterceptSends] around every attempt of every handler of
// a T, outside the actor's own stages. A batch is one message of type []T.
func InterceptHandlers[T any](stages Stages[T]) SystemOption {
	return func(c *systemConfig) error {
		router.AddInterceptor(&c.Handlers, "InterceptHandlers", stages)
		return nil
	}
}

// WithHeader is for interceptors. It returns a context in which the message that
// is being sent, or handled, has one more header. A sender uses [Header] instead.
func WithHeader(ctx context.Context, key, value string) context.Context {
	p := router.MessageOf(ctx)
	p.Meta = p.Meta.WithHeader(key, value)
	return p.In(ctx)
}

// CallOf tells an interceptor of sends which it is around: "publish", "send", "request",
// "tell", "ask", or "keep" for an outbox row, a future or a schedule.
func CallOf(ctx context.Context) string { return router.MessageOf(ctx).Call }

// WireName returns the name under which a message's type is known outside the process.
func (s *System) WireName(msg any) string {
	if msg == nil {
		return ""
	}
	return s.core().Types().WireOf(msg).Name
}
