// Package entitystore is what package entity needs of a store. Package durable implements it.
package entitystore

import (
	"context"
	"time"

	"github.com/mailroom/mailroom/internal/sentinel"
)

// CheckKey refuses a key that might not fit an entry of an index.
func CheckKey(key string) error {
	const most = 1000
	if len(key) > most {
		return sentinel.Invalidf("the key of a durable entity can have %d bytes, and this has %d", most, len(key))
	}
	return nil
}

// State is an entity's, as its codec has written it.
type State struct {
	Key      string
	Revision int
	Body     []byte
}

// Store keeps the states of sets of entities, each of which has a name.
type Store interface {
	// Keep says that the Entities of this name, which is about to start, is durable. The revision is the highest that it reads.
	Keep(name string, revision int) (undo func(), err error)
	// Begin returns the command that a handler of such an Entities is about to run, and the context for it. The command
	// is nil if it must not run: the store has taken it back, or it is a reminder that has been replaced.
	Begin(ctx context.Context, key string) (context.Context, Command, error)
	// Read returns nil if the entity has no committed state.
	Read(ctx context.Context, name, key string) (*State, error)
	// List returns committed states in the order of their keys. It returns fewer than the limit only at the end.
	List(ctx context.Context, name, after string, limit int) ([]State, error)
}

// Command is one run of a handler. What it does counts only if it is kept, and its message is then settled as a success.
type Command interface {
	// State returns what the commands before it have left, committed or not, or nil.
	State() *State
	Remind(ctx context.Context, name string, after time.Duration, command any) error
	CancelReminder(name string) error
	// Delete drops the state, and the reminders that there are by now.
	Delete() error
	// Keep ends it, with a new state unless that is nil.
	Keep(*State)
	// Wait ends it, and has its message come again later with no attempt used, unless its sender awaits a reply. It reports which.
	Wait(cause error) bool
	// Discard ends it, unless it has ended.
	Discard()
}
