package decorators

import (
	"container/list"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/keyset"
	"github.com/mailroom/mailroom/internal/rate"
	"github.com/mailroom/mailroom/internal/scope"
	"github.com/mailroom/mailroom/internal/wait"
)

// Debounce holds a call until its key has been quiet for so long, or until atMost after the first of its burst, which may
// be mailbox.Forever. Only the newest call goes on, with its own context. The others wait for it, and get its error and result.
//
// If the newest gives up before the burst ends, the one before it takes its place. An empty key is not held.
func (c Chain[In, T]) Debounce(key func(T) string, quiet, atMost time.Duration) Chain[In, T] {
	rule := rate.Debounce{Quiet: quiet, AtMost: atMost}
	c.sharesResults = true
	return extend(c, "Debounce", errors.Join(given(key != nil), rule.Check()), func(next Handler[T]) Handler[T] {
		d := &debouncer{rule: rule, clock: clock.New(), bursts: keyset.NewMap[*burst]()}
		return func(ctx context.Context, msg T) error {
			text := key(msg)
			if text == "" {
				return next(ctx, msg)
			} else if err := ctx.Err(); err != nil {
				return err
			}
			b, isChosen, err := d.await(ctx, d.bursts.KeyOf(text))
			if !isChosen {
				return err
			}
			defer close(b.done)
			b.err = errNewerCallAborted
			err = next(ctx, msg)
			b.err, b.result = err, resultIn(ctx)
			if verdict, ok := err.(*scope.Verdict); ok { //nolint:errorlint // see isSignal
				b.err = errors.Join(verdict.Results...) // the results are for the messages of this batch alone
			}
			return err
		}
	})
}

var errNewerCallAborted = errors.New("mailroom: the newer call that replaced this one panicked, or ended its goroutine")

type debouncer struct {
	rule  rate.Debounce
	clock *clock.Clock

	mu     sync.Mutex
	bursts keyset.Map[*burst] // that have callers, and have not ended
}

// burst is the calls of one key since it was last quiet.
type burst struct {
	key     keyset.Key
	first   clock.Time
	callers list.List // of *caller, the newest last
	isOver  bool
	host    scope.Host // of the call that goes on, if a handler made it

	done   chan struct{} // closed once that has returned, with these:
	err    error
	result any
}

type caller struct {
	arrived clock.Time
	wake    chan struct{} // it has become the newest again
}

// await returns when the caller is chosen to go on, or else has its outcome.
func (d *debouncer) await(ctx context.Context, key keyset.Key) (b *burst, isChosen bool, err error) {
	host, self := scope.From(ctx), &caller{wake: make(chan struct{}, 1)}
	d.mu.Lock()
	self.arrived = d.clock.Now()
	if b = d.bursts.Get(key); b == nil {
		b = &burst{key: key, first: self.arrived, done: make(chan struct{})}
		d.bursts.Put(key, b)
	}
	spot, due := b.callers.PushBack(self), d.rule.Due(b.first, self.arrived)
	isChosen = due <= self.arrived && d.choose(b, spot, host)
	d.mu.Unlock()
	if isChosen {
		return b, true, nil
	}

	passTurn(ctx)
	if host != nil {
		defer host.Waiting(func() []scope.Host { return d.heldBy(b) })()
	}
	timer := time.NewTimer(d.clock.Until(due))
	defer timer.Stop()
	for !isChosen {
		select {
		case <-timer.C:
		case <-self.wake:
		case <-ctx.Done():
		case <-b.done:
			shareResult(ctx, b.result)
			return b, false, b.err
		}
		if err := ctx.Err(); err != nil {
			d.withdraw(b, spot)
			return b, false, err
		}
		d.mu.Lock()
		isChosen = due <= d.clock.Now() && d.choose(b, spot, host)
		d.mu.Unlock()
	}
	return b, true, nil
}

// choose ends a burst if the caller, whose time has come, is its newest. It needs the lock.
func (d *debouncer) choose(b *burst, spot *list.Element, host scope.Host) bool {
	if b.isOver || spot != b.callers.Back() {
		return false
	}
	b.host = host
	d.end(b)
	return true
}

func (d *debouncer) end(b *burst) {
	b.isOver = true
	d.bursts.Remove(b.key)
	d.bursts.Trim()
}

func (d *debouncer) withdraw(b *burst, spot *list.Element) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if b.callers.Remove(spot); b.callers.Len() == 0 {
		d.end(b)
	} else {
		wait.Poke(b.callers.Back().Value.(*caller).wake) //nolint:forcetypeassert // see callers
	}
}

// heldBy returns the handler that a burst's callers wait for, once there is one.
func (d *debouncer) heldBy(b *burst) []scope.Host {
	d.mu.Lock()
	defer d.mu.Unlock()
	if b.host == nil {
		return nil
	}
	return []scope.Host{b.host}
}
