package cqrs

import (
	"context"
	"fmt"
	"reflect"

	"github.com/mailroom/mailroom/internal/sentinel"
)

// SagaStatus is where an instance of a saga stands.
type SagaStatus uint8

const (
	// SagaNotBegun is the status of a key that has no instance, also while early events wait for one.
	SagaNotBegun SagaStatus = iota
	// SagaRunning is that of an instance that has begun, and has not ended.
	SagaRunning
	// SagaEnded lasts for the store's InboxWindow. The key is then forgotten, and is SagaNotBegun again.
	SagaEnded
)

func (s SagaStatus) String() string {
	switch s {
	case SagaNotBegun:
		return "not begun"
	case SagaRunning:
		return "running"
	case SagaEnded:
		return "ended"
	}
	return fmt.Sprintf("SagaStatus(%d)", uint8(s))
}

// ReadSaga returns the committed state of a saga's instance, which is the zero S unless it is [SagaRunning].
// The state is a copy. Any engine with the saga's Store can read it, even one that does not declare the saga.
func ReadSaga[S any](ctx context.Context, e *Engine, saga, key string) (S, SagaStatus, error) {
	var none, state S
	if e == nil {
		return none, SagaNotBegun, sentinel.Invalidf("cqrs: the engine is nil")
	}
	c := e.member(saga)
	switch {
	case c != nil && c.saga.state == nil || !validName.MatchString(saga):
		return none, SagaNotBegun, notDeclaredf("%q is no saga with state; give the name of a Saga that has a Begin", saga)
	case c != nil && c.saga.state != reflect.TypeFor[*S]():
		return none, SagaNotBegun, notDeclaredf("the state of %v is a %v; read that, and not a %v", c, c.saga.state.Elem(), reflect.TypeFor[S]())
	}
	stored, err := e.journal.Saga(ctx, saga+"/"+key)
	switch {
	case err != nil:
		return none, SagaNotBegun, err
	case stored.Ended:
		return none, SagaEnded, nil
	case !hasBegun(&stored) && c == nil:
		return none, SagaNotBegun, e.checkRecorded(ctx, saga)
	case !hasBegun(&stored):
		return none, SagaNotBegun, nil
	}
	if err := decodeState(stored.GetState(), &state); err != nil {
		return none, SagaRunning, sentinel.Invalidf("the state of %q is no %v; read it with the type that its saga has: %w", stored.ID, reflect.TypeFor[S](), err)
	}
	return state, SagaRunning, nil
}

// sagaRow names the row which says that a saga keeps its state in this journal.
func sagaRow(saga string) string { return saga + ".saga/keeps" }

func (e *Engine) recordSaga(c *member) error {
	r := &kindRecord{rows: e.journal, row: sagaRow(c.name)}
	if err := r.change(e.running, func(kinds []string) []string { return append(kinds, "state") }); err != nil {
		return fmt.Errorf("mailroom: recording %v: %w", c, err)
	}
	return nil
}

// checkRecorded keeps a wrong name, or the wrong store, from passing for an instance that has not begun.
func (e *Engine) checkRecorded(ctx context.Context, saga string) error {
	at, err := e.journal.Checkpoint(ctx, sagaRow(saga))
	if err == nil && len(at.GetKinds()) == 0 {
		return notDeclaredf("no saga %q has kept its state here; declare it, or give this engine the Store of one that runs it", saga)
	}
	return err
}
