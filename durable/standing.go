package durable

import (
	"cmp"
	"math"
	"slices"
	"sync/atomic"
)

// standing is what a hold waits for in its mailbox. Only a source that has flows keeps count.
type standing int32

const (
	running     standing = iota // or it waits for the whole mailbox
	undelivered                 // so the mailbox has yet to say
	atLimit                     // of its flow's key
	behindKey                   // it waits for the limit of some other key
	debouncing
	standings
)

func (s standing) isMoving() bool { return s <= undelivered }

// flowShare is a hold's part in its flow.
type flowShare struct {
	// The mailbox sets these, under a lock of its own:
	told        atomic.Int32 // a standing
	isChanged   atomic.Bool  // it is in the list of [flows.changed]
	nextChanged *hold

	// Guarded by the keeper's lock:
	countedIn   *flow // nil once it has an outcome
	countedAs   standing
	isDelivered bool
	isExtra     bool
}

// HoldBack implements transport.FlowReceipt.
func (h *hold) HoldBack(key string) {
	switch fs := h.source.flows; {
	case fs == nil:
	case key == "" && fs.debounces:
		h.tell(debouncing)
	case key == string(h.stored.GetEnvelope().GetFlowKey()):
		h.tell(atLimit)
	default:
		h.tell(behindKey)
	}
}

// Resume implements transport.FlowReceipt.
func (h *hold) Resume() {
	if h.source.flows != nil {
		h.tell(running)
	}
}

// tell leaves a new standing for the keeper's next round, and takes no lock.
func (h *hold) tell(s standing) {
	if h.told.Store(int32(s)); h.isChanged.Swap(true) {
		return
	}
	for changed := &h.source.flows.changed; ; {
		if h.nextChanged = changed.Load(); changed.CompareAndSwap(h.nextChanged, h) {
			break
		}
	}
	h.source.keeper.poke()
}

// standing needs the keeper's lock.
func (h *hold) standing() standing {
	s := standing(h.told.Load())
	if s == running && !h.isDelivered {
		return undelivered
	}
	return s
}

// recountChanged takes in all that the mailbox has told.
func (fs *flows) recountChanged() {
	for next := fs.changed.Swap(nil); next != nil; {
		h := next
		next, h.nextChanged = h.nextChanged, nil
		h.isChanged.Store(false)
		fs.recount(h)
	}
}

func (fs *flows) recount(h *hold) {
	if f, now := h.countedIn, h.standing(); f != nil && now != h.countedAs {
		fs.count(h, -1)
		h.countedAs = now
		fs.count(h, 1)
		fs.file(f)
	}
}

func (fs *flows) addHold(h *hold) {
	f := fs.get(h.flow)
	h.countedIn, h.countedAs, h.isExtra, f.isExtra = f, undelivered, f.isExtra, false
	fs.count(h, 1)
	fs.file(f)
}

// removeHold may be called twice.
func (fs *flows) removeHold(h *hold) {
	if f := h.countedIn; f != nil {
		fs.count(h, -1)
		fs.pace(f)
		f.settled++
		h.countedIn = nil
		fs.file(f)
	}
}

// count adds a hold to the sums, or with -1 takes it away.
func (fs *flows) count(h *hold, n int) {
	f := h.countedIn
	fs.holding -= min(f.held(), 1)
	f.holds[h.countedAs] += n
	f.bytes += n * len(h.body)
	fs.holding += min(f.held(), 1)
	fs.held += n
	fs.capacity.used += n
	if h.countedAs.isMoving() {
		if fs.moving += n; h.isExtra {
			fs.extras += n
		}
	}
}

// goesByFlowShard reports whether only the owner of its flow's shard may debounce a hold. One that was set aside is for any node that takes its type.
func (h *hold) goesByFlowShard() bool {
	return h.source.debounces() && h.key == 0 && h.priority > 0 && !h.suspect
}

// debouncedShards returns those that have rows here which must end, or go back, before another owner runs their flows' later ones.
func (s *source) debouncedShards() (pinned shardSet) {
	if !s.debounces() {
		return 0
	}
	for _, h := range s.holds {
		if h.goesByFlowShard() {
			pinned |= oneShard(shardOf(h.flow))
		}
	}
	return pinned
}

// returnHeldBack releases the rows that are held back in a shard that is to go. While a suspect waits for
// the source to hold nothing, it releases all that are held back, since their limits may be long in coming.
func (s *source) returnHeldBack() {
	if !s.hasSuspects && (!s.debounces() || s.owned == s.serving) {
		return
	}
	var back []*hold
	lastToStay := map[int64]int64{} // a seq for each debounced flow: an older row that went back would run after that one
	for _, h := range s.holds {
		isUnwanted := s.hasSuspects && !h.suspect && !h.isDirect() || h.goesByFlowShard() && !s.serving.hasKey(h.flow)
		switch {
		case !isUnwanted || h.revoked || h.reported:
		case !h.standing().isMoving() && h.held != nil:
			back = append(back, h)
		case !s.debounces():
		case h.isDelivered:
			lastToStay[h.flow] = max(lastToStay[h.flow], h.seq)
		default: // it may yet join any of the flow's bursts
			lastToStay[h.flow] = math.MaxInt64
		}
	}
	if back = slices.DeleteFunc(back, func(h *hold) bool { return h.seq < lastToStay[h.flow] }); len(back) == 0 {
		return
	}
	for _, h := range back {
		h.revoked = true
	}
	store := s.keeper.store
	store.tasks.Go(func() {
		// The newest first, and all before any is released, so that none starts here once an older one has gone.
		slices.SortFunc(back, func(a, b *hold) int { return cmp.Compare(b.seq, a.seq) })
		for _, h := range back {
			h.held.Revoke()
		}
		for _, h := range back {
			_ = h.Release(store.ctx)
		}
	})
}
