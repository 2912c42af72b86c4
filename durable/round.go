package durable

import (
	"context"
	"slices"
	"time"
)

// plan is what one round does.
type plan struct {
	writes         []*write
	outcomes       []outcome
	renewals       []*hold
	sources        []*source
	homes          map[*home]*sighting
	look, clean    bool
	claims         []*hold
	lost           []*hold
	news           news
	due            time.Duration // until the next timer, if timed
	waited         time.Duration // for the lock, before any lease was taken
	timed, unclean bool
	putOff         bool // its parcels were not inserted, and go in the next
}

func (k *keeper) round() error {
	release, err := k.store.takeTurn(k.store.ctx)
	if err != nil {
		return err
	}
	start := time.Now()
	p := k.plan(start)
	if p.needed() {
		// No context of the caller's: a driver that watches one starts a goroutine for each statement.
		ctx, cancel := context.Background(), func() {}
		if !k.store.dialect.OneWriter {
			ctx, cancel = context.WithTimeout(k.store.ctx, writeLimit)
		}
		err = k.writer.transact(ctx, func(t *txn) { k.execute(t, p) })
		cancel()
	}
	release()
	k.answer(p, err)
	k.conclude(p, start, err)
	return err
}

// answer tells the writes of a round how it ended, or puts them first in line again.
func (k *keeper) answer(p *plan, err error) {
	var again []*write
	for _, w := range p.writes {
		if err == nil && p.putOff && w.parcel != nil {
			again = append(again, w)
		} else {
			w.done <- err
		}
	}
	if again != nil {
		k.mu.Lock()
		k.writes = append(again, k.writes...)
		k.mu.Unlock()
		k.poke()
	}
}

func (p *plan) needed() bool {
	return len(p.writes)+len(p.outcomes)+len(p.renewals) > 0 || p.look || p.clean ||
		slices.ContainsFunc(p.sources, func(s *source) bool { return s.plan.hungry })
}

func (p *plan) needsLock() bool {
	return slices.ContainsFunc(p.writes, func(w *write) bool { return w.work != nil || w.parcel.needsLock() }) ||
		slices.ContainsFunc(p.outcomes, func(o outcome) bool { return o.ending != nil && o.ending.needsLock() })
}

func (k *keeper) plan(now time.Time) *plan {
	k.mu.Lock()
	defer k.mu.Unlock()
	p := &plan{look: k.look || !now.Before(k.nextPoll) || !now.Before(k.nextDue), clean: !now.Before(k.nextClean)}
	n := 0
	for size := 0; n < min(len(k.writes), maxBatch) && size < maxBatchBytes; n++ {
		if parcel := k.writes[n].parcel; parcel != nil {
			size += len(parcel.body)
		}
	}
	p.writes, k.writes = slices.Clone(k.writes[:n]), slices.Delete(k.writes, 0, n)
	p.outcomes, k.outcomes = k.outcomes, nil
	for _, s := range k.sources {
		if k.renew {
			p.renewals = s.appendHolds(p.renewals)
		}
		if s.home != nil {
			s.plan.home = p.sightingOf(s.home)
			s.plan.home.isInUse = s.plan.home.isInUse || len(s.holds) > 0 && !k.draining && !s.closed
		}
		if s.prepare(p, now, k.draining) {
			p.sources = append(p.sources, s)
		}
	}
	if k.look, k.renew, k.inRound = false, false, true; len(k.writes) > 0 {
		k.poke()
	}
	return p
}

func (k *keeper) execute(t *txn, p *plan) {
	next := never
	mayOvertake := k.stagedKeys.Load() && slices.ContainsFunc(p.writes, func(w *write) bool { return w.parcel != nil && w.parcel.keyed() })
	if p.look || mayOvertake {
		next = t.nextDue()
	}
	if next <= t.now || p.needsLock() {
		t.lock() // first, so that no transaction waits for it while it has rows locked
	}
	p.waited = t.waited
	var parcels []*parcel
	for _, w := range p.writes {
		if w.parcel != nil {
			parcels = append(parcels, w.parcel)
		}
	}
	late := mayOvertake && next == 0 // a handler's transaction has left rows that must join their lines first
	if !late {
		t.insert(parcels)
	}
	t.record(p.outcomes)
	for _, w := range p.writes {
		if w.work != nil {
			w.work(t)
		}
	}
	p.lost = t.renew(p.renewals)
	t.lookAtHomes(p)
	if t.timers || next <= t.now {
		next = t.advance()
	}
	if p.putOff = late && t.moreDue && next == 0; late && !p.putOff {
		t.insert(parcels)
		next = t.nextDue()
	}
	p.timed, p.due = p.look || t.timers || late, time.Duration(min(max(next, t.now)-t.now, time.Hour.Microseconds()))*time.Microsecond
	for _, s := range p.sources {
		if s.plan.hungry || t.queues[s.queue] {
			p.claims = append(p.claims, t.claim(s)...)
		}
	}
	p.unclean = p.clean && t.cleanUp()
	p.news = t.news
}

// conclude acts on a round that has ended.
func (k *keeper) conclude(p *plan, start time.Time, err error) {
	k.mu.Lock()
	k.inRound = false
	broadcast(&k.changed)
	leasedAt := start.Add(p.waited)
	if err == nil {
		for _, h := range p.renewals {
			h.validUntil = leasedAt.Add(k.store.lease)
		}
	}
	for _, entities := range k.settleHomes(p, start, err) {
		defer entities.Rebalance() // with no lock held
	}
	if err != nil {
		// Outcomes are tried again for as long as their leases last.
		k.outcomes = append(slices.DeleteFunc(p.outcomes, func(o outcome) bool { return o.hold.gone }), k.outcomes...)
		k.renew = k.renew || len(p.renewals) > 0
		k.mu.Unlock()
		return
	}
	k.schedule(p, start)
	for _, o := range p.outcomes {
		o.hold.drop()
	}
	for queue := range p.news.queues {
		for _, s := range []*source{k.sources[queue], k.sources[queue+fallbackSuffix]} {
			if s != nil {
				s.maybe = true
			}
		}
	}
	for _, s := range p.sources {
		s.claimed()
	}
	for _, h := range p.claims {
		h.validUntil = leasedAt.Add(k.store.lease)
		if home := h.source.home; home != nil {
			h.stay = home.stay
		}
		h.source.add(h)
	}
	for _, s := range k.sources {
		if s.maybe && s.roomAfter(0) > 0 && !k.draining {
			k.poke()
		}
	}
	if p.news.results {
		broadcast(&k.results)
	}
	k.mu.Unlock()
	k.revoke(p.lost)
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
