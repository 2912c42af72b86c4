// Package clock gives the state machines a cheap, monotonic notion of time.
package clock

import (
	"math"
	"sync/atomic"
	"time"
)

// Time counts nanoseconds since its Clock was made.
type Time int64

// Never is later than every other Time.
const Never Time = math.MaxInt64

// Add returns t+d, or Never where that would overflow.
func (t Time) Add(d time.Duration) Time {
	if d > 0 && t > Never-Time(d) {
		return Never
	}
	return t + Time(d)
}

// Clock reads the monotonic clock, or the virtual one of the synctest bubble
// in which it is used.
type Clock struct {
	epoch time.Time
	skew  atomic.Int64
}

// New returns a Clock that starts at zero now.
func New() *Clock { return &Clock{epoch: time.Now()} }

// Now returns the current Time.
func (c *Clock) Now() Time { return Time(time.Since(c.epoch)) }

// Until returns how long it is to t.
func (c *Clock) Until(t Time) time.Duration { return time.Duration(t - c.Now()) }

// From converts a calendar time. Equal times give equal results, so that the
// messages which are due together keep their order.
func (c *Clock) From(t time.Time) Time {
	since := Time(t.Sub(c.epoch))
	if t != t.Round(0) { // it has a monotonic reading
		return since
	}
	// The wall clock may have been set since the epoch.
	now := time.Now()
	skew := now.Round(0).Sub(c.epoch.Round(0)) - now.Sub(c.epoch)
	if (skew - time.Duration(c.skew.Load())).Abs() > 100*time.Millisecond {
		c.skew.Store(int64(skew))
	}
	return max(since, -Never/2).Add(-time.Duration(c.skew.Load()))
}

// Calendar is the inverse of From.
func (c *Clock) Calendar(t Time) time.Time { return c.epoch.Add(time.Duration(t)) }
