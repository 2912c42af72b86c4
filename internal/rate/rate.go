// Package rate is the sliding window behind throughput and restart limits.
package rate

import (
	"fmt"
	"slices"
	"sort"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
)

// Limit allows N starts in any span of length Per.
type Limit struct {
	N   int
	Per time.Duration
}

// Check reports a limit under which nothing could start.
func (l Limit) Check() error {
	if l.N < 1 || l.Per <= 0 {
		return fmt.Errorf("Throughput(%d, %v): give at least 1 start in a positive period", l.N, l.Per)
	}
	return nil
}

// Window remembers the starts of the last period, so it holds at most N.
// It is not safe for concurrent use.
type Window struct {
	Limit
	expiries []clock.Time
}

// Free returns how many starts are allowed at now.
func (w *Window) Free(now clock.Time) int {
	for len(w.expiries) > 0 && w.expiries[0] <= now {
		w.expiries = w.expiries[1:]
	}
	return w.N - len(w.expiries)
}

// Next returns the first time, now or later, at which a start is allowed.
func (w *Window) Next(now clock.Time) clock.Time {
	switch {
	case w.Free(now) > 0:
		return now
	case w.N == 0:
		return clock.Never
	}
	return w.expiries[0]
}

// Take records a start that Free or Next allowed.
func (w *Window) Take(now clock.Time) {
	w.expiries = append(w.expiries, now.Add(w.Per))
}

// GiveBack undoes a Take at that time.
func (w *Window) GiveBack(taken clock.Time) {
	expiry := taken.Add(w.Per)
	if end := sort.Search(len(w.expiries), func(i int) bool { return w.expiries[i] > expiry }); end > 0 && w.expiries[end-1] == expiry {
		w.expiries = slices.Delete(w.expiries, end-1, end)
	}
}

// Len returns how many starts it remembers, some of which may have expired.
func (w *Window) Len() int { return len(w.expiries) }

// Expiries returns when each start of the last period expires, the earliest first.
func (w *Window) Expiries(now clock.Time) []clock.Time {
	w.Free(now)
	return w.expiries
}

// Forget drops the n earliest starts.
func (w *Window) Forget(n int) { w.expiries = w.expiries[n:] }
