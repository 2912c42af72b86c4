package mailbox

import (
	"slices"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/message"
)

// worker runs a mailbox's messages, one after another. It leaves when nothing can start.
type worker[T any] struct {
	mailbox    *Mailbox[T]
	job        job
	prev, next *worker[T]

	span span[T]

	// Guarded by the mailbox's lock:
	context    *message.Context // of the user code that it is running, unless its span has a later one
	taken      []slot[T]
	detached   *pendingWork // that its carried messages wait for
	isDisowned bool         // a stop has run out of time, and taken its messages

	// Its own:
	current   T    // the message that it has taken, which it reads with no lock
	hasSink   bool // in the ticket of that
	batch     []T
	spare     *[9]message.Context
	spareLeft int
	isGiven   bool // its first message, by the sender
}

func (m *Mailbox[T]) addWorker() *worker[T] {
	w := fromPool[worker[T]](&m.pools.workers)
	if w.job.run == nil {
		w.job.run = w.run
	}
	w.mailbox, w.next = m, m.workers
	if w.next != nil {
		w.next.prev = w
	}
	m.workers = w
	m.active++
	return w
}

func (w *worker[T]) run() {
	if m := w.mailbox; w.isGiven {
		w.isGiven = false
		w.work()
	} else {
		m.mu.Lock()
		m.starting--
		w.goOn()
	}
}

// goOn is entered with the lock held, and releases it.
func (w *worker[T]) goOn() {
	if w.takeOrLeave() {
		w.work()
	}
}

// work runs what the worker has taken, and then all else that it can take.
func (w *worker[T]) work() {
	isHandling := false
	defer func() {
		if isHandling {
			go w.rescue(guard.Recovered(recover()))
		}
	}()
	for hasTaken := true; hasTaken; hasTaken = w.takeOrLeave() {
		if w.hasSink {
			growStack(false)
		}
		isHandling = true
		err := guard.Checked(w.handle())
		isHandling = false
		w.settle(err, false)
	}
}

// rescue carries on after a panic or runtime.Goexit in the handler. The second cannot be
// stopped, so both go on in a new goroutine; and no message pays for a defer of its own.
func (w *worker[T]) rescue(err error) {
	w.settle(err, true)
	w.goOn()
}

// takeOrLeave is entered with the lock held, and releases it. If it reports false, the worker is no longer this mailbox's.
func (w *worker[T]) takeOrLeave() (hasTaken bool) {
	m := w.mailbox
	if hasTaken = w.take(); !hasTaken {
		w.leave()
	}
	m.unlockAndAct()
	return hasTaken
}

// take finds the next work, with the lock held.
func (w *worker[T]) take() bool {
	m := w.mailbox
	if m.more != nil && m.more.isOverdue {
		m.advance()
	}
	if m.hasKeys {
		m.fetchAhead()
	}
	for m.hasReady() && m.state.isWorking() && m.active <= m.maxWorkers && m.nextStart(m.state.isDraining()) == 0 {
		w.taken = m.take(w.taken[:0])
		m.turn++
		if len(w.taken) != 1 || w.taken[0].ticket.mayBeUnwanted() {
			w.taken = slices.DeleteFunc(w.taken, m.concludeIfUnwanted)
		}
		switch {
		case len(w.taken) == 0:
			continue
		case m.config.BatchSize > 0:
			w.prepareBatch()
		default:
			w.prepare()
			m.beginSpan(w)
		}
		return true
	}
	return false
}

func (t *Ticket) mayBeUnwanted() bool { return t != nil && (t.IsRequest || t.Owner != nil) }

// concludeIfUnwanted ends a message that nobody has a use for any more.
func (m *Mailbox[T]) concludeIfUnwanted(s slot[T]) bool {
	switch t := s.ticket; {
	case t == nil:
		return false
	case t.isAbandoned(m.env.Clock):
		m.expire(t)
	case t.Owner != nil && t.Owner.IsEnding():
		m.conclude(t, s.lane, outcome{fate: dropped})
	default:
		return false
	}
	return true
}

// prepare makes the context for one message.
func (w *worker[T]) prepare() {
	m, s := w.mailbox, &w.taken[0]
	var c *message.Context
	term := m.runningTerm()
	switch t := s.ticket; {
	case t == nil:
		c = w.newContext(m.state.Actor, s.meta)
	case t.values == nil && t.Carried == nil && t.History == nil && !m.config.GivesReplies && term == nil: // the handler has no use for its ticket
		c = w.newContext(m.state.Actor, s.meta)
		t.hasStarted = true
	default:
		c = t.newContext(m.state.Actor, s.meta, !m.config.JoinsMessages(), m.env.Clock)
		c.EndWith(term)
	}
	if m.config.HasEntities {
		c.Key = &s.lane.Key
	}
	w.current, w.hasSink = s.msg, s.ticket.hasSinks()
	w.context = c
}

// newContext is for a first attempt that needs no Details. Contexts come several to an allocation, and are never used again.
func (w *worker[T]) newContext(actor message.Actor, meta *message.Meta) *message.Context {
	if w.spareLeft == 0 {
		w.spare = new([9]message.Context)
		w.spareLeft = len(w.spare)
	}
	c := &w.spare[len(w.spare)-w.spareLeft]
	w.spareLeft--
	c.Actor, c.Meta, c.Attempt = actor, meta, 1
	return c
}

func (w *worker[T]) prepareBatch() {
	c, members := message.NewContext(w.mailbox.state.Actor, nil), make([]message.Member, len(w.taken))
	w.batch = make([]T, len(w.taken)) // new each time, so that the handler may keep it
	for i, s := range w.taken {
		w.batch[i], members[i] = s.msg, message.Member{Meta: s.meta, Attempt: s.ticket.attempts() + 1}
		c.Attempt = max(c.Attempt, int32(members[i].Attempt))
		if s.ticket != nil {
			s.ticket.hasStarted = true
		}
	}
	c.Details.Of = members
	c.EndWith(w.mailbox.runningTerm())
	w.context = c
}

// handle runs the handler, with no lock held.
func (w *worker[T]) handle() error {
	m, c := w.mailbox, w.context
	if m.config.BatchSize > 0 {
		return m.more.handleBatch(c, w.batch)
	} else if m.config.Limits != nil {
		return w.handleWithinLimits(c)
	}
	for handle, msg := m.handle, w.current; ; {
		if err := handle(c, msg); err != nil {
			return err
		}
		next, meta, ok := w.span.next()
		if !ok {
			return nil
		}
		msg = next
		if c.Meta != nil {
			tellHandled(c.Meta)
		}
		if meta != c.Meta || !c.IsReusable() {
			c.Returned()
			c = w.newContext(c.Actor, meta)
			w.span.context.Store(c)
		}
	}
}

func (w *worker[T]) runningContext() *message.Context {
	if c := w.span.context.Load(); c != nil {
		return c
	}
	return w.context
}

func (w *worker[T]) leave() {
	m := w.mailbox
	if w.prev == nil {
		m.workers = w.next
	} else {
		w.prev.next = w.next
	}
	if w.next != nil {
		w.next.prev = w.prev
	}
	m.active--
	if m.workers == nil {
		m.hasChanged = true
		m.releaseSpares()
		if m.hasFlows {
			m.trimFlows()
		}
	}
	w.mailbox, w.prev, w.next, w.isDisowned = nil, nil, nil, false
	m.pools.workers.Put(w)
}

// workerOf returns the worker whose handler was given c, or nil.
func (m *Mailbox[T]) workerOf(c *message.Context) *worker[T] {
	m.collectSpan()
	w := m.workers
	for w != nil && w.runningContext() != c {
		w = w.next
	}
	return w
}

// Handlers returns the contexts of the handlers that are running.
func (m *Mailbox[T]) Handlers() []*message.Context {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.handlers()
}

func (m *Mailbox[T]) handlers() (contexts []*message.Context) {
	for w := m.workers; w != nil; w = w.next {
		if c := w.runningContext(); c != nil {
			contexts = append(contexts, c)
		}
	}
	return contexts
}
