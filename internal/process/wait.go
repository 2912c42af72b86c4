package process

import (
	"github.com/mailroom/mailroom/internal/deadlock"
	"github.com/mailroom/mailroom/internal/message"
)

// awaited is what lifecycle work can wait for of a process.
type awaited uint8

const (
	itsHandlers awaited = iota // to return
	itsEnd
)

// signal makes every await look again.
func (p *Process) signal() {
	if x := p.more; x.changed != nil {
		close(x.changed)
		x.changed = nil
	}
}

// await returns once cond holds. It is called, and returns, with the lock held.
// by is the lifecycle work that waits, or nil if nothing can be waiting for that.
func (p *Process) await(by *message.Context, cond func() bool) {
	for !cond() {
		x := p.extras()
		if x.changed == nil {
			x.changed = make(chan struct{})
		}
		changed := x.changed
		p.mu.Unlock()
		p.block(by, itsHandlers, changed)
		p.mu.Lock()
	}
}

// block receives from ch, in view of the deadlock detector.
func (p *Process) block(by *message.Context, what awaited, ch <-chan struct{}) {
	defer p.watch(by, what, nil)()
	<-ch
}

func (p *Process) watch(by *message.Context, what awaited, verdict chan error) (over func()) {
	if by == nil {
		return func() {}
	}
	return p.def.tree.Env.Detector.Watch(&deadlock.Wait{By: by, Actor: by.Actor, On: p, Subject: what, Verdict: verdict})
}

// Gates implements [deadlock.Target].
func (p *Process) Gates(waits []*deadlock.Wait) []*deadlock.Gate {
	p.mu.Lock()
	defer p.mu.Unlock()
	handlers := new(deadlock.Gate)
	switch {
	case p.ownsMailbox():
		handlers.Holders = p.def.Mailbox.Handlers()
	case p.entity != nil && p.entity.handler != nil:
		handlers.Holders = []*message.Context{p.entity.handler}
	}
	if p.control != nil || len(handlers.Holders) == 0 && p.blocker() != nil {
		handlers.Holders = []*message.Context{p.blocker()}
	}
	gates := make([]*deadlock.Gate, len(waits))
	for i, w := range waits {
		if w.Subject == itsHandlers {
			gates[i] = handlers
		} else if x := p.extras(); x.stop != nil && !x.hasEnded {
			gates[i] = &deadlock.Gate{Holders: []*message.Context{&x.stop.task.context}}
		}
	}
	return gates
}

// newTask returns an identity for a piece of lifecycle work on the process.
func (p *Process) newTask() *message.Context { return new(task).init(p) }

type task struct {
	context message.Context
	actor   Incarnation
}

func (t *task) init(p *Process) *message.Context {
	t.actor.process, t.context.Actor = p, &t.actor
	return &t.context
}
