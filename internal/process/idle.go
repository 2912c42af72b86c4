package process

import (
	"container/heap"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
)

// idleHeap has a set's entities in the order in which they were last known to be used. A message
// does not move its entity: one that comes to the top and has been used since is put back then.
type idleHeap []idleEntry

type idleEntry struct {
	use
	entity *entity
}

func (h idleHeap) Len() int      { return len(h) }
func (h idleHeap) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h idleHeap) Less(i, j int) bool {
	return h[i].at < h[j].at || h[i].at == h[j].at && int32(h[i].turn-h[j].turn) < 0
}
func (h *idleHeap) Push(x any) { *h = append(*h, x.(idleEntry)) } //nolint:forcetypeassert // it holds nothing else
func (h *idleHeap) Pop() any {
	*h = slices.Delete(*h, len(*h)-1, len(*h))
	return nil
}

func (set *EntitySet) queue(entry idleEntry) {
	set.mu.Lock()
	defer set.mu.Unlock()
	if set.count > 0 {
		heap.Push(&set.idle, entry)
		set.setTimer()
	}
}

// setTimer is called with the lock held.
func (set *EntitySet) setTimer() {
	if set.timer == nil && len(set.idle) > 0 {
		due := set.idle[0].at.Add(set.owner.def.Settings.IdleAfter)
		set.timer = time.AfterFunc(time.Duration(due-set.owner.now()), set.stopIdle)
	}
}

// takeIdle returns the entity that has been idle longest, if that is since before a time, and otherwise nil. It needs the lock.
func (set *EntitySet) takeIdle(since clock.Time) *entity {
	var waiting []*entity // for messages that they have set aside, and so as good as used now
	defer func() {
		for _, e := range waiting {
			heap.Push(&set.idle, idleEntry{use{at: set.owner.now()}, e})
		}
	}()
	for len(set.idle) > 0 && set.idle[0].at <= since {
		top := &set.idle[0]
		e := top.entity
		e.mu.Lock()
		isAvailable := !e.isInUse && (e.more == nil || e.more.stop == nil)
		last := use{e.usedAt, e.usedIn}
		isWaiting := isAvailable && e.key.HasAside()
		isPutBack := isAvailable && last != top.use
		if e.isQueued = isPutBack || isWaiting; isWaiting {
			e.usedAt, e.usedIn = set.owner.now(), 0
		}
		e.mu.Unlock()
		if isWaiting {
			waiting = append(waiting, e)
			heap.Pop(&set.idle)
			continue
		} else if isPutBack {
			top.use = last
			heap.Fix(&set.idle, 0)
			continue
		}
		heap.Pop(&set.idle)
		if isAvailable {
			return e
		}
	}
	return nil
}

func (set *EntitySet) stopIdle() {
	var due []*entity
	since := set.owner.now() - clock.Time(set.owner.def.Settings.IdleAfter)
	set.mu.Lock()
	for e := set.takeIdle(since); e != nil; e = set.takeIdle(since) {
		due = append(due, e)
	}
	set.stopTimer()
	set.setTimer()
	set.mu.Unlock()
	for _, e := range due {
		e.StopSoon()
	}
}

func (set *EntitySet) stopTimer() {
	if set.timer != nil {
		set.timer.Stop()
		set.timer = nil
	}
}

// dropEnded keeps the entities that have stopped for another reason from filling the heap. It needs the lock.
func (set *EntitySet) dropEnded() {
	const slack = 64
	if set.count == 0 {
		set.idle = nil
		set.stopTimer()
	} else if len(set.idle) > 2*set.count+slack {
		set.idle = slices.DeleteFunc(set.idle, func(entry idleEntry) bool { return entry.entity.IsStopping() })
		heap.Init(&set.idle)
	}
}
