package decorators

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/keyset"
)

// NoDuplicates filters out a message whose key is already past this stage and has
// not returned. An empty key is never a duplicate.
func (c Chain[In, T]) NoDuplicates(key func(T) string) Chain[In, T] {
	return c.plain().NoDuplicatesContext(lift(key))
}

// NoDuplicatesContext is NoDuplicates with a function that takes a context and can fail.
func (c Chain[In, T]) NoDuplicatesContext(key func(context.Context, T) (string, error)) Chain[In, T] {
	return extendWaiting(c, "NoDuplicates", given(key != nil), dedup(key, 0))
}

// Distinct is NoDuplicates that also remembers a key for window, which may be
// mailbox.Forever, after it succeeds. It remembers the latest 1,000,000.
func (c Chain[In, T]) Distinct(key func(T) string, window time.Duration) Chain[In, T] {
	return c.plain().DistinctContext(lift(key), window)
}

// DistinctContext is Distinct with a function that takes a context and can fail.
func (c Chain[In, T]) DistinctContext(key func(context.Context, T) (string, error), window time.Duration) Chain[In, T] {
	problem := errors.Join(given(key != nil), need(window > 0, "give a positive window, or mailbox.Forever"))
	return extendWaiting(c, "Distinct", problem, dedup(key, window))
}

func dedup[T any](keyOf func(context.Context, T) (string, error), window time.Duration) func(Handler[T]) Handler[T] {
	return func(next Handler[T]) Handler[T] {
		keys := &keys{clock: clock.New(), set: keyset.New[struct{}](window, keyset.DefaultLimit)}
		return func(ctx context.Context, msg T) error {
			text, err := keyOf(ctx, msg)
			key := keys.set.KeyOf(text)
			switch {
			case err != nil:
				return err
			case !key.IsSet():
				return next(ctx, msg)
			case !keys.claim(key):
				return nil
			}
			succeeded := false
			defer func() { keys.release(key, succeeded) }()
			err = next(ctx, msg)
			succeeded = err == nil
			return err
		}
	}
}

// keys drives a keyset.Set for callers on many goroutines.
type keys struct {
	mu      sync.Mutex
	clock   *clock.Clock
	set     *keyset.Set[struct{}]
	sweeper *time.Timer // frees expired keys when no call comes to do it
}

func (k *keys) claim(key keyset.Key) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	if _, busy := k.set.Owner(key); busy || k.set.Remembers(key, k.clock) {
		return false
	}
	k.set.Claim(key, struct{}{})
	return true
}

func (k *keys) release(key keyset.Key, succeeded bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.set.Release(key); succeeded {
		k.set.Remember(key, k.clock.Now())
		k.arm()
	}
}

func (k *keys) arm() {
	if at := k.set.EmptyAt(); k.sweeper == nil && at != clock.Never {
		k.sweeper = time.AfterFunc(k.clock.Until(at), func() {
			k.mu.Lock()
			defer k.mu.Unlock()
			k.sweeper = nil
			k.set.Expire(k.clock.Now())
			k.arm()
		})
	}
}
