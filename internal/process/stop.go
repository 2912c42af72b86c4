package process

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/message"
)

// stopping is a stop that has begun. The process's lock guards it.
type stopping struct {
	task        task
	isInherited bool               // it is part of the parent's stop or restart
	grace       *time.Timer        // aborts a stop that no caller waits for
	interrupt   context.CancelFunc // see StopContext
	result      *StopResult        // nil while all is well
}

// Stop drains and stops the actor and its children, and cuts that short when ctx ends.
// The result is nil if all went well. Called from inside, it only begins the stop.
func (p *Process) Stop(ctx context.Context) (*StopResult, error) {
	t := p.def.tree
	if p.parent == nil {
		t.isClosing.Store(true)
	}
	from := t.Own(message.From(ctx))
	if from != nil && p.Contains(from.Actor) {
		p.StopSoon()
		return nil, nil
	}
	horizon := clock.Never
	if deadline, ok := ctx.Deadline(); ok {
		horizon = t.Env.Clock.From(deadline)
	}
	if p.beginStop(horizon, false) {
		t.Env.Go(p.runStop)
	}
	var verdict chan error
	done := p.Done()
	if by := from.Waiter(); by != nil {
		verdict = make(chan error, 1)
		defer p.watch(by, itsEnd, verdict)()
	}
	select {
	case <-done:
	case err := <-verdict:
		p.StopSoon()
		return nil, err
	case <-ctx.Done():
		abort([]*Process{p}, ctx.Err())
		<-done
	}
	return p.stopResult(), nil
}

// StopSoon begins a stop that is limited by the system's grace, and returns. A singleton's has no
// such limit, since an abort would let another node start while its function still runs.
func (p *Process) StopSoon() {
	grace := p.def.tree.Grace
	isFirst := p.beginStop(p.now().Add(grace), false)
	p.mu.Lock()
	defer p.mu.Unlock()
	if x := p.more; x.stop.grace == nil && !x.hasEnded && x.singleton == nil {
		x.stop.grace = time.AfterFunc(grace, func() { abort([]*Process{p}, context.DeadlineExceeded) })
	}
	if isFirst {
		p.def.tree.Env.Go(p.runStop)
	}
}

// beginStop starts the drain. It reports whether the caller must call runStop.
func (p *Process) beginStop(horizon clock.Time, isInherited bool) (isFirst bool) {
	p.mu.Lock()
	isFirst = p.extras().stop == nil
	if isFirst {
		p.more.stop = &stopping{isInherited: isInherited}
		p.more.stop.task.init(p)
	}
	p.mu.Unlock()
	p.markDraining(p, horizon)
	return isFirst
}

// runStop takes a process from draining to ended. After an abort it waits for no stuck code, so it always returns.
func (p *Process) runStop() {
	task := &p.more.stop.task.context // which beginStop has set for good
	isRoot, extensions := p.parent == nil, &p.def.tree.Extensions
	if isRoot {
		extensions.drain()
	} else if p.ownsMailbox() {
		p.def.Receiver.Withdraw()
	}
	self := func() []*Process { return []*Process{p} }
	p.drainTree(task, self)
	for !p.closeIfQuiet() { // a child's stop hook may send here
		p.stopChildren(task)
		p.drainTree(task, self)
	}
	p.sweep()
	if isRoot {
		extensions.flush()
	}
	p.lastTeardown(task)
	if isRoot {
		extensions.close()
	}
	if p.entity != nil || p.isListener() {
		p.end()
	} else {
		p.def.proto.stop()
	}
}

// closeIfQuiet lets the process have no more children, and closes it if it has none and no work.
func (p *Process) closeIfQuiet() bool {
	p.mu.Lock()
	defer p.unlockAndAct()
	p.more.noNewChildren = true
	canClose := p.more.first == nil
	if canClose && p.ownsMailbox() {
		s := p.def.Mailbox.Status()
		canClose = p.isQuietWith(s) && p.def.Mailbox.CloseIfUnchanged(s)
	} else if canClose {
		canClose = p.isQuiet()
	}
	p.isClosed = p.isClosed || canClose
	return canClose
}

func (p *Process) sweep() {
	if p.ownsMailbox() {
		p.def.Mailbox.Sweep()
	}
}

// stopChildren stops children that are already draining, the latest first.
// Entities have no order, and as many stop at once as may run.
func (p *Process) stopChildren(task *message.Context) {
	children := p.children()
	var taken atomic.Int64
	work := func() {
		for i := len(children) - int(taken.Add(1)); i >= 0; i = len(children) - int(taken.Add(1)) {
			children[i].stopForParent(task)
		}
	}
	var helpers sync.WaitGroup
	if len(children) > 0 && children[0].entity != nil {
		for range min(len(children), p.def.Settings.StopAtOnce) - 1 {
			helpers.Go(work)
		}
	}
	work()
	helpers.Wait()
}

func (p *Process) stopForParent(task *message.Context) {
	defer p.watch(task, itsEnd, nil)()
	if p.beginStop(clock.Never, true) {
		p.runStop()
	}
	<-p.Done()
}

// StopContext returns a context that has the drain's deadline, and ends if it is aborted.
func (p *Process) StopContext() (ctx context.Context, cancel context.CancelFunc) {
	p.mu.Lock()
	defer p.mu.Unlock()
	x := p.more
	if x.horizon == clock.Never {
		ctx, cancel = context.WithCancel(context.Background())
	} else {
		ctx, cancel = context.WithDeadline(context.Background(), p.def.tree.Env.Clock.Calendar(x.horizon))
	}
	x.stop.interrupt = cancel
	if x.isAborted {
		cancel()
	}
	return ctx, cancel
}

// IsLeaving reports whether the actor is stopping by itself, and not with its parent or the system.
func (p *Process) IsLeaving() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.isHalted || p.more != nil && p.more.stop != nil && !p.more.stop.isInherited
}

// IsStopping reports whether its stop has begun.
func (p *Process) IsStopping() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.more != nil && p.more.stop != nil
}

// IsStoppingForGood reports whether its user has stopped it, and not its parent, its supervisor or Shutdown.
func (p *Process) IsStoppingForGood() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.more.cause == nil && !p.more.stop.isInherited
}
