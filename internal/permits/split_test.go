package permits

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/mailroom/mailroom/internal/check"
)

// partOf returns what the node at i finds to be its own.
func partOf(nodes []Rival, i, pool int, now int64) int {
	return split(pool, slices.Concat(nodes[i:], nodes[:i]), now)
}

func TestNodesThatSplitAPoolApartUseAllOfItFairly(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 0))
	for range 2000 {
		nodes, pool, now := make([]Rival, 1+r.IntN(6)), r.IntN(30), r.Int64N(1<<50)
		for i := range nodes {
			nodes[i] = Rival{Holder: r.Uint64(), Needs: r.IntN(15)}
		}
		parts, total := make([]int, len(nodes)), 0
		for i := range nodes {
			parts[i] = partOf(nodes, i, pool, now)
			total += parts[i]
		}
		_, needs := sum(nodes)
		check.Equal(t, total, min(pool, needs))
		for i, n := range nodes {
			check.True(t, parts[i] == n.Needs || parts[i] < n.Needs && parts[i] >= slices.Max(parts)-1, "%d is split as %v between %v", pool, parts, nodes)
		}
	}
}

func TestEveryNodeHasTurnsAtASinglePermit(t *testing.T) {
	nodes := []Rival{{Holder: 1, Needs: 5}, {Holder: 2, Needs: 5}, {Holder: 3, Needs: 5}}
	for i := range nodes {
		turns := 0
		for turn := range int64(300) {
			turns += partOf(nodes, i, 1, turn*turnLength.Microseconds())
		}
		check.True(t, turns > 70 && turns < 130, "node %d had %d of 300 turns", i, turns)
	}
}

// No handler ends, so a node that runs more than its part keeps that. The others must still fill the rest.
func TestSlotsThatARivalLeavesAreAllClaimedOnce(t *testing.T) {
	r := rand.New(rand.NewPCG(2, 0))
	for range 2000 {
		nodes, pool, now := make([]Rival, 2+r.IntN(4)), 1+r.IntN(12), r.Int64N(1<<50)
		running, free := make([]int, len(nodes)), pool
		for i := range nodes {
			running[i] = r.IntN(free + 1)
			nodes[i], free = Rival{Holder: r.Uint64(), Held: running[i] + r.IntN(3), Needs: running[i] + r.IntN(5)}, free-running[i]
		}
		for range 2 * len(nodes) {
			for i := range nodes {
				nodes[i].Held = max(splitFree(pool, slices.Concat(nodes[i:], nodes[:i]), now), running[i])
			}
		}
		held, needs := sum(nodes)
		check.True(t, held == min(pool, needs), "of %d slots, with %v running, the claims are %v", pool, running, nodes)
	}
}
