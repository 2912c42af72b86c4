package mailbox

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/mailroom/mailroom/internal/message"
)

// detached is work that a stage has started, and that may outlive the handler.
type detached[T any] struct {
	seq      uint64
	messages []slot[T]    // which are dead letters if it does not succeed
	pending  *pendingWork // if they are carried, and so still in the mailbox
}

// pendingWork is the detached work that carried messages wait for before they are settled.
type pendingWork struct {
	open      int
	err       error
	isSettled bool
}

// Detach registers work that outlives the handler which was given c. Call done once.
func (m *Mailbox[T]) Detach(c *message.Context) (work *message.Context, done func(error)) {
	work = c.Detached()
	m.mu.Lock()
	defer m.mu.Unlock()
	x := m.extras()
	m.seq++
	d := &detached[T]{seq: m.seq}
	if outer := x.detached[c]; outer != nil {
		d.messages, d.pending = outer.messages, outer.pending
	} else if w := m.workerOf(c); w != nil {
		m.interruptSpan() // or the worker would go on, and tell a sink that this message is done
		for i := range w.taken {
			m.trackSink(&w.taken[i])
		}
		d.messages = slices.Clone(w.taken) // of which only the values and their Meta are read
		if w.detached == nil && slices.ContainsFunc(w.taken, func(s slot[T]) bool { return s.ticket != nil && s.ticket.Carried != nil }) {
			w.detached = new(pendingWork)
		}
		d.pending = w.detached
	}
	if d.pending != nil && d.pending.isSettled {
		d.pending = nil
	} else if d.pending != nil {
		d.pending.open++
	}
	if x.detached == nil {
		x.detached = map[*message.Context]*detached[T]{}
	}
	x.detached[work] = d
	return work, func(err error) { m.endDetached(work, err) }
}

func (m *Mailbox[T]) endDetached(work *message.Context, err error) {
	work.Returned()
	m.mu.Lock()
	d, isClosed := m.more.detached[work], m.state.IsClosed
	if isClosed && err != nil && d.pending == nil && d.messages != nil { // they are left over, for Sweep to report
		m.mu.Unlock()
		return
	}
	delete(m.more.detached, work)
	if d.pending != nil {
		d.pending.open--
		d.pending.err = errors.Join(d.pending.err, err)
		m.more.settled.Broadcast()
	}
	m.mu.Unlock()
	if err == nil || d.pending != nil {
		return
	}
	if d.messages == nil && !isClosed {
		m.env.Log(slog.LevelError, "detached work failed", "actor", m.name(), "error", err)
	}
	for _, s := range d.messages {
		m.TurnAway(s.msg, Arrival{Meta: s.meta}, fmt.Errorf("detached work failed: %w", err))
	}
}

// awaitDetached adds the errors of detached work to the handler's. The worker gives up its
// share of the concurrency meanwhile, but the messages keep their keys.
func (w *worker[T]) awaitDetached(err error) error {
	m, pending := w.mailbox, w.detached
	if pending.open > 0 {
		m.active--
		m.unlocked(func() {}) // so that another worker starts
		for pending.open > 0 {
			m.more.settled.Wait()
		}
		m.active++
	}
	w.detached, pending.isSettled = nil, true
	if pending.err != nil {
		return errors.Join(err, pending.err)
	}
	return err
}

// OriginalBatch returns the batch of a running handler, with its carried messages decoded afresh.
func (m *Mailbox[T]) OriginalBatch(c *message.Context) (_ any, isCarried bool) {
	var slots []slot[T]
	m.mu.Lock()
	if w := m.workerOf(c); w != nil {
		slots = slices.Clone(w.taken)
	}
	m.mu.Unlock()
	batch := make([]T, len(slots))
	for i, s := range slots {
		batch[i] = s.msg
		value, err := s.meta.Fresh()
		if fresh, ok := value.(T); ok && err == nil {
			batch[i], isCarried = fresh, true
		}
	}
	return batch, isCarried
}
