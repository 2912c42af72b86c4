package decorators

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/keyset"
	"github.com/mailroom/mailroom/internal/permits"
)

// ThroughputBy is Throughput for each key. A key that is at its limit holds up no other, and an empty
// key is not limited. While it remembers the starts of 1,000,000 keys, a new key waits for the oldest to expire.
func (c Chain[In, T]) ThroughputBy(key func(T) string, n int, per time.Duration) Chain[In, T] {
	problem := errors.Join(given(key != nil), need(n > 0 && per > 0, "give at least 1 start in a positive period, not %d in %v", n, per))
	return extend(c, "ThroughputBy", problem, func(next Handler[T]) Handler[T] {
		r := &keyedRate{limit: n, turnstiles: NewSlots(1), clock: clock.New(), table: permits.NewTable[struct{}](per, keyset.DefaultLimit)}
		return then(func(ctx context.Context, msg T) error { return r.take(ctx, key(msg)) }, next)
	})
}

// keyedRate drives a permits.Table for callers on many goroutines.
type keyedRate struct {
	limit      int
	turnstiles *Slots // only the first in a key's line looks at the table
	clock      *clock.Clock

	mu      sync.Mutex
	table   *permits.Table[struct{}]
	sweeper *time.Timer // frees idle keys when no call comes to do it
}

// take waits for a permit. A caller that gives up has taken none.
func (r *keyedRate) take(ctx context.Context, key string) error {
	if key == "" {
		return nil
	}
	turnstile := r.turnstiles.use(key)
	defer r.turnstiles.unuse(key, turnstile)
	if err := turnstile.enter(ctx, nil); err != nil { // for no host, since time alone ends the wait
		return err
	}
	defer turnstile.leave(nil)
	for hash := r.table.KeyOf(key); ; {
		wait, isTaken := r.tryTake(key, hash)
		if isTaken {
			return nil
		} else if err := sleep(ctx, wait); err != nil {
			return err
		}
	}
}

func (r *keyedRate) tryTake(key string, hash keyset.Key) (wait time.Duration, isTaken bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := r.clock.Now()
	k := r.table.Use(key, hash, r.limit)
	if k.Free(now) <= 0 {
		r.table.Sweep(now) // the table may be full of keys that have expired
	}
	if isTaken = k.Free(now) > 0; isTaken {
		k.Take(now)
	} else {
		wait = time.Duration(k.NextFree(now) - now)
	}
	if k.Leave(r.clock); r.sweeper == nil {
		r.sweep()
	}
	return wait, isTaken
}

// sweep needs the lock.
func (r *keyedRate) sweep() {
	const least = 100 * time.Millisecond // between two sweeps that have caught up
	now := r.clock.Now()
	next := r.table.Sweep(now)
	if r.sweeper = nil; next == clock.Never {
		return
	} else if next > now {
		next = max(next, now.Add(least))
	}
	r.sweeper = time.AfterFunc(time.Duration(next-now), func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.sweep()
	})
}
