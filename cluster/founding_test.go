package cluster_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/internal/check"
)

func TestTheOnlySeedFoundsNoSecondClusterAsItRestarts(t *testing.T) {
	for name, end := range map[string]func(*counting){
		"killed": func(c *counting) { c.Kill("a") },
		"left":   func(c *counting) { check.OK(c.t, c.Leave("a")) },
	} {
		virtual(t, name, func(t *testing.T) {
			c := newCounting(t)
			a, b, _ := c.trio()
			addr := a.Addr()
			end(c)
			time.Sleep(30 * time.Second)
			c.addToAll(b)
			again := c.host("a", func(cfg *cluster.Config) { cfg.Bind = addr }) // its one seed is itself
			check.Equal(t, c.withdrawOnBothSides(again, b)[2], 0)
			c.db.verify(t)
		})
	}
}

func TestANodeWhoseSeedsDoNotResolveFoundsNoSecondCluster(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCounting(t)
		a, _, _ := c.trio()
		c.addToAll(a)
		late := c.host("late", func(cfg *cluster.Config) { cfg.Seeds = []string{"no-answer"} })
		time.Sleep(time.Minute)
		check.Equal(t, c.withdrawOnBothSides(late, a)[2], 0)
		c.db.verify(t)
	})
}

func TestNewNodesThatOutnumberTheirClusterFoundNoSecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCounting(t)
		everybody := func(cfg *cluster.Config) { cfg.Seeds = []string{"a", "x", "y"} }
		c.host("a")
		c.Partition("a")
		x := c.host("x", everybody)
		c.host("y", everybody)
		time.Sleep(time.Minute)
		check.Is(t, x.Health(bg), cluster.ErrNoMajority)
		c.Heal()
	})
}

func TestANodeFoundsNoClusterWithOneWhoseSeedIsSilent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCounting(t)
		c.host("a")
		c.Partition("a")
		y := c.host("y", func(cfg *cluster.Config) { cfg.Seeds = []string{"a"} })
		x := c.host("x", func(cfg *cluster.Config) { cfg.Seeds = []string{"y"} })
		time.Sleep(time.Minute)
		check.Is(t, y.Health(bg), cluster.ErrNoMajority)
		c.Heal()
		time.Sleep(time.Minute)
		c.addToAll(x)
		c.verify(someKeys)
	})
}
