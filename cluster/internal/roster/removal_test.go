package roster

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/internal/check"
)

func TestAMemberThatCameBackToOnlyOneNodeIsRemovedWhenItDies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNetwork(t, 3, false)
		n.split(0b100)
		n.run(30 * time.Second)
		n.isCut = func(from, to int) bool { return from+to == 2 } // 2 reaches 1, and not yet 0
		n.run(time.Second)
		n.split(0b100) // for good
		n.run(5 * time.Minute)
		if n.nodes[1].IsMember("2") {
			t.Error("1 still counts 2")
		}
		n.isCut = func(int, int) bool { return true }
		n.run(10 * time.Second)
		n.split(0b100)
		n.run(5 * time.Minute)
		check.Equal(t, n.leased(), 0b011)
	})
}

func TestTwoOfThreeFoundersGoOnWithoutOneThatDiesAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := &network{T: t, told: map[[2]int]uint64{}}
		for i := range 3 {
			r := New(nameOf(i), nameOf(i), nameOf(i), false)
			for j := range 3 {
				if j != i {
					r.Meet(nameOf(j), nameOf(j))
				}
			}
			r.Seeded(time.Now(), 3, 0)
			n.nodes = append(n.nodes, r)
		}
		n.split(0b100)
		n.run(time.Minute)
		check.Equal(t, n.leased(), 0b011)
	})
}
