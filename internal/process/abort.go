package process

import (
	"context"
	"log/slog"
	"slices"
	"time"
)

// linger is how long a drain that has run out of time still waits for stop hooks.
const linger = 100 * time.Millisecond

// abort cancels the handlers of some subtrees and takes their messages. It closes
// every process first, so that a handler which returns on being cancelled
// finds its message left over, and has not failed it.
func abort(roots []*Process, cause error) {
	all := slices.Clone(roots)
	for i := 0; i < len(all); i++ {
		all[i].cutShort(cause)
		all = append(all, all[i].children()...)
	}
	lingerUntil := all[0].now().Add(linger)
	for _, p := range all {
		p.change(func() {
			x := p.more
			if x.isAborted {
				return
			}
			x.isAborted, x.lingerUntil = true, lingerUntil
			if p.current != nil {
				p.current.lifetime.Cancel()
			}
			if x.stop != nil && x.stop.interrupt != nil {
				x.stop.interrupt()
			}
		})
	}
	for _, p := range all {
		p.sweep()
	}
}

// Kill is the nearest that a test can come to the death of the program: it cancels the
// handlers, after which none starts and no stop hook runs. The rest of the stop follows by itself.
func (t *Tree) Kill() {
	t.isKilled.Store(true)
	t.isClosing.Store(true)
	isFirst := t.Root.beginStop(t.Root.now(), false)
	abort([]*Process{&t.Root}, context.Canceled)
	if isFirst {
		t.Env.Go(t.Root.runStop)
	}
}

// cutShort closes a process whatever it is doing.
func (p *Process) cutShort(cause error) {
	p.mu.Lock()
	x, isStuck := p.extras(), false
	if x.cutBy == nil && !x.hasEnded {
		isStuck = p.ownsMailbox() && p.def.Mailbox.Disown() || p.entity != nil && p.entity.handler != nil || x.detached > 0 || p.control != nil
		p.isClosed, x.cutBy, x.wasStuck = true, cause, isStuck
	}
	p.mu.Unlock()
	if isStuck {
		p.reportStuck(p.Name())
		p.log(slog.LevelError, "out of time to stop, cancelling")
	}
}
