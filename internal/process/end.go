package process

import (
	"cmp"
	"fmt"
	"log/slog"
	"time"

	"github.com/mailroom/mailroom/internal/deadletter"
	"github.com/mailroom/mailroom/internal/message"
)

// StopResult is what a stop could not finish cleanly.
type StopResult struct {
	Stuck   []string
	Letters []deadletter.DeadLetter
	Errs    []error
}

// lastTeardown ends the incarnation of a closed process. The stop hook never runs
// beside a handler, so if one is stuck, the hook is left to follow it.
func (p *Process) lastTeardown(task *message.Context) {
	isFree := func() bool { return p.control == nil && !p.isBusy() }
	p.mu.Lock()
	wasStuck, isLate, until := p.more.wasStuck, p.more.isAborted, p.more.lingerUntil
	isQuick := isFree()
	if isQuick && p.current != nil {
		_, hasHook := p.current.state.(stopper)
		isQuick = !hasHook
	}
	if isQuick {
		p.control = task
		p.mu.Unlock()
		p.teardown(task)
		p.release()
		return
	}
	p.mu.Unlock()
	isFinished, isOutOfTime := false, false
	go func() {
		p.mu.Lock()
		p.await(nil, isFree)
		p.control = task
		p.mu.Unlock()
		p.teardown(task)
		p.change(func() { p.control, isFinished = nil, true })
	}()
	if wasStuck && p.Lease() == nil { // or the hook has only until its key's next owner starts
		return
	}
	if isLate {
		defer time.AfterFunc(time.Duration(until-p.now()), func() { p.change(func() { isOutOfTime = true }) }).Stop()
	}
	p.mu.Lock()
	p.await(nil, func() bool { return isFinished || isOutOfTime || p.more.isAborted && !isLate })
	hasOverrun := !isFinished && isLate && !wasStuck
	p.mu.Unlock()
	if hasOverrun {
		p.reportStuck(p.Name())
	}
}

// end takes a stopped process out of the system.
func (p *Process) end() {
	switch {
	case p.isListener():
		p.def.Receiver.Ended()
	case p.ownsMailbox():
		p.def.Receiver.Ended()
		p.def.tree.Directory.release(p, p.def.Mailbox.Ledger(), p.Info().Restarts)
	case p.entity != nil && !p.isRun():
		p.entity.forget()
	}
	if p.parent != nil {
		p.parent.removeChild(p)
	}
	p.AnnounceEnd(nil, func() {
		for _, timer := range []*time.Timer{p.more.stop.grace, p.more.rebuildTimer} {
			if timer != nil {
				timer.Stop()
			}
		}
	})
}

// AnnounceEnd tells the watchers, and then whoever waits on Done. It calls last with the lock held.
func (p *Process) AnnounceEnd(cause error, last func()) {
	p.mu.Lock()
	done, x := p.done(), p.more
	watchers := x.watchers
	x.hasEnded, x.watchers, x.cause = true, nil, cmp.Or(x.cause, cause)
	last()
	news := Terminated{Name: p.Name(), Err: x.cause}
	p.mu.Unlock()
	for w := range watchers {
		w.fire(news)
	}
	close(done)
}

// UnlessEnded calls fn, with the lock held, unless the end has been announced.
func (p *Process) UnlessEnded(fn func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.extras().hasEnded {
		fn()
	}
}

// HasEnded reports whether the end has been announced.
func (p *Process) HasEnded() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.more != nil && p.more.hasEnded
}

// Done returns the channel that is closed when the process has ended.
func (p *Process) Done() <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.done()
}

func (p *Process) done() chan struct{} {
	if p.extras().done == nil {
		p.more.done = make(chan struct{})
	}
	return p.more.done
}

// Err returns the failure for which a supervisor stopped the actor, or nil.
func (p *Process) Err() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.extras().cause
}

// Report adds to the result of every stop that this process is part of.
func (p *Process) Report(add func(*StopResult)) {
	for ; p != nil; p = p.parent {
		p.mu.Lock()
		if x := p.more; x != nil && x.stop != nil && !x.hasEnded {
			x.stop.result = cmp.Or(x.stop.result, new(StopResult))
			add(x.stop.result)
		}
		p.mu.Unlock()
	}
}

func (p *Process) reportStuck(name string) {
	p.Report(func(r *StopResult) { r.Stuck = append(r.Stuck, name) })
}

func (p *Process) reportHook(what string, err error) {
	if err != nil {
		named := fmt.Errorf("%s: %w", what, err) // outside the lock, since it calls the hook's error
		p.Report(func(r *StopResult) { r.Errs = append(r.Errs, named) })
		p.def.tree.Env.Log(slog.LevelError, "a stop hook failed", "hook", what, "error", err)
	}
}

// stopResult is called once the process has ended.
func (p *Process) stopResult() *StopResult {
	p.mu.Lock()
	defer p.mu.Unlock()
	r := p.more.stop.result
	if r == nil || len(r.Stuck)+len(r.Letters)+len(r.Errs) == 0 {
		return nil
	}
	result := *r
	if cut := p.more.cutBy; cut != nil && len(r.Stuck)+len(r.Letters) > 0 {
		result.Errs = append([]error{cut}, r.Errs...)
	}
	return &result
}

// StandIn makes a process that is in no tree stand for one elsewhere. It starts nothing, and ends by AnnounceEnd.
func (p *Process) StandIn() { p.isClosed = true }
