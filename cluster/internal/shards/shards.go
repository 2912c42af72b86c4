// Package shards decides which keys of an Entities this node runs. It does no input or output.
//
// Keys hash to shards, and each shard goes to the ready node that scores highest for it. A node first
// says that it wants a shard. It takes it once every member has acknowledged that, and no other wants it.
// An acknowledgement comes behind all that its sender has wanted, so two nodes never both take one.
//
// While builds differ, a shard that has had a command which its node did not take goes to a node that takes the most types.
//
// A node that holds a shard gives it up when a better one wants it. It goes on wanting the shard until
// its entities have stopped, and that is the hand-over. If some are slow, it names their keys instead,
// and the new holder runs the rest of the shard. Those entities may be waiting for the rest.
package shards

import (
	"cmp"
	"slices"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/transport"
)

// Claim is what a node has said of the shards of one Entities.
type Claim struct {
	Node    uint64 // the hash of its name, so that a restart gets the same keys
	Version uint64 // of its table, when it said so
	Term    uint64
	Types   int  // how many it takes
	IsReady bool // it would take more
	Wants   Bits // no other node may take these
	Holds   Bits // it runs these

	// These are sorted, and are replaced but never changed:
	Busy     []Hash // keys of shards that it has given up, whose entities have yet to stop
	Excepted []Hash // keys of its shards that are still busy somewhere, and must not be sent to it
}

// Runs reports whether messages for a key can be sent to the node.
func (c *Claim) Runs(key Hash) bool {
	_, isExcepted := slices.BinarySearch(c.Excepted, key)
	return c.Holds.Has(key.Shard()) && !isExcepted
}

func (c *Claim) isSame(other *Claim) bool {
	return c.Term == other.Term && c.Types == other.Types && c.IsReady == other.IsReady && c.Wants == other.Wants && c.Holds == other.Holds &&
		slices.Equal(c.Busy, other.Busy) && slices.Equal(c.Excepted, other.Excepted)
}

const (
	isSlowAfter = 100 * time.Millisecond // most entities have stopped by then, so there are few keys to name
	maxBusy     = 20_000
)

// View is what a node knows as it takes a step.
type View struct {
	Others       []*Claim
	Term         *transport.Term // nil if the node has no lease
	TermNumber   uint64
	Types        int    // that it takes; 0 if it would take no more shards
	Needs        Bits   // shards that have had a command which their node did not take
	Acknowledged uint64 // the version of its table that every member has
	NextVersion  uint64 // in which a change will be announced
	Epoch        func() uint64
}

// Set is one node's shards of one Entities. Its caller's lock guards it, but for Lease.
type Set struct {
	Claim
	onFree   func()
	term     *transport.Term
	held     [Count]tenure
	leaving  []leaving // given up, and their entities have yet to stop
	wantedAt uint64    // the version in which it last asked for more
	isSingle bool      // see NewSingle
	only     int       // its shard, if so

	rivals           []rival // the ready nodes, this one first, from which these two were made:
	byScore, byTypes Bits
}

type rival struct {
	node  uint64
	types int
}

type leaving struct {
	shard   int
	lease   *transport.Lease
	since   time.Time
	isNamed bool // its keys are, in place of the shard
}

type tenure struct {
	lease atomic.Pointer[transport.Lease] // nil while the shard is not held
	since atomic.Uint64                   // the version of the claim that first held it; it only rises, and is set before the lease
}

// NewSet returns an empty one. onFree, which must not block, is called when it is worth taking another step.
func NewSet(node uint64, onFree func()) *Set {
	return &Set{Claim: Claim{Node: node}, onFree: onFree}
}

// Lease returns that under which a message may run, whose sender went by this version of the claim, or else nil.
// If the shard has been away since, the sender's earlier messages have been given back, so this one must be too.
func (s *Set) Lease(key string, version uint64) *transport.Lease {
	t := &s.held[Of(key)]
	if lease := t.lease.Load(); version >= t.since.Load() {
		return lease
	}
	return nil
}

// Step gives up, asks for and takes what it can. It reports whether the claim
// has changed, and so must be announced, and whether any lease has ended.
func (s *Set) Step(v View) (hasChanged, hasEnded bool) {
	before := s.Claim
	if s.term != v.Term { // the others go by the clock, and wait for no entity
		s.giveUp(s.Holds)
		hasEnded = s.Holds != before.Holds || len(s.leaving) > 0
		s.leaving = nil
		s.term, s.Wants = v.Term, Bits{}
	}
	s.Term, s.Types, s.IsReady = v.TermNumber, v.Types, v.Types > 0 && v.Term != nil

	var wanted, held Bits // by others
	for _, other := range v.Others {
		wanted, held = wanted.Or(other.Wants), held.Or(other.Holds)
	}
	preferred := s.findPreferred(v.Others, v.Needs)
	// Two nodes hold one shard only if they were in clusters that knew nothing of each other.
	lost := s.Holds.and(held.Or(wanted.without(preferred)))
	s.giveUp(lost)

	leaving := s.findBusy()
	if preferred.without(s.Wants) != (Bits{}) || lost.and(held) != (Bits{}) {
		s.wantedAt = v.NextVersion
	}
	s.Wants = s.Holds.Or(leaving).Or(preferred)
	if v.Acknowledged >= s.wantedAt {
		s.take(preferred.without(s.Holds.Or(leaving).Or(wanted)), v)
	}
	s.findExcepted(v.Others)
	if hasChanged = !s.isSame(&before); hasChanged {
		s.Version = v.NextVersion
	}
	return hasChanged, hasEnded || lost != (Bits{})
}

// findBusy names the keys of the slow entities, and returns the shards that it must still want for the sake of the others.
func (s *Set) findBusy() (shards Bits) {
	s.leaving, s.Busy = slices.DeleteFunc(s.leaving, func(l leaving) bool { return l.lease.IsFree() }), nil
	for i := range s.leaving {
		l := &s.leaving[i]
		l.isNamed = l.isNamed || !s.isSingle && time.Since(l.since) >= isSlowAfter && len(s.Busy) < maxBusy
		if !l.isNamed {
			shards.Add(l.shard)
			continue
		}
		for _, key := range l.lease.Keys() {
			s.Busy = append(s.Busy, HashOf(key))
		}
	}
	slices.Sort(s.Busy)
	return shards
}

func (s *Set) findExcepted(others []*Claim) {
	s.Excepted = slices.Clone(s.Busy)
	for _, other := range others {
		s.Excepted = append(s.Excepted, other.Busy...)
	}
	s.Excepted = slices.DeleteFunc(s.Excepted, func(key Hash) bool { return !s.Holds.Has(key.Shard()) })
	slices.Sort(s.Excepted)
}

func (s *Set) giveUp(shards Bits) {
	for shard := range shards.all {
		s.Holds.remove(shard)
		lease := s.held[shard].lease.Swap(nil)
		lease.GiveUp()
		s.leaving = append(s.leaving, leaving{shard: shard, lease: lease, since: time.Now()})
	}
}

func (s *Set) take(shards Bits, v View) {
	if shards == (Bits{}) {
		return
	}
	epoch := v.Epoch()
	for shard := range shards.all {
		s.Holds.Add(shard)
		s.held[shard].since.Store(v.NextVersion)
		s.held[shard].lease.Store(transport.NewLease(epoch, v.Term, s.onFree))
	}
}

// findPreferred returns the shards for which this node is the best of those that are ready.
func (s *Set) findPreferred(others []*Claim, needs Bits) Bits {
	if !s.IsReady {
		return Bits{}
	} else if s.isSingle {
		return s.preferOnly(others)
	}
	rivals := []rival{{s.Node, s.Types}}
	for _, other := range others {
		if other.IsReady {
			rivals = append(rivals, rival{other.Node, other.Types})
		}
	}
	slices.SortFunc(rivals[1:], func(a, b rival) int { return cmp.Compare(a.node, b.node) })
	if !slices.Equal(rivals, s.rivals) {
		s.rivals, s.byScore, s.byTypes = rivals, Bits{}, Bits{}
		for shard := range Count {
			own := Score(s.Node, uint64(shard))
			outscores := func(r rival) bool { return Score(r.node, uint64(shard)) > own }
			if !slices.ContainsFunc(rivals, outscores) {
				s.byScore.Add(shard)
			}
			if !slices.ContainsFunc(rivals, func(r rival) bool { return r.types > s.Types || r.types == s.Types && outscores(r) }) {
				s.byTypes.Add(shard)
			}
		}
	}
	return s.byScore.without(needs).Or(s.byTypes.and(needs))
}
