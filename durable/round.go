package durable

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/mailroom/mailroom/actors"
)

// plan is what one round does.
type plan struct {
	writes   []*write
	outcomes []outcome
	checks   []*hold // whose rows may have been cancelled
	claims   []*claim
	claimant claimant
	own      map[string]appetite // see [news]

	waiters uint64 // see [waiters.soFar]

	look, renews, announces bool
	isPoll, hasDirect       bool
	isBlind                 bool      // it cannot ask which queues have new rows
	isDue                   bool      // a timer is, as far as the last round could tell
	cleaning                *cleaning // if it cleans up

	// What came of it:
	deleted, held map[fence]bool
	isPutOff      bool // its sends were not stored, and go in the next
	isRenewed     bool
	outlook       *outlook
	snapshot      snapshot
	news          news
}

func (k *keeper) round() (*plan, error) {
	release, err := k.store.takeTurn(k.store.ctx)
	if err != nil {
		return new(plan), err
	}
	start := time.Now()
	p := k.plan(start)
	p.waiters = k.store.waiters.soFar()
	if p.needed() {
		var last *txn
		if err = k.transact(&k.writer, func(t *txn) { last = t; k.execute(t, p) }); err == nil {
			p.snapshot, p.news, p.isPutOff = last.snapshot, last.news, last.hasGuessedWrong
		}
	}
	release()
	ended := k.sortWrites(p, err)
	if err != nil {
		k.undo(p, err)
	} else {
		k.conclude(p, start)
	}
	tell(ended, err) // last, so that a sender's next request finds the row that its send has become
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

func (p *plan) parcels() (parcels []*parcel) {
	for _, w := range p.writes {
		if w.parcel != nil {
			parcels = append(parcels, w.parcel)
		}
	}
	return parcels
}

// mayBlameDirect reports whether a round may have failed only for a direct request. The next has none of those.
func (p *plan) mayBlameDirect(err error) bool {
	return err != nil && p.hasDirect && !errors.Is(err, actors.ErrOutcomeUnknown)
}

func (p *plan) needed() bool {
	return len(p.writes)+len(p.outcomes)+len(p.checks) > 0 || p.look || p.renews || p.announces || p.cleaning != nil ||
		slices.ContainsFunc(p.claims, (*claim).isNeeded)
}

// plan takes only outcomes and a renewal while the members are out of date.
func (k *keeper) plan(now time.Time) *plan {
	k.mu.Lock()
	defer k.mu.Unlock()
	p := &plan{claimant: claimant{k.session.pass, randomID()}, own: map[string]appetite{}}
	p.renews = k.session.id != 0 && !k.session.isLost && k.session.validUntil.Sub(now) < k.store.lease*3/4
	p.outcomes, k.inRound = k.takeOutcomes(), true
	for _, o := range p.outcomes {
		p.hasDirect = p.hasDirect || o.hold.isDirect()
		if o.hold.leaveLine(o.ending != nil); o.ending != nil {
			o.ending.mayBlock = o.hold.isBlocking
		}
	}
	if k.needsSync.Load() {
		k.poke()
		return p
	}
	p.isDue, p.announces = !now.Before(k.nextDue), k.owesNotice
	p.isPoll = !now.Before(k.nextPoll)
	p.look = k.look || p.isDue || p.isPoll
	p.isBlind = !k.timers.since.isTaken()
	if !now.Before(k.nextClean) {
		p.cleaning = new(k.cleaned)
	}
	if k.check {
		p.checks = slices.DeleteFunc(k.allHolds(), (*hold).isDirect)
	}
	p.writes = k.takeWrites(func(*write) bool { return !k.owesRound })
	for s := range k.sources {
		if c := s.prepare(p, now); c != nil {
			p.claims = append(p.claims, c)
			s.noteAppetite(p.own, c.roomForNew())
		}
	}
	if k.look, k.check, k.owesRound, k.owesNotice = false, false, false, false; len(k.writes) > 0 {
		k.poke()
	}
	return p
}

// execute waits for an answer only where it must, and then before it takes a lock that other
// nodes need. So a round of sends to handlers, outcomes and claims is one round trip.
func (k *keeper) execute(t *txn, p *plan) {
	parcels := p.parcels()
	hasChores := slices.ContainsFunc(p.writes, func(w *write) bool { return w.isChore })
	var commits []*commit
	for _, w := range p.writes {
		if w.commit != nil {
			commits = append(commits, w.commit)
		}
	}
	t.own, t.claims, t.others = p.own, p.claimant, p.announces
	sends := sendsOf(p.outcomes)
	t.findSubscribers(parcels, sends)
	isDue := false
	if needsClock := hasChores || slices.ContainsFunc(slices.Concat(parcels, sends), (*parcel).needsClock); p.isDue || p.look && needsClock {
		o := t.lookAhead(k.timers)
		t.flush()
		isDue = o.next() <= t.now
	} else if needsClock {
		t.readClock()
	}
	isFenced := slices.ContainsFunc(p.writes, func(w *write) bool { return w.isFenced })
	if t.claims.id != 0 && (p.renews || isFenced || len(p.outcomes)+len(p.claims) > 0) {
		t.lock(sessionLock(t.claims.id))
	}
	if isDue || hasChores {
		t.lock(choresLock)
	}
	if commits != nil {
		t.lock(eventsLock)
	}
	if p.renews {
		t.renew(t.claims.id, &p.isRenewed)
	}
	p.deleted = t.record(p.outcomes)
	t.insertSends(parcels)
	for _, w := range p.writes {
		if w.work != nil {
			w.work(t)
		}
	}
	t.postAll(p.posts())
	t.commitAll(commits)
	if isDue || hasChores && t.timers {
		t.advance(k.timers)
	}
	unsure := slices.Clip(p.checks)
	for _, o := range p.outcomes {
		if o.ending == nil && o.hold.mayHaveCommitted.Load() {
			unsure = append(unsure, o.hold)
		}
	}
	p.held = t.findHeld(unsure)
	for _, c := range p.claims {
		t.claim(c)
	}
	if p.look || t.timers {
		p.outlook = t.lookAhead(k.timers)
		t.lookAround(p.outlook, k.timers.since)
	}
	if p.cleaning != nil {
		t.cleanUp(p.cleaning)
	}
}
