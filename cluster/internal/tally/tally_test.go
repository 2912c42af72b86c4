package tally

import (
	"encoding/binary"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/permits"
	"github.com/mailroom/mailroom/internal/wire"
)

// terms is a roster that all the nodes of a test share. It has the present term of each member.
type terms map[string]uint64

func (r terms) IsMember(node string) bool              { return r[node] != 0 }
func (r terms) HasEnded(node string, term uint64) bool { return r[node] > term }

// network is tallies whose news moves only when the test says so.
type network struct {
	t     *testing.T
	terms terms
	nodes map[string]*testNode
}

type testNode struct {
	*Tally
	*Board
	id    string
	wakes int
}

// inNetwork runs a test in a bubble, with nodes that have exchanged their dumps.
func inNetwork(t *testing.T, test func(t *testing.T, w *network, a, b *testNode)) {
	synctest.Test(t, func(t *testing.T) {
		w := &network{t: t, terms: terms{}, nodes: map[string]*testNode{}}
		a, b := w.start("a"), w.start("b")
		w.settle()
		test(t, w, a, b)
	})
}

func (w *network) start(id string) *testNode {
	n := &testNode{Tally: New(id, w.terms), id: id}
	n.Board = n.NewBoard(func() { n.wakes++ })
	for _, other := range w.nodes {
		n.OpenFeed(other.id, func() {})
		other.OpenFeed(id, func() {})
	}
	w.nodes[id] = n
	w.setTerm(n, 1)
	return n
}

// setTerm with 0 is the death of the node.
func (w *network) setTerm(n *testNode, term uint64) {
	if w.terms[n.id] = term; term == 0 {
		delete(w.nodes, n.id)
	}
	for id, other := range w.nodes {
		if other.Step(w.terms[id]); term == 0 {
			other.CloseFeed(n.id)
		}
	}
}

// pass moves one piece of news, and reports whether there was any.
func (w *network) pass(from, to *testNode) bool {
	news, _ := from.Next(to.id)
	if news != nil {
		check.OK(w.t, to.Receive(from.id, news))
	}
	return news != nil
}

func (w *network) passAll(from, to *testNode) (count int) {
	for w.pass(from, to) {
		count++
	}
	return count
}

func (w *network) settle() {
	for moved := 1; moved > 0; {
		moved = 0
		for _, from := range w.nodes {
			for _, to := range w.nodes {
				moved += w.passAll(from, to)
			}
		}
	}
}

func (w *network) post(n *testNode, claims ...permits.Claim) {
	w.t.Helper()
	check.OK(w.t, n.Post(claims))
}

func idOf(n int) (id permits.ID) {
	binary.BigEndian.PutUint64(id[:], uint64(n))
	return id
}

var x = idOf(0)

const period = 64 * time.Second // so a step is a second

func (n *testNode) of(id permits.ID) permits.Standing { return n.Read([]permits.ID{id})[id] }

func rival(n *testNode, held, needs int) []permits.Rival {
	return []permits.Rival{{Holder: HolderOf(n.id), Held: held, Needs: needs}}
}

func spending(count int, freeIn time.Duration) []permits.Spent {
	return []permits.Spent{{Count: count, FreeIn: freeIn}}
}

// used returns how many permits the others have or have had.
func used(s permits.Standing) int {
	for _, r := range s.Rivals {
		s.Spent += r.Held
	}
	return s.Spent
}

func TestAnAcknowledgementComesBehindItsSendersPosts(t *testing.T) {
	inNetwork(t, func(t *testing.T, w *network, a, b *testNode) {
		w.post(a, permits.Claim{ID: x, Held: 3, Needs: 4})
		w.post(b, permits.Claim{ID: x, Held: 2, Needs: 2})
		w.passAll(a, b)
		for a.SeenBy("b") < a.Version() {
			check.True(t, w.pass(b, a), "b never acknowledged the post")
		}
		check.Equal(t, a.of(x), permits.Standing{Rivals: rival(b, 2, 2)})
		check.Equal(t, b.of(x), permits.Standing{Rivals: rival(a, 3, 4)})
	})
}

func TestSpentPermitsAreFreedInStepsAndThenForgotten(t *testing.T) {
	inNetwork(t, func(t *testing.T, w *network, a, b *testNode) {
		w.post(a, permits.Claim{ID: x, Per: period, Spent: []permits.Spent{{Count: 1, FreeIn: 1200 * time.Millisecond}, {Count: 4, FreeIn: period}}})
		w.post(a, permits.Claim{ID: x, Per: period, Spent: spending(2, 1900*time.Millisecond)})
		w.settle()
		for _, want := range []permits.Standing{{Spent: 7, FreeIn: 2 * time.Second}, {Spent: 4, FreeIn: period - 2*time.Second}} {
			a.Expire()
			check.Equal(t, a.of(x), want)
			check.Equal(t, b.of(x), want)
			time.Sleep(want.FreeIn)
		}
		a.Expire()
		b.Expire()
		check.Equal(t, len(a.entries)+len(b.entries), 0)
	})
}

func TestWhatAnEndedTermHeldCountsAsSpentUntilItsNodePostsAgain(t *testing.T) {
	inNetwork(t, func(t *testing.T, w *network, a, b *testNode) {
		slots, other := idOf(1), idOf(2)
		w.post(a, permits.Claim{ID: x, Per: period, Held: 5}, permits.Claim{ID: slots, Held: 5}, permits.Claim{ID: other, Per: period, Held: 3})
		w.settle()
		w.setTerm(a, 2)
		check.Equal(t, len(a.Read(nil)), 3)
		check.Equal(t, b.of(x), permits.Standing{Spent: 5, FreeIn: period})
		check.Equal(t, b.of(slots), permits.Standing{})
		w.post(a, permits.Claim{ID: x, Per: period, Held: 1})
		w.settle()
		time.Sleep(period)
		b.Expire()
		check.Equal(t, b.of(x), permits.Standing{Rivals: rival(a, 1, 0)})
		check.Equal(t, len(b.entries), 1)
	})
}

func TestANewSessionLeavesNoGapAndDropsWhatWasWithdrawn(t *testing.T) {
	inNetwork(t, func(t *testing.T, w *network, a, b *testNode) {
		const count = 3 * chunkSize
		for i := range count {
			w.post(a, permits.Claim{ID: idOf(i), Per: period, Held: 2})
		}
		w.settle()
		w.post(a, permits.Claim{ID: x, Per: period, Spent: spending(1, period)})
		a.OpenFeed("b", func() {}) // which loses that post
		for isDumping := true; isDumping; {
			var news *wire.Permits
			news, isDumping = a.Next("b")
			check.True(t, len(news.GetLimits()) <= chunkSize, "a chunk has %d limits", len(news.GetLimits()))
			check.OK(t, b.Receive("a", news))
			for i := range count {
				check.True(t, used(b.of(idOf(i))) > 0 || t.Failed(), "ID %d is free during the dump", i)
			}
		}
		check.Equal(t, b.of(x), permits.Standing{Spent: 1, FreeIn: period})
		check.Equal(t, b.nodes["a"].claims, count-1)
	})
}

func TestANewNodeLearnsWhatADeadOneHadOnce(t *testing.T) {
	inNetwork(t, func(t *testing.T, w *network, a, b *testNode) {
		w.start("c")
		w.post(a, permits.Claim{ID: x, Per: period, Held: 5, Spent: spending(2, period)})
		w.settle()
		w.setTerm(a, 0)
		time.Sleep(time.Second)
		d := w.start("d")
		w.settle()
		check.Equal(t, d.of(x), permits.Standing{Spent: 7, FreeIn: period - time.Second})
		time.Sleep(period)
		b.Expire()
		check.Equal(t, slices.Sorted(maps.Keys(b.nodes)), []string{"b", "c", "d"})
	})
}

func TestANodeThatBeginsATermIsCaughtUp(t *testing.T) {
	inNetwork(t, func(t *testing.T, w *network, a, b *testNode) {
		c := w.start("c")
		w.settle()
		w.post(a, permits.Claim{ID: x, Per: period, Held: 5})
		w.passAll(a, b) // while it did not count c
		w.setTerm(a, 0)
		w.setTerm(c, 2)
		w.passAll(c, b)
		for c.SeenBy("b") < c.Version() {
			check.True(t, w.pass(b, c), "b never acknowledged the term")
		}
		check.Equal(t, c.of(x).Spent, 5)
	})
}

func TestABoardHearsOfChangesToItsOwnIDs(t *testing.T) {
	inNetwork(t, func(t *testing.T, w *network, a, b *testNode) {
		w.post(a, permits.Claim{ID: x, Held: 1})
		a.wakes = 0
		w.post(b, permits.Claim{ID: idOf(1), Held: 1})
		w.settle()
		check.Equal(t, a.wakes, 0)

		w.post(b, permits.Claim{ID: x, Needs: 1})
		w.settle()
		news := map[permits.ID]permits.Standing{x: {Rivals: rival(b, 0, 1)}}
		check.Equal(t, a.wakes, 1)
		check.Equal(t, a.Read(nil), news)
		check.Equal(t, len(a.Read(nil)), 0)

		w.post(b, permits.Claim{ID: x, Needs: 1, IsContested: true})
		w.settle()
		check.Equal(t, a.Read(nil), news)
		check.Equal(t, a.Read(nil), news)
		w.post(a, permits.Claim{ID: x, Held: 1, IsContested: true})
		check.Equal(t, len(a.Read(nil)), 0)
	})
}

func TestALaterBoardTakesOverAnID(t *testing.T) {
	inNetwork(t, func(t *testing.T, w *network, a, b *testNode) {
		w.post(a, permits.Claim{ID: x, Per: period, Held: 5})
		earlier := a.Board
		a.Board = a.NewBoard(func() {})
		w.post(a, permits.Claim{ID: x, Per: period, Held: 2})
		check.Equal(t, a.of(x).Spent, 5)
		check.Is(t, earlier.Post([]permits.Claim{{ID: x, Per: period, Held: 1}}), errReplaced)
		check.OK(t, earlier.Post([]permits.Claim{{ID: x, Per: period}}))
		w.settle()
		check.Equal(t, b.of(x), permits.Standing{Rivals: rival(a, 2, 0), Spent: 5, FreeIn: period})
	})
}

func TestAFullTallyGivesNoPermitsOfANewID(t *testing.T) {
	inNetwork(t, func(t *testing.T, w *network, a, _ *testNode) {
		a.limit = 2
		w.post(a, permits.Claim{ID: idOf(1), Held: 1}, permits.Claim{ID: idOf(2), Held: 1}, permits.Claim{ID: x, Held: 1})
		whollySpent := permits.Standing{Spent: maxCount, FreeIn: time.Second}
		check.Equal(t, a.of(x), whollySpent)
		check.Equal(t, a.of(idOf(3)), whollySpent)
		check.Equal(t, a.of(idOf(2)), permits.Standing{})
		w.post(a, permits.Claim{ID: idOf(1)})
		check.Equal(t, a.of(x), permits.Standing{})
		check.Equal(t, a.of(idOf(3)), whollySpent)
	})
}

func TestAFeedThatFallsBehindBeginsAgain(t *testing.T) {
	inNetwork(t, func(t *testing.T, w *network, a, b *testNode) {
		a.limit = 10
		for held := range 1000 {
			w.post(a, permits.Claim{ID: x, Held: held})
		}
		check.Equal(t, w.passAll(a, b), 1)
		check.Equal(t, b.of(x), permits.Standing{Rivals: rival(a, 999, 0)})
	})
}

func TestNewsThatNoNodeWouldSendIsRefused(t *testing.T) {
	inNetwork(t, func(t *testing.T, _ *network, a, _ *testNode) {
		check.Says(t, a.Receive("b", &wire.Permits{Limits: []*wire.Limit{{Id: []byte("short")}}}), "malformed")
		a.limit = 1
		flood := &wire.Permits{Version: 100}
		for i := range 2 * maxOverLimit {
			id := idOf(i)
			flood.Limits = append(flood.Limits, &wire.Limit{Id: id[:], Claims: []*wire.PermitClaim{{Version: 100, Term: 1, Held: 1}}})
		}
		check.Says(t, a.Receive("b", flood), "more of shared limits")
		check.True(t, a.nodes["b"].version < 100, "it would acknowledge what it has not kept")
	})
}

// Nodes post, die, start and lose their sessions, while news moves in any order. A node whose posts
// have all been acknowledged must know of every permit that any node has used by such a post.
func TestRandomNewsNeverHidesAUsedPermit(t *testing.T) {
	for seed := range uint64(40) {
		inNetwork(t, func(t *testing.T, w *network, _, _ *testNode) {
			random, started, total := rand.New(rand.NewPCG(seed, 0)), 0, 0
			asked, unposted := map[*testNode]int{}, map[*testNode]int{}
			pick := func() *testNode { return w.nodes[slices.Sorted(maps.Keys(w.nodes))[random.IntN(len(w.nodes))]] }
			isSeen := func(n *testNode) bool {
				return !slices.ContainsFunc(slices.Collect(maps.Keys(w.nodes)), func(id string) bool { return id != n.id && n.SeenBy(id) < n.Version() })
			}
			for range 1000 {
				switch n, other, step := pick(), pick(), random.IntN(100); {
				case step < 5:
					asked[n] = random.IntN(3)
					w.post(n, permits.Claim{ID: x, Per: period, Held: asked[n], Spent: spending(unposted[n], period)})
					unposted[n] = 0
				case step < 30 && isSeen(n):
					known := used(n.of(x)) + unposted[n]
					check.True(t, known >= total || t.Failed(), "seed %d: %s knows of %d permits, and %d were used", seed, n.id, known, total)
					total, unposted[n], asked[n] = total+asked[n], unposted[n]+asked[n], 0
				case step == 30 && len(w.nodes) < 4:
					started++
					w.start(string(rune('b' + started)))
				case step == 31 && n != other && isSeen(other): // so a node that knows it all is left
					w.setTerm(n, 0)
				case step == 32 && n != other:
					n.OpenFeed(other.id, func() {})
				default:
					w.pass(n, other)
				}
			}
			check.True(t, total > 0, "seed %d: no permit was used", seed)
		})
	}
}
