package durable

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/mailroom/mailroom/transport"
)

const (
	maxAhead      = 1024 // messages that a source takes beyond those that can run
	maxAheadBytes = 64 << 20
	paceWindow    = 250 * time.Millisecond
	busyFor       = 2 * time.Second // after a row, more are expected
)

// source claims rows for one consumer, and is a member of the store. It has one queue, or all those of an Entities. The keeper's lock guards it.
//
// It takes what can run, and as many more as were settled lately, so a slow
// consumer leaves keyless work to other nodes and a quick one needs few transactions.
type source struct {
	keeper     *keeper
	id         int64
	wanted     []string // its queues
	base       int
	most       int        // 0 unless Prefetch is set
	tenure     *tenure    // of an Entities
	set        *entitySet // if that is durable
	candidacy  *candidacy // of a singleton, which also has a tenure
	intake     *intake    // of a queue that can hold several types
	flows      *flows     // if its mailbox limits, debounces or takes turns by key
	isFallback bool       // it claims nothing while the queue has another source here
	deliver    func(context.Context, *hold) (transport.Held, error)

	// As the store has recorded it:
	isListed bool
	queues   []string
	foreign  []string // the last of those: of the commands that only other builds of its Entities take
	owned    shardSet
	serving  shardSet // those of them whose rows it leases

	lines       *lines
	cells       map[int64]*cell
	emptied     []int64 // keys whose cells may have no holds
	fronts      fronts
	mayHave     cause
	isCareful   bool // its next claim is
	hasSuspects bool // that wait for it to hold nothing

	holds   map[int64]*hold
	bytes   int
	inbound []*hold // claimed, and not yet delivered
	pumping bool
	alone   bool // it holds a suspect
	closed  bool

	settled, settledBefore int
	windowEnd              time.Time
	hadReady, hadKeyed     time.Time
	hadForeign             time.Time // when it last gave back a row that is for another build

	clock storeClock // the keeper goroutine's own
}

// cause is a set of reasons to look at a queue.
type cause uint8

const (
	readyRows cause = 1 << iota
	keyedRows
	endedBlocks
	lostFlows // with ready rows, that only a search will find
)

func (k *keeper) consume(s *source) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.add(s)
}

// add is consume with the lock held.
func (k *keeper) add(s *source) {
	s.keeper, s.id, s.holds = k, randomID(), map[int64]*hold{}
	s.forget()
	k.sources[s] = struct{}{}
	k.wantSync()
}

// close ends its claims. It leaves once its rows are settled and its shards given up.
func (s *source) close() {
	s.closed = true
	s.keeper.wantSync()
	broadcast(&s.keeper.changed)
}

// stop is close for a consumer that has stopped, with any entities.
func (s *source) stop() {
	if s.close(); s.tenure != nil {
		s.tenure.isClosed = true
	}
}

func (s *source) leaveIfDone() {
	if _, isHere := s.keeper.sources[s]; isHere && s.closed && !s.isListed && len(s.holds) == 0 {
		delete(s.keeper.sources, s)
		s.keeper.wantSync() // the session may have no more members
	}
}

func (s *source) setIntake(in *intake) {
	s.intake = in
	s.mayHave |= readyRows | lostFlows // some may have been set aside for its new types
	s.keeper.wantSync()
}

// serve sets what it claims from.
func (s *source) serve(shards shardSet, queues, foreign []string) {
	if shards != s.serving || !slices.Equal(queues, s.queues) || len(foreign) != len(s.foreign) {
		s.serving, s.queues, s.foreign = shards, queues, foreign
		s.forget()
	}
}

// ownQueues returns those whose messages it handles.
func (s *source) ownQueues() []string { return s.queues[:len(s.queues)-len(s.foreign)] }

func (s *source) serves(queue string, key int64) bool {
	return s.serving.hasKey(key) && slices.Contains(s.ownQueues(), queue)
}

// forget drops all that it has read of the store.
func (s *source) forget() {
	s.lines, s.fronts, s.mayHave = newLines(s.mayRun(), s.flows), fronts{}, readyRows|keyedRows|endedBlocks|lostFlows
	if s.flows != nil {
		s.flows.forget()
	}
	for _, h := range s.holds {
		if h.isInLine && h.isDirect() {
			s.lines.startAlone(h.key)
		} else if h.isInLine {
			s.lines.start(h.key)
		}
	}
}

// mayRun returns how many rows of one key it leases at once. A key that is stuck must leave room for others.
func (s *source) mayRun() int {
	if s.set == nil {
		return 1
	}
	return min(max(cmp.Or(s.most, s.base)/16, 1), maxRun)
}

// slowShards returns those that would be slow to give up. To keep all that have work would move none of it.
func (s *source) slowShards() (slow shardSet) {
	for _, h := range s.holds {
		if time.Since(h.claimedAt) > firstPatience {
			slow |= oneShard(shardOf(h.key))
		}
	}
	return slow
}

func (s *source) isClaiming() bool {
	return s.isListed && s.candidacy == nil && !s.closed && !s.keeper.draining && !s.givesWay()
}

func (s *source) debounces() bool { return s.flows != nil && s.flows.debounces }

// mayHoldMore reports whether it may claim any rows beside so many.
func (s *source) mayHoldMore(held int) bool {
	return s.isClaiming() && (held == 0 || !s.alone && s.bytes <= maxAheadBytes)
}

// prefetch returns how many rows it wants to hold, apart from those that its mailbox holds back.
func (s *source) prefetch() int {
	return cmp.Or(s.most, s.base+min(max(s.settled, s.settledBefore), maxAhead))
}

// roomAfter returns how many rows to claim once so many have been given up. If it has flows, they share out their own room.
func (s *source) roomAfter(leaving int) int {
	held := len(s.holds) - leaving
	if !s.mayHoldMore(held) {
		return 0
	}
	return roomWithin(s.prefetch(), held)
}

// hasRoomFor reports whether it can take a request that has no row.
func (s *source) hasRoomFor(h *hold) bool {
	if s.flows == nil {
		return s.roomAfter(0) > 0
	}
	a, room := s.allowance(), 1
	if f := s.flows.byKey[h.flow]; f != nil {
		room, _ = s.flows.roomOf(f, a)
	}
	return min(a.total, a.prefetch, room) > 0
}

func roomWithin(limit, held int) int {
	if room := limit - held; room >= limit/4 { // or each outcome would cost a query
		return min(room, maxBatch)
	}
	return 0
}

func (s *source) givesWay() bool {
	if !s.isFallback {
		return false
	}
	for other := range s.keeper.sources {
		if !other.isFallback && !other.closed && slices.Contains(other.wanted, s.wanted[0]) {
			return true
		}
	}
	return false
}

// noteAppetite adds what it is about to claim.
func (s *source) noteAppetite(own map[string]appetite, room int) {
	if s.isCareful || s.hasSuspects || s.tenure != nil || s.flows != nil && !s.flows.isCalm() { // it may not take the ready rows that come
		room = 0
	}
	for _, queue := range s.queues {
		own[queue] = appetite{own[queue].room + room, own[queue].shards | s.serving}
	}
}

// isHungry reports whether a round would be of use to it.
func (s *source) isHungry() bool {
	if fs := s.flows; fs != nil {
		return s.isClaiming() && (s.needsScan() || s.mayHave&readyRows != 0 || fs.wantsSearch(s.mayHave) || fs.first(s.allowance()) != nil)
	}
	canLease := s.mayHave&readyRows != 0 || len(s.lines.next) > 0 && !s.hasSuspects
	return s.isClaiming() && (s.needsScan() || canLease && s.roomAfter(0) > 0)
}

func (s *source) needsScan() bool {
	return s.serving != 0 && (len(s.lines.toRead) > 0 || s.lines.isPeeking() || s.mayHave&(keyedRows|endedBlocks) != 0 && !s.lines.isFull())
}

// prepare returns the source's claim in this round, or nil if it makes none.
func (s *source) prepare(p *plan, now time.Time) *claim {
	if now.After(s.windowEnd) {
		if s.settledBefore = s.settled; now.Sub(s.windowEnd) > paceWindow {
			s.settledBefore = 0
		}
		s.settled, s.windowEnd = 0, now.Add(paceWindow)
		if s.flows != nil {
			s.flows.nextWindow()
		}
	}
	s.dropEmptyCells()
	leaving := 0
	for _, o := range p.outcomes {
		if o.hold.source == s && !o.hold.gone {
			if leaving++; s.flows != nil {
				s.flows.removeHold(o.hold)
			}
		}
	}
	if s.flows != nil {
		s.flows.recountChanged()
		s.returnHeldBack()
	}
	if s.settled += leaving; p.look {
		s.mayHave |= s.expected(p, now)
	}
	if !s.isClaiming() {
		return nil
	}
	return newClaim(s, s.roomAfter(leaving), len(s.holds) == leaving)
}

// expected returns what it looks for when another node has written, before the round's outlook has said which queues that was to.
func (s *source) expected(p *plan, now time.Time) (c cause) {
	// A row that another node had locked may have been left after all.
	if p.isBlind || now.Sub(s.hadReady) < busyFor || p.isPoll && (!s.fronts.isEmpty() || s.hasSuspects || s.flows != nil && len(s.flows.resting) > 0) {
		c |= readyRows
	}
	if p.isBlind || now.Sub(s.hadKeyed) < busyFor {
		c |= keyedRows
	}
	return c
}

// giveBack releases a row that has been claimed, and never delivered.
func (s *source) giveBack(o outcome) {
	s.keep(o.hold)
	s.keeper.outcomes, o.hold.reported = append(s.keeper.outcomes, o), true
	s.keeper.poke()
}

func (s *source) keep(h *hold) {
	if stale := s.holds[h.id]; stale != nil { // it was taken away, and this process has claimed it again
		stale.drop()
		if stale.revoked = true; stale.held != nil {
			s.keeper.store.tasks.Go(stale.held.Revoke)
		}
	}
	s.holds[h.id], s.bytes, s.alone = h, s.bytes+len(h.body), h.suspect
	if s.flows != nil {
		s.flows.addHold(h)
	}
}

func (s *source) add(h *hold) {
	s.keep(h)
	s.enqueue(h)
}

func (s *source) enqueue(h *hold) {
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
		if s.inbound[0], s.inbound = nil, s.inbound[1:]; h.gone || h.reported {
			continue
		}
		closed := s.closed
		k.mu.Unlock()
		var held transport.Held
		var err error
		if !closed {
			held, err = s.deliver(k.store.ctx, h)
		}
		moved, isMoved := errors.AsType[*transport.MovedError](err)
		if isMoved {
			h.report(outcome{newKey: moved.Key})
		} else if closed || err != nil {
			_ = h.Release(k.store.ctx)
		}
		k.mu.Lock()
		if h.held = held; h.revoked && held != nil {
			k.store.tasks.Go(held.Revoke)
		} else if h.isDirect() && h.asker.hasGivenUp && held != nil {
			k.store.tasks.Go(held.Abandon)
		}
		if h.isDelivered = true; s.flows != nil {
			s.flows.recount(h)
		}
		if err != nil && !isMoved { // its mailbox has stopped
			s.close()
		}
	}
	if s.inbound, s.pumping = nil, false; s.flows != nil && s.isHungry() { // a flow's room grows as its rows are delivered
		k.poke()
	}
	broadcast(&k.changed)
}
