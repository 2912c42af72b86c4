package roster

import (
	"math/rand/v2"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/internal/check"
)

const tick = 250 * time.Millisecond

// network is rosters that ping each other, oldest first.
type network struct {
	*testing.T
	nodes []*Roster
	told  map[[2]int]uint64
	isCut func(from, to int) bool
}

func nameOf(i int) string { return strconv.Itoa(i) }

func newNetwork(t *testing.T, size int, allSides bool) *network {
	t.Helper()
	n := &network{T: t, told: map[[2]int]uint64{}}
	for i := range size {
		r := New(nameOf(i), nameOf(i), nameOf(i), allSides)
		for j := range i {
			r.Meet(nameOf(j), nameOf(j))
			n.nodes[j].Meet(nameOf(i), nameOf(i))
		}
		r.Seeded(time.Now(), 0)
		n.nodes = append(n.nodes, r)
	}
	n.split(0)
	n.run(3 * time.Second)
	check.Equal(t, n.leased(), 1<<size-1)
	return n
}

// split cuts off the nodes whose bits are set.
func (n *network) split(side int) {
	n.isCut = func(from, to int) bool { return side>>from&1 != side>>to&1 }
}

// leased returns a bit for each node that has a lease.
func (n *network) leased() (bits int) {
	for i, r := range n.nodes {
		if r.hasLease() {
			bits |= 1 << i
		}
	}
	return bits
}

// run also requires that a node which runs entities never takes a lease for ended that is not.
func (n *network) run(d time.Duration) {
	for range d / tick {
		time.Sleep(tick)
		for i, r := range n.nodes {
			for j := range n.nodes {
				n.ping(i, j)
			}
			r.Step()
			for j, other := range n.nodes {
				if _, term := other.Term(); !r.allSides && r.hasLease() && other.hasLease() && r.HasEnded(nameOf(j), term) {
					n.Fatalf("%d has removed %d, which has a lease", i, j)
				}
			}
		}
	}
}

func (n *network) ping(from, to int) {
	if from == to || n.isCut(from, to) {
		return
	}
	link := [2]int{from, to}
	ping, version := n.nodes[from].Ping(n.told[link])
	n.told[link] = version
	if pong, _ := n.nodes[to].Answer(nameOf(from), ping); !n.isCut(to, from) {
		n.nodes[from].Answered(nameOf(to), pong)
	}
}

func TestOnlyTheMajorityKeepsItsLeases(t *testing.T) {
	for name, c := range map[string]struct{ size, minority int }{
		"two of five":            {5, 0b00011},
		"one of three":           {3, 0b001},
		"a tie, with the oldest": {4, 0b0110},
		"the younger of two":     {2, 0b10},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				n, all := newNetwork(t, c.size, false), 1<<c.size-1
				n.run(LeaseLength)
				n.split(c.minority)
				n.run(LeaseLength - 2*tick)
				check.Equal(t, n.leased(), all)
				n.run(2 * time.Second)
				check.Equal(t, n.leased(), all&^c.minority)
				for i, r := range n.nodes {
					isOut := c.minority>>i&1 == 1
					check.Equal(t, r.IsOutnumbered(), isOut)
					for j := range n.nodes {
						check.Equal(t, r.IsMember(nameOf(j)), isOut || c.minority>>j&1 == 0)
					}
				}
				n.split(0)
				n.run(3 * time.Second)
				check.Equal(t, n.leased(), all)
			})
		})
	}
}

func TestWithAllSidesEachKeepsItsLeases(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNetwork(t, 3, true)
		n.split(0b100)
		n.run(3 * LeaseLength)
		check.Equal(t, n.leased(), 0b111)
		check.True(t, !n.nodes[2].IsMember("0") && !n.nodes[0].IsMember("2"), "the sides still count each other")
	})
}

func TestMembersThatLeaveAreNotCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNetwork(t, 3, false)
		n.nodes[0].Leave()
		n.nodes[1].Leave()
		n.run(tick)
		n.split(0b100)
		n.run(3 * LeaseLength)
		check.Equal(t, n.leased(), 0b100)
	})
}

func TestNoLeaseOutlastsItsRemovalAsLinksComeAndGo(t *testing.T) {
	for seed := range uint64(20) {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := rand.New(rand.NewPCG(seed, 0))
				size := 2 + r.IntN(5)
				n := newNetwork(t, size, false)
				for range 8 {
					if n.split(r.IntN(1 << size)); r.IntN(2) == 0 {
						links := r.Uint64() & r.Uint64()
						n.isCut = func(from, to int) bool { return links>>(8*from+to)&1 == 1 }
					}
					n.run(time.Duration(r.IntN(16_000)) * time.Millisecond)
				}
				n.split(0)
				n.run(2 * LeaseLength)
				check.Equal(t, n.leased(), 1<<size-1)
			})
		})
	}
}

func TestAnEpochIsAboveAllThatWereSeen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNetwork(t, 2, false)
		n.nodes[0].SeeEpoch(1 << 60)
		first, second := n.nodes[0].Epoch(), n.nodes[0].Epoch()
		n.ping(0, 1)
		third := n.nodes[1].Epoch()
		check.True(t, 1<<60 < first && first < second && second < third, "the epochs are %d, %d and %d", first, second, third)
	})
}
