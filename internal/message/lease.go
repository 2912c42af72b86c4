package message

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/sentinel"
)

// Term is a time for which this process may run entities, measured by its own monotonic clock.
// Once it has been seen to be over, it stays so. Its methods are safe for concurrent use.
type Term struct {
	start  time.Time
	length atomic.Int64 // 0 once it is over
}

// NewTerm returns one that lasts until then.
func NewTerm(until time.Time) *Term {
	t := &Term{start: time.Now()}
	t.length.Store(int64(max(until.Sub(t.start), 0)))
	return t
}

// Renew moves its end. It reports false if it was over.
func (t *Term) Renew(until time.Time) bool {
	length := t.length.Load()
	return !t.IsOver() && t.length.CompareAndSwap(length, int64(max(until.Sub(t.start), 0)))
}

// End makes it over now.
func (t *Term) End() { t.length.Store(0) }

// Left returns how long it lasts unless it is renewed.
func (t *Term) Left() time.Duration { return time.Duration(t.length.Load()) - time.Since(t.start) }

// IsOver reports whether another process may have taken over.
func (t *Term) IsOver() bool {
	for {
		length := t.length.Load()
		if int64(time.Since(t.start)) < length {
			return false
		} else if t.length.CompareAndSwap(length, 0) {
			return true
		}
	}
}

// Lease is the right to run the entities of some keys, from when this process gets them until
// it gives them up or its Term is over. Keys that come back do so under a new one.
type Lease struct {
	epoch     uint64
	term      *Term
	onFree    func()
	isGivenUp atomic.Bool
	alone     Meta // that has only the lease

	mu   sync.Mutex
	keys map[string]int // that have entities
}

// NewLease returns one that calls onFree, unless that is nil, once it has been given up and its entities have stopped.
// onFree must not block. The epoch must be above that of any earlier lease on those keys, in any process.
func NewLease(epoch uint64, term *Term, onFree func()) *Lease {
	l := &Lease{epoch: epoch, term: term, onFree: onFree}
	l.alone.fact = l
	return l
}

// GiveUp lets no more messages start under the lease. Those that are running go on.
func (l *Lease) GiveUp() {
	l.mu.Lock()
	isFreed := !l.isGivenUp.Swap(true) && len(l.keys) == 0
	l.mu.Unlock()
	if isFreed && l.onFree != nil {
		l.onFree()
	}
}

// IsFree reports whether it has been given up, and its entities have stopped.
func (l *Lease) IsFree() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.isGivenUp.Load() && len(l.keys) == 0
}

// Left returns how long its term lasts unless that is renewed.
func (l *Lease) Left() time.Duration { return l.term.Left() }

// Keys returns those of its entities. Once it has been given up, no more are added.
func (l *Lease) Keys() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Keys(l.keys))
}

// These can be called on a nil Lease, which is that of an entity which no other process could run.

// Epoch returns the number by which a handler can fence its writes.
func (l *Lease) Epoch() uint64 {
	if l == nil {
		return 0
	}
	return l.epoch
}

// IsHeld reports whether a message may start.
func (l *Lease) IsHeld() bool { return !l.IsGivenUp() && !l.HasLapsed() }

// IsGivenUp reports whether GiveUp has been called.
func (l *Lease) IsGivenUp() bool { return l != nil && l.isGivenUp.Load() }

// HasLapsed reports whether another process may be running its keys.
func (l *Lease) HasLapsed() bool { return l != nil && l.term.IsOver() }

// AddEntity counts an entity, unless the lease has been given up.
func (l *Lease) AddEntity(key string) bool {
	if l == nil {
		return true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.isGivenUp.Load() {
		return false
	} else if l.keys == nil {
		l.keys = map[string]int{}
	}
	l.keys[key]++
	return true
}

// RemoveEntity undoes AddEntity.
func (l *Lease) RemoveEntity(key string) {
	if l == nil {
		return
	}
	l.mu.Lock()
	if l.keys[key]--; l.keys[key] == 0 {
		delete(l.keys, key)
	}
	isFreed := l.isGivenUp.Load() && len(l.keys) == 0
	l.mu.Unlock()
	if isFreed && l.onFree != nil {
		l.onFree()
	}
}

// ErrMoved is the result of a message whose lease ended while it waited. It goes back, to be sent to its key's new owner.
var ErrMoved = fmt.Errorf("%w: the message's key has moved to another owner", sentinel.ErrOutcomeUnknown)
