package durable

import (
	"cmp"
	"container/heap"
	"slices"
	"sync/atomic"

	"github.com/mailroom/mailroom/transport"
)

// A flow is the rows that have one flow key. Those with none are the flow 0. If a mailbox limits, debounces or takes
// turns by key, its source does not claim the oldest rows, but lets the flows that have work take turns; see turns.go.

const (
	maxFlows = 10_000  // with ready rows, that wait for a turn before the store is searched for more
	maxHolds = 100_000 // of one mailbox, whatever its capacity
)

// hashFlow returns the number that stands for a flow key in the store.
func hashFlow(key []byte) int64 {
	if len(key) == 0 {
		return 0
	}
	return hashKey(key)
}

// flowFront is where a flow's ready rows of one queue and priority begin.
type flowFront struct {
	queue string
	place
	isResting bool // its rows were locked or another node's, so it waits for the next look
}

// flow is what a source has of one, and knows that the store has. It lasts as long as there is either.
type flow struct {
	key    int64
	fronts []flowFront
	lines  lineHeap // those whose first row is of this flow, and can run

	holds   [standings]int
	bytes   int
	asked   int  // rows that the claim under way may bring
	isExtra bool // the first of those is beyond the prefetch

	settled, settledBefore int
	window                 int // of the source's pace, in which settled is counted

	priority  int // of its next row
	turn      int
	heap      *flowHeap // nil if it has no work, or no room
	index     int
	hasFronts bool // as it entered that heap
}

func (f *flow) held() int {
	return f.moving() + f.holds[atLimit] + f.holds[behindKey] + f.holds[debouncing]
}

// moving returns how many of its holds are not held back.
func (f *flow) moving() int { return f.holds[undelivered] + f.holds[running] }

// next returns the front that has its most urgent row, or else the line, or neither.
func (f *flow) next() (front *flowFront, l *line) {
	for i := range f.fronts {
		if other := &f.fronts[i]; !other.isResting && (front == nil || other.compare(front.place) < 0) {
			front = other
		}
	}
	if len(f.lines) > 0 && (front == nil || f.lines[0].rows[0].compare(front.place) < 0) {
		return nil, f.lines[0]
	}
	return front, nil
}

// findFront returns -1 if it has none of that queue and priority.
func (f *flow) findFront(like flowFront) int {
	return slices.IndexFunc(f.fronts, func(own flowFront) bool { return own.queue == like.queue && own.priority == like.priority })
}

// capacity is the room in one mailbox, which all its sources share.
type capacity struct{ most, used int }

// The heaps in which flows wait for their turns.
const (
	withNoHolds = iota
	allHeldBack
	withMoving
	flowHeaps
)

// flows is those of one source. It does no input or output, and the keeper's lock guards all but changed.
type flows struct {
	debounces bool
	capacity  *capacity
	changed   atomic.Pointer[hold] // a list of those whose standing the mailbox has changed

	byKey        map[int64]*flow
	waiting      [flowHeaps]flowHeap
	withFronts   int                // of those that wait
	full         map[*flow]struct{} // they have work and no room, and so some holds
	growing      map[*flow]struct{} // likewise, but they will have room once those are delivered
	resting      map[*flow]struct{} // they have a front that is
	turn, window int

	held, moving int // holds
	extras       int // those of the moving that are beyond the prefetch
	holding      int // flows that have holds

	toSearch   []flowFront // how far the search of each queue has come, while one is under way
	isSurveyed bool        // a search has ended, or found enough, so it knows which priorities there are
	since      snapshot
}

// newFlows returns nil for a mailbox that needs none.
func newFlows(wanted transport.Flow, c *capacity) *flows {
	if !wanted.HasKeys {
		return nil
	}
	return &flows{
		debounces: wanted.Debounces, capacity: c, byKey: map[int64]*flow{},
		full: map[*flow]struct{}{}, growing: map[*flow]struct{}{}, resting: map[*flow]struct{}{},
	}
}

// get returns a flow, which must then be filed.
func (fs *flows) get(key int64) *flow {
	f := fs.byKey[key]
	if f == nil {
		fs.turn++
		f = &flow{key: key, turn: fs.turn}
		fs.byKey[key] = f
	}
	return f
}

// file follows any change to a flow. It has that wait for a turn if it has work, and forgets it if it has nothing.
func (fs *flows) file(f *flow) {
	fs.withdraw(f)
	switch front, l := f.next(); {
	case front != nil:
		f.priority = front.priority
	case l != nil:
		f.priority = l.rows[0].priority
	default:
		if f.held()+f.asked+len(f.fronts) == 0 {
			delete(fs.byKey, f.key)
			delete(fs.resting, f)
		}
		return
	}
	switch {
	case f.moving()+f.asked > 0:
		f.heap = &fs.waiting[withMoving]
	case f.held() > 0:
		f.heap = &fs.waiting[allHeldBack]
	default:
		f.heap = &fs.waiting[withNoHolds]
	}
	if f.hasFronts = len(f.fronts) > 0; f.hasFronts {
		fs.withFronts++
	}
	heap.Push(f.heap, f)
}

// withdraw takes a flow out of wherever it waits.
func (fs *flows) withdraw(f *flow) {
	if f.heap == nil {
		delete(fs.full, f)
		delete(fs.growing, f)
		return
	}
	heap.Remove(f.heap, f.index)
	if f.heap = nil; f.hasFronts {
		fs.withFronts--
	}
}

func (fs *flows) countWaiting() int {
	return len(fs.waiting[withNoHolds]) + len(fs.waiting[allHeldBack]) + len(fs.waiting[withMoving])
}

// isCrowded reports whether it must forget some fronts before it searches for more.
func (fs *flows) isCrowded() bool { return fs.withFronts >= maxFlows }

// fileLine follows any change to a line. One that can run waits in the flow of its first row.
func (fs *flows) fileLine(l *line, canRun bool) {
	old := l.flow
	if l.flow = nil; old != nil {
		heap.Remove(&old.lines, l.index)
	}
	if canRun {
		l.flow = fs.get(l.rows[0].flow)
		heap.Push(&l.flow.lines, l)
		fs.file(l.flow)
	}
	if old != nil && old != l.flow {
		fs.file(old)
	}
}

// addFront notes that a flow has a ready row. It reports false if there is no room for that.
func (fs *flows) addFront(front flowFront) bool {
	if fs.withFronts >= 2*maxFlows && fs.byKey[front.flow] == nil {
		return false
	}
	f := fs.get(front.flow)
	if i := f.findFront(front); i >= 0 {
		front.seq = min(front.seq, f.fronts[i].seq)
		f.fronts[i] = front
	} else {
		f.fronts = append(f.fronts, front)
	}
	fs.file(f)
	return true
}

// wake lets the resting fronts be tried again.
func (fs *flows) wake() {
	for f := range fs.resting {
		for i := range f.fronts {
			f.fronts[i].isResting = false
		}
		fs.file(f)
	}
	clear(fs.resting)
}

// nextWindow begins one of the source's pace. A full flow may have gained room from the others' outcomes, so it tries again.
func (fs *flows) nextWindow() {
	fs.window++
	for f := range fs.full {
		fs.file(f)
	}
}

// pace returns how many rows of a flow were settled lately.
func (fs *flows) pace(f *flow) int {
	switch fs.window - f.window {
	case 0:
	case 1:
		f.settled, f.settledBefore = 0, f.settled
	default:
		f.settled, f.settledBefore = 0, 0
	}
	f.window = fs.window
	return max(f.settled, f.settledBefore)
}

// forget drops all that it has read of the store.
func (fs *flows) forget() {
	fs.toSearch, fs.isSurveyed, fs.since = nil, false, snapshot{}
	clear(fs.resting)
	for _, f := range fs.byKey {
		f.fronts, f.lines = nil, nil
		fs.file(f)
	}
}

type flowHeap []*flow

func (f *flow) isBefore(other *flow) bool {
	return cmp.Or(cmp.Compare(f.priority, other.priority), cmp.Compare(f.turn, other.turn)) < 0
}

func (h flowHeap) Len() int           { return len(h) }
func (h flowHeap) Less(i, j int) bool { return h[i].isBefore(h[j]) }

func (h flowHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *flowHeap) Push(x any) {
	f := x.(*flow) //nolint:forcetypeassert // it holds nothing else
	f.index, *h = len(*h), append(*h, f)
}

func (h *flowHeap) Pop() any {
	last := len(*h) - 1
	f := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return f
}
