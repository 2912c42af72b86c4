// Package wait has the ways of waiting that the broker and its drivers share.
package wait

import (
	"context"
	"sync"
	"time"
)

// For returns nil after so long, or ctx's error if that ends first.
func For(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Poke wakes the one receiver of a channel that has room for a value, and never blocks.
func Poke(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Until reports whether cond, which is called with mu held, came true before ctx ended.
// Whoever may make it true must Poke changed.
func Until(ctx context.Context, mu *sync.Mutex, changed <-chan struct{}, cond func() bool) bool {
	for ctx.Err() == nil {
		mu.Lock()
		ok := cond()
		mu.Unlock()
		if ok {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
	return false
}

// Turn is a lock whose waiters can give up.
type Turn chan struct{}

// NewTurn returns one that is free.
func NewTurn() Turn { return make(Turn, 1) }

// Take returns nil once the caller has the turn, or ctx's error if that ends first.
func (t Turn) Take(ctx context.Context) error {
	select {
	case t <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Lock is Take for a caller that cannot give up.
func (t Turn) Lock() { t <- struct{}{} }

// Release ends the caller's turn.
func (t Turn) Release() { <-t }
