package actors

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/policy"
)

// life is one incarnation of an actor, from create to the stop hook. Its
// children, timers and watches end with it.
type life struct {
	cell              *cell
	ctx               context.Context
	cancel            context.CancelFunc
	stopper           Stopper
	attached          atomic.Int32 // timers and watches
	receiving, broken atomic.Bool  // see soleOwner
	ending            atomic.Bool
}

func newLife(c *cell) *life {
	l := &life{cell: c}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	return l
}

// acquire waits for the running handlers, which it cancels after the grace, and
// gives task the actor to itself until release. It fails if the actor has closed.
func (c *cell) acquire(task *frame) bool {
	c.mu.Lock()
	defer c.unlock()
	c.turns++
	if c.mail != nil {
		c.mail.pump() // held now, so it starts nothing, but it recalls the worker
	}
	if l := c.life; l != nil && c.busy() {
		defer time.AfterFunc(c.sys.grace, l.cancel).Stop()
	}
	c.await(task, func() bool { return c.closed || c.control == nil && !c.busy() })
	c.turns--
	if c.closed {
		return false
	}
	c.control = task
	return true
}

func (c *cell) release() {
	c.mu.Lock()
	c.control = nil
	c.unlock()
}

// build starts a new life. The caller has the actor to itself.
func (c *cell) build(task *frame) error {
	l := newLife(c)
	c.mu.Lock()
	if c.closed {
		defer c.mu.Unlock()
		return c.errStopped()
	}
	c.life = l
	c.mu.Unlock()
	if c.create == nil {
		return nil
	}
	var stopper Stopper
	err := l.call(task, func(ctx context.Context) (err error) {
		stopper, err = c.create(ctx)
		return err
	})
	if err != nil {
		c.teardown(task)
		return fmt.Errorf("mailroom: making %q: %w", c.name, err)
	}
	c.mu.Lock()
	l.stopper = stopper
	if c.rare != nil {
		c.rare.failures = 0
	}
	c.mu.Unlock()
	return nil
}

// call runs create or the stop hook, as a part of task.
func (l *life) call(task *frame, fn func(context.Context) error) error {
	f := newFrame(l, nil)
	f.task = task
	defer f.over.Store(true)
	return guard.Isolate(func() error {
		l.cell.sys.label()
		return fn(f)
	})
}

// teardown ends the current life, if there is one: children first, then the
// stop hook. The caller has the actor to itself.
func (c *cell) teardown(task *frame) {
	c.mu.Lock()
	l := c.life
	if l != nil {
		l.ending.Store(true)
	}
	c.mu.Unlock()
	if l == nil {
		return
	}
	c.dismissChildren(task)
	l.cancel() // before the hook, which may wait for goroutines that use this context
	if l.stopper != nil {
		c.runStopHook(task, l.stopper)
		l.stopper = nil // kept contexts refer to the life, and must not keep the state
	}
	c.mu.Lock()
	c.life = nil
	c.mu.Unlock()
}

// runStopHook gives the hook a context of its own, which ends with the stop that
// it is part of or, in a restart, after the grace.
func (c *cell) runStopHook(task *frame, stopper Stopper) {
	last := &life{cell: c}
	last.ending.Store(true)
	c.mu.Lock()
	switch {
	case c.aborted:
		last.ctx, last.cancel = context.WithTimeout(context.Background(), linger)
	case c.closed:
		last.ctx, last.cancel = context.WithCancel(context.Background())
	default:
		last.ctx, last.cancel = context.WithTimeout(context.Background(), c.sys.grace)
	}
	c.life = last // so that an abort cancels it
	c.mu.Unlock()
	defer last.cancel()
	c.reportHook("the stop hook of "+c.name, last.call(task, stopper.OnStop))
}

// wantsBuild reports whether an actor with no life should get one. While
// draining, that takes a message for it to handle.
func (c *cell) wantsBuild() bool {
	return c.life == nil && !c.closed && !c.halted && (c.drain == nil || c.mail.stats().Pending > 0)
}

// rebuild is build after a teardown. If it fails, the mailbox tries again after
// the back-off.
func (c *cell) rebuild(task *frame) {
	c.mu.Lock()
	wanted := c.wantsBuild()
	c.mu.Unlock()
	if !wanted {
		return
	}
	err := c.build(task)
	switch {
	case err == nil:
	case policy.IsPermanent(err):
		c.halt(err)
	case c.countRestart(err):
		c.sys.log(slog.LevelError, "cannot make an actor again, will retry", "actor", c.name, "error", err)
		c.backOff()
	}
}

// backOff sets the time before which create is not tried again.
func (c *cell) backOff() {
	c.mu.Lock()
	c.more().failures++
	failures := c.rare.failures
	c.mu.Unlock()
	wait := new(policy.Set).RecreateWait(failures) // stands if the user's back-off fails
	if err := guard.Isolate(func() error { wait = c.spec.policy.RecreateWait(failures); return nil }); err != nil {
		c.sys.log(slog.LevelError, "the back-off failed", "actor", c.name, "error", err)
	}
	c.mu.Lock()
	c.rare.rebuildAt = c.sys.clock.Now().Add(wait)
	c.mu.Unlock()
}
