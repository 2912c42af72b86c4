package durable

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/transport"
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
	isPoll                  bool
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
		return nil, err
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
	k.answer(p, err)
	if err != nil {
		k.undo(p, err)
	} else {
		k.conclude(p, start)
	}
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
		case p.isPutOff && w.parcel != nil:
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
		p.checks = k.allHolds()
	}
	p.writes = k.takeWrites(func(*write) bool { return !k.owesRound })
	for s := range k.sources {
		if c := s.prepare(p, now); c != nil {
			p.claims = append(p.claims, c)
			s.noteAppetite(p.own, c.room-len(c.firsts))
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
	if t.claims.id != 0 && (p.renews || len(p.outcomes)+len(p.claims) > 0) {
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

// undo follows a round that has failed. Unless the database refused it, what was read of that may no longer hold.
func (k *keeper) undo(p *plan, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.endRound()
	k.outcomes = append(p.outcomes, k.outcomes...)
	k.check, k.owesNotice = k.check || len(p.checks) > 0, k.owesNotice || p.announces
	if errors.Is(err, actors.ErrOutcomeUnknown) && len(p.claims) > 0 {
		k.session.doubtful = append(k.session.doubtful, p.claimant.lease)
		k.wantSync()
	} else if isOwnFault(err) {
		if isBlocked(err) {
			putOffBlocked(p.outcomes)
		}
		for _, c := range p.claims {
			c.undo()
		}
		return
	}
	k.timers = timerFront{}
	for s := range k.sources {
		s.forget()
	}
}

// endRound needs the lock.
func (k *keeper) endRound() {
	k.inRound, k.soleWriterSince = false, time.Time{}
	if k.isSoleWriter {
		k.soleWriterSince = time.Now()
	}
	broadcast(&k.changed)
}

// conclude acts on a round that has committed.
func (k *keeper) conclude(p *plan, start time.Time) {
	k.mu.Lock()
	k.endRound()
	if p.needed() {
		k.isFar = k.store.dialect.Pipeline != nil && time.Since(start) >= farRound
	}
	lost := slices.DeleteFunc(p.checks, func(h *hold) bool { return p.held[h.fence] })
	if p.renews && !p.isRenewed {
		lost = k.loseSession()
	} else if p.renews && !k.session.isLost && k.session.extend(start, k.store.lease) {
		k.wantSync() // for new leases
	}
	k.schedule(p, start)
	for _, o := range p.outcomes {
		if h := o.hold; o.ending == nil && p.held[h.fence] { // it was not put back, so its handler's transaction did commit
			k.outcomes = append(k.outcomes, outcome{hold: h, ending: h.endingOf(transport.Result{})})
			k.poke()
		} else {
			h.drop()
		}
	}
	for _, c := range p.claims {
		c.conclude(p.snapshot, start)
	}
	if p.outlook != nil {
		k.noteOutlook(p.outlook)
	}
	k.noteNews(p.news, p.claims)
	k.mu.Unlock()
	k.revoke(lost)
	for _, o := range p.outcomes {
		if e := o.ending; e != nil && e.ticket != nil && p.deleted[e.fence] {
			k.store.waiters.tell(e.ticket, e.result, p.waiters)
		}
	}
	for _, ticket := range p.news.results { // of cancels and parks too
		k.store.waiters.recheck(ticket)
	}
}

// noteOutlook tells the sources what other transactions have left for them. It needs the lock.
func (k *keeper) noteOutlook(o *outlook) {
	for s := range k.sources {
		for _, queue := range s.queues {
			if s.mayHave |= o.arrivals.causeIn(queue, s.serving); o.unblocked[queue]&s.serving != 0 {
				s.mayHave |= endedBlocks
			}
		}
	}
}

// noteNews tells the sources that have not claimed since, and starts a round if any is hungry. It needs the lock.
func (k *keeper) noteNews(n news, claims []*claim) {
	for s := range k.sources {
		if !slices.ContainsFunc(claims, func(c *claim) bool { return c.source == s }) {
			for _, queue := range s.queues {
				s.mayHave |= n.causeIn(queue, s.serving)
			}
		}
		if s.isHungry() {
			k.poke()
		}
	}
}

// schedule sets when the keeper wakes by itself.
func (k *keeper) schedule(p *plan, start time.Time) {
	if p.isPoll {
		k.nextPoll = start.Add(pollEvery)
	}
	if o := p.outlook; o != nil {
		k.nextDue, k.timers = start.Add(max(o.until(o.next()), time.Millisecond)), timerFront{o.rows, p.snapshot}
		if o.epoch != k.epoch || o.sessions <= o.now {
			k.wantSync()
		} else if end := time.Now().Add(o.until(o.sessions)); end.Before(k.nextPoll) {
			k.nextPoll = end
		}
	}
	if pause := max(start.Sub(k.expectedAt)/4, quickPoll); pause < pollEvery {
		if soon := start.Add(pause); soon.Before(k.nextPoll) {
			k.nextPoll = soon
		}
		if p.outlook != nil && k.store.dialect.Notify != "" { // for the commits that had no notice
			p.outlook.arrivals.own = p.own
			if p.outlook.arrivals.concernsOthers() {
				k.owesNotice = true
				k.poke()
			}
		}
	}
	if p.cleaning != nil {
		if k.cleaned = *p.cleaning; !k.cleaned.isUnfinished {
			k.nextClean = start.Add(cleanEvery)
		}
	}
}
