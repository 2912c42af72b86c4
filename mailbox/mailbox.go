package mailbox

import (
	"context"
	"log/slog"
	"runtime/pprof"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/deadlock"
	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/keyset"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/rate"
	"github.com/mailroom/mailroom/internal/room"
	"github.com/mailroom/mailroom/internal/sleep"
	"github.com/mailroom/mailroom/supervisor"
)

// Env is what all the mailboxes of a system share.
type Env struct {
	Clock    *clock.Clock
	Logger   *slog.Logger
	Labels   context.Context // marks the system's goroutines in profiles
	Detector deadlock.Detector

	queues   sync.Pool // of *startQueue
	calls    sync.Pool // of *Call
	sleepers sleep.Pool
}

// Log must be called with no lock held, since a slog.Handler is user code.
func (e *Env) Log(level slog.Level, msg string, args ...any) {
	if e.Logger.Enabled(e.Labels, level) {
		_ = guard.Isolate(func() error { // there is nowhere to report a failing logger
			e.Logger.Log(e.Labels, level, "mailroom: "+msg, args...)
			return nil
		})
	}
}

// Label marks the calling goroutine, and those that it starts, as the system's.
func (e *Env) Label() { pprof.SetGoroutineLabels(e.Labels) }

// Pools recycles memory between a system's mailboxes of one type, so that an idle one holds none.
type Pools struct{ chunks, links, lanes, tickets, flows, turns, workers sync.Pool }

// Owner is the actor of a mailbox. It is never called with the mailbox's lock held, but for its Name.
type Owner interface {
	Name() string
	// Changed is called while the mailbox is Watched, once it has accepted a message or may have become idle.
	Changed()
	// Raise restarts or stops the actor whose handler was given c. needsFreshState asks for a restart whatever the directive.
	Raise(c *message.Context, do supervisor.Directive, needsFreshState bool, cause error)
	// Keep stores dead letters, and returns what tells their subscribers. It returns nil
	// if a store or broker would not keep them, and they may not be kept in memory instead.
	Keep(letters []message.Undelivered, how Keeping) (announce func())
}

// Keeping says why dead letters are being kept.
type Keeping uint8

// The ways of keeping.
const (
	Anywhere    Keeping = iota
	NotInMemory         // the message's carrier would be a safer place
	LeftOver            // at a stop; as Anywhere
)

// Parts is what a mailbox is made of. It needs Handle or HandleBatch.
type Parts[T any] struct {
	Env         *Env
	Pools       *Pools
	Config      *Config
	Supervisor  *supervisor.Supervisor
	Owner       Owner
	Handle      func(context.Context, T) error
	HandleBatch func(context.Context, []T) error
}

// Mailbox holds an actor's messages, runs them on workers that exist only while there
// is work, and accounts for each. It starts nothing until its State has an Actor.
//
// Code that changes it ends with unlockAndAct, which does what the change calls for.
// No user code runs with its lock held.
type Mailbox[T any] struct {
	// Every message changes these, so they are together, in as few cache lines as can be:
	mu        lock
	returning atomic.Int32 // workers that have finished a message, and wait for the lock
	starting  int32        // workers that have yet to run
	active    int32        // workers that count against the concurrency
	running   int32
	size      int32  // messages that count against the capacity
	turn      uint32 // the number of the message, or batch, that a worker takes next
	seq       uint64
	ready     order[T]
	ledger    Ledger // but for Pending

	workers    *worker[T]
	spanning   *worker[T]
	lineHolds  int32 // retries and parks that hold up a serial mailbox
	soloRuns   bool  // a message that must run alone is running
	hasChanged bool  // since the Owner, which is watching, was last told
	hasWaits   bool  // a sender or a message may be waiting for room or for a time

	// These seldom change, or never:
	state        State
	maxWorkers   int32
	allowsSpan   bool       // see [span]
	hasKeys      bool       // to order, dedup or filter by
	hasFlows     bool       // see flow.go; every message then has a ticket
	needsTickets bool       // for all messages that have a Sink, since it may drop, join or batch them
	more         *extras[T] // made on first use

	env        *Env
	pools      *Pools
	config     *Config
	supervisor *supervisor.Supervisor
	owner      Owner
	handle     func(context.Context, T) error
}

// extras is the state that a mailbox with no behaviours seldom needs.
type extras[T any] struct {
	orderKey, dedupKey func(T) string
	handleBatch        func(context.Context, []T) error

	lanes   keyset.Map[*lane[T]]
	fetched uint64 // keeps the compiler from dropping the reads of fetchAhead
	claims  *keyset.Set[*Ticket]
	windows []rate.Window
	limits  []Limit[T]
	limited map[*Ticket]*limited[T]
	byAge   []*Ticket // for DropOldest
	flows   *flows[T]
	asides  *asides[T] // made on first use

	spareLinks   spares[link[T]]
	spareLanes   spares[lane[T]]
	spareTickets spares[Ticket]

	removed, removedReady int // slots that are still to be skipped, and those of them that were ready

	flushAt   clock.Time // when the batch that is forming has waited long enough
	followers int        // messages behind a ready one, which a batch may take with it

	held       order[T] // delayed, or waiting for a retry
	scheduled  order[T]
	nScheduled int
	isOverdue  bool // a scheduled message is due, and waits for room
	timer      *time.Timer
	timerAt    clock.Time // zero if the timer is not set

	senders room.Line[*sender]

	parks     map[string]*park[T] // by the serial of the dead letter
	detached  map[*message.Context]*detached[T]
	disowned  []slot[T] // were running when a stop ran out of time
	settling  int       // outcomes that are being recorded without the lock
	settled   sync.Cond
	sightings sightings
}

// New returns an empty mailbox. Its Config must have passed [Check].
func New[T any](p Parts[T]) (*Mailbox[T], error) {
	c := p.Config
	m := &Mailbox[T]{env: p.Env, pools: p.Pools, config: c, supervisor: p.Supervisor, owner: p.Owner, handle: p.Handle}
	m.maxWorkers = int32(min(max(c.Workers, 1), 1<<30))
	m.hasFlows = c.Quotas != nil || c.HasFlowKeys()
	m.allowsSpan = !m.hasFlows && c.Workers <= 1 && c.Levels == 1 && c.Rates == nil && c.Limits == nil && c.BatchSize == 0 && !p.Supervisor.WatchesSuccess()
	m.needsTickets = c.DedupKey != nil || c.Filters != nil || c.Overflow == DropOldest || c.BatchSize > 0 || c.DebounceKey != nil
	m.hasKeys = c.OrderKey != nil || c.DedupKey != nil || c.Filters != nil || m.hasFlows
	if !m.hasFlows && c.OrderKey == nil && c.DedupKey == nil && c.Rates == nil && c.Limits == nil && c.BatchSize == 0 {
		return m, nil
	}
	x := m.extras()
	x.orderKey, _ = c.OrderKey.(func(T) string)
	x.dedupKey, _ = c.DedupKey.(func(T) string)
	x.handleBatch, x.lanes, x.claims = p.HandleBatch, keyset.NewMap[*lane[T]](), keyset.New[*Ticket](c.Remember, c.MaxRemembered)
	for _, limit := range c.Rates {
		x.windows = append(x.windows, rate.Window{Limit: limit})
	}
	if m.hasFlows {
		x.flows = newFlows(m)
	}
	return m, m.makeLimits()
}

func (m *Mailbox[T]) extras() *extras[T] {
	if m.more == nil {
		m.more = &extras[T]{flushAt: clock.Never, held: order[T]{byTime: true}, scheduled: order[T]{byTime: true}}
		m.more.settled.L = &m.mu
	}
	return m.more
}

// unlockAndAct releases the lock after a change. It starts a worker or moves the
// timer if the new state calls for that, and tells the Owner if that is watching.
func (m *Mailbox[T]) unlockAndAct() {
	tell := m.hasChanged && m.state.IsWatched
	if m.hasChanged {
		m.hasChanged = false
	}
	var w *worker[T]
	if m.hasWaits || m.needsWorker() && m.hasReady() {
		w = m.act()
	}
	m.mu.Unlock()
	if w != nil {
		m.env.start(&w.job)
	}
	if tell {
		m.owner.Changed()
	}
}

// needsWorker reports whether another may start, and none is about to look for work.
func (m *Mailbox[T]) needsWorker() bool {
	return m.canAddWorker() && m.starting == 0 && m.returning.Load() == 0
}

func (m *Mailbox[T]) canAddWorker() bool { return m.active < m.maxWorkers && m.state.isWorking() }

// mayGive reports whether the sender of a message with this ticket, which may be nil, should give the one ready
// message to a new worker. It does if no later message could go before that, or if it is about to sleep.
func (m *Mailbox[T]) mayGive(t *Ticket) bool {
	return (m.workers == nil && m.allowsSpan || t != nil && t.waiters != nil) && m.ready.len() == 1 && m.canAddWorker()
}

// unlockAndGive is unlockAndAct for such a sender. The worker needs no lock to start. If the
// sender sleeps, the worker runs next on its core, so that another core need not fetch the message.
func (m *Mailbox[T]) unlockAndGive() {
	if w := m.addWorker(); w.takeOrLeave() {
		w.isGiven = true
		m.env.start(&w.job)
	}
}

// act returns a worker to be started, or nil.
func (m *Mailbox[T]) act() (added *worker[T]) {
	wakeAt := clock.Never
	if x := m.more; x != nil {
		if !x.senders.IsEmpty() || x.isOverdue {
			m.interruptSpan() // first, so that no message finishes unseen after the look for room
			m.admitSenders()
		}
		wakeAt = m.nextDue()
	}
	if m.needsWorker() {
		if at := m.nextStart(m.state.isDraining()); at == 0 {
			added = m.addWorker()
			m.starting++
		} else {
			wakeAt = min(wakeAt, at)
		}
	}
	if x := m.more; x != nil {
		m.setTimer(min(wakeAt, x.flows.nextKeyWake()))
		m.hasWaits = x.timerAt != 0 || !x.senders.IsEmpty() || x.nScheduled+x.held.len() > 0
	}
	return added
}

func (m *Mailbox[T]) setTimer(at clock.Time) {
	switch x := m.more; {
	case at == clock.Never || m.state.IsClosed:
		if x.timerAt != 0 {
			x.timer.Stop()
			x.timerAt = 0
		}
	case x.timerAt != 0 && x.timerAt <= at: // to fire early does no harm
	case x.timer == nil:
		x.timer, x.timerAt = time.AfterFunc(m.env.Clock.Until(at), m.onTimer), max(at, 1)
	default:
		x.timer.Reset(m.env.Clock.Until(at))
		x.timerAt = max(at, 1)
	}
}

func (m *Mailbox[T]) onTimer() {
	m.mu.Lock()
	defer m.unlockAndAct()
	m.more.timerAt, m.hasChanged = 0, true
	if m.hasFlows {
		m.wakeDueKeys()
	}
	m.advance()
}

// unlocked runs fn, which may be user code, without the lock.
func (m *Mailbox[T]) unlocked(fn func()) {
	m.unlockAndAct()
	defer m.mu.Lock()
	fn()
}

// inBackground runs fn with the lock held, but not on the caller's goroutine. A stop waits for it.
func (m *Mailbox[T]) inBackground(fn func()) {
	done := m.beginSettling()
	go func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		fn()
		done()
	}()
}

// beginSettling makes a stop wait, until its result is called, for an outcome that is being recorded.
func (m *Mailbox[T]) beginSettling() (done func()) {
	x := m.extras()
	x.settling++
	return func() {
		x.settling--
		x.settled.Broadcast()
	}
}
