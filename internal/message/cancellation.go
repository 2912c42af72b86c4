package message

import (
	"context"
	"sync/atomic"
	"time"
)

// Cancellation is a context that can be cancelled, and is made on first use, since few handlers wait on theirs.
type Cancellation struct{ made atomic.Pointer[cancellable] }

type cancellable struct {
	context.Context
	cancel      context.CancelFunc
	isCancelled atomic.Bool
}

// cancelledUnused marks a Cancellation that was cancelled before its context was made. It never changes.
var cancelledUnused = new(cancellable)

// Context returns the context. Every call must give the same parent, and the same deadline or none.
func (c *Cancellation) Context(parent context.Context, deadline time.Time) context.Context {
	if ctx := c.ifMade(); ctx != nil {
		return ctx
	}
	made := new(cancellable)
	if deadline.IsZero() {
		made.Context, made.cancel = context.WithCancel(parent)
	} else {
		made.Context, made.cancel = context.WithDeadline(parent, deadline)
	}
	if !c.made.CompareAndSwap(nil, made) {
		made.isCancelled.Store(true)
		made.cancel()
		c.made.CompareAndSwap(cancelledUnused, made)
	}
	return c.made.Load().Context
}

func (c *Cancellation) ifMade() context.Context {
	if made := c.made.Load(); made != nil {
		return made.Context
	}
	return nil
}

// Cancel ends the context, whether it has been made or not.
func (c *Cancellation) Cancel() {
	if c.made.CompareAndSwap(nil, cancelledUnused) {
		return
	}
	if made := c.made.Load(); made != cancelledUnused {
		made.isCancelled.Store(true)
		if !hasPassed(made.Deadline()) { // or it ends by itself, with the better error
			made.cancel()
		}
	}
}

// IsCancelled reports whether Cancel has been called.
func (c *Cancellation) IsCancelled() bool {
	made := c.made.Load()
	return made == cancelledUnused || made != nil && made.isCancelled.Load()
}

func hasPassed(deadline time.Time, isSet bool) bool { return isSet && time.Until(deadline) <= 0 }
