// Package process is the life of actors: their tree, their incarnations and restarts, and how they
// drain and stop. Each spawned actor, subscription and handler is also a protoactor process.
package process

import (
	"context"
	"log/slog"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/deadletter"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/rate"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

// Settings is what an actor's options say of its life. Actors can share one.
type Settings struct {
	Supervisor  *supervisor.Supervisor
	Polls       []Poll
	IsPaused    bool // at first
	IsListener  bool
	IdleAfter   time.Duration
	MaxEntities int
	StopAtOnce  int // how many of its entities may be stopping together
}

// Definition is what an actor is. The entities of one Entities call share its Definition.
type Definition struct {
	Name     string // the path from the root
	Type     reflect.Type
	Settings *Settings
	Mailbox  mailbox.Untyped                    // nil for the root
	Create   func(context.Context) (any, error) // returns its state; nil if it has none
	Receiver Receiver

	tree     *Tree
	group    *Group // guarded by the directory's lock, but for its Name
	isListed atomic.Bool
	proto    protoProcess
}

// Receiver is an actor as its senders reach it. It is called with no lock held.
type Receiver interface {
	GroupName() string
	// Withdraw ends the intake from other processes, as the first step of a stop.
	Withdraw()
	// Ended is called once the actor has stopped, before its name is free.
	Ended()
}

// Process is one actor's place in the tree, and the state of its life.
//
// Code that changes it ends with unlockAndAct. No goroutine holds the locks of two processes.
// Its mailbox's lock may be taken with its own held, and never the other way round.
type Process struct {
	mu       sync.Mutex
	current  *Incarnation // nil between a teardown and the next build
	more     *extras      // made on first use
	isPaused bool
	isHalted bool          // it starts no more messages, and is stopping
	isClosed bool          // it accepts no more messages or children
	stirs    atomic.Uint32 // counts the times that a draining process at or below it had work again

	def        *Definition
	entity     *entity
	control    *message.Context // the lifecycle work that has the actor to itself
	parent     *Process
	prev, next *Process // its siblings, guarded by the parent's lock
}

// extras is what most actors seldom need. To keep it apart keeps them small.
type extras struct {
	first, last *Process // its children
	changed     chan struct{}
	holds       int // pauses by stages and health checks
	turns       int // pieces of lifecycle work that wait to have it to themselves
	detached    int // pieces of work that may outlive their handlers
	checking    int // health checks that are running
	watchers    map[*watch]struct{}
	singleton   *Singleton // if it is the owner of one

	drain         *Process   // set while it drains: senders outside that subtree are refused
	horizon       clock.Time // the drain does not wait for messages that are due after this
	wasBusy       bool       // at the last look of a drain
	noNewChildren bool
	isFinished    bool // its chain of stages is
	isAborted     bool // its drain has run out of time
	wasStuck      bool // user code was running then
	hasEnded      bool
	stop          *stopping
	done          chan struct{}
	cause         error // for which a supervisor stopped it
	cutBy         error // the error of the context that ran out before it had stopped
	lingerUntil   clock.Time

	faults        int              // failures that the parent has yet to deal with
	recoveryTask  *message.Context // the work that deals with the latest
	isSuspended   bool             // by protoactor, from a failure to its restart or resume
	isSupervising bool             // a restart of several of its children is under way
	restarts      int64
	restartWindow *rate.Window
	failures      int        // of create, in a row
	rebuildAt     clock.Time // when create may be tried again
	rebuildTimer  *time.Timer
}

// Init prepares a process that is not yet in the tree.
func (p *Process) Init(t *Tree, def *Definition) {
	p.def, p.isPaused = def, def.Settings.IsPaused
	def.tree, def.proto.process = t, p
}

func (p *Process) extras() *extras {
	if p.more == nil {
		p.more = new(extras)
	}
	return p.more
}

// Name returns the path from the root. An entity's ends with its key.
func (p *Process) Name() string {
	if p.entity != nil && !p.isRun() {
		return p.def.Name + "/" + p.entity.key.Name
	}
	return p.def.Name
}

// Definition returns the actor's, or that of its Entities.
func (p *Process) Definition() *Definition { return p.def }

// Tree returns the one that it is in.
func (p *Process) Tree() *Tree { return p.def.tree }

func (p *Process) ownsMailbox() bool { return p.entity == nil && p.def.Mailbox != nil }

// mailboxOwner returns p, unless it is an entity.
func (p *Process) mailboxOwner() *Process { return p.def.proto.process }

func (p *Process) now() clock.Time { return p.def.tree.Env.Clock.Now() }

func (p *Process) log(level slog.Level, msg string, args ...any) {
	p.def.tree.Env.Log(level, msg, append([]any{"actor", p.Name()}, args...)...)
}

// change runs fn with the lock held, and then acts on what it has done.
func (p *Process) change(fn func()) {
	p.mu.Lock()
	defer p.unlockAndAct()
	fn()
}

// unlockAndAct releases the lock after a change. It passes the new state on to the
// mailbox, makes the actor again if that is due, and wakes whoever waits.
func (p *Process) unlockAndAct() {
	if p.ownsMailbox() {
		p.setMailboxState()
		if p.current == nil {
			p.rebuildIfDue()
		}
	}
	if p.more != nil {
		if p.more.singleton != nil {
			p.more.singleton.act()
		}
		p.noteWork()
		p.signal()
	}
	p.mu.Unlock()
}

func (p *Process) setMailboxState() {
	if !p.ownsMailbox() {
		return
	}
	s := mailbox.State{Blocker: p.blocker(), IsClosed: p.isClosed, IsRefusing: p.isHalted}
	if p.current != nil {
		s.Actor = p.current
	}
	isUnhealthy := false
	if x := p.more; x != nil {
		isUnhealthy = x.holds > 0
		s.IsRestarting, s.IsFinished, s.HasFailed = x.turns > 0, x.isFinished, x.cause != nil
		if x.drain != nil {
			s.Insiders, s.Horizon = x.drain, x.horizon
		}
	}
	switch {
	case p.isPaused:
		s.Held = mailbox.Paused
	case isUnhealthy:
		s.Held = mailbox.Unhealthy
	case p.isHalted || p.isClosed:
		s.Held = mailbox.Stopping
	case p.current == nil || p.isInLifecycleWork():
		s.Held = mailbox.Restarting
	}
	s.IsWatched = s.Insiders != nil || p.isClosed || p.current == nil || s.IsRestarting
	p.def.Mailbox.Set(s)
}

func (p *Process) isFaulted() bool { return p.more != nil && (p.more.faults > 0 || p.more.isSuspended) }

func (p *Process) isInLifecycleWork() bool {
	return p.control != nil || p.isFaulted() || p.more != nil && p.more.turns > 0
}

// blocker returns the lifecycle work that must end before messages start, or nil.
func (p *Process) blocker() *message.Context {
	if p.control == nil && p.more != nil && p.more.faults > 0 {
		return p.more.recoveryTask
	}
	return p.control
}

// isBusy reports whether a handler, or work that one has detached, may be running.
func (p *Process) isBusy() bool {
	return p.more != nil && p.more.detached > 0 || p.entity != nil && p.entity.handler != nil || p.ownsMailbox() && p.def.Mailbox.Status().IsBusy
}

// Changed implements [mailbox.Owner].
func (p *Process) Changed() {
	p.change(func() {
		if p.extras().drain != nil {
			p.stir() // since the work may have come and gone
		}
	})
}

// Keep implements [mailbox.Owner].
func (p *Process) Keep(messages []message.Undelivered, how mailbox.Keeping) (announce func()) {
	box, letters := p.def.tree.Letters, make([]deadletter.DeadLetter, len(messages))
	for i, u := range messages {
		letters[i] = deadletter.New(p.Name(), u)
	}
	switch l := &letters[0]; {
	case !box.Put(letters, how != mailbox.NotInMemory):
		return nil
	case how == mailbox.LeftOver:
		p.Report(func(r *StopResult) { r.Letters = append(r.Letters, letters...) })
		p.log(slog.LevelError, "stopped with messages left, now dead letters", "count", len(letters))
	default:
		p.log(slog.LevelError, "dead letter", "id", l.ID, "attempts", l.Attempts, "error", l.Err)
	}
	return func() { box.Announce(letters) }
}

// SetPaused is the user's Pause and Resume.
func (p *Process) SetPaused(paused bool) { p.change(func() { p.isPaused = paused }) }

// hold keeps messages from starting until its result is called. Holds add up.
func (p *Process) hold() (resume func()) {
	p.change(func() { p.extras().holds++ })
	return sync.OnceFunc(func() { p.change(func() { p.more.holds-- }) })
}

// Info is a part of what an operator wants to know of an actor.
type Info struct {
	Parent               string
	Children             int
	Restarts             int64
	IsPaused, IsDraining bool
}

// Info describes the actor.
func (p *Process) Info() (info Info) {
	p.mu.Lock()
	defer p.mu.Unlock()
	info.IsPaused = p.isPaused
	if p.parent != nil {
		info.Parent = p.parent.def.Name
	}
	if x := p.more; x != nil {
		info.Restarts, info.IsPaused, info.IsDraining = x.restarts, p.isPaused || x.holds > 0, x.drain != nil
		for child := x.first; child != nil; child = child.next {
			info.Children++
		}
	}
	return info
}
