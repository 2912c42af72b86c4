package cluster

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/room"
	"github.com/mailroom/mailroom/internal/sleep"
	"github.com/mailroom/mailroom/transport"
)

// waiter is a sender that waits for room or for an outcome. It is the transport.Sending.
type waiter struct {
	group *group // to which it was sent

	// One of these is set until its message has ended:
	entry    *entry
	placedAt *instance
	tag      uint64

	admitted chan struct{} // nil if it was accepted at once
	refusal  error

	end        sleep.Event
	result     transport.Result
	err        error
	deadline   time.Time
	timeLimit  time.Duration  // sets the deadline at its acceptance
	held       transport.Held // if the message is in a mailbox of this node
	hasGivenUp bool
	wokenBy    *sender // which waits for it to run
}

// await has the entry's sender wait for room.
func (e *entry) await(lack room.Shortage) *waiter {
	if e.waiter == nil {
		e.waiter = &waiter{group: e.group, entry: e}
	}
	e.waiter.admitted = make(chan struct{})
	e.group.block(e, lack)
	return e.waiter
}

func (w *waiter) Accepted(ctx context.Context, stall time.Duration) error {
	if w.admitted == nil {
		return nil
	}
	var check <-chan time.Time
	if stall > 0 {
		ticker := time.NewTicker(min(stall, time.Second))
		defer ticker.Stop()
		check = ticker.C
	}
	g, n := w.group, w.group.node
	var settled uint64
	for moved := time.Now(); ; {
		var why error
		select {
		case <-w.admitted:
			return w.refusal
		case <-ctx.Done():
			why = ctx.Err()
		case <-check:
		}
		n.mu.Lock()
		if g.settled != settled {
			settled, moved = g.settled, time.Now()
		} else if why == nil && time.Since(moved) >= stall {
			why = fmt.Errorf("it has settled nothing for %v; do handlers on several nodes wait for each other?", stall)
		}
		if e := w.entry; why != nil && e != nil && e.phase == blocked {
			g.turnAway(e, fmt.Errorf("%w: the window to %s has no room for the message: %w", actors.ErrMailboxFull, g, why))
			n.stir(g)
		}
		n.unlockAndMove()
	}
}

func (w *waiter) Outcome(ctx context.Context) (transport.Result, error) {
	return w.outcome(ctx, clock.Never)
}

func (w *waiter) OutcomeBy(ctx context.Context, until time.Time) (transport.Result, error) {
	return w.outcome(ctx, w.group.node.clock.From(until))
}

func (w *waiter) outcome(ctx context.Context, until clock.Time) (transport.Result, error) {
	defer w.wake()
	n := w.group.node
	why := n.sleepers.Await(ctx, &w.end, n.clock, until, nil)
	if why == nil {
		return w.result, w.err
	}
	n.mu.Lock()
	defer n.unlockAndMove()
	if w.entry == nil && w.placedAt == nil {
		return w.result, w.err
	}
	return transport.Result{}, w.giveUp(why)
}

func (w *waiter) wake() {
	if w.wokenBy != nil {
		w.wokenBy.Woken()
	}
}

// finish gives it its outcome.
func (w *waiter) finish(result transport.Result, err error) {
	if inst := w.placedAt; inst != nil && inst.listener == nil && !w.hasGivenUp && w.end.IsAwaited() {
		w.wokenBy = inst.peer.out
		w.wokenBy.Waking()
	}
	w.result, w.err = result, err
	w.end.Happen().Wake()
}

// giveUp ends a request, or a kept message that can be sent again, if that has not left. Any other message goes on.
func (w *waiter) giveUp(why error) error {
	e, g, n, mayRun := w.entry, w.group, w.group.node, true
	if e != nil && e.phase == held {
		why = errors.Join(why, e.group.whyHeld(e))
	}
	switch {
	case e != nil && e.phase != finished && (e.isRequest() || e.want == transport.Settlement):
		mayRun = e.mayHaveRun
		n.unqueue(e)
		n.fail(e, why)
	case e != nil:
	case w.placedAt.listener == nil:
		w.placedAt.peer.out.Cancel(w.tag)
	case w.held != nil:
		n.enqueue(&n.chores, w.held.Abandon)
	}
	if w.hasGivenUp = true; mayRun {
		return fmt.Errorf("%w: gave up waiting for %s: %w", actors.ErrOutcomeUnknown, g, why)
	}
	return fmt.Errorf("mailroom: gave up waiting for %s before the message left: %w", g, why)
}

func (n *Node) unqueue(e *entry) {
	switch e.phase {
	case held:
		n.stirKey(e.keyState) // the next may be able to go
		e.keyState.unhold(e)
	case blocked:
		e.group.senders.Remove(e.inLine)
		n.stir(e.group)
	case scheduled:
		n.later.remove(e)
	case passing, finished:
	}
}
