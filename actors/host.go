package actors

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/scope"
)

// A frame is the scope.Host of the decorators that its handler runs.

// End drops what has not started, and gives what has all the time that it needs.
func (f *frame) End() {
	c := f.life.cell.mailbox()
	c.mu.Lock()
	if !c.halted && !c.closed {
		c.halted, c.more().finished = true, true
	}
	c.unlock()
	if c.beginStop(clock.Never, false) {
		go c.runStop()
	}
}

func (f *frame) Waiting(holders func() []scope.Host) (over func()) {
	w := &wait{holders: holders}
	if w.madeBy(f); w.by == nil {
		return func() {}
	}
	detector := &f.life.cell.sys.detector
	detector.add(w)
	return func() { detector.remove(w) }
}

func (f *frame) Pause() (resume func()) { return f.life.cell.mailbox().hold() }

func (c *cell) hold() (resume func()) {
	hold := func(n int32) {
		c.mu.Lock()
		c.holds += n
		c.unlock()
	}
	hold(1)
	return sync.OnceFunc(func() { hold(-1) })
}

func (f *frame) Detach() (context.Context, func(error)) {
	c, t := f.life.cell, f.ticket
	box := c.mailbox()
	work := newFrame(f.life, f.meta)
	work.batch, work.attempt, work.detached = f.batch, f.attempt, true
	work.note.Store(f.Note())
	if t != nil {
		work.ticket = &ticket{values: t.values, done: true} // the values, but not the right to reply
	}
	c.mu.Lock()
	c.more().detached++
	c.unlock()
	box.mu.Lock()
	defer box.mu.Unlock()
	r := box.more()
	if r.loose == nil {
		r.loose = map[*frame]*looseEnd{}
	}
	end := &looseEnd{}
	if f.meta.hold() {
		f.debt = new(debt)
	}
	if work.debt = f.debt; f.debt != nil && !f.debt.closed {
		end.owed = f.debt
		f.debt.open++
	}
	if outer := r.loose[f]; outer != nil {
		end.messages = outer.messages
	} else {
		end.messages = box.mail.messagesOf(f)
	}
	r.looseSeq++
	end.seq, r.loose[work] = r.looseSeq, end

	return work, func(err error) {
		work.over.Store(true)
		box.tie(work, err)
		c.mu.Lock()
		c.rare.detached--
		c.unlock()
	}
}

// looseEnd is detached work, and the messages that are lost if it does not succeed.
type looseEnd struct {
	seq      uint64
	owed     *debt // if their carrier is still waiting; then they are in the mailbox
	messages []parcel[any]
}

// tie records the end of detached work, unless a stop has already given it up.
func (c *cell) tie(work *frame, err error) {
	c.mu.Lock()
	end := c.rare.loose[work]
	delete(c.rare.loose, work)
	if end.owed != nil {
		end.owed.pay(err)
		c.signal()
	}
	messages, aborted := end.messages, c.aborted
	c.mu.Unlock()
	if err == nil || end.owed != nil {
		return
	}
	if messages == nil && !aborted {
		c.sys.log(slog.LevelError, "detached work failed", "actor", c.name, "error", err)
	}
	for _, p := range messages {
		c.mail.turnAway(p.msg, &arrival{meta: p.meta}, fmt.Errorf("detached work failed: %w", err))
	}
}

// cutLoose gives up the detached work of a closed mailbox, and counts and returns its dead letters.
func (b *box[T]) cutLoose(cause error) (letters []DeadLetter) {
	bySeq := func(x, y *looseEnd) int { return cmp.Compare(x.seq, y.seq) }
	for _, end := range slices.SortedFunc(maps.Values(b.more().loose), bySeq) {
		if end.owed == nil {
			for _, p := range end.messages {
				letters = append(letters, newLetter(b.name, p.msg, p.meta, cause))
			}
		}
		end.messages = nil
	}
	b.ledger.Accepted += int64(len(letters))
	b.ledger.Dead += int64(len(letters))
	return letters
}

// messagesOf returns the messages that the handler with this frame is running.
func (b *box[T]) messagesOf(f *frame) (messages []parcel[any]) {
	for w := b.workers; w != nil; w = w.next {
		if w.frame.Load() != f {
			continue
		}
		if p, ok := w.lease.Current(); w.leased && ok {
			return []parcel[any]{{msg: p.msg, meta: p.meta}}
		}
		for _, it := range w.items {
			messages = append(messages, parcel[any]{msg: it.Value.msg, meta: it.Value.meta})
		}
	}
	return messages
}

// debt is the detached work that carried messages wait for before they are
// settled. It is guarded by the lock of their mailbox.
type debt struct {
	open   int
	err    error
	closed bool // the messages have been settled
}

func (d *debt) pay(err error) {
	d.open--
	d.err = errors.Join(d.err, err)
}

// mailbox returns the cell whose mailbox feeds this one: itself, unless it is an entity.
func (c *cell) mailbox() *cell {
	if c.entity != nil {
		return c.parent
	}
	return c
}

func (f *frame) Note() *atomic.Pointer[any] {
	if f.note.Load() == nil {
		f.note.CompareAndSwap(nil, new(atomic.Pointer[any]))
	}
	return f.note.Load()
}
