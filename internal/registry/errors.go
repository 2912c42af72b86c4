package registry

import (
	"context"
	"errors"
	"fmt"
	"reflect"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport"
)

// RegisterError gives a sentinel error a name, by which it travels.
func (r *Registry) RegisterError(name string, target error) error {
	if name == "" || target == nil {
		return sentinel.Invalidf("RegisterError: give a name and an error")
	}
	if _, taken := r.sentinels.LoadOrStore(name, target); taken {
		return fmt.Errorf("%w: an error is registered as %q", sentinel.ErrNameTaken, name)
	}
	return nil
}

// deadlockName is that of ErrDeadlock, which travels back round a ring of handlers without being registered.
const deadlockName = "mailroom.deadlock"

// Refusal is a failure of the runtime's own, which no handler returned.
type Refusal struct{ Err error }

func (r Refusal) Error() string { return r.Err.Error() }
func (r Refusal) Unwrap() error { return r.Err }

// EncodeError describes an error for a sender in another process. It runs the error's methods.
func (r *Registry) EncodeError(err error) *transport.RemoteError {
	const maxText = 16 << 10
	e := &transport.RemoteError{Node: r.Node, Text: "its error could not be read"}
	_ = guard.Call(func() error { // what was found before a panic still serves
		e.Type = fmt.Sprintf("%T", innermost(err))
		e.Text, e.Permanent = err.Error(), supervisor.IsPermanent(err)
		if errors.Is(err, sentinel.ErrDeadlock) {
			e.Sentinels = append(e.Sentinels, deadlockName)
		}
		for name, target := range r.sentinels.Range {
			if errors.Is(err, target.(error)) { //nolint:forcetypeassert // see RegisterError
				e.Sentinels = append(e.Sentinels, name.(string)) //nolint:forcetypeassert // see RegisterError
			}
		}
		return nil
	})
	e.Text = e.Text[:min(len(e.Text), maxText)]
	switch _, own := err.(Refusal); { //nolint:errorlint // a wrapped one is a handler's error
	case err == mailbox.ErrExpired: //nolint:errorlint // our own mark
		e.Code = transport.CodeExpired
	case !own:
	case errors.Is(err, sentinel.ErrNoReply):
		e.Code = transport.CodeNoReply
	case errors.Is(err, sentinel.ErrDeadlock):
		e.Code = transport.CodeDeadlock
	case errors.Is(err, sentinel.ErrTooLarge):
		e.Code = transport.CodeTooLarge
	default:
		e.Code = transport.CodeInvalid
	}
	return e
}

// innermost looks through the wrappers of this library and of package fmt.
func innermost(err error) error {
	for {
		inner := errors.Unwrap(err)
		if retried, ok := err.(*supervisor.RetryError); ok && len(retried.Errors) > 0 { //nolint:errorlint // one step at a time
			inner = retried.Errors[len(retried.Errors)-1]
		}
		typ := reflect.TypeOf(err)
		if typ.Kind() == reflect.Pointer {
			typ = typ.Elem()
		}
		if pkg := typ.PkgPath(); inner == nil || pkg != "fmt" && pkg != reflect.TypeFor[supervisor.Supervisor]().PkgPath() {
			return err
		}
		err = inner
	}
}

// DecodeError is the inverse of EncodeError.
func (r *Registry) DecodeError(e *transport.RemoteError) error {
	switch e.Code {
	case "":
	case transport.CodeExpired:
		return fmt.Errorf("%w: the request ran out of time on node %q: %w", sentinel.ErrOutcomeUnknown, e.Node, context.DeadlineExceeded)
	case transport.CodeNoReply:
		return fmt.Errorf("%w from node %q: %s", sentinel.ErrNoReply, e.Node, e.Text)
	case transport.CodeTooLarge:
		return fmt.Errorf("%w: the reply of node %q: %s", sentinel.ErrTooLarge, e.Node, e.Text)
	case transport.CodeDeadlock:
		return fmt.Errorf("%w, found on node %q: %s", sentinel.ErrDeadlock, e.Node, e.Text)
	case transport.CodeNoHandler:
		return fmt.Errorf("%w on node %q: %s", sentinel.ErrNoHandler, e.Node, e.Text)
	default:
		return sentinel.Invalidf("node %q: %s", e.Node, e.Text)
	}
	var matches []error
	for _, name := range e.Sentinels {
		if name == deadlockName {
			matches = append(matches, sentinel.ErrDeadlock)
		} else if target, ok := r.sentinels.Load(name); ok {
			matches = append(matches, target.(error)) //nolint:forcetypeassert // see RegisterError
		}
	}
	e = e.Matching(matches...)
	if e.Permanent {
		return supervisor.Permanent(e)
	}
	return e
}
