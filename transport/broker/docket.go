package broker

import (
	"context"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport"
)

// A broker that is Uncounted may bring suspects back in another order, and with some that were acknowledged
// just before the crash. A killer might then never be the first. So there each suspect has a trial. It
// gets to its mailbox only once nothing else is moving, and the last trial is deleted before it does.
//
// One that then rests in its mailbox, as for a retry, has the trial back when no other needs it.

// docket is a session's suspects that have gone to mailboxes.
type docket struct {
	turn    wait.Turn // to use these:
	holds   []*hold   // in the order of their arrival
	onTrial *hold

	// The session's turn guards these:
	latest      *hold
	isImpatient bool // an inbox has waited in vain
}

// standTrial returns how many consumers have died as they ran the suspect alone. It is called in the session's turn.
func (h *hold) standTrial(ctx context.Context) (deaths int) {
	s, d := h.session, &h.session.docket
	s.awaitStill(ctx)
	d.latest = h
	if d.turn.Take(ctx) != nil {
		return 0
	}
	defer d.turn.Release()
	d.holds = append(d.holds, h)
	return s.putOnTrial(ctx, h)
}

// awaitStill returns once no message is moving. An inbox does not wait long, since its actors may be waiting for each other.
func (s *session) awaitStill(ctx context.Context) {
	d, began := &s.docket, time.Now()
	for ctx.Err() == nil && !d.isImpatient {
		var acked <-chan struct{}
		isEnding := false
		s.mu.Lock()
		if last := d.latest; last != nil && !last.gone {
			acked, isEnding = last.acked, len(last.held) == 0 || last.owed == 0
		}
		s.mu.Unlock()
		if !isEnding && !s.isMoving() {
			return
		}
		select {
		case <-acked:
		case <-time.After(lookInterval):
		case <-ctx.Done():
		}
		d.isImpatient = s.feed.queue.Sole && time.Since(began) > s.feed.broker.deadline
	}
}

// passTrial gives the trial to the suspect that is to run next, if any. ending, unless it is nil, has just run.
func (s *session) passTrial(ctx context.Context, ending *hold) {
	d := &s.docket
	if !s.isUncounted() || d.turn.Take(ctx) != nil {
		return
	}
	defer d.turn.Release()
	if next := s.nextToRun(ending); next != d.onTrial {
		s.putOnTrial(ctx, next)
	}
}

// nextToRun is called in the docket's turn.
func (s *session) nextToRun(ending *hold) (next *hold) {
	d := &s.docket
	s.mu.Lock()
	d.holds = slices.DeleteFunc(d.holds, func(h *hold) bool { return h.gone || h.owed == 0 })
	held := make([][]transport.Held, len(d.holds))
	for i, h := range d.holds {
		held[i] = slices.Clone(h.held)
		if next == nil || !h.retryAt.IsZero() && (next.retryAt.IsZero() || h.retryAt.Before(next.retryAt)) {
			next = h
		}
	}
	s.mu.Unlock()
	for i, h := range d.holds {
		if h != ending && slices.ContainsFunc(held[i], isMoving) {
			return h
		} else if h != ending && h == d.onTrial && len(held[i]) == 0 { // it is on its way to its mailbox
			next = h
		}
	}
	return next
}

// putOnTrial ends the last trial, and begins that of h unless it is nil. It is called in the docket's turn.
func (s *session) putOnTrial(ctx context.Context, h *hold) (deaths int) {
	d, r := &s.docket, s.feed.broker.roster
	if last := d.onTrial; last != nil {
		s.mu.Lock()
		if end := last.endTrial; !last.gone {
			end(false)
			last.endTrial = func(settled bool) {
				if settled { // which deletes its earlier ones
					end(true)
				}
			}
		}
		s.mu.Unlock()
		_ = r.DeleteEnded(ctx) // or the roster's next refresh does it
	}
	if d.onTrial = h; h == nil {
		return 0
	}
	e, _ := s.feed.broker.read(&h.Delivery)
	deaths, _ = h.try(ctx, &e) // a death that is not recorded only costs another
	return deaths
}
