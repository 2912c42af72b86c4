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
