// Package keyset finds things by hashes of their keys. It is the memory behind NoDuplicates and Distinct, and behind the order of each key.
package keyset

import (
	"hash/maphash"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
)

// DefaultLimit is how many finished keys a Set remembers unless told otherwise.
const DefaultLimit = 1_000_000

// Key stands for a user's key. It is small whatever the length of that, and has no pointer for
// the collector to follow. The zero Key is that of the empty string, which is no key.
type Key struct{ a, b uint64 }

type hasher struct{ seeds [2]maphash.Seed }

func newHasher() hasher { return hasher{[2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}} }

// KeyOf returns 128 bits of hash, under seeds that are secret, so no other key can be made to have them. It needs no lock.
func (h *hasher) KeyOf(key string) Key {
	if key == "" {
		return Key{}
	}
	return Key{maphash.String(h.seeds[0], key), maphash.String(h.seeds[1], key)}
}

// IsSet reports whether there is a key.
func (k Key) IsSet() bool { return k != Key{} }

// Set tracks the keys that are in progress, each with its owner, and those
// that succeeded lately. It is not safe for concurrent use.
type Set[V any] struct {
	hasher
	window time.Duration
	limit  int
	owners table[V]
	done   table[struct{}]
	byAge  [][]memory // in pieces, so that it is never copied. One per key in done; the window is fixed, so this is also by expiry
}

type memory struct {
	key   Key
	until clock.Time
}

// New returns a Set that remembers up to limit keys for window each.
// With no window it remembers none.
func New[V any](window time.Duration, limit int) *Set[V] {
	return &Set[V]{hasher: newHasher(), window: window, limit: limit}
}

// Owner returns who has claimed key.
func (s *Set[V]) Owner(key Key) (V, bool) { return s.owners.get(key) }

// Claim marks key as in progress.
func (s *Set[V]) Claim(key Key, owner V) { s.owners.put(key, owner) }

// Release ends a claim.
func (s *Set[V]) Release(key Key) { s.owners.remove(key) }

// Remembers reports whether key succeeded within the window.
func (s *Set[V]) Remembers(key Key, clk *clock.Clock) bool {
	if _, ok := s.done.get(key); !ok {
		return false // most keys are new, and need no reading of the clock
	}
	s.Expire(clk.Now())
	_, ok := s.done.get(key)
	return ok
}

// Fetch reads the memory that Remember will need, so that the processor has it by then. Its result means nothing.
func (s *Set[V]) Fetch(key Key) uint64 {
	if s.done.count == 0 {
		return 0
	}
	return s.done.entries[s.done.home(key)].key.a
}

// Expire forgets the keys whose window has passed.
func (s *Set[V]) Expire(now clock.Time) {
	for len(s.byAge) > 0 && s.byAge[0][0].until <= now {
		s.forgetOldest()
	}
}

// EmptyAt returns when the last remembered key expires, or Never if there is none.
func (s *Set[V]) EmptyAt() clock.Time {
	if len(s.byAge) == 0 {
		return clock.Never
	}
	last := s.byAge[len(s.byAge)-1]
	return last[len(last)-1].until
}

// Remember records that key succeeded. At the limit the oldest key is forgotten.
func (s *Set[V]) Remember(key Key, now clock.Time) {
	if s.window == 0 {
		return
	}
	s.Expire(now)
	if !s.done.put(key, struct{}{}) {
		return
	}
	if n := len(s.byAge); n == 0 || len(s.byAge[n-1]) == cap(s.byAge[n-1]) {
		s.byAge = append(s.byAge, make([]memory, 0, min(max(s.done.count, 4), 1024)))
	}
	last := &s.byAge[len(s.byAge)-1]
	*last = append(*last, memory{key, now.Add(s.window)})
	if s.done.count > s.limit {
		s.forgetOldest()
	}
}

func (s *Set[V]) forgetOldest() {
	s.done.remove(s.byAge[0][0].key)
	if s.byAge[0] = s.byAge[0][1:]; s.done.count == 0 {
		s.done, s.byAge = table[struct{}]{}, nil // which frees their memory
	} else if len(s.byAge[0]) == 0 {
		s.byAge[0], s.byAge = nil, s.byAge[1:]
	}
}
