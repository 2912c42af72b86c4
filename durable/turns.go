package durable

import (
	"math"
	"slices"
)

const (
	maxFresh = 128          // rows that a claim takes as they come, before it knows their flows
	maxBegun = maxBatch / 4 // flows whose backlogs are being debounced, so that each has its next rows soon
)

// allowance is what one claim may take for its flows.
type allowance struct {
	total    int
	prefetch int // rows of any flow
	extras   int // beyond those, one each for flows that have none moving, so that they do not wait for slow handlers
	starts   int // flows that hold nothing yet
	left     int // of the mailbox's capacity, if it takes its total

	leastUrgent int // the priority of a growing flow, since nothing less urgent may get ahead of the rest of that
}

// allowance needs the keeper's lock.
func (s *source) allowance() *allowance {
	fs, a := s.flows, &allowance{leastUrgent: math.MaxInt}
	if !s.mayHoldMore(fs.held) || s.hasSuspects || !fs.isSurveyed {
		return a
	}
	limit, free := s.prefetch(), fs.capacity.most-fs.capacity.used
	a.prefetch, a.extras = roomWithin(limit, fs.moving-fs.extras), max(limit-fs.extras, 0)
	a.total = max(min(a.prefetch+a.extras, (free+2)/3, maxBatch), 0)
	a.starts, a.left = a.total, free-a.total
	if fs.debounces { // each may hold two rows until its newest has come, and that needs room too
		a.starts = min(max(fs.capacity.most/3, 1)-fs.holding, maxBegun-len(fs.waiting[allHeldBack])-len(fs.waiting[withMoving]))
	}
	for f := range fs.growing {
		a.leastUrgent = min(a.leastUrgent, f.priority)
	}
	return a
}

// roomOf returns how many more rows a flow may ask for, and whether it will soon have room for more if it takes them.
//
// Its room doubles while its rows move, so it has few when it meets its limit. There it keeps only as many waiting as
// run, or were settled lately. It never holds more than it leaves free, or the mailbox would have the pump wait.
func (fs *flows) roomOf(f *flow, a *allowance) (room int, isGrowing bool) {
	share := a.left - f.held()
	if f.bytes > maxAheadBytes/4 {
		share = 0
	}
	if f.held() <= 2 && f.held() == f.holds[debouncing] { // a burst's opener and its newest, which the next must be able to replace
		share = max(share, 1)
	}
	want := f.holds[running] + fs.pace(f) + 2
	if f.holds[atLimit] > 0 {
		want = max(f.holds[running], fs.pace(f), 1) - f.holds[atLimit]
	}
	want -= f.holds[undelivered]
	return min(want, share) - f.asked, f.holds[atLimit] == 0 && want < share
}

// first returns the flow whose turn it is, or nil if the allowance has nothing for any.
func (fs *flows) first(a *allowance) (first *flow) {
	if a.total <= 0 {
		return nil
	}
	var tops [flowHeaps]*flow
	for i := range fs.waiting {
		for h := &fs.waiting[i]; len(*h) > 0 && tops[i] == nil; {
			f := (*h)[0]
			switch room, isGrowing := fs.roomOf(f, a); {
			case room > 0:
				tops[i] = f
			case isGrowing:
				fs.withdraw(f)
				fs.growing[f], a.leastUrgent = struct{}{}, min(a.leastUrgent, f.priority)
			default:
				fs.withdraw(f)
				fs.full[f] = struct{}{}
			}
		}
	}
	for i, f := range tops {
		isExtra := a.extras > 0 && i != withMoving && f != nil && (tops[withMoving] == nil || f.priority <= tops[withMoving].priority)
		isAllowed := (a.prefetch > 0 || isExtra) && (i != withNoHolds || a.starts > 0)
		if f != nil && isAllowed && f.priority <= a.leastUrgent && (first == nil || f.isBefore(first)) {
			first = f
		}
	}
	return first
}

// turns is what one claim does for a source's flows.
type turns struct {
	flows     []*flow // that have one
	asks      map[askKey]*ask
	total     int // of their rows, ready or in line
	fresh     int // how many more it takes as they come
	since     snapshot
	toSearch  []flowFront
	maySearch bool

	// What came of it:
	found        []flowFront
	hasBegun     bool // a search
	hasLostFlows bool
}

type askKey struct {
	queue    string
	priority int
	flow     int64
}

// ask is for some rows from a front.
type ask struct {
	flowFront
	count int

	leased int
	next   int64 // the seq of the first that is left, or 0
}

func (f flowFront) askKey() askKey { return askKey{f.queue, f.priority, f.flow} }

// take shares out an allowance, in turns, the most urgent flows first. It starts the rows that it returns of their lines.
func (fs *flows) take(ls *lines, a *allowance) (ts *turns, firsts []lineRow) {
	ts = &turns{asks: map[askKey]*ask{}, since: fs.since, toSearch: fs.toSearch, maySearch: !fs.isCrowded()}
	each := max(min(a.prefetch, a.total)/max(fs.countWaiting(), 1), 1)
	for f := fs.first(a); f != nil; f = fs.first(a) {
		room, _ := fs.roomOf(f, a)
		front, l := f.next()
		count := 1
		if front != nil {
			count = max(min(room, each, a.prefetch, a.total), 1)
		}
		a.spend(f, count)
		if f.asked == 0 {
			ts.flows = append(ts.flows, f)
		}
		fs.turn++
		f.turn, f.asked, ts.total = fs.turn, f.asked+count, ts.total+count
		if front != nil {
			ts.ask(*front, count)
		} else {
			firsts = append(firsts, ls.takeFirst(l))
		}
		fs.file(f)
	}
	if fs.isCalm() && a.leastUrgent >= lastPriority {
		ts.fresh = max(min(a.prefetch, a.total, a.left-fs.held-ts.total, maxFresh), 0)
	}
	fs.capacity.used += ts.total + ts.fresh
	return ts, firsts
}

func (a *allowance) spend(f *flow, count int) {
	if f.held()+f.asked == 0 {
		a.starts--
	}
	if a.total -= count; a.prefetch > 0 {
		a.prefetch -= count
	} else {
		a.extras--
		f.isExtra = true
	}
}

func (ts *turns) ask(front flowFront, count int) {
	if ts.asks[front.askKey()] == nil {
		ts.asks[front.askKey()] = &ask{flowFront: front}
	}
	ts.asks[front.askKey()].count += count
}

// isCalm reports whether no flow waits, for a turn, for room or in the mailbox.
func (fs *flows) isCalm() bool {
	return !fs.debounces && fs.held == fs.moving && fs.countWaiting()+len(fs.growing)+len(fs.full) == 0 && fs.toSearch == nil
}

// wantsSearch reports whether one is under way or called for, and has room for what it finds.
func (fs *flows) wantsSearch(c cause) bool {
	return (fs.toSearch != nil || c&lostFlows != 0) && !fs.isCrowded()
}

// noteFronts tells the flows what a claim has read of their ready rows. It needs the keeper's lock.
func (c *claim) noteFronts(seen snapshot) {
	fs, ts := c.source.flows, c.turns
	for _, h := range c.holds {
		if a := ts.asks[askKey{h.queue, h.priority, h.flow}]; a != nil {
			a.leased++
		}
	}
	wasCut := c.isFull() || c.hasSuspects
	for _, a := range ts.asks {
		f := fs.byKey[a.flow]
		i := f.findFront(a.flowFront)
		switch isShort := a.leased < a.count && !wasCut; {
		case a.next == 0:
			f.fronts = slices.Delete(f.fronts, i, i+1)
		case isShort && len(fs.resting) >= maxFlows:
			f.fronts, ts.hasLostFlows = slices.Delete(f.fronts, i, i+1), true
		case isShort:
			f.fronts[i].seq, f.fronts[i].isResting, fs.resting[f] = a.next, true, struct{}{}
		default:
			f.fronts[i].seq = a.next
		}
		fs.file(f)
	}
	marks := c.intake.marks()
	for _, front := range ts.found {
		isOwn := slices.Contains(marks, int64(front.priority)) || front.priority > 0 && (!fs.debounces || c.shards.hasKey(front.flow))
		if isOwn && !fs.addFront(front) {
			ts.hasLostFlows = true
		}
	}
	fs.since, fs.toSearch = seen, ts.toSearch
	fs.isSurveyed = fs.isSurveyed || fs.toSearch == nil || fs.isCrowded()
	if ts.hasBegun {
		c.cause &^= lostFlows
	}
	if ts.hasLostFlows {
		c.cause |= lostFlows
	}
}

// noteMore marks each hold whose flow has rows to follow it. They must be in the order of their delivery. It needs the keeper's lock.
func (c *claim) noteMore() {
	hasLater := map[int64]bool{}
	for _, h := range slices.Backward(c.holds) {
		if !h.isSetAside && !h.suspect {
			f := c.source.flows.byKey[h.flow]
			h.hasMore, hasLater[h.flow] = hasLater[h.flow] || f != nil && len(f.fronts) > 0, true
		}
	}
}

// end gives back the room of a claim. While too many flows wait, those that have had their turns
// are forgotten, so that the search can go on to the others. It reports whether any were.
func (fs *flows) end(ts *turns) (hasLostFlows bool) {
	fs.capacity.used -= ts.fresh
	for _, f := range ts.flows {
		fs.capacity.used -= f.asked
		f.asked, f.isExtra = 0, false
		fs.file(f)
	}
	for _, f := range ts.flows {
		idle := fs.waiting[withNoHolds]
		mustStay := fs.debounces && f.held() > 0 || len(idle) > 0 && f.priority < idle[0].priority
		if fs.isCrowded() && len(f.fronts) > 0 && !mustStay {
			f.fronts, hasLostFlows = nil, true
			fs.file(f)
		}
	}
	return hasLostFlows
}
