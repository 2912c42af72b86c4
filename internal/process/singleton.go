package process

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/supervisor"
)

// Candidacy is a node's offer to run a singleton. Its methods take no lock, and do not block.
type Candidacy interface {
	// Lease returns the latest that the node was given, which may have ended, or nil.
	Lease() *message.Lease
	// Review says that the singleton's IsReady has changed.
	Review()
}

// Singleton runs a function while its process is ready and holds a lease. Each run is an entity
// with no set or messages, and an empty key. So it has the lease's epoch, and its context and children end as an entity's do.
type Singleton struct {
	owner   *Process
	work    func(context.Context) error
	isReady atomic.Bool
	history supervisor.History // the current run's own

	// Guarded by the owner's lock:
	hasBegun  bool
	candidacy Candidacy // nil if no other process could run it
	current   *run
	isDone    bool           // it is not to run again
	doneUnder *message.Lease // while it has this
}

// run is one call of a singleton's function.
type run struct {
	entity
	escalated atomic.Pointer[error] // by a child
}

// soundAfter is how long a run must last for the failures before it to be forgotten.
const soundAfter = time.Minute

// NewSingleton is called before owner is in the tree. Nothing runs until Begin.
func NewSingleton(owner *Process, work func(context.Context) error) *Singleton {
	s := &Singleton{owner: owner, work: work}
	owner.extras().singleton = s
	return s
}

// Begin lets it run under the leases of a candidacy or, if that is nil, with none.
func (s *Singleton) Begin(c Candidacy) { s.owner.change(func() { s.hasBegun, s.candidacy = true, c }) }

// IsReady reports whether it would run here: it is neither paused nor stopping. It takes no lock.
func (s *Singleton) IsReady() bool { return s.isReady.Load() }

// lease needs the owner's lock.
func (s *Singleton) lease() (_ *message.Lease, isHeld bool) {
	if s.candidacy == nil {
		return nil, s.hasBegun
	}
	lease := s.candidacy.Lease()
	return lease, lease != nil && lease.IsHeld()
}

// act starts or cancels a run. It is called with the owner's lock held, after every change.
func (s *Singleton) act() {
	p, x := s.owner, s.owner.more
	isReady := !p.isPaused && !p.isHalted && !p.isClosed && x.holds == 0 && x.drain == nil
	if s.isReady.Swap(isReady) != isReady && s.candidacy != nil {
		s.candidacy.Review()
	}
	lease, isHeld := s.lease()
	switch wait := time.Duration(x.rebuildAt - p.now()); {
	case s.current != nil:
		if !isReady || !s.current.lease.IsHeld() {
			s.current.first.lifetime.Cancel()
		}
	case !isReady || !isHeld || s.isDone && s.doneUnder == lease:
	case wait > 0:
		if x.rebuildTimer != nil {
			x.rebuildTimer.Stop()
		}
		x.rebuildTimer = time.AfterFunc(wait, p.Changed)
	case lease.AddEntity(p.Name()):
		r := new(run)
		r.def, r.lease, r.Process.entity = p.def, lease, &r.entity
		r.key, r.current = new(message.Key), r.newIncarnation()
		s.current, s.isDone = r, false
		x.detached++ // for which a drain waits
		go s.supervise(r, p.current)
	}
}

// supervise makes a run, and decides what follows it. The lease is not free until then.
func (s *Singleton) supervise(r *run, parent *Incarnation) {
	p, began := s.owner, time.Now()
	p.def.tree.Env.Label()
	var isDone, isCancelled bool
	err := r.adopt(parent)
	if err == nil {
		err = r.call(s.work)
		isCancelled, isDone = r.first.IsCancelled(), r.IsStopping() // by Self(ctx).Stop
		r.first.lifetime.Cancel()
		r.Discard()
	} else {
		isCancelled = true // the owner is stopping
	}
	if time.Since(began) >= soundAfter {
		s.history = supervisor.History{}
	}
	var wait time.Duration
	if escalated := r.escalated.Load(); escalated != nil {
		isDone, wait = s.decide(parent, *escalated)
	} else if !isCancelled && !isDone {
		isDone, wait = s.decide(parent, err)
	} else if err != nil && guard.Isolate(func() error { return unlessCancelled(err) }) != nil {
		p.log(slog.LevelWarn, "a singleton failed as it stopped", "error", err)
	}
	r.lease.RemoveEntity(p.Name())
	p.change(func() {
		s.current, s.isDone, s.doneUnder = nil, isDone, r.lease
		p.more.rebuildAt = p.now().Add(wait)
		p.more.detached--
	})
}

func unlessCancelled(err error) error {
	if errors.Is(err, context.Canceled) {
		return nil
	}
	return err
}

// call returns once work has. It cancels that as the lease's term ends, since whatever gave the lease may be stuck.
func (r *run) call(work func(context.Context) error) error {
	const longestWait = time.Second // since a term can also be shortened
	c, result := message.NewContext(&r.first, nil), make(chan error, 1)
	defer c.Returned()
	if err := c.Err(); err != nil {
		return err
	}
	guard.Go(func() error { return work(c) }, func(err error) { result <- err })
	for r.lease != nil && !r.first.IsCancelled() {
		select {
		case err := <-result:
			return err
		case <-time.After(min(r.lease.Left(), longestWait)):
		}
	}
	return <-result
}

// decide gives the supervisor the result of a run that has ended by itself. It halts the owner if that gives up.
func (s *Singleton) decide(owner *Incarnation, result error) (isDone bool, wait time.Duration) {
	p, h, c := s.owner, &s.history, message.NewContext(owner, nil)
	defer c.Returned()
	var d supervisor.Decision
	err := guard.Isolate(func() error {
		policies := p.def.Settings.Supervisor
		if result == nil {
			policies.Succeeded(c, h, p.Name())
			return nil
		}
		h.DefaultAttempts, h.DefaultWait = math.MaxInt, policies.CreateWait(h.Attempts+1)
		d = policies.Failed(c, h, p.Name(), result)
		return nil
	})
	switch {
	case err != nil:
		p.Halt(errors.Join(result, err))
	case result == nil || d.Directive == supervisor.Ignore:
		s.history = supervisor.History{}
		return true, 0
	case !d.Retry:
		p.Halt(d.Err)
	case p.countRestart(result):
		p.log(slog.LevelWarn, "restarting a singleton", "error", result, "wait", d.Wait)
	}
	return false, d.Wait
}

// isRun reports whether p is a run of a singleton.
func (p *Process) isRun() bool { return p.entity != nil && p.entity.set == nil }

// failRun ends a run for a failure that one of its children has escalated.
func (p *Process) failRun(err error) {
	p.parent.change(func() {
		if r := p.parent.more.singleton.current; r != nil && &r.Process == p {
			r.escalated.CompareAndSwap(nil, &err)
			r.first.lifetime.Cancel()
		}
	})
}

// SingletonInfo is what an operator wants to know of a singleton.
type SingletonInfo struct {
	IsRunning bool
	Epoch     uint64 // 0 unless it holds a lease
	Children  int
	RestartIn time.Duration
}

// SingletonInfo describes the owner of a Singleton.
func (p *Process) SingletonInfo() (info SingletonInfo) {
	p.mu.Lock()
	s := p.more.singleton
	r := s.current
	if lease, isHeld := s.lease(); isHeld {
		info.Epoch, info.RestartIn = lease.Epoch(), max(time.Duration(p.more.rebuildAt-p.now()), 0)
	}
	p.mu.Unlock()
	if r != nil {
		info.IsRunning, info.Epoch, info.Children = true, r.lease.Epoch(), len(r.children())
	}
	return info
}
