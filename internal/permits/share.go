package permits

import (
	"container/heap"
	"crypto/sha256"
	"math"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
)

// This file decides one key's claim. None of its times bears on safety: they only say how soon permits move to where they are needed.

const (
	linger     = time.Second // for which spare permits are kept, and between two looks at a key that no other node wants
	firstPause = time.Millisecond
	maxPause   = 250 * time.Millisecond // between two looks at a key that is contested
	maxSleep   = time.Minute            // while all of a key's permits are spent
	// A rate with a longer period puts its starts on the board as it goes, so that a crash ties up only its spare permits.
	longPeriod = 5 * time.Second
)

// share is this node's part of one key.
type share struct {
	allowed   int   // the permits that it may use; never more than the board has it holding
	target    int   // what it may be allowed once the others have left that
	claim     Claim // as it was last planned
	isPosted  bool  // the board is known to have that
	standing  Standing
	isWaiting bool // messages were, at the last plan

	peak, lastPeak int // of the permits in use since measuredAt, and in the time before
	measuredAt     clock.Time
	refreshAbove   int // with more than this in use, it asks for more before it runs out
	wantedUntil    clock.Time

	changedAt, lookAt clock.Time
	spentUntil        clock.Time // when the first of the standing's spent permits is free
	isLookAsked       bool       // since its last plan
	index             int        // in the heap of looks
}

func (s *Sharer[D]) shareOf(k *Key[D]) *share {
	if k.share == nil {
		id, now := sha256.Sum256([]byte(k.table.name+"\x00"+k.Name)), s.clock.Now()
		k.share = &share{claim: Claim{ID: ID(id[:16]), Per: k.table.per}, isPosted: true, refreshAbove: math.MaxInt, measuredAt: now, changedAt: now, lookAt: clock.Never}
		k.Keep()
		s.byID[k.share.claim.ID] = k
		heap.Push(&s.looks, k)
	}
	return k.share
}

func (s *Sharer[D]) dropShare(k *Key[D]) {
	heap.Remove(&s.looks, k.share.index)
	delete(s.byID, k.share.claim.ID)
	k.share = nil
	s.host.Leave(k)
}

func (s *Sharer[D]) allowed(k *Key[D]) int {
	if k.share == nil || k.share.allowed == 0 || s.term.IsOver() {
		return 0
	}
	return min(k.share.allowed, k.Limit())
}

// Want says that a message waits for a permit of the key. If it only waits for another
// shared limit, this one keeps a permit for it for a while, so that it can have both at once.
func (k *Key[D]) Want(isForAnother bool) {
	s := k.table.sharer
	if !s.IsSharing() {
		return
	}
	sh := s.shareOf(k)
	if isForAnother {
		sh.wantedUntil = s.clock.Now().Add(2 * turnLength)
	}
	if !sh.isWaiting && (!isForAnother || !k.IsFree(s.clock)) {
		s.lookNow(k)
	}
}

func (s *Sharer[D]) noteTaken(k *Key[D]) {
	sh, busy := k.share, int(k.running)+k.starts.Len()
	sh.peak, sh.wantedUntil = max(sh.peak, busy), 0
	if busy > sh.refreshAbove {
		s.lookNow(k)
	}
}

// noteFinished lets another node have the permit soon, if it is due to one or no message here needs it.
func (s *Sharer[D]) noteFinished(k *Key[D]) {
	if sh := k.share; sh.claim.IsContested {
		if waiting, woken := s.host.Demand(k); int(k.running) >= sh.target || waiting+woken == 0 {
			s.lookNow(k)
		}
	}
}

// plan decides the key's claim. It gives up permits at once, and gains them only in see.
func (s *Sharer[D]) plan(k *Key[D], now clock.Time) {
	sh, old := k.share, k.share.claim
	if now >= sh.measuredAt.Add(linger) {
		sh.peak, sh.lastPeak, sh.measuredAt = 0, sh.peak, now
	}
	recent := max(sh.peak, sh.lastPeak)
	if k.table.per > longPeriod {
		handOver(k, k.busy(now), now)
	}
	needs, pool := s.needs(k, recent, now), sh.pool(k.Limit())
	held, needed := sum(sh.standing.Rivals)
	nodes := func() []Rival { return append([]Rival{{Holder: s.holder, Needs: needs}}, sh.standing.Rivals...) }
	sh.target = split(pool, nodes(), s.boardTime(now))
	if !k.IsRate() && sh.target > sh.allowed {
		sh.target = max(min(splitFree(pool, nodes(), s.boardTime(now)), sh.target), sh.allowed)
	}

	// Spare permits let most messages start with no wait. Half of the unneeded ones stay free, for a node that has none.
	wish, unneeded := 2*recent+min(recent, 1), pool-needs-needed
	spare := max(min(wish-needs, unneeded/(2*len(sh.standing.Rivals)+2)), 0)
	sh.target, sh.refreshAbove = sh.target+spare, math.MaxInt
	if spare > 0 && sh.target >= wish {
		sh.refreshAbove = sh.target - sh.target/4
	}
	if k.IsRate() && k.busy(now) > sh.target {
		handOver(k, k.busy(now)-sh.target, now)
	}
	sh.allowed = min(sh.allowed, sh.target)

	c := &sh.claim
	c.Held, c.Needs = max(sh.target, k.busy(now)), needs
	c.IsContested = pool > 0 && held+needed > 0 && max(c.Held, needs)+wanted(sh.standing.Rivals) > pool
	if c.Held != old.Held {
		sh.changedAt = now
	}
	sh.isPosted = sh.isPosted && c.Held == old.Held && c.Needs == old.Needs && c.IsContested == old.IsContested && c.Spent == nil
}

// needs returns how many permits the node could use now. It grows by doubling, since a backlog says little of how fast its handlers are.
func (s *Sharer[D]) needs(k *Key[D], recent int, now clock.Time) int {
	sh, busy := k.share, k.busy(now)
	waiting, woken := s.host.Demand(k)
	more := min(waiting+min(woken, recent+1), max(busy, recent, s.atOnce))
	if now < sh.wantedUntil {
		more = max(more, 1)
	}
	sh.isWaiting = waiting > 0
	if !k.IsRate() {
		return min(busy+more, k.Limit(), s.atOnce)
	}
	return min(busy+more, k.Limit())
}

func wanted(nodes []Rival) (all int) {
	for _, n := range nodes {
		all += max(n.Held, n.Needs)
	}
	return all
}

// SoonestFree returns a time before which no permit can be free, but by the end of a message that is running here.
func (k *Key[D]) SoonestFree(now clock.Time) clock.Time {
	switch sh := k.share; {
	case !k.table.sharer.IsSharing():
		return k.NextFree(now)
	case sh != nil && sh.isPosted && sh.pool(k.Limit()) == 0:
		return sh.spentUntil
	}
	return now // another node may give one up
}

// pool returns the permits that are not spent.
func (sh *share) pool(limit int) int { return max(limit-sh.standing.Spent, 0) }

// handOver moves a rate's n earliest starts from the node's own count to its next claim.
func handOver[D any](k *Key[D], n int, now clock.Time) {
	sh := k.share
	sh.claim.Spent = appendSpent(sh.claim.Spent, k.starts.Expiries(now)[:n], k.table.per, now)
	sh.allowed, sh.standing.Spent = max(sh.allowed-n, 0), sh.standing.Spent+n
	k.starts.Forget(n)
}

// appendSpent puts together the starts that expire close to each other, under the latest of their times.
func appendSpent(spent []Spent, expiries []clock.Time, per time.Duration, now clock.Time) []Spent {
	for len(expiries) > 0 {
		n := 1
		for n < len(expiries) && expiries[n] <= expiries[0].Add(per/Steps) {
			n++
		}
		spent, expiries = append(spent, Spent{n, time.Duration(expiries[n-1] - now)}), expiries[n:]
	}
	return spent
}

// see takes in how a key stood after its claim was posted.
func (s *Sharer[D]) see(k *Key[D], standing Standing, now clock.Time) {
	sh := k.share
	heldBefore, neededBefore := sum(sh.standing.Rivals)
	held, needed := sum(standing.Rivals)
	if held != heldBefore || standing.Spent < sh.standing.Spent || (needed == 0) != (neededBefore == 0) {
		sh.changedAt = now
	}
	sh.standing, sh.spentUntil = standing, now.Add(standing.FreeIn)
	if left := min(sh.target, sh.pool(k.Limit())-held); sh.isPosted && left > sh.allowed {
		sh.allowed = left
		s.host.Freed(k)
	}
	waiting, woken := s.host.Demand(k)
	if sh.isWaiting = waiting > 0; sh.isPosted && sh.claim.IsEmpty() && !sh.isLookAsked && waiting+woken+k.busy(now) == 0 {
		s.dropShare(k)
		return
	}
	sh.lookAt = min(sh.lookAt, now.Add(s.pause(k, now)))
	heap.Fix(&s.looks, sh.index)
}

// pause returns how long the key can go without a look. After a change that is short, since the other nodes will be answering.
func (s *Sharer[D]) pause(k *Key[D], now clock.Time) time.Duration {
	sh, pause := k.share, linger
	pool, isWanted := sh.pool(k.Limit()), sh.isWaiting || now < sh.wantedUntil
	switch rivals := wanted(sh.standing.Rivals); {
	case pool == 0 && sh.isWaiting && sh.isPosted && sh.claim.Held == 0:
		pause = maxSleep
	case pool > 0 && rivals > 0 && rivals+max(sh.claim.Held, sh.claim.Needs) > pool, isWanted && sh.allowed < pool, !sh.isPosted:
		turnLeft := turnLength - time.Duration(s.boardTime(now)%turnLength.Microseconds())*time.Microsecond
		pause = min(time.Duration(now-sh.changedAt)/4, maxPause, turnLeft)
	}
	if sh.standing.Spent > 0 && isWanted {
		pause = min(pause, sh.standing.FreeIn)
	}
	return max(pause, firstPause)
}

// looks is a heap of the keys that have shares, by when each is next planned.
type looks[D any] []*Key[D]

func (h looks[D]) Len() int           { return len(h) }
func (h looks[D]) Less(i, j int) bool { return h[i].share.lookAt < h[j].share.lookAt }

func (h looks[D]) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].share.index, h[j].share.index = i, j
}

func (h *looks[D]) Push(x any) {
	k := x.(*Key[D]) //nolint:forcetypeassert // it holds nothing else
	k.share.index, *h = len(*h), append(*h, k)
}

func (h *looks[D]) Pop() any {
	last := len(*h) - 1
	k := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return k
}
