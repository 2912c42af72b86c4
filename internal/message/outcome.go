package message

import (
	"context"
	"time"
)

// Outcome is how a message ended.
type Outcome struct {
	Err          error // nil if it was handled, or dropped by a rule
	Replied      bool
	Reply        any
	DeadLettered bool
	IsHandled    bool // its handler succeeded
}

// Sink is told of a message's outcome. Its methods are those of transport.Receipt, but nothing is encoded.
type Sink interface {
	Settle(ctx context.Context, outcome Outcome) error
	Defer(ctx context.Context, until time.Time, attempts int) (taken bool, err error)
	Release(ctx context.Context) error
	// IsInstant reports whether Settle neither blocks nor panics, and so needs no time limit or goroutine.
	IsInstant() bool
}

// Undelivered is a message that is to become a dead letter.
type Undelivered struct {
	Serial   string // of the letter, if it has one already
	Message  any
	Meta     *Meta
	Key      string // by which its mailbox ordered it
	Priority int
	Attempts int
	Err      error
	Parked   bool
}

// Asker is a handler, of any process, that waits for a request to be answered.
type Asker struct {
	Place   uint64 // a hash of what it holds up: its entity, or its actor if that runs one message at a time
	Handler uint64 // tells it from the others that run there
}
