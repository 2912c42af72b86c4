package durable

import (
	"cmp"
	"context"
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

	intake    *intake // of a subscription
	holds     map[int64]*hold
	bytes     int
	inbound   []*hold // claimed, and not yet delivered
	pumping   bool
	maybe     bool // the queue may have ready rows
	alone     bool // it holds a suspect
	closed    bool
	isCareful bool // its next claim is

	settled, settledBefore int
	windowEnd              time.Time

	clock storeClock // the keeper goroutine's own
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
	if s.closed || s.givesWay() || s.home != nil && !s.home.isHere() || held > 0 && (s.alone || s.bytes > maxAheadBytes) {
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

// prepare returns the source's claim in this round, or nil if it has no room.
func (s *source) prepare(p *plan, now time.Time) *claim {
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
	room := s.roomAfter(leaving)
	if room == 0 {
		return nil
	}
	c := &claim{source: s, intake: s.intake, room: room, isIdle: len(s.holds) == leaving, isHungry: s.maybe}
	c.isCareful = s.isCareful || s.keeper.store.dialect.Pipeline == nil
	if s.home != nil {
		c.stay = s.home.stay
	}
	s.maybe = false // or what a side writer adds meanwhile would be forgotten
	return c
}

// giveBack releases a row that has been claimed, and never delivered.
func (s *source) giveBack(h *hold) {
	s.keep(h)
	s.keeper.outcomes, h.reported = append(s.keeper.outcomes, outcome{hold: h}), true
	s.keeper.poke()
}

func (s *source) keep(h *hold) {
	if stale := s.holds[h.seq]; stale != nil { // its lease ran out, and this process has claimed it again
		stale.drop()
		if stale.revoked = true; stale.held != nil {
			s.keeper.store.tasks.Go(stale.held.Revoke)
		}
	}
	s.holds[h.seq], s.bytes, s.alone = h, s.bytes+len(h.body), h.suspect
}

func (s *source) add(h *hold) {
	s.keep(h)
	if s.inbound = append(s.inbound, h); !s.pumping {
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
