package actors

import (
	"cmp"
	"context"
	"reflect"
	"runtime"
	"slices"
	"strings"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/process"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
)

// Subscribe runs h for every message of type T that is published. If T is an
// interface, that is every type which implements it. Stop the Ref to unsubscribe.
func Subscribe[T any](s *System, name string, h func(context.Context, T) error, opts ...Option) (*Ref[T], error) {
	return start(s, nil, name, router.Subscription, h != nil, router.Code[T]{Handle: h}, withCode(opts, h))
}

// Handle makes h the one handler of the messages of type T that are sent with [Send].
func Handle[T any](s *System, name string, h func(context.Context, T) error, opts ...Option) (*Ref[T], error) {
	return start(s, nil, name, router.Handler, h != nil, router.Code[T]{Handle: h}, withCode(opts, h))
}

// Respond makes h the one handler of type Q, whose reply goes to [Request] and [Ask].
func Respond[Q, R any](s *System, name string, h func(context.Context, Q) (R, error), opts ...Option) (*Ref[Q], error) {
	answer := func(ctx context.Context, req Q) error {
		value, err := h(ctx, req)
		if c := message.From(ctx); err == nil {
			_ = message.SetReply(c, value, true) // it fails only if the request was given up
		} else if c != nil {
			process.Of(c).Withdraw(c) // a stage may try again
		}
		return err
	}
	opts = append(withCode(opts, h), func(sp *router.Spec) { sp.Reply = reflect.TypeFor[R]() })
	return start(s, nil, name, router.Responder, h != nil, router.Code[Q]{Handle: answer}, opts)
}

// Declared is a handler that brings its own options, [WithStages] among them.
type Declared[T any] interface {
	Actor[T]
	Options() []Option
}

// Wire registers a handler with the options that it declares, and then opts.
// register is [Subscribe] or [Handle].
func Wire[T any](register func(*System, string, func(context.Context, T) error, ...Option) (*Ref[T], error),
	s *System, name string, h Declared[T], opts ...Option,
) (*Ref[T], error) {
	if register == nil || h == nil {
		return nil, sentinel.Invalidf("actor %q: Wire was given nil", name)
	}
	// A method value of an interface has the interface's name, so the handler's own type is noted.
	noteCode := func(sp *router.Spec) { sp.Code = nameOfCode(reflect.TypeOf(h)) + ".Receive" }
	return register(s, name, h.Receive, slices.Concat(h.Options(), opts, []Option{noteCode})...)
}

// start makes an actor of any kind, below the one that was given parent if that is not nil.
func start[T any](s *System, parent *message.Context, name string, kind router.Kind, hasCode bool, code router.Code[T], opts []Option) (*Ref[T], error) {
	if name == "" {
		return nil, sentinel.Invalidf("an actor for %v needs a name", reflect.TypeFor[T]())
	} else if !hasCode {
		return nil, sentinel.Invalidf("actor %q: its function is nil", name)
	}
	a, err := router.Start(s.core(), parent, name, kind, code, opts)
	return (*Ref[T])(a), err
}

// withCode adds the option that notes which function, or type, is an actor's, unless Wire has.
func withCode(opts []Option, code any) []Option {
	return append(slices.Clip(opts), func(sp *router.Spec) { sp.Code = cmp.Or(sp.Code, nameOfCode(code)) })
}

func nameOfCode(code any) string {
	if typ, ok := code.(reflect.Type); ok {
		return strings.TrimPrefix(transport.NameOf(typ), "*")
	}
	return strings.TrimSuffix(runtime.FuncForPC(reflect.ValueOf(code).Pointer()).Name(), "-fm") // which marks a method value
}
