package entity

import (
	"context"
	"reflect"
	"time"

	"github.com/mailroom/mailroom/internal/entitystore"
	"github.com/mailroom/mailroom/internal/scope"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/supervisor"
)

// runner is the actor of one key. It has no state of its own, so a restart or an idle stop loses nothing.
type runner[S any] struct {
	set *Set[S]
	key string
}

// running is a command, as its context carries it.
type running struct {
	entitystore.Command
	key   string
	takes func(reflect.Type) bool
}

// Receive decodes the state afresh for each command, so one that fails leaves nothing behind in it.
func (r runner[S]) Receive(ctx context.Context, msg commandOf[S]) error {
	s := r.set
	if !s.takes(reflect.TypeOf(msg)) {
		return supervisor.Permanent(sentinel.Invalidf("a stage has given %q a %T, which is not one of its commands", s.name, msg))
	}
	ctx, command, err := s.store.Begin(ctx, r.key)
	if command == nil {
		return err
	}
	defer command.Discard()
	state := new(S)
	before, err := s.codec.decode(command.State(), state)
	if err != nil {
		return r.wait(command, err)
	}
	ctx = context.WithValue(ctx, scope.Private[running]{}, &running{command, r.key, s.takes})
	if err := s.commands[reflect.TypeOf(msg)].run(state, ctx, msg); err != nil {
		return err
	}
	next, err := s.codec.encode(state, before)
	if isUnreadable(err) {
		return r.wait(command, err)
	} else if err != nil {
		return supervisor.Permanent(s.errAbout(r.key, err))
	}
	command.Keep(next)
	return nil
}

// wait holds up a key whose state this build cannot use. A request fails instead, so that its asker learns why.
func (r runner[S]) wait(command entitystore.Command, cause error) error {
	if command.Wait(cause) {
		return nil
	}
	return supervisor.Permanent(r.set.errAbout(r.key, cause))
}

func (s *Set[S]) takes(typ reflect.Type) bool { return s.commands[typ].run != nil }

func runningIn(ctx context.Context, call string) (*running, error) {
	if r, ok := ctx.Value(scope.Private[running]{}).(*running); ok {
		return r, nil
	}
	return nil, sentinel.Invalidf("entity.%s needs the context that an entity's command was given", call)
}

// Key returns that of the entity whose command was given ctx, or "" anywhere else.
func Key(ctx context.Context) string {
	if r, err := runningIn(ctx, "Key"); err == nil {
		return r.key
	}
	return ""
}

// Remind has the entity get one of its own commands after a time, which counts from the commit. It replaces the reminder of
// that name, even one that is due and has yet to run. An entity can have 1,000. They are kept in the store, and cost no memory.
func Remind[C any](ctx context.Context, name string, after time.Duration, command C) error {
	r, err := runningIn(ctx, "Remind")
	if err != nil {
		return err
	} else if !r.takes(reflect.TypeOf(command)) {
		return sentinel.Invalidf("entity.Remind: a %T is not one of this entity's commands; give it to Start", command)
	}
	return r.Remind(ctx, name, after, command)
}

// CancelReminder ends the reminder of that name, if there is one.
func CancelReminder(ctx context.Context, name string) error {
	r, err := runningIn(ctx, "CancelReminder")
	if err != nil {
		return err
	}
	return r.CancelReminder(name)
}

// Delete removes the entity's state, and the reminders that it has by now, when the command commits. Its next command starts from the zero state.
func Delete(ctx context.Context) error {
	r, err := runningIn(ctx, "Delete")
	if err != nil {
		return err
	}
	return r.Delete()
}
