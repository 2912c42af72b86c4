package tally

import (
	"container/heap"
	"maps"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/permits"
)

// maxExpiries limits the time for which one Expire keeps its caller's lock.
const maxExpiries = 100_000

// expiries is a heap of the entries that have something which time will free. Each is in it once.
type expiries []expiry

type expiry struct {
	at    clock.Time
	entry *entry
}

func (h expiries) Len() int           { return len(h) }
func (h expiries) Less(i, j int) bool { return h[i].at < h[j].at }
func (h expiries) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *expiries) Push(x any)        { *h = append(*h, x.(expiry)) } //nolint:forcetypeassert // container/heap

func (h *expiries) Pop() any {
	last := len(*h) - 1
	(*h)[last] = expiry{}
	*h = (*h)[:last]
	return nil
}

// expireAt has Expire look at an entry then, unless it will do so anyway.
func (t *Tally) expireAt(e *entry, at clock.Time) {
	if !e.isTimed {
		e.isTimed = true
		heap.Push(&t.expiries, expiry{at, e})
	}
}

// Expire frees the memory of what no longer counts.
func (t *Tally) Expire() {
	now := t.clock.Now()
	for i := 0; i < maxExpiries && len(t.expiries) > 0 && t.expiries[0].at <= now; i++ {
		e := t.expiries[0].entry
		heap.Pop(&t.expiries)
		e.isTimed = false
		e.prune(now)
		if last := e.lastFreeAt(); last != 0 {
			t.expireAt(e, last)
		}
		t.tidy(e)
	}
	if len(t.entries) == 0 && t.expiries != nil { // neither would shrink
		t.entries, t.expiries = map[permits.ID]*entry{}, nil
	}
	maps.DeleteFunc(t.nodes, func(id string, n *node) bool {
		return n != t.self && n.feed == nil && n.claims == 0 && !t.roster.IsMember(id)
	})
}

// lastFreeAt returns 0 if time will free nothing.
func (e *entry) lastFreeAt() (last clock.Time) {
	for _, s := range e.spent {
		last = max(last, s.freeAt)
	}
	for _, c := range e.claims {
		last = max(last, c.freeAt)
	}
	return last
}
