package durable

import (
	"errors"
	"slices"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/transport"
)

// sortWrites returns the writes of a round that have ended, and puts the others first in line again. If the database has
// refused it for something in it, they try again with half the company, so that only the one at fault fails.
func (k *keeper) sortWrites(p *plan, err error) (ended []*write) {
	if len(p.writes) == 0 {
		return nil
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if !isOwnFault(err) && !p.mayBlameDirect(err) {
		k.fault = err
	}
	for _, parcel := range p.parcels() {
		if k.faultSize = max(k.faultSize, len(parcel.body)); k.fault == nil {
			k.faultSize = 0
		}
	}
	var again []*write
	for _, w := range p.writes {
		switch {
		case p.isPutOff && w.parcel != nil, p.mayBlameDirect(err):
			again = append(again, w)
		case isOwnFault(err) && len(p.writes) > 1 && !errors.Is(err, actors.ErrOutcomeUnknown):
			w.company, again = len(p.writes)/2, append(again, w)
		default:
			ended = append(ended, w)
		}
	}
	if again != nil {
		k.writes = append(again, k.writes...)
		k.poke()
	}
	return ended
}

func tell(ended []*write, err error) {
	for _, w := range ended {
		w.done <- err
	}
}

// undo follows a round that has failed. Unless the database refused it, what was read of that may no longer hold.
func (k *keeper) undo(p *plan, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.endRound()
	isUnknown := errors.Is(err, actors.ErrOutcomeUnknown)
	for _, o := range p.outcomes {
		if o.hold.isDirect() {
			o.hold.asker.isInDoubt = isUnknown
			o.dropDirect()
		}
	}
	p.outcomes = slices.DeleteFunc(p.outcomes, func(o outcome) bool { return o.hold.isDirect() })
	k.outcomes = append(p.outcomes, k.outcomes...)
	k.check, k.owesNotice = k.check || len(p.checks) > 0, k.owesNotice || p.announces
	if isUnknown && (len(p.claims) > 0 || p.hasDirect || p.posts() != nil) {
		for _, h := range k.allHolds() {
			if h.isDirect() { // it may have passed a row that the round has leased
				h.cell.void()
			}
		}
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
	for _, c := range p.claims {
		c.endTurns()
	}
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
		} else if h.isDirect() && !p.deleted[h.fence] {
			o.dropDirect()
		} else {
			if h.isDirect() {
				h.asker.result = o.ending.result
			}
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
		k.nextPoll = time.Now().Add(pollEvery) // from its end, or slow polls would leave others no time to write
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
