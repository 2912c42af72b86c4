package broker

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/internal/roster"
)

// Messages with a key, and those of an inbox, move to one ordered side queue, which every build consumes.
// A key must not then run from both queues at once, so each move is a diversion:
//
//  1. The roster lists the keys. No consumer of the main queue runs a key that it lists.
//  2. Each key's messages are copied in order, and acknowledged.
//  3. A fence follows them through the side queue, and deletes the list once they are settled. See fence.go.
//
// A crash at any step leaves the messages in one queue or both, and the later ones of their keys behind them.
//
// If several types wait and only some get their builds back, the others could fill the side queue's
// consumer. They are then diverted in the same way to a further side queue, and a key runs from the last that lists it.

// canDivert reports whether the feed's queue can have an ordered side queue.
func (f *feed) canDivert() bool { return len(f.chain.later) > 0 }

// isDiverted reports whether earlier messages of the lane may be in the side queue. It is called in the session's turn.
func (h *hold) isDiverted(ctx context.Context, l lane) (bool, error) {
	s, f := h.session, h.session.feed
	if l.Key == "" || !f.canDivert() {
		return false, nil
	} else if _, isOnItsWay := s.diverting[l]; isOnItsWay {
		return true, nil
	}
	diverted, err := f.broker.roster.IsDiverted(ctx, f.rosterQueue(), f.chain.later, l, h.at)
	return diverted, unsure(err)
}

// divert makes a diversion, if one is due.
func (s *session) divert(ctx context.Context) error {
	f, r := s.feed, s.feed.broker.roster
	s.turn.Lock()
	runs, lacks := s.dueRuns(), s.lacks()
	s.turn.Unlock()
	if len(runs) == 0 {
		return nil
	}
	knows := lacks
	if len(knows) == 0 { // a record needs a claim
		knows = []roster.Claim{runs[0][0].claim}
	}
	if err := f.prepareSide(s.intake, f.chain.next, roster.Role{Knows: knows}); err != nil || !r.MayDivert(f.chain.later[0]) {
		return err
	}
	runs, lanes := s.takeRuns()
	d, err := roster.Diversion{}, error(nil)
	if len(lanes) > 0 {
		d, err = r.Divert(s.intake, f.rosterQueue(), f.isSide(), lanes, lacks)
	}
	left, mayHaveCopied := slices.Concat(runs...), false
	if err == nil {
		left, mayHaveCopied, err = s.copyRuns(ctx, f.chain.next, runs, d)
	}
	s.putBack(left)
	switch {
	case d.Serial == "":
		return err
	case !mayHaveCopied:
		return errors.Join(err, r.EndDiversion(ctx, d.Serial))
	}
	return errors.Join(err, f.broker.sendFence(ctx, f.chain.next, fence{diversion: d.Serial}))
}

// dueRuns returns the waiters to divert now, lane by lane, or nil. It is called in the session's turn.
func (s *session) dueRuns() (runs [][]waiter) {
	w, f := &s.waiting, s.feed
	if w.divertible.count == 0 {
		return nil
	}
	const stays = -1
	places, running := map[lane]int{}, s.runningKeys()
	var all load
	for _, one := range w.waiters {
		i, isKnown := places[one.lane]
		first, isRunning := running[one.lane.Key]
		switch {
		case i == stays:
			continue
		case !one.canDivert || one.isTooLarge || !isKnown && (isRunning && first < one.hold.serial || len(runs) == roster.MaxDiversionKeys):
			places[one.lane] = stays
			continue
		case !isKnown:
			i, places[one.lane], runs = len(runs), len(runs), append(runs, nil)
		}
		runs[i] = append(runs[i], one)
		all.add(one.hold)
	}
	if len(runs) == 0 {
		return nil
	}
	isDue, isOld := all.needsMoving(), time.Since(runs[0][0].hold.at) > f.broker.deadline
	switch lacks := s.lacks(); {
	case len(lacks) == 0: // The side queue is being emptied. To go on adding to it would keep a busy key there for good.
		isDue = isOld
	case f.isSide(): // A driver may give a consumer only a few messages of each track.
		isDue = (isDue || isOld) && s.mayHoldUpOthers(lacks)
	}
	if !isDue {
		return nil
	}
	return runs
}

// lacks returns what the main queue is for, and no running node takes. It is called in the session's turn.
func (s *session) lacks() []roster.Claim {
	claims := slices.AppendSeq(s.feed.broker.roster.Latest().Untaken(rosterQueueOf(s.feed.queue)), maps.Keys(s.waiting.lacking))
	slices.SortFunc(claims, roster.CompareClaims)
	return slices.Compact(claims)
}

// mayHoldUpOthers reports whether a side queue may have messages that could run, beyond those that wait for what is lacked.
func (s *session) mayHoldUpOthers(lacks []roster.Claim) bool {
	f, view := s.feed, s.feed.broker.roster.Latest()
	if view.HasDiversionForOther(f.chain.previous, lacks) {
		return true
	}
	// An inbox's messages with no key are in no diversion, so only the record tells what they were moved for.
	return f.queue.Sole && s.isFull() && roster.HasOther(view.Known(f.rosterQueue()), lacks)
}

// runningKeys returns the serial of each key's first message that a mailbox has been given. A later
// one cannot be diverted until that is acknowledged, since another node might run it first.
func (s *session) runningKeys() map[string]uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	firsts := map[string]uint64{}
	for h := range s.holds {
		if first, has := firsts[h.givenKey]; h.givenKey != "" && (!has || h.serial < first) {
			firsts[h.givenKey] = h.serial
		}
	}
	return firsts
}

// takeRuns takes the due runs off the waiting list, and returns the lanes of those that have a key.
func (s *session) takeRuns() (runs [][]waiter, lanes []lane) {
	s.turn.Lock()
	defer s.turn.Unlock()
	runs, s.diverting = s.dueRuns(), map[lane]uint64{}
	for _, run := range runs {
		last := run[len(run)-1]
		if s.diverting[last.lane] = last.hold.serial; last.lane.Key != "" {
			lanes = append(lanes, last.lane)
		}
	}
	s.waiting.waiters = slices.DeleteFunc(s.waiting.waiters, func(one waiter) bool { return one.hold.serial <= s.diverting[one.lane] })
	return runs, lanes
}

// checkRoom refuses a message that would add to a queue's diversions, well before they reach their limit.
func (b *Broker) checkRoom(to Queue, m *transport.Message) error {
	if m.Key == "" {
		return nil
	}
	q, lacked, found := b.roster.Latest().Crowded(rosterQueueOf(to), validText(m.Type), m.Key)
	if !found {
		return nil
	}
	return fmt.Errorf("%w: %s: too many messages wait in %s for a build that takes %s; start one, or call RetireType",
		sentinel.ErrMailboxFull, b.Name(), Queue{Topic: q.Topic, Name: q.Name}, describe(lacked))
}
