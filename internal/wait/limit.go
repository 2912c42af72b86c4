package wait

import (
	"context"
	"sync/atomic"
	"time"
)

// Limit is a context with a timeout. It has no timer, and no place among its
// parent's children, until it is asked for Done, which a quick call can avoid.
// If by then it is both cancelled and late, its error may say either.
type Limit struct {
	parent   context.Context
	deadline time.Time // its own; the parent sees to an earlier one
	made     atomic.Pointer[made]
	ended    atomic.Bool
}

type made struct {
	context.Context
	cancel context.CancelFunc
}

// Within is context.WithTimeout, with End for its CancelFunc.
func Within(parent context.Context, d time.Duration) *Limit {
	return &Limit{parent: parent, deadline: time.Now().Add(d)}
}

// End cancels the context.
func (l *Limit) End() {
	l.ended.Store(true)
	if m := l.made.Load(); m != nil {
		m.cancel()
	}
}

func (l *Limit) make() context.Context {
	if l.made.Load() == nil {
		ctx, cancel := context.WithDeadline(l.parent, l.deadline)
		if !l.made.CompareAndSwap(nil, &made{ctx, cancel}) || l.ended.Load() {
			cancel()
		}
	}
	return l.made.Load()
}

// Deadline implements context.Context.
func (l *Limit) Deadline() (time.Time, bool) {
	if theirs, ok := l.parent.Deadline(); ok && theirs.Before(l.deadline) {
		return theirs, true
	}
	return l.deadline, true
}

// Done implements context.Context.
func (l *Limit) Done() <-chan struct{} { return l.make().Done() }

// Err implements context.Context.
func (l *Limit) Err() error {
	if l.made.Load() == nil && !l.ended.Load() && l.parent.Err() == nil && time.Until(l.deadline) > 0 {
		return nil
	}
	return l.make().Err()
}

// Value implements context.Context.
func (l *Limit) Value(key any) any {
	if m := l.made.Load(); m != nil {
		return m.Value(key) // which lets a child be cancelled with no goroutine
	}
	return l.parent.Value(key)
}
