// Package guard turns a panic or runtime.Goexit in user code, or a nil pointer that it
// returns as an error, into an ordinary error.
package guard

import (
	"context"
	"fmt"
	"runtime/debug"
	"sync"
	"time"
)

// PanicError is a panic, or a call of runtime.Goexit, in user code.
type PanicError struct {
	Value any    // what was passed to panic; nil for runtime.Goexit
	Stack string // of the goroutine, where it happened
}

func (e *PanicError) Error() string {
	if e.Value == nil {
		return "runtime.Goexit was called\n\n" + e.Stack
	}
	value := e.Value
	if err := e.Unwrap(); err != nil {
		value = err
	}
	return fmt.Sprintf("panic: %v\n\n%s", value, e.Stack)
}

// Unwrap returns the panic's value if that is an error.
func (e *PanicError) Unwrap() error {
	err, _ := e.Value.(error)
	return Checked(err)
}

// Recovered describes the result of recover. Call it in the deferred function,
// where the failed stack still exists.
func Recovered(value any) *PanicError {
	return &PanicError{Value: value, Stack: string(debug.Stack())}
}

// Call runs fn and catches a panic. A runtime.Goexit ends the caller too.
func Call(fn func() error) (err error) {
	defer func() {
		if r := recover(); r != nil {
			err = Recovered(r)
		}
	}()
	return Checked(fn())
}

// Go runs fn on a new goroutine, and gives done its result however it ends.
func Go(fn func() error, done func(error)) {
	go run(fn, done)
}

func run(fn func() error, done func(error)) {
	var err error
	returned := false
	defer func() {
		if !returned {
			err = Recovered(recover())
		}
		done(err)
	}()
	err = Checked(fn())
	returned = true
}

// Isolate is Call that also survives runtime.Goexit, at the price of a goroutine.
func Isolate(fn func() error) error {
	var result struct {
		sync.WaitGroup
		err error
	}
	result.Add(1)
	go func() {
		run(fn, func(err error) {
			result.err = err
			result.Done()
		})
	}()
	result.Wait()
	return result.err
}

// bookkeepingLimit bounds one call to a receipt, a dead-letter store or a Close hook.
const bookkeepingLimit = 10 * time.Second

// Bookkeep is Isolate with a context that no handler or sender can cancel.
func Bookkeep(fn func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), bookkeepingLimit)
	defer cancel()
	return Isolate(func() error { return fn(ctx) })
}
