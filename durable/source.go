package durable

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/mailroom/mailroom/transport"
)

const (
	maxAhead      = 1024 // messages that a source takes beyond those that can run
	maxAheadBytes = 64 << 20
	paceWindow    = 250 * time.Millisecond
)

const fallbackSuffix = "\x00fallback" // after its queue, in the keeper's sources

// source claims one queue's rows for one consumer. The keeper's lock guards it.
//
// It takes what can run, and as many more as were settled lately, so a slow
// consumer leaves work to other nodes and a quick one needs few transactions.
type source struct {
	keeper    *keeper
	queue     string
	base      int
	most      int   // 0 unless Prefetch is set
	home      *home // of Entities
	fallback  bool  // it claims nothing while the queue has another source here
	deliver   func(context.Context, *hold) (transport.Held, error)
	interrupt func() // ends the deliveries of a source with no mailbox

	intake  *intake // of a subscription
	holds   map[int64]*hold
	bytes   int
	inbound []*hold // claimed, and not yet delivered
	pumping bool
	maybe   bool // the queue may have ready rows
	alone   bool // it holds a suspect
	closed  bool

	settled, settledBefore int
	windowEnd              time.Time

	plan struct { // of the round in progress
		intake         *intake
		home           *sighting
		room           int
		idle, hungry   bool
		looked, filled bool
	}
}

func (k *keeper) consume(s *source) {
	k.mu.Lock()
	defer k.mu.Unlock()
	s.keeper, s.holds, s.maybe = k, map[int64]*hold{}, true
	name := s.queue
	if s.fallback {
		name += fallbackSuffix
	}
	if old := k.sources[name]; old != nil && len(old.holds) > 0 {
		k.sources[s.queue+"\x00"+time.Now().String()] = old // until its outcomes are recorded
	}
	k.sources[name] = s
	k.poke()
}

// roomAfter returns how many rows to claim once so many have been given up.
func (s *source) roomAfter(leaving int) int {
	held := len(s.holds) - leaving
	if s.closed || s.givesWay() || held > 0 && (s.alone || s.bytes > maxAheadBytes) {
		return 0
	}
	limit := cmp.Or(s.most, s.base+min(max(s.settled, s.settledBefore), maxAhead))
	if room := limit - held; room >= limit/4 { // or each outcome would cost a query
		return min(room, maxBatch)
	}
	return 0
}

func (s *source) givesWay() bool {
	own := s.keeper.sources[s.queue]
	return s.fallback && own != nil && !own.closed
}

// prepare reports whether the source can take rows in this round.
func (s *source) prepare(p *plan, now time.Time, draining bool) bool {
	if now.After(s.windowEnd) {
		if s.settledBefore = s.settled; now.Sub(s.windowEnd) > paceWindow {
			s.settledBefore = 0
		}
		s.settled, s.windowEnd = 0, now.Add(paceWindow)
	}
	leaving := 0
	for _, o := range p.outcomes {
		if o.hold.source == s && !o.hold.gone {
			leaving++
		}
	}
	s.settled += leaving
	s.maybe = s.maybe || p.look
	s.plan.room, s.plan.idle, s.plan.looked, s.plan.filled = s.roomAfter(leaving), len(s.holds) == leaving, false, false
	s.plan.hungry, s.plan.intake = s.maybe, s.intake
	return s.plan.room > 0 && !draining
}

func (s *source) claimed() {
	if s.plan.looked {
		s.maybe = s.plan.filled
	}
}

// claim leases ready rows. A suspect goes first and alone, so that if it kills
// the process again, no other message is blamed.
func (t *txn) claim(s *source) []*hold {
	s.plan.looked = true
	var suspects, marked bool
	t.query(`SELECT EXISTS (SELECT 1 FROM @messages WHERE queue = ? AND state = 5), EXISTS (SELECT 1 FROM @messages WHERE queue = ? AND state = 4 AND priority < 0)`,
		[]any{s.queue, s.queue}, func(scan scanner) { scan(&suspects, &marked) })
	if suspects && !s.plan.idle {
		return nil // drop will look again
	}
	// Sizes first, so that a run of large bodies does not all come into memory.
	var seqs []any
	size, limit := 0, s.plan.room
	pick := func(which string, args ...any) {
		t.query(`SELECT seq, coalesce(length(body), 0) FROM @messages WHERE queue = ? AND `+which+` LIMIT ? {skip locked}`,
			slices.Concat([]any{s.queue}, args, []any{limit - len(seqs)}), func(scan scanner) {
				var seq int64
				var length int
				if scan(&seq, &length); size < maxBatchBytes {
					seqs, size = append(seqs, seq), size+length
				}
			})
	}
	if suspects {
		limit = 1
		pick(`state = 5 ORDER BY seq`)
	} else {
		if marked && s.plan.intake != nil {
			for _, mark := range t.ownMarks(s.queue, s.plan.intake) {
				pick(`state = 4 AND priority BETWEEN ? AND ? ORDER BY priority, seq`, mark, mark) // a range, so that it reads the index of ready rows
			}
		}
		pick(`state = 4 AND priority > 0 ORDER BY priority, seq`)
	}
	if s.home != nil && len(seqs) > 0 {
		if !t.mayClaim(s) {
			return nil // the next poll will look again
		}
		t.keepHome(s)
	}
	s.plan.filled = len(seqs) == limit || size >= maxBatchBytes
	lease := 1 + rand.Int64N(1<<62)
	holds := make([]*hold, 0, len(seqs))
	inChunks(seqs, "?", func(seqs []any, marks string) {
		t.query(`UPDATE @messages SET state = 2, lease = ?, due = ? WHERE seq IN (`+marks+`)
			RETURNING seq, priority, line, ticket, created, attempts, crashes, envelope, body`,
			append([]any{lease, t.leaseEnd()}, seqs...), func(scan scanner) {
				h := &hold{source: s, fence: fence{lease: lease}, suspect: suspects}
				var created micros
				scan(&h.seq, &h.priority, &h.line, &h.ticket, &created, &h.attempts, &h.crashes, &h.envelope, &h.body)
				h.accepted = time.Now().Add(-time.Duration(t.now-created) * time.Microsecond)
				holds = append(holds, h)
			})
	})
	if s.plan.intake != nil {
		holds = t.setAside(s.queue, s.plan.intake, holds)
	}
	slices.SortFunc(holds, func(a, b *hold) int { return cmp.Or(cmp.Compare(a.priority, b.priority), cmp.Compare(a.seq, b.seq)) })
	return holds
}

func (s *source) add(h *hold) {
	if stale := s.holds[h.seq]; stale != nil { // its lease ran out, and this process has claimed it again
		stale.drop()
		if stale.revoked = true; stale.held != nil {
			s.keeper.store.tasks.Go(stale.held.Revoke)
		}
	}
	s.holds[h.seq], s.inbound, s.bytes, s.alone = h, append(s.inbound, h), s.bytes+len(h.body), h.suspect
	if !s.pumping {
		s.pumping = true
		s.keeper.store.tasks.Go(s.pump)
	}
}

// pump delivers claimed rows in order, waiting for room for each.
func (s *source) pump() {
	k := s.keeper
	k.mu.Lock()
	defer k.mu.Unlock()
	for len(s.inbound) > 0 {
		h := s.inbound[0]
		if s.inbound[0], s.inbound = nil, s.inbound[1:]; h.gone {
			continue
		}
		closed := s.closed
		k.mu.Unlock()
		var held transport.Held
		var err error
		if !closed {
			held, err = s.deliver(k.store.ctx, h)
		}
		if closed || err != nil {
			_ = h.Release(k.store.ctx)
		}
		k.mu.Lock()
		if h.held = held; h.revoked && held != nil {
			k.store.tasks.Go(held.Revoke)
		}
		s.closed = s.closed || err != nil // its mailbox has stopped
	}
	s.inbound, s.pumping = nil, false
	broadcast(&k.changed)
}

func (s *source) appendHolds(list []*hold) []*hold {
	for _, h := range s.holds {
		list = append(list, h)
	}
	return list
}
