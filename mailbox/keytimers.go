package mailbox

import (
	"container/heap"

	"github.com/mailroom/mailroom/internal/clock"
)

// wakeKeyAt has wakeKey called for a key that messages wait for, when time frees a permit.
func (m *Mailbox[T]) wakeKeyAt(key *flowKey, at clock.Time) {
	all, h := m.more.flows, key.Data.held
	h.timerAt, m.hasWaits = max(at, 1), true
	key.Keep()
	heap.Push(&all.timers, keyTimer{h.timerAt, key})
}

func (m *Mailbox[T]) wakeDueKeys() {
	for timers, now := &m.more.flows.timers, m.env.Clock.Now(); len(*timers) > 0 && (*timers)[0].at <= now; {
		due := (*timers)[0]
		heap.Pop(timers)
		if h := due.key.Data.held; h != nil && h.timerAt == due.at {
			h.timerAt = 0
			m.sweepIfFull(h.rule, now)
			m.wakeKey(due.key)
		}
		m.leaveKey(due.key)
	}
}

// sweepIfFull makes room for new keys, if they are waiting for that.
func (m *Mailbox[T]) sweepIfFull(r *rule, now clock.Time) {
	if r.table.IsFull() {
		r.table.Sweep(now)
	}
}

// nextKeyWake returns when wakeDueKeys next has something to do.
func (f *flows[T]) nextKeyWake() clock.Time {
	if f == nil || len(f.timers) == 0 {
		return clock.Never
	}
	return f.timers[0].at
}

// nextPermit returns when a message that a drain waits for may have its permit, or any such time by the Horizon.
func (m *Mailbox[T]) nextPermit() clock.Time {
	if !m.hasFlows || m.more.flows.heldBackInMemory == 0 {
		return clock.Never
	} else if !m.more.flows.sharer.IsSharing() {
		return m.more.flows.nextKeyWake()
	}
	at, now := clock.Never, m.env.Clock.Now()
	for key := range m.more.flows.heldKeys {
		if at = min(at, key.SoonestFree(now)); at <= m.state.Horizon {
			break
		}
	}
	return at
}

type keyTimer struct {
	at  clock.Time
	key *flowKey
}

// keyTimers is a heap.
type keyTimers []keyTimer

func (h keyTimers) Len() int           { return len(h) }
func (h keyTimers) Less(i, j int) bool { return h[i].at < h[j].at }
func (h keyTimers) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *keyTimers) Push(x any)        { *h = append(*h, x.(keyTimer)) } //nolint:forcetypeassert // it holds nothing else

func (h *keyTimers) Pop() any {
	last := len(*h) - 1
	(*h)[last], *h = keyTimer{}, (*h)[:last]
	return nil
}
