package process

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

// stopper is state with a stop hook.
type stopper interface{ OnStop(context.Context) error }

// Open puts an actor that has no state of its own in the tree. Call StartPolls afterwards.
func (p *Process) Open(parent *Incarnation) error {
	p.current = &Incarnation{process: p}
	p.holdForPolls()
	return p.adopt(parent)
}

// Spawn puts a stateful actor in the tree, and makes its state. by is the handler that spawns it, or nil.
func (p *Process) Spawn(parent *Incarnation, by *message.Context) error {
	c := message.NewContext(p.newIncarnation(), nil)
	task := cmp.Or(by.Waiter(), c) // a wait in create is one of that handler
	p.control = task
	p.holdForPolls()
	if err := p.adopt(parent); err != nil {
		return err
	}
	err := p.buildWith(c, task)
	if err == nil {
		p.StartPolls()
	}
	p.change(func() { p.control, p.isHalted = nil, p.isHalted || err != nil })
	if err != nil {
		p.Discard()
	}
	return err
}

// Discard stops an actor that could not be finished, and waits for that.
func (p *Process) Discard() {
	p.StopSoon()
	<-p.Done()
}

// acquire waits for the running handlers, which it cancels after the grace, and
// gives task the actor to itself until release. It fails if the actor has closed.
func (p *Process) acquire(task *message.Context) bool {
	p.mu.Lock()
	defer p.unlockAndAct()
	p.extras().turns++
	p.setMailboxState()
	if in := p.current; in != nil && p.isBusy() {
		defer time.AfterFunc(p.def.tree.Grace, in.lifetime.Cancel).Stop()
	}
	p.await(task, func() bool { return p.isClosed || p.control == nil && !p.isBusy() })
	p.more.turns--
	if !p.isClosed {
		p.control = task
	}
	return !p.isClosed
}

func (p *Process) release() { p.change(func() { p.control = nil }) }

// build starts a new incarnation. The caller has the actor to itself.
func (p *Process) build(task *message.Context) error {
	return p.buildWith(message.NewContext(p.newIncarnation(), nil), task)
}

// buildWith is build, given the context for create.
func (p *Process) buildWith(c, task *message.Context) error {
	in := Of(c)
	p.mu.Lock()
	if p.isClosed {
		defer p.mu.Unlock()
		return mailbox.ErrStopped(p.Name(), p.extras().cause != nil)
	}
	p.current = in
	p.mu.Unlock()

	create := p.def.Create
	if p.entity != nil {
		create = p.entity.create
	} else if create == nil {
		return nil
	}
	var state any
	err := p.call(c, task, func(ctx context.Context) (err error) {
		state, err = create(ctx)
		return err
	})
	if err != nil {
		p.teardown(task)
		return fmt.Errorf("mailroom: making %q: %w", p.Name(), err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	in.state = state
	if p.more != nil {
		p.more.failures = 0
	}
	return nil
}

func (p *Process) newIncarnation() *Incarnation {
	if e := p.entity; e != nil && e.first.process == nil {
		e.first.process = p
		return &e.first
	}
	return &Incarnation{process: p}
}

// call runs create or the stop hook, as a part of task.
func (p *Process) call(c, task *message.Context, fn func(context.Context) error) error {
	c.Details.Of = task
	defer c.Returned()
	return guard.Isolate(func() error {
		p.def.tree.Env.Label()
		return fn(c)
	})
}

// teardown ends the current incarnation, if there is one: its children first, and
// then the stop hook. The caller has the actor to itself.
func (p *Process) teardown(task *message.Context) {
	p.mu.Lock()
	in := p.current
	if in != nil {
		in.isEnding.Store(true) // so it gets no more children
	}
	hasChildren, isClosed := p.more != nil && p.more.first != nil, p.isClosed
	p.mu.Unlock()
	if in == nil {
		return
	}
	if p.entity != nil && p.entity.key.HasAside() {
		p.def.Mailbox.EndAsides(p.entity.key, true)
	} else if p.entity == nil && !isClosed {
		p.def.Mailbox.EndAsides(nil, false)
	}
	if hasChildren {
		p.dismissChildren(task)
	}
	in.lifetime.Cancel() // before the hook, which may wait for goroutines that use this context
	if hook, ok := in.state.(stopper); ok {
		p.runStopHook(task, hook)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	in.state, p.current = nil, nil // a context that is kept refers to the incarnation, and must not keep the state
}

// runStopHook gives the hook a context of its own, which ends with the stop that
// it is part of or, in a restart, after the grace.
func (p *Process) runStopHook(task *message.Context, hook stopper) {
	if p.def.tree.isKilled.Load() {
		return
	}
	last := &Incarnation{process: p}
	last.isEnding.Store(true)
	defer last.lifetime.Cancel()
	c := message.NewContext(last, nil)
	c.Details.IsCancellable = true
	p.mu.Lock()
	if p.extras().isAborted {
		c.Details.Deadline = time.Now().Add(linger)
	} else if !p.isClosed {
		c.Details.Deadline = time.Now().Add(p.def.tree.Grace)
	}
	p.current = last // so that an abort cancels it
	p.mu.Unlock()
	p.reportHook("the stop hook of "+p.Name(), p.call(c, task, hook.OnStop))
}

// wantsBuild reports whether an actor with no incarnation should get one. While
// it drains, that takes a message for it to handle.
func (p *Process) wantsBuild() bool {
	return p.current == nil && !p.isClosed && !p.isHalted && (p.extras().drain == nil || p.def.Mailbox.Status().Pending > 0)
}

// rebuildIfDue is called with the lock held, for an actor that has no incarnation.
func (p *Process) rebuildIfDue() {
	if p.isInLifecycleWork() || !p.wantsBuild() {
		return
	}
	x := p.more
	if x.rebuildTimer != nil {
		x.rebuildTimer.Stop()
	}
	if wait := time.Duration(x.rebuildAt - p.now()); wait > 0 {
		x.rebuildTimer = time.AfterFunc(wait, p.Changed)
		return
	}
	task := p.newTask()
	p.control = task
	p.setMailboxState()
	go func() {
		p.rebuild(task)
		p.release()
	}()
}

// rebuild is build after a teardown. If it fails, it is tried again after the back-off.
func (p *Process) rebuild(task *message.Context) {
	p.mu.Lock()
	isWanted := p.wantsBuild()
	p.mu.Unlock()
	if !isWanted {
		return
	}
	switch err := p.build(task); {
	case err == nil:
	case supervisor.IsPermanent(err):
		p.Halt(err)
	case p.countRestart(err):
		p.log(slog.LevelError, "cannot make an actor again, will retry", "error", err)
		p.backOff()
	}
}

// backOff sets the time before which create is not tried again.
func (p *Process) backOff() {
	p.mu.Lock()
	p.extras().failures++
	failures := p.more.failures
	p.mu.Unlock()
	wait := new(supervisor.Supervisor).CreateWait(failures) // which stands if the user's back-off fails
	if err := guard.Isolate(func() error { wait = p.def.Settings.Supervisor.CreateWait(failures); return nil }); err != nil {
		p.log(slog.LevelError, "the back-off failed", "error", err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.more.rebuildAt = p.now().Add(wait)
}
