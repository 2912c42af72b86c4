package router

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/process"
	"github.com/mailroom/mailroom/internal/scope"
	"github.com/mailroom/mailroom/internal/sentinel"
)

// Stages wraps a handler.
type Stages[T any] = func(next func(context.Context, T) error) (func(context.Context, T) error, error)

type anyHandler = func(context.Context, any) error

// Interceptors is a system's stages for sends, or for handlers. Each is built once, and all messages share it.
type Interceptors struct {
	types  []reflect.Type
	stages []Stages[any]
	first  anyHandler // nil if there are none
}

// AddInterceptor adds stages for the messages of type T, inside those that the list has.
func AddInterceptor[T any](list *Interceptors, option string, stages Stages[T]) {
	list.types = append(list.types, reflect.TypeFor[T]())
	list.stages = append(list.stages, func(next anyHandler) (anyHandler, error) {
		h, err := applyStages(stages, func(ctx context.Context, msg T) error { return next(ctx, msg) })
		if err != nil {
			return nil, fmt.Errorf("%s: %w", option, err)
		}
		return func(ctx context.Context, msg any) error {
			if typed, ok := msg.(T); ok {
				return h(ctx, typed)
			}
			return next(ctx, msg)
		}, nil
	})
}

func applyStages[T any](stages Stages[T], next func(context.Context, T) error) (h func(context.Context, T) error, err error) {
	if stages == nil {
		return nil, errors.New("the stages are nil")
	}
	err = guard.Call(func() error { h, err = stages(guard.CheckedHandler(next)); return err })
	if err == nil && h == nil {
		err = errors.New("the stages gave a nil handler")
	}
	return h, err
}

// Build is called once, after the last AddInterceptor.
func (list *Interceptors) Build() (err error) {
	if len(list.stages) == 0 {
		return nil
	}
	list.first = func(ctx context.Context, msg any) error {
		if p := PassageOf(ctx); p != nil && p.end != nil {
			return p.end(ctx, msg)
		}
		return process.ErrForeignContext
	}
	for _, stage := range slices.Backward(list.stages) {
		if list.first, err = stage(list.first); err != nil {
			return err
		}
	}
	return nil
}

// mayTake reports whether an interceptor could match a message of the static type typ.
func (list *Interceptors) mayTake(typ reflect.Type) bool {
	return slices.ContainsFunc(list.types, func(t reflect.Type) bool {
		return t == typ || typ.Kind() == reflect.Interface || t.Kind() == reflect.Interface && typ.Implements(t)
	})
}

// Passage is one message's way through the interceptors.
type Passage struct {
	Meta    *message.Meta
	Key     *message.Key
	Attempt int
	Call    string // of a send
	end     anyHandler
}

// PassageOf returns the message of an interceptor's context, or nil.
func PassageOf(ctx context.Context) *Passage {
	p, _ := ctx.Value(scope.Private[Passage]{}).(*Passage)
	return p
}

// MessageOf is PassageOf that also finds the message of a handler's context. Anywhere else it is the zero Passage.
func MessageOf(ctx context.Context) Passage {
	if p := PassageOf(ctx); p != nil {
		return *p
	} else if c := message.From(ctx); c != nil {
		return Passage{Meta: c.Meta, Key: c.Key, Attempt: int(c.Attempt)}
	}
	return Passage{}
}

// In returns a context in which PassageOf finds p.
func (p Passage) In(ctx context.Context) context.Context {
	return context.WithValue(ctx, scope.Private[Passage]{}, &p)
}

// Intercepts reports whether sends of a T must go through Intercept.
func Intercepts[T any](s *System) bool {
	return s.config.Sends.first != nil && s.config.Sends.mayTake(reflect.TypeFor[T]())
}

// HasInterceptors is a part of Intercepts that costs no call.
func (s *System) HasInterceptors() bool { return s.config.Sends.first != nil }

// Intercept takes a message through the interceptors, and then to send.
func (s *System) Intercept(ctx context.Context, call string, msg any, opts []SendOption, send func(context.Context, any, []SendOption) error) error {
	var given sending
	if err := given.begin(ctx, s, opts); err != nil {
		return err
	}
	kept := make([]SendOption, 0, len(opts))
	for _, o := range opts {
		if o.Kind != Header {
			kept = append(kept, o)
		}
	}
	p := Passage{Meta: given.Meta, Call: call, end: func(ctx context.Context, msg any) error {
		all := slices.Clip(kept)
		for _, h := range PassageOf(ctx).Meta.Headers() {
			all = append(all, SendOption{Kind: Header, Name: h.Name, Value: h.Value})
		}
		return send(ctx, msg, all)
	}}
	return guard.Call(func() error { return s.config.Sends.first(p.In(scope.Without(ctx)), msg) })
}

// interceptHandler puts interceptors around one actor's handler.
func interceptHandler[T any](list *Interceptors, h func(context.Context, T) error) func(context.Context, T) error {
	if !list.mayTake(reflect.TypeFor[T]()) {
		return h
	}
	end := func(ctx context.Context, msg any) error {
		typed, ok := msg.(T)
		if !ok && (msg != nil || reflect.TypeFor[T]().Kind() != reflect.Interface) {
			return sentinel.Invalidf("an interceptor gave a %T to a handler of %v", msg, reflect.TypeFor[T]())
		}
		return h(ctx, typed)
	}
	return func(ctx context.Context, msg T) error {
		p := MessageOf(ctx)
		p.end = end
		return list.first(p.In(ctx), msg)
	}
}
