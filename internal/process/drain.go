package process

import (
	"context"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/mailbox"
)

// markDraining makes a subtree refuse the senders outside scope.
func (p *Process) markDraining(scope *Process, horizon clock.Time) {
	p.mu.Lock()
	x, children := p.extras(), p.listChildren()
	if x.drain == nil {
		x.drain, x.horizon = scope, horizon
	} else if scope.isWithin(x.drain) {
		x.drain = scope
	}
	x.horizon = min(x.horizon, horizon)
	p.unlockAndAct()
	for _, child := range children {
		child.markDraining(scope, horizon)
	}
}

// isQuiet reports whether a drain has nothing more to wait for here.
func (p *Process) isQuiet() bool {
	if p.ownsMailbox() {
		return p.isQuietWith(p.def.Mailbox.Status())
	}
	return p.more.isAborted || !p.isBusy() && !p.isInLifecycleWork()
}

func (p *Process) isQuietWith(s mailbox.Status) bool {
	x := p.more
	switch {
	case x.isAborted:
		return true
	case s.IsBusy || x.detached > 0 || p.isInLifecycleWork():
		return false
	case p.isHalted || p.isClosed:
		return true
	case x.checking > 0 && s.Pending > 0:
		return false
	case p.isPaused || x.holds > 0:
		return true
	case p.current == nil:
		s.NextWork = max(s.NextWork, x.rebuildAt)
	}
	return s.NextWork == clock.Never || s.NextWork > x.horizon
}

// noteWork tells the drains above that this process has work again. If it has none, no room will ever come.
func (p *Process) noteWork() {
	x := p.more
	if x.drain == nil {
		return
	}
	isBusy := !p.isQuiet()
	if isBusy && !x.wasBusy {
		p.stir()
	} else if !isBusy && !p.isClosed && p.ownsMailbox() {
		p.def.Mailbox.RefuseSenders()
	}
	x.wasBusy = isBusy
}

func (p *Process) stir() {
	for ; p != nil; p = p.parent {
		p.stirs.Add(1)
	}
}

// drainTree waits until the given subtrees of p are all quiet at the same time.
// One pass does not show that, since a later actor may send to an earlier one.
func (p *Process) drainTree(task *message.Context, roots func() []*Process) {
	for isSettled := false; !isSettled; {
		before := p.stirs.Load()
		for _, root := range roots() {
			root.awaitQuiet(task)
		}
		isSettled = p.stirs.Load() == before
	}
}

func (p *Process) awaitQuiet(task *message.Context) {
	p.mu.Lock()
	p.extras()
	p.await(task, p.isQuiet)
	children := p.listChildren()
	p.mu.Unlock()
	for _, child := range children {
		child.awaitQuiet(task)
	}
}

// drainChildren begins to drain the children of an actor that itself goes on.
func (p *Process) drainChildren() []*Process {
	children := p.children()
	for _, child := range children {
		child.markDraining(p, p.now().Add(p.def.tree.Grace))
	}
	return children
}

// dismissChildren stops the children of an incarnation that is ending, within the grace.
func (p *Process) dismissChildren(task *message.Context) {
	children := p.drainChildren()
	if len(children) == 0 {
		return
	}
	defer time.AfterFunc(p.def.tree.Grace, func() { abort(children, context.DeadlineExceeded) }).Stop()
	p.drainTree(task, p.children)
	p.stopChildren(task)
}
