package shards

import (
	"math"
	"math/rand/v2"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/transport"
)

// letter is a claim, or else the acknowledgement of a version.
type letter struct {
	claim *Claim
	seen  uint64
}

// node is a Set with what it has heard. Letters between two nodes keep their order, as in a session.
type node struct {
	*Set
	view    View
	version uint64
	inbox   map[*node][]letter
	claims  map[*node]*Claim
	seen    map[*node]uint64
	running map[int]*transport.Lease // the shards that have an entity
}

type world struct {
	*testing.T
	nodes  []*node
	clock  uint64
	epochs [Count]uint64
}

func newWorld(t *testing.T, r *rand.Rand, size int) *world {
	t.Helper()
	w := &world{T: t}
	for range size {
		w.nodes = append(w.nodes, &node{
			Set:   NewSet(r.Uint64(), func() {}),
			view:  View{Term: transport.NewTerm(time.Now().Add(time.Hour)), TermNumber: 1, Types: 1, Epoch: func() uint64 { w.clock++; return w.clock }},
			inbox: map[*node][]letter{}, claims: map[*node]*Claim{}, seen: map[*node]uint64{}, running: map[int]*transport.Lease{},
		})
	}
	return w
}

// step reports whether the node's claim has changed.
func (w *world) step(n *node) bool {
	v, before := n.view, n.Holds
	v.Acknowledged, v.NextVersion = n.version, n.version+1
	for _, other := range w.nodes {
		if other != n {
			v.Acknowledged = min(v.Acknowledged, n.seen[other])
		}
		if c := n.claims[other]; c != nil {
			v.Others = append(v.Others, c)
		}
	}
	if hasChanged, _ := n.Step(v); !hasChanged {
		return false
	}
	n.version++
	taken := n.Holds.without(before)
	for _, other := range w.nodes {
		if other != n {
			other.inbox[n] = append(other.inbox[n], letter{claim: new(n.Claim)})
			check.True(w, n.Holds.and(other.Holds) == Bits{}, "two nodes hold one shard")
		}
		for shard := range other.running {
			check.True(w, !taken.Has(shard), "shard %d was taken before its entity had stopped", shard)
		}
	}
	for shard := range taken.all {
		lease := n.held[shard].lease.Load()
		if lease.Epoch() <= w.epochs[shard] {
			w.Fatalf("the epoch of shard %d went from %d to %d", shard, w.epochs[shard], lease.Epoch())
		}
		if w.epochs[shard] = lease.Epoch(); shard%128 == 0 && lease.AddEntity("k") {
			n.running[shard] = lease
		}
	}
	return true
}

// hear reports whether there was a letter.
func (n *node) hear(from *node) bool {
	if len(n.inbox[from]) == 0 {
		return false
	}
	l := n.inbox[from][0]
	if n.inbox[from] = n.inbox[from][1:]; l.claim == nil {
		n.seen[from] = l.seen
	} else {
		n.claims[from], from.inbox[n] = l.claim, append(from.inbox[n], letter{seen: l.claim.Version})
	}
	return true
}

func (n *node) stopEntities() {
	for shard, lease := range n.running {
		if lease.IsGivenUp() {
			lease.RemoveEntity("k")
			delete(n.running, shard)
		}
	}
}

func (w *world) settle() {
	for rounds, isBusy := 0, true; isBusy; rounds++ {
		if isBusy = false; rounds == 100 {
			w.Fatal("it does not settle")
		}
		for _, n := range w.nodes {
			for _, from := range w.nodes {
				for n.hear(from) {
					isBusy = true
				}
			}
			isBusy = w.step(n) || isBusy
			n.stopEntities()
			isBusy = w.step(n) || isBusy
		}
	}
}

func TestNoTwoNodesHoldAShardInAnyOrderOfDelivery(t *testing.T) {
	for seed := range uint64(20) {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { deliverAtRandom(t, seed) }) // so that no entity seems slow
		})
	}
}

func deliverAtRandom(t *testing.T, seed uint64) {
	r := rand.New(rand.NewPCG(seed, 0))
	w := newWorld(t, r, 2+r.IntN(3))
	pick := func() *node { return w.nodes[r.IntN(len(w.nodes))] }
	for range 1000 {
		switch n, roll := pick(), r.IntN(100); {
		case roll < 2:
			n.view.Types = r.IntN(3) // it withdraws, comes back, or has another build
		case roll < 4:
			n.view.Needs.Add(128 * r.IntN(Count/128))
		case roll < 10:
			n.stopEntities()
		case roll < 35:
			w.step(n)
		default:
			n.hear(pick())
		}
	}
	var needs, held Bits
	for _, n := range w.nodes {
		needs = needs.Or(n.view.Needs)
	}
	for _, n := range w.nodes {
		n.view.Needs, n.view.Types = needs, max(n.view.Types, 1)
	}
	w.settle()
	for _, n := range w.nodes {
		held = held.Or(n.Holds)
		check.True(t, n.Holds == n.findPreferred(othersOf(n), needs), "a node does not hold the shards for which it is best")
	}
	for shard := range Count {
		check.True(t, held.Has(shard), "shard %d has no owner", shard)
	}
}

func othersOf(n *node) (others []*Claim) {
	for _, c := range n.claims {
		others = append(others, c)
	}
	return others
}

func TestAShardThatComesBackRefusesWhatWasRoutedBeforeItLeft(t *testing.T) {
	w := newWorld(t, rand.New(rand.NewPCG(1, 0)), 1)
	n := w.nodes[0]
	w.settle()
	first, version := n.Lease("key", n.Version), n.Version
	check.True(t, first != nil && first.IsHeld(), "a node that is alone lacks a key")

	term := n.view.Term
	n.view.Term = nil
	w.settle()
	check.True(t, !first.IsHeld() && n.Lease("key", math.MaxUint64) == nil, "it keeps a key with no term")

	n.view.Term = term
	w.settle()
	check.True(t, n.Lease("key", version) == nil, "it takes a message that went by the old claim")
	check.True(t, n.Lease("key", n.Version).Epoch() > first.Epoch(), "the epoch has not grown")
}
