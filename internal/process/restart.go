package process

import (
	"fmt"
	"log/slog"
	"slices"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/rate"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/supervisor"
)

// fault is a failure on its way to an actor's parent. The actor starts no message until the fault is closed.
type fault struct {
	process         *Process
	incarnation     *Incarnation
	err             error
	isEscalated     bool   // the parent decides; otherwise the actor restarts
	needsFreshState bool   // whatever the parent decides
	below           *fault // the child's fault that was escalated to this actor
	task            *message.Context
}

// LogValue keeps the error's text out of protoactor's own log.
func (f *fault) LogValue() slog.Value { return slog.StringValue("failure of " + f.process.Name()) }

// Raise implements mailbox.Owner.
func (p *Process) Raise(c *message.Context, do supervisor.Directive, needsFreshState bool, cause error) {
	failed := Of(c).process
	// If c has a key and no entity, that could not be made, and so has no state to drop.
	if c.Key == nil || failed != p || do == supervisor.Escalate {
		failed.raise(do, needsFreshState, cause, nil)
	}
}

// raise applies a directive to the actor itself.
func (p *Process) raise(do supervisor.Directive, needsFreshState bool, err error, below *fault) {
	switch {
	case p.isRun():
		p.failRun(err)
	case p.entity != nil:
		p.raiseEntity(do, err)
	case p.isListener():
		p.raiseListener(do, err)
	case do == supervisor.Stop || do == supervisor.Escalate && p.parent.parent == nil:
		p.Halt(err)
	case do == supervisor.Escalate || p.countRestart(err):
		f := &fault{process: p, err: err, isEscalated: do == supervisor.Escalate, needsFreshState: needsFreshState, below: below, task: p.newTask()}
		p.change(func() {
			f.incarnation = p.current
			p.extras().faults++
			p.more.recoveryTask = f.task
		})
		p.def.proto.escalate(f)
		return
	}
	below.recover()
}

// raiseEntity restarts an entity by stopping it. Its next message makes it again.
func (p *Process) raiseEntity(do supervisor.Directive, err error) {
	if do == supervisor.Escalate {
		p.parent.Halt(err)
	} else if do != supervisor.Stop && p.parent.countRestart(err) {
		p.parent.log(slog.LevelWarn, "restarting an entity", "error", err)
	}
	p.StopSoon()
}

// Halt stops an actor without running its queued messages.
func (p *Process) Halt(cause error) {
	isFirst := false
	p.change(func() {
		isFirst = !p.isHalted && !p.isClosed
		if isFirst {
			p.isHalted, p.extras().cause = true, cause
		}
	})
	if isFirst {
		p.log(slog.LevelError, "a supervisor stopped an actor", "error", cause)
		p.StopSoon()
	}
}

// countRestart reports whether the actor may restart once more, and halts it if not.
func (p *Process) countRestart(cause error) bool {
	n, per := p.def.Settings.Supervisor.RestartLimit()
	p.mu.Lock()
	x, now := p.extras(), p.now()
	if per > 0 && x.restartWindow == nil {
		x.restartWindow = &rate.Window{Limit: rate.Limit{N: n, Per: per}}
	}
	isAllowed := per == 0 || x.restartWindow.Free(now) > 0
	if isAllowed {
		x.restarts++
		if per > 0 {
			x.restartWindow.Take(now)
		}
	}
	p.mu.Unlock()
	if !isAllowed {
		p.Halt(fmt.Errorf("%w: %q is allowed %d in %v: %w", sentinel.ErrRestartLimit, p.Name(), n, per, cause))
	}
	return isAllowed
}

// supervise is the parent's side of a fault. It has a goroutine of its own,
// which a drain waits for, since a faulted process is not quiet.
func (f *fault) supervise() {
	p := f.process
	p.def.tree.Env.Label()
	if f.isEscalated {
		f.askParent()
		return
	}
	if f.below != nil {
		p.drainChildren() // so that the child does not take up new work
		f.below.recover()
	}
	p.log(slog.LevelWarn, "restarting an actor", "error", f.err)
	if strategy := p.parent.def.Settings.Supervisor.Strategy(); strategy == supervisor.RestartOne {
		f.restart([]*Process{p})
	} else {
		f.restartSiblings(strategy)
	}
	f.close()
}

func (f *fault) askParent() {
	p, do := f.process, supervisor.Restart
	if p.Info().IsDraining { // the parent is stopping or restarting already, and waits for this child
		f.recover()
		return
	}
	if err := guard.Isolate(func() error { do = p.parent.def.Settings.Supervisor.Escalated(f.err); return nil }); err != nil {
		p.parent.log(slog.LevelError, "a supervisor's matcher failed", "error", err)
	}
	if do == supervisor.Ignore || do == supervisor.DeadLetter || do == supervisor.Park {
		f.recover()
	} else {
		p.parent.raise(do, false, f.err, f)
	}
}

// recover lets an actor that has escalated go on, to work or to drain. f may be nil.
func (f *fault) recover() {
	if f == nil {
		return
	}
	f.below.recover()
	if f.needsFreshState && f.process.countRestart(f.err) {
		f.restart([]*Process{f.process})
	}
	f.close()
}

func (f *fault) close() {
	p := f.process
	p.def.proto.resume()
	p.change(func() { p.more.faults-- })
}

// isStale reports whether the actor has restarted since the fault.
func (f *fault) isStale() bool {
	f.process.mu.Lock()
	defer f.process.mu.Unlock()
	return f.process.current != f.incarnation
}

func (f *fault) restartSiblings(strategy supervisor.Strategy) {
	parent := f.process.parent
	parent.change(func() {
		parent.await(nil, func() bool { return !parent.more.isSupervising })
		parent.more.isSupervising = true
	})
	defer parent.change(func() { parent.more.isSupervising = false })
	members := parent.children()
	if i := slices.Index(members, f.process); i >= 0 && !f.isStale() {
		if strategy == supervisor.RestartRest {
			members = members[i:]
		}
		f.restart(members)
	}
}

// restart stops members in reverse order, and then starts them in order. Their mailboxes are kept.
func (f *fault) restart(members []*Process) {
	var down []*Process
	for _, p := range slices.Backward(members) {
		switch {
		case !p.acquire(f.task):
		case p == f.process && f.isStale():
			p.release()
		default:
			p.teardown(f.task)
			down = append(down, p)
		}
	}
	for _, p := range slices.Backward(down) {
		p.def.proto.restart()
		p.rebuild(f.task)
		p.release()
	}
}
