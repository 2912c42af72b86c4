package durable

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/wait"
)

// plan is what one round does.
type plan struct {
	writes   []*write
	outcomes []outcome
	renewals []*hold
	claims   []*claim
	room     map[string]int // see [news]

	waiters uint64 // see [waiters.soFar]

	look, clean bool
	isDue       bool // a timer is, as far as the last round could tell

	// What came of it:
	deleted, renewed map[fence]bool
	news             news
	due              time.Duration // until the next timer, if timed
	waited           time.Duration // for the lock, before any lease was taken
	timed, unclean   bool
	putOff           bool // its parcels were not inserted, and go in the next
}

func (k *keeper) round() (*plan, error) {
	release, err := k.store.takeTurn(k.store.ctx)
	if err != nil {
		return nil, err
	}
	start := time.Now()
	p := k.plan(start)
	p.waiters = k.store.waiters.soFar()
	if p.needed() {
		var last *txn
		if err = k.transact(&k.writer, func(t *txn) { last = t; k.execute(t, p) }); err == nil {
			p.waited = last.waited
		}
	}
	release()
	k.answer(p, err)
	k.conclude(p, start, err)
	return p, err
}

func (k *keeper) transact(w *writer, work func(*txn)) error {
	// No context of the caller's: a driver that watches one starts a goroutine for each statement.
	ctx, cancel := context.Background(), func() {}
	if !k.store.dialect.OneWriter {
		ctx, cancel = context.WithTimeout(k.store.ctx, writeLimit)
	}
	defer cancel()
	return w.transact(ctx, work)
}

// answer tells the writes of a round how it ended, or puts them first in line again. If the database has
// refused it for something in it, they try again with half the company, so that only the one at fault fails.
func (k *keeper) answer(p *plan, err error) {
	if len(p.writes) == 0 {
		return
	}
	k.mu.Lock()
	if !isOwnFault(err) {
		k.fault = err
	}
	for _, parcel := range p.parcels() {
		if k.faultSize = max(k.faultSize, len(parcel.body)); k.fault == nil {
			k.faultSize = 0
		}
	}
	var again, told []*write
	for _, w := range p.writes {
		switch {
		case err == nil && p.putOff && w.parcel != nil:
			again = append(again, w)
		case isOwnFault(err) && len(p.writes) > 1 && !errors.Is(err, actors.ErrOutcomeUnknown):
			w.company, again = len(p.writes)/2, append(again, w)
		default:
			told = append(told, w)
		}
	}
	if again != nil {
		k.writes = append(again, k.writes...)
		k.poke()
	}
	k.mu.Unlock()
	for _, w := range told {
		w.done <- err
	}
}

func (p *plan) parcels() (parcels []*parcel) {
	for _, w := range p.writes {
		if w.parcel != nil {
			parcels = append(parcels, w.parcel)
		}
	}
	return parcels
}

func (p *plan) needed() bool {
	return len(p.writes)+len(p.outcomes)+len(p.renewals) > 0 || p.look || p.clean ||
		slices.ContainsFunc(p.claims, func(c *claim) bool { return c.isHungry })
}

func (p *plan) needsLock() bool {
	return slices.ContainsFunc(p.writes, func(w *write) bool { return w.parcel == nil || w.parcel.needsLock() }) ||
		slices.ContainsFunc(p.outcomes, func(o outcome) bool { return o.ending != nil && o.ending.needsLock() })
}

func (k *keeper) plan(now time.Time) *plan {
	k.mu.Lock()
	defer k.mu.Unlock()
	p := &plan{room: map[string]int{}, isDue: !now.Before(k.nextDue), clean: !now.Before(k.nextClean)}
	p.look = k.look || p.isDue || !now.Before(k.nextPoll)
	p.writes = k.takeWrites(func(*write) bool { return !k.owesRound })
	k.owesRound = false
	p.outcomes, k.outcomes = k.outcomes, nil
	for _, s := range k.sources {
		if k.renew {
			p.renewals = s.appendHolds(p.renewals)
		}
		if c := s.prepare(p, now); c != nil && !k.draining {
			p.claims = append(p.claims, c)
			if !c.isCareful {
				p.room[s.queue] = c.room
			}
		}
	}
	if k.look, k.renew, k.inRound = false, false, true; len(k.writes) > 0 {
		k.poke()
	}
	return p
}

// execute waits for an answer only where it must, and then before it takes the lock if it can. So
// a round of sends to handlers, outcomes and claims is one round trip, and holds the lock for none.
func (k *keeper) execute(t *txn, p *plan) {
	parcels, next := p.parcels(), never
	mayOvertake := k.stagedKeys.Load() && slices.ContainsFunc(parcels, (*parcel).keyed)
	needsClock := slices.ContainsFunc(p.writes, func(w *write) bool { return w.work != nil }) ||
		slices.ContainsFunc(parcels, (*parcel).isForLater) || !t.isPipelined()
	t.room = p.room
	t.findSubscribers(parcels)
	if p.isDue || mayOvertake || p.look && needsClock {
		next = t.nextDue()
	} else if needsClock {
		t.readClock()
	}
	isDue := next <= t.now
	if isDue || p.needsLock() {
		t.lock() // first, so that no transaction waits for it while it has rows locked
	}
	late := mayOvertake && next == 0 // a handler's transaction has left rows that must join their lines first
	if !late {
		t.insert(parcels)
	}
	p.deleted = t.record(p.outcomes)
	var commits []*commit
	for _, w := range p.writes {
		if w.work != nil {
			w.work(t)
		} else if w.commit != nil {
			commits = append(commits, w.commit)
		}
	}
	t.commitAll(commits)
	p.renewed = fenced(t, p.renewals, `UPDATE @messages SET due = {now} + ?`, t.store.lease.Microseconds())
	if isDue || t.timers && needsClock {
		t.advance()
	}
	if p.putOff = late && t.moreDue && t.nextDue() == 0; late && !p.putOff {
		t.insert(parcels)
	}
	for _, c := range p.claims {
		if c.isHungry || t.queues[c.source.queue] > 0 {
			t.claim(c)
		}
	}
	if p.timed = p.look || t.timers || late; p.timed {
		t.askNextDue(func(due, now micros) {
			p.due = time.Duration(min(max(due, now)-now, time.Hour.Microseconds())) * time.Microsecond
		})
	}
	if p.clean {
		t.cleanUp(&p.unclean)
	}
	p.news = t.news
}

// conclude acts on a round that has ended.
func (k *keeper) conclude(p *plan, start time.Time, err error) {
	k.mu.Lock()
	k.inRound, k.soleWriterSince = false, time.Time{}
	if k.isSoleWriter {
		k.soleWriterSince = time.Now()
	}
	broadcast(&k.changed)
	validUntil := start.Add(p.waited + k.store.lease) // a frozen node can make the wait for the lock long
	if err == nil {
		for _, h := range p.renewals {
			h.validUntil = validUntil
		}
	}
	if err != nil {
		// Outcomes are tried again for as long as their leases last.
		k.outcomes = append(slices.DeleteFunc(p.outcomes, func(o outcome) bool { return o.hold.gone }), k.outcomes...)
		k.renew = k.renew || len(p.renewals) > 0
		k.mu.Unlock()
		return
	}
	if p.needed() {
		k.isFar = k.store.dialect.Pipeline != nil && time.Since(start)-p.waited >= farRound
	}
	k.schedule(p, start)
	for _, o := range p.outcomes {
		o.hold.drop()
	}
	for _, c := range p.claims {
		delete(p.news.queues, c.source.queue)
		c.conclude(validUntil)
	}
	if k.noteReady(p.news) {
		k.poke()
	}
	k.mu.Unlock()
	k.revoke(slices.DeleteFunc(p.renewals, func(h *hold) bool { return p.renewed[h.fence] }))
	for _, o := range p.outcomes {
		if e := o.ending; e != nil && e.ticket != nil && p.deleted[e.fence] {
			k.store.waiters.tell(e.ticket, e.result, p.waiters)
		}
	}
	if p.news.results {
		wait.Poke(k.store.waiters.wake)
	}
}

// noteReady reports whether a source has room for rows that may be there. It needs the lock.
func (k *keeper) noteReady(n news) (isHungry bool) {
	for _, s := range k.sources {
		s.maybe = s.maybe || n.queues[s.queue] > 0
		isHungry = isHungry || s.maybe && s.roomAfter(0) > 0 && !k.draining
	}
	return isHungry
}

// schedule sets when the keeper wakes by itself.
func (k *keeper) schedule(p *plan, start time.Time) {
	if p.timed {
		k.nextDue = start.Add(max(p.due, time.Millisecond))
	}
	if p.look {
		k.nextPoll = start.Add(pollEvery)
	}
	if soon := start.Add(5 * time.Millisecond); start.Before(k.watchFor) && soon.Before(k.nextPoll) {
		k.nextPoll = soon
	}
	if p.clean && !p.unclean {
		k.nextClean = start.Add(cleanEvery)
	}
}
