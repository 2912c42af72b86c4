package cluster_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/internal/check"
)

func TestRestartingBothDeadMachinesRestoresTheMajority(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCounting(t)
		a, _, _ := c.trio()
		c.Crash("b")
		c.Crash("d")
		time.Sleep(time.Minute)
		check.Is(t, a.Health(bg), cluster.ErrNoMajority)
		c.host("b")
		time.Sleep(time.Minute)
		check.Is(t, a.Health(bg), cluster.ErrNoMajority) // for all that it knows, the old b and d have gone on without it
		c.host("d")
		time.Sleep(time.Minute)
		check.OK(t, a.Health(bg))
		c.addToAll(a)
	})
}
