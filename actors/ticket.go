package actors

import (
	"context"
	"errors"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/policy"
)

// ticket follows one message through one mailbox, whose lock guards it.
type ticket struct {
	item     any   // its queue.Item, until it is done
	waits    *wait // its sender's, and those of its duplicates' senders
	own      *wait // its sender's, while that waits
	receipts []Receipt
	carriage *carriage
	owner    *life           // a timer's or watch's message is dropped once this has ended
	values   context.Context // of a sender that waits; never changes
	history  *policy.State
	reply    replySlot
	onDone   func()   // tells a transport that the key is free
	run      *frame   // of the attempt that is running
	first    ownFrame // spares the first attempt an allocation

	request bool // it dies with its last waiter
	expired bool // it has, while running
	started bool
	replied bool
	done    bool
}

// errExpired is what a request's waiters get if it is found to have no time left.
var errExpired = errors.New("the request expired")

// finish marks the message as done with. t may be nil.
func (t *ticket) finish() {
	if t == nil {
		return
	}
	if t.item, t.done = nil, true; t.carriage != nil {
		t.carriage.unwatch()
	}
	if t.onDone != nil {
		t.onDone()
	}
}

func (t *ticket) attempts() int {
	if t == nil || t.history == nil {
		return 0
	}
	return t.history.Attempts
}

func (t *ticket) addWait(w *wait) {
	if w.ticket, w.next, t.waits = t, t.waits, w; w.next != nil {
		w.next.prev = w
	}
}

func (t *ticket) removeWait(w *wait) {
	if w.prev == nil {
		t.waits = w.next
	} else {
		w.prev.next = w.next
	}
	if w.next != nil {
		w.next.prev = w.prev
	}
	if t.own == w {
		t.own = nil
	}
}

// abandoned reports whether the ticket is of a request whose waiters have all
// run out of time or been cancelled, even if they have yet to notice.
func (t *ticket) abandoned(clk *clock.Clock) bool {
	if t != nil && t.carriage != nil {
		c := t.carriage
		return c.request && len(t.receipts) == 1 && t.waits == nil && !c.relied && (!c.awaited || c.deadline != 0 && clk.Now() >= c.deadline)
	}
	if t == nil || !t.request {
		return false
	}
	for w := t.waits; w != nil; w = w.next {
		if w.waiting(clk) {
			return false
		}
	}
	return true
}

func (w *wait) waiting(clk *clock.Clock) bool {
	select {
	case <-w.gone:
		return false
	default:
		return clk.Now() < w.deadline
	}
}

// awaited reports whether the message's own sender would get its error.
func (t *ticket) awaited() bool {
	return t != nil && (t.own != nil || t.request || t.carriage != nil && t.carriage.awaited)
}

// replySlot holds a reply of any type.
type replySlot interface{ boxed() any }

type reply[R any] struct{ value R }

func (r *reply[R]) boxed() any { return r.value }
