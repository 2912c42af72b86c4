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
