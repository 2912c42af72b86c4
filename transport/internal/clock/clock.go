// Package clock tells the time of a server that gives it only in whole seconds, so that
// nodes whose own clocks differ agree on how old a message is and when it is due.
package clock

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/wait"
)

const (
	// Interval is how often a clock should be Set.
	Interval = 10 * time.Minute

	halvings = 6 // of the doubt, in one Set
	maxJump  = 100 * time.Millisecond
)

// Source asks the server for its time, which it rounds down to a second.
type Source func(context.Context) (time.Time, error)

// Clock is a server's clock. The zero value has not been read yet. Calls of Read and Set must not overlap.
type Clock struct {
	// Skew is added to this machine's time, so that a test can have nodes that disagree.
	Skew time.Duration

	known atomic.Pointer[bounds]
}

// bounds says how far the server's clock was ahead of this machine's.
type bounds struct {
	at          time.Time
	least, most time.Duration
}

func (b *bounds) doubt() time.Duration { return b.most - b.least }

func (c *Clock) local() time.Time { return time.Now().Add(c.Skew) }

// current returns nil if there is no reading, or this machine's clock has jumped since the last.
func (c *Clock) current(now time.Time) *bounds {
	b := c.known.Load()
	if b == nil || (now.Sub(b.at)-now.Round(0).Sub(b.at.Round(0))).Abs() > maxJump {
		return nil
	}
	return b
}

// Now returns this machine's time, moved by the least that makes it agree with the
// readings. It reports whether there are any.
func (c *Clock) Now() (now time.Time, isKnown bool) {
	now = c.local()
	b := c.current(now)
	if b == nil {
		return now, false
	}
	return now.Add(min(max(0, b.least), b.most)), true
}

// Read takes one reading, which makes the clock right to about a second.
func (c *Clock) Read(ctx context.Context, source Source) error {
	b, err := c.read(ctx, source)
	if err == nil {
		c.known.Store(&b)
	}
	return err
}

func (c *Clock) read(ctx context.Context, source Source) (bounds, error) {
	before := c.local()
	stamp, err := source(ctx)
	after := c.local()
	stamp = stamp.Round(0)
	return bounds{after, stamp.Sub(after), stamp.Add(time.Second).Sub(before)}, err
}

// Set makes the clock right to about 20 ms and one call of source. It takes a few seconds,
// since it reads when the server's second should turn, to see whether that has happened.
// It starts afresh each time, as either clock may have drifted or been set.
func (c *Clock) Set(ctx context.Context, source Source) error {
	b, err := c.read(ctx, source)
	for left := halvings; err == nil; left-- {
		if old := c.current(c.local()); old == nil || b.doubt() < old.doubt() || left == 0 {
			c.known.Store(new(b))
		}
		if left == 0 {
			break
		}
		b, err = c.halve(ctx, source, b)
	}
	return err
}

func (c *Clock) halve(ctx context.Context, source Source, b bounds) (bounds, error) {
	guess := c.local().Add(b.least + b.doubt()/2)
	if err := wait.For(ctx, time.Second-time.Duration(guess.Nanosecond())); err != nil {
		return b, err
	}
	next, err := c.read(ctx, source)
	if least, most := max(next.least, b.least), min(next.most, b.most); least <= most { // or else a clock has jumped
		next.least, next.most = least, most
	}
	return next, err
}
