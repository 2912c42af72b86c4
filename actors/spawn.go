package actors

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
)

// Actor is state that takes messages of type T. Receive is never called
// concurrently, nor again after it has panicked.
type Actor[T any] interface {
	Receive(ctx context.Context, msg T) error
}

// Stopper is an [Actor] with a stop hook.
type Stopper interface {
	// OnStop is called once for each state that create returned, when the actor
	// stops or restarts: after its last Receive, after its children have stopped,
	// and after the context of create has ended. Its own context is live.
	OnStop(ctx context.Context) error
}

// Parent is where an actor is spawned: a [*System], or [Self] inside an actor.
type Parent interface {
	// parent returns the frame that spawns, whose life is the parent's.
	parent() (*frame, error)
}

func (s *System) parent() (*frame, error) {
	if s.closing.Load() {
		return nil, s.errClosing()
	}
	return newFrame(s.rootLife, nil), nil
}

// Spawn starts a stateful actor, whose name is unique under its parent.
//
// create makes its state: now, when an error is returned from Spawn, and again
// at every restart, when an error is retried after supervisor.CreateBackoff.
// The context of create ends with that state, so it suits goroutines that the
// actor owns. A restart stops the actor's children and keeps its messages.
func Spawn[T any, A Actor[T]](p Parent, name string, create func(context.Context) (A, error), opts ...Option) (*Ref[T], error) {
	if p == nil {
		return nil, invalidf("actor %q: the parent is nil", name)
	}
	by, err := p.parent()
	if err != nil {
		return nil, err
	}
	b, err := define[T](by.life.cell, name, KindActor, create != nil, opts)
	if err != nil {
		return nil, err
	}
	var state A
	b.handle.one, err = decorate(&b.cell, true, func(ctx context.Context, msg T) error { return state.Receive(ctx, msg) })
	if err != nil {
		return nil, err
	}
	b.create = func(ctx context.Context) (Stopper, error) { return makeState(ctx, &state, create) }

	if err := b.checkExposure(); err != nil {
		return nil, err
	}
	task := by.identify() // a wait in create is one of the handler that spawns
	if task == nil {
		task = b.newTask()
	}
	b.control = task
	startPolls := b.preparePolls()
	if err := b.adopt(by.life); err != nil {
		return nil, err
	}
	err = b.build(task)
	if err != nil {
		b.mu.Lock()
		b.halted = true
		b.mu.Unlock()
	} else {
		startPolls()
	}
	b.release()
	if err != nil {
		b.stopSoon()
		<-b.done()
		return nil, err
	}
	if err := b.exposeNew(); err != nil {
		return nil, err
	}
	return &Ref[T]{b}, nil
}

// makeState stores what create returns, and returns its stop hook, if any.
func makeState[A any](ctx context.Context, state *A, create func(context.Context) (A, error)) (Stopper, error) {
	made, err := create(ctx)
	if err != nil {
		return nil, err
	}
	if v := reflect.ValueOf(made); !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil() {
		return nil, errors.New("create returned a nil actor and no error")
	}
	*state = made
	stopper, _ := any(made).(Stopper)
	return stopper, nil
}

// define checks what every kind of actor is given, and makes its mailbox.
func define[T any](parent *cell, name string, kind Kind, hasCode bool, opts []Option) (*box[T], error) {
	switch {
	case name == "":
		return nil, invalidf("an actor for %v needs a name", reflect.TypeFor[T]())
	case !hasCode:
		return nil, invalidf("actor %q: its function is nil", name)
	case parent.name != "":
		name = parent.name + "/" + name
	}
	s, subject := parent.sys, fmt.Sprintf("actor %q", name)
	for _, lookup := range s.overrides {
		if more, source := lookup(name); len(more) > 0 {
			opts, subject = slices.Concat(opts, more), subject+", overridden at "+source
		}
	}
	sp := s.defaults
	if len(opts) > 0 {
		sp = newSpec(opts)
		if err := checkSpec[T](sp, kind); err != nil {
			return nil, invalidf("%s: %w", subject, err)
		}
	}
	return newBox[T](s, name, kind, sp), nil
}
