package permits

import (
	"cmp"
	"slices"
	"time"
)

// turnLength is how long one node goes first, where there are fewer permits than nodes that need one.
const turnLength = 500 * time.Millisecond

// split returns the part of a pool that is due to the first of some nodes. Each gets what it needs, up to an equal part
// of what the others leave. Every node that has the same figures finds the same parts.
//
// If some must go without, they take turns. The order is the same for all limits at one time,
// so that two nodes never each have one of the permits that the other's message lacks.
func split(pool int, nodes []Rival, now int64) int {
	own := nodes[0]
	slices.SortFunc(nodes, func(a, b Rival) int { return cmp.Compare(a.Needs, b.Needs) })
	for len(nodes) > 0 && nodes[0].Needs <= pool/len(nodes) {
		if nodes[0].Holder == own.Holder {
			return own.Needs
		}
		pool, nodes = pool-nodes[0].Needs, nodes[1:]
	}
	part, turn := pool/len(nodes), uint64(0)
	if part == 0 {
		turn = uint64(now / turnLength.Microseconds()) //nolint:gosec // it is only mixed
	}
	ahead := 0
	for _, other := range nodes {
		if mix(other.Holder, turn) < mix(own.Holder, turn) {
			ahead++
		}
	}
	if ahead < pool%len(nodes) {
		part++
	}
	return part
}

// mix is the last step of SplitMix64, so one turn gives different holders different numbers.
func mix(holder, turn uint64) uint64 {
	x := holder + turn*0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// sum returns what some nodes hold, and what they need.
func sum(nodes []Rival) (held, needs int) {
	for _, n := range nodes {
		held, needs = held+n.Held, needs+n.Needs
	}
	return held, needs
}

// splitFree is split for the slots that can be had now. A rival that holds more than its part may have handlers running
// in those, so the others split what it leaves. If each claimed its full part, their claims would shut each other out of that.
func splitFree(pool int, nodes []Rival, now int64) int {
	for {
		left, others := pool, []Rival{nodes[0]}
		for i := 1; i < len(nodes); i++ {
			if rival := nodes[i]; rival.Held > split(pool, slices.Concat(nodes[i:], nodes[:i]), now) {
				left = max(left-rival.Held, 0)
			} else {
				others = append(others, rival)
			}
		}
		if len(others) == len(nodes) {
			return split(pool, others, now)
		}
		pool, nodes = left, others
	}
}
