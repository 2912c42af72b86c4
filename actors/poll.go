package actors

import (
	"context"
	"log/slog"
	"time"

	"github.com/mailroom/mailroom/internal/guard"
)

// poll is a question that an actor asks at intervals for as long as it exists.
type poll struct {
	interval time.Duration
	ask      func(context.Context) error
	answer   func(*cell) func(error) // called once, before the actor takes messages
}

// HealthCheck pauses the actor while check fails, so that its messages wait and
// use no attempts. check runs before the first message, and then each interval,
// which is also its time limit.
func HealthCheck(interval time.Duration, check func(context.Context) error) Option {
	return func(sp *spec) {
		sp.require(interval > 0 && check != nil, "HealthCheck: give a positive interval and a function")
		sp.polls = append(sp.polls, poll{interval, check, pauseWhileFailing})
	}
}

func pauseWhileFailing(c *cell) func(error) {
	resume, failing := c.hold(), false
	return func(err error) {
		switch {
		case err != nil && !failing:
			if resume == nil {
				resume = c.hold()
			}
			c.sys.log(slog.LevelWarn, "paused by a health check", "actor", c.name, "error", err)
		case err == nil && resume != nil:
			resume()
			if resume = nil; failing {
				c.sys.log(slog.LevelInfo, "resumed by a health check", "actor", c.name)
			}
		}
		failing = err != nil
	}
}

// StopWhen stops the actor once done reports true. It asks once a second.
func StopWhen(done func() bool) Option {
	ask := func(ctx context.Context) error {
		if done() {
			Self(ctx).Stop()
		}
		return nil
	}
	logPanic := func(c *cell) func(error) {
		return func(err error) {
			if err != nil {
				c.sys.log(slog.LevelError, "the function of StopWhen failed", "actor", c.name, "error", err)
			}
		}
	}
	return func(sp *spec) {
		sp.require(done != nil, "StopWhen: the function is nil")
		sp.polls = append(sp.polls, poll{time.Second, ask, logPanic})
	}
}

// preparePolls is called before the actor is in the tree, and its result once it is.
func (c *cell) preparePolls() (start func()) {
	var starts []func()
	for _, p := range c.spec.polls {
		answer := p.answer(c)
		starts = append(starts, func() { c.runPoll(p, answer) })
	}
	return func() {
		for _, start := range starts {
			start()
		}
	}
}

// runPoll asks once, and sets the timer for the next time. The question ends with
// the actor's life, and a drain waits for it only if messages do.
func (c *cell) runPoll(p poll, answer func(error)) {
	again := func() { time.AfterFunc(p.interval, func() { c.runPoll(p, answer) }) }
	c.mu.Lock()
	l, closed := c.life, c.closed
	if l != nil && !closed {
		c.more().checking++
	}
	c.unlock()
	switch {
	case closed:
		return
	case l == nil: // restarting
		again()
		return
	}
	f := newFrame(l, nil)
	f.detached = true
	guard.Go(func() error {
		c.sys.label()
		ctx, cancel := context.WithTimeout(f, p.interval)
		defer cancel()
		return p.ask(ctx)
	}, func(err error) {
		f.over.Store(true)
		answer(err)
		c.mu.Lock()
		c.rare.checking--
		c.unlock()
		again()
	})
}
