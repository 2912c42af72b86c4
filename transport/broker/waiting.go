package broker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/internal/roster"
)

// waitingList is a session's messages that this node cannot handle yet, and those behind
// them in their keys. They stay unacknowledged. The session's turn guards it.
type waitingList struct {
	waiters []waiter              // in the order of their arrival
	blocked map[lane]bool         // true if it waits for another build or the side queue, and not just for a moment
	lacking map[roster.Claim]int  // how many wait for each
	movable map[roster.Claim]load // those of them that can go to a side queue
	full    map[string]struct{}   // the actors whose mailboxes had no room
	trouble error                 // that kept one from being judged

	divertible load // those that can go to the ordered side queue
	hasFence   bool
}

// load is an amount of messages.
type load struct{ count, bytes int }

func (l *load) add(h *hold) { l.count, l.bytes = l.count+1, l.bytes+len(h.Body) }

func newWaitingList() waitingList {
	return waitingList{blocked: map[lane]bool{}, lacking: map[roster.Claim]int{}, movable: map[roster.Claim]load{}, full: map[string]struct{}{}}
}

// lane is the messages that must reach one actor in order. Those with no key have no order.
type lane = roster.Lane

// waiter is one actor's part in a message.
type waiter struct {
	hold  *hold
	lane  lane
	claim roster.Claim
	// try settles the actor's part, or puts it in the mailbox, or says why it must wait.
	// It may not use the mailbox if an earlier message of the lane still waits.
	try func(ctx context.Context, isBehind bool) error

	isLacking, canDivert bool // at its last try
	isTooLarge           bool // for a side queue
}

// The reasons that try can give for a wait, beside transport.ErrWouldWait.
var (
	errBehind  = errors.New("an earlier message of its key waits")
	errFenced  = errors.New("the messages before the fence are not settled")
	errLacking = errors.New("this node does not take its type")
	errUnsure  = errors.New("the roster cannot be read")
)

// unsure makes the roster's error, if it had one, a reason to wait.
func unsure(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", errUnsure, err)
}

func (w *waitingList) blocks(l lane) bool {
	_, blocked := w.blocked[l]
	_, full := w.full[l.Actor]
	return blocked || full
}

// offer tries a waiter, and reports whether it joined the list.
func (w *waitingList) offer(ctx context.Context, one waiter) (waits bool, err error) {
	isBehind, isDiverted, doubt := w.blocks(one.lane), false, error(nil)
	if !isBehind {
		isDiverted, doubt = one.hold.isDiverted(ctx, one.lane)
	}
	if err = one.try(ctx, isBehind || isDiverted || doubt != nil); errors.Is(err, errBehind) && doubt != nil {
		err = doubt
	}
	switch one.isLacking = errors.Is(err, errLacking); {
	case one.isLacking:
		w.lacking[one.claim]++
		if sum := w.movable[one.claim]; one.canMove() {
			sum.add(one.hold)
			w.movable[one.claim] = sum
		}
	case errors.Is(err, transport.ErrWouldWait):
		w.full[one.lane.Actor] = struct{}{}
	case errors.Is(err, errUnsure):
		w.trouble = err
	case errors.Is(err, errFenced):
		w.hasFence = true
	case !errors.Is(err, errBehind):
		return false, err
	}
	isLong := one.isLacking || isDiverted || w.blocked[one.lane]
	if one.lane.Key != "" {
		w.blocked[one.lane] = isLong
	}
	f := one.hold.session.feed
	if one.canDivert = isLong && f.canDivert() && (one.lane.Key != "" || f.queue.Sole); one.canDivert {
		w.divertible.add(one.hold)
	}
	w.waiters = append(w.waiters, one)
	return true, nil
}

// offer is for a message that has just arrived. The pump calls it, in the session's turn.
func (s *session) offer(ctx context.Context, one waiter) error {
	waits, err := s.waiting.offer(ctx, one)
	if waits {
		s.mu.Lock()
		defer s.mu.Unlock()
		one.hold.owed++
		if !one.hold.gone {
			s.room.uncount(&one.hold.place)
		}
	}
	return err
}

// review tries the waiting messages again whenever the types or the roster change, or a full mailbox may have room.
func (s *session) review() {
	for {
		select {
		case <-s.feed.news:
		case <-s.intake.Done():
			return
		}
		s.turn.Lock()
		err := s.tryAgain(s.intake)
		s.turn.Unlock()
		if err != nil && s.intake.Err() == nil {
			s.fail(err)
		}
		wait.Poke(s.toMove) // for what becomes due with time
	}
}

func (s *session) tryAgain(ctx context.Context) (err error) {
	waiters := s.waiting.waiters
	s.waiting = newWaitingList()
	for _, one := range waiters {
		waits := false
		if err == nil && !one.hold.isGone() {
			waits, err = s.waiting.offer(ctx, one)
		}
		if !waits {
			one.hold.pay(err != nil)
		}
	}
	s.reportWaiting()
	return err
}

// releaseWaiting gives up the waiting messages, once the intake has ended.
func (s *session) releaseWaiting() {
	s.turn.Lock()
	defer s.turn.Unlock()
	for _, one := range s.waiting.waiters {
		one.hold.pay(true)
	}
	s.waiting = newWaitingList()
	s.feed.waits.Store(nil)
	s.noteHandover()
}

// reportWaiting tells Health what waits. If another node takes some of it, this one
// ends its intake, so that the broker gives that node the queue.
func (s *session) reportWaiting() {
	f, w := s.feed, &s.waiting
	b := f.broker
	s.wantsRoom.Store(len(w.full) > 0 || w.hasFence)
	if len(w.waiters) > 0 {
		b.roster.Hurry()
	}
	if len(w.lacking) == 0 && w.divertible.count == 0 && w.trouble == nil {
		f.waits.Store(nil)
		return
	}
	lacking := slices.Collect(maps.Keys(w.lacking))
	if b.roster.HasTaker(f.rosterQueue(), lacking) {
		s.leftFor = lacking
		s.pause()
		return
	}
	if w.needsMoving() {
		wait.Poke(s.toMove)
	}
	err := w.explain(f.source, s.isFull() && !f.isSide())
	if s.moveErr != nil { // only as text, since the queue is still being consumed
		err = fmt.Errorf("%w; they cannot be moved aside: %s", err, s.moveErr.Error())
	}
	f.waits.Store(&err)
}

func (w *waitingList) explain(q Queue, isFull bool) error {
	if w.trouble != nil {
		return fmt.Errorf("%w: %d messages wait in %s: %w", ErrUnavailable, len(w.waiters), q, w.trouble)
	}
	if len(w.lacking) == 0 {
		return fmt.Errorf("%w: %s has %d behind the messages of their keys in its side queue", sentinel.ErrWaiting, q, w.divertible.count)
	}
	var counts []string
	for c, n := range w.lacking {
		counts = append(counts, fmt.Sprintf("%d of %s", n, describe(c)))
	}
	slices.Sort(counts)
	rest := "their keys"
	if isFull {
		rest = "the whole queue"
	}
	return fmt.Errorf("%w: %s has %s, which this node does not take and which hold up %s; start a build that takes them, or call RetireType",
		sentinel.ErrWaiting, q, strings.Join(counts, " and "), rest)
}

func describe(c roster.Claim) string {
	if c.Actor != "" {
		return fmt.Sprintf("type %q for %q", c.Type, c.Actor)
	}
	return fmt.Sprintf("type %q", c.Type)
}

// stayAside leaves the queue to the nodes that take these claims, for as long as one of them runs.
func (f *feed) stayAside(claims []roster.Claim) {
	r, q := f.broker.roster, f.rosterQueue()
	f.log(slog.LevelInfo, "leaving a queue to a build that takes more types", "type", claims[0].Type)
	r.StepAside(q)
	defer r.ComeBack(q)
	for r.StaysAside(q, claims) && !f.takesAll(claims) {
		r.Hurry()
		select {
		case <-f.news:
		case <-f.intake.Done():
			return
		}
	}
}

func (f *feed) takesAll(claims []roster.Claim) bool {
	takes := f.broker.roles()[f.rosterQueue()].Takes
	return !slices.ContainsFunc(claims, func(c roster.Claim) bool { return !slices.ContainsFunc(takes, c.Matches) })
}
