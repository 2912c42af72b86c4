// Package journal is what package cqrs needs of a store: event streams, the state of
// sagas and the checkpoints of projections. Package durable has it in SQL.
package journal

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/wire"
)

// Journal is safe for concurrent use.
type Journal interface {
	// Commit writes all of c or none, and sends its messages if it does. A repeat does nothing.
	Commit(ctx context.Context, c *Commit) error
	// Seen reports whether a Commit has had this Once.
	Seen(ctx context.Context, once string) (bool, error)
	// Transact runs work in a transaction, which also records the Once values that work returns.
	Transact(ctx context.Context, work func(tx *sql.Tx) (once []string, err error)) error

	// Stream returns up to limit of a stream's events after a version.
	Stream(ctx context.Context, stream string, after int64, limit int) ([]Event, error)
	// Snapshot returns a stream's latest, or one of version 0.
	Snapshot(ctx context.Context, stream string) (Snapshot, error)
	// Saga returns an instance, whose Version is 0 if it has not begun.
	Saga(ctx context.Context, id string) (Saga, error)

	// Head returns the latest position. Positions rise in the order of commits, so
	// no event ever appears at or before one that has been seen.
	Head(ctx context.Context) (int64, error)
	// Read returns the events of q, or the first of them if they are large. All of q's up to reached are among them.
	Read(ctx context.Context, q Query) (events []Event, reached int64, err error)

	Checkpoints
}

// Checkpoints keeps how far each projection has come.
type Checkpoints interface {
	Checkpoint(ctx context.Context, name string) (Checkpoint, error)
	// Move takes the next turn at a checkpoint, or fails with ErrOvertaken. It writes what
	// work returns, in the same transaction, and holds others off for so long.
	Move(ctx context.Context, name string, turn int64, hold time.Duration, work func(*sql.Tx) (*wire.Checkpoint, error)) error
}

// ErrOvertaken says that another has moved the checkpoint.
var ErrOvertaken = errors.New("mailroom: the projection has moved on elsewhere")

// Checkpoint is a projection's place.
type Checkpoint struct {
	*wire.Checkpoint
	Turn int64
	Held bool
}

// Event is a stored event. Its Kind is its context's name, a slash and its wire name.
type Event struct {
	Position int64
	Kind     string
	Envelope *wire.Event
	Body     []byte
}

// Query picks events by position: After is left out, and UpTo is not.
type Query struct {
	After, UpTo int64
	Kinds       []string
	SinceMicros int64
	Limit       int
}

// Snapshot is an aggregate's state at a version.
type Snapshot struct {
	Version, Revision int64
	Body              []byte
}

// Saga is one instance. In a Commit, Version is the one that was read.
type Saga struct {
	*wire.Saga
	ID      string
	Version int64
	Ended   bool
}

// Message is something to publish.
type Message struct {
	Value    any
	Options  []actors.SendOption
	Wait     time.Duration // before it goes
	Optional bool          // it needs no subscriber
}

// Append is events for the end of a stream, and their messages.
type Append struct {
	Stream   string
	Expected int64
	CommitID string // if the stream has had it, the Append does nothing
	Named    bool   // the user gave that
	Events   []Event
	Messages []Message
	Snapshot *Snapshot
}

// Commit is the effects of one piece of work.
type Commit struct {
	Once     string // if it has been seen lately, the Commit does nothing
	Carried  bool   // its cause is in a store or broker, and is acknowledged once it returns
	Appends  []*Append
	Saga     *Saga
	Messages []Message // not sent if there are Appends, and all are repeats
	// IsFailure says that Saga is no state, but an ended instance that marks a command as failed for good.
	IsFailure bool
}

// ConflictError says that an aggregate or saga has changed since it was loaded.
type ConflictError struct {
	Stream           string // its context, kind and ID, with slashes between
	Expected, Actual int64  // versions
}

func (e *ConflictError) Error() string {
	return fmt.Sprintf("mailroom: conflict: %q was loaded at version %d, and is now at %d; load it again", e.Stream, e.Expected, e.Actual)
}
