package decorators

import (
	"context"
	"errors"
	"fmt"

	"github.com/mailroom/mailroom/internal/scope"
)

// ErrNoResult is the error of a [BuildFunc] call that no stage failed, but that
// did not reach the function, or whose error a stage swallowed.
var ErrNoResult = errors.New("mailroom: the call was filtered out, so it has no result")

// BuildFunc is [Chain.Build] for a function that returns a result. It refuses the
// stages that would call fn for several messages, or after returning.
func BuildFunc[In, Out, R any](c Chain[In, Out], fn func(context.Context, Out) (R, error)) (func(context.Context, In) (R, error), error) {
	if c.notOnce != "" {
		return nil, fmt.Errorf("%w: with %s, a call has no single result", ErrInvalid, c.notOnce)
	}
	key := new(byte) // of this chain alone, so that chains can nest
	var last Handler[Out]
	if fn != nil {
		last = func(ctx context.Context, msg Out) error {
			value, err := fn(ctx, msg)
			if r, ok := ctx.Value(key).(*result[R]); ok {
				*r = result[R]{value, err == nil}
			}
			return err
		}
	}
	h, err := c.Build(last)
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context, msg In) (zero R, err error) {
		r := new(result[R])
		if c.sharesResults {
			ctx = context.WithValue(ctx, scope.Private[anyResult]{}, r)
		}
		if err = h(context.WithValue(ctx, key, r), msg); err != nil {
			return zero, err
		}
		if !r.set {
			return zero, ErrNoResult
		}
		return r.value, nil
	}, nil
}

// result is where the function of a [BuildFunc] leaves that of one call.
type result[R any] struct {
	value R
	set   bool
}

// anyResult is a result, for a stage that does not know its type.
type anyResult interface {
	load() any
	store(loaded any)
}

func (r *result[R]) load() any { return *r }

func (r *result[R]) store(loaded any) { *r, _ = loaded.(result[R]) }

// resultIn returns a copy of a call's result, or nil if it has no place for one.
func resultIn(ctx context.Context) any {
	if r, ok := ctx.Value(scope.Private[anyResult]{}).(anyResult); ok {
		return r.load()
	}
	return nil
}

// shareResult gives a call what resultIn returned for another.
func shareResult(ctx context.Context, loaded any) {
	if r, ok := ctx.Value(scope.Private[anyResult]{}).(anyResult); ok {
		r.store(loaded)
	}
}
