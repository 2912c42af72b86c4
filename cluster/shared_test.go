package cluster_test

import (
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/internal/check"
)

// providing is a cluster whose nodes call one provider.
type providing struct {
	*testCluster
	*provider
}

func newProviding(t *testing.T, l terms) *providing {
	c := &providing{newCluster(t), newProvider(l)}
	t.Cleanup(func() { c.verify(t) })
	return c
}

func (c *providing) caller(name string) *node {
	n := c.system(name)
	registerCall(c.t, n.System)
	c.host(n.System, c.limits())
	c.join(n)
	c.seeds = append(c.seeds, n.Addr())
	return n
}

// foundingTime is how long a new cluster's nodes have no lease, since they may yet hear of an older one.
const foundingTime = 4500 * time.Millisecond

func (c *providing) trio() []*node {
	defer time.Sleep(foundingTime)
	return []*node{c.caller("a"), c.caller("b"), c.caller("c")}
}

// load gives each node a backlog of its own, of so many calls for each tenant.
func (c *providing) load(nodes []*node, count int, takes time.Duration, tenants ...string) {
	c.t.Helper()
	for _, n := range nodes {
		for i := range count {
			for _, tenant := range tenants {
				check.OK(c.t, actors.Send(bg, n.System, call{tenant, i, takes}, actors.To(n.Name())))
			}
		}
	}
}

func atLeast(t *testing.T, counts map[string]int, least int, names ...string) {
	t.Helper()
	for _, name := range names {
		check.True(t, counts[name] >= least, "%q had fewer than %d of the calls: %v", name, least, counts)
	}
}

func TestASharedLimitIsReachedAndNeverExceeded(t *testing.T) {
	const span, takes = 5 * time.Second, 250 * time.Millisecond
	for name, tc := range map[string]struct {
		terms
		allows int // in the span
	}{
		"rate":                   {terms{rate: 20, per: time.Second}, 100},
		"at once":                {terms{atOnce: 5}, 100},
		"rate for each key":      {terms{tenantRate: 10, per: time.Second}, 100},
		"at once for each key":   {terms{tenantAtOnce: 3}, 120},
		"rate, and for each key": {terms{rate: 12, tenantRate: 10, per: time.Second}, 60},
	} {
		for _, busy := range []int{3, 1} {
			virtual(t, name+" on "+strconv.Itoa(busy), func(t *testing.T) {
				c := newProviding(t, tc.terms)
				nodes := c.trio()[:busy]
				c.load(nodes, 120/busy, takes, "x", "y")
				time.Sleep(time.Second)
				counts := c.during(span)
				atLeast(t, counts, tc.allows*9/10, "")
				for _, n := range nodes {
					atLeast(t, counts, tc.allows/busy/2, n.Name())
				}
			})
		}
	}
}

func TestScarcePermitsStarveNoNode(t *testing.T) {
	for name, l := range map[string]terms{
		"one at once":        {atOnce: 1},
		"one in each period": {rate: 1, per: 100 * time.Millisecond},
		"both":               {atOnce: 1, rate: 1, per: 100 * time.Millisecond},
		"both, for each key": {atOnce: 1, tenantAtOnce: 1, tenantRate: 1, per: 100 * time.Millisecond},
	} {
		virtual(t, name, func(t *testing.T) {
			c := newProviding(t, l)
			c.load(c.trio(), 50, 100*time.Millisecond, "x", "y")
			counts := c.during(15 * time.Second)
			atLeast(t, counts, 120, "")
			atLeast(t, counts, 1, "a", "b", "c", "x", "y")
		})
	}
}

func TestADeadNodesPermitsComeBackWithinALease(t *testing.T) {
	for name, tc := range map[string]struct {
		end   func(*providing, string)
		takes time.Duration
	}{
		"killed":  {func(c *providing, name string) { c.Kill(name) }, 4 * time.Second},
		"crashed": {func(c *providing, name string) { c.Crash(name) }, 11 * time.Second},
	} {
		virtual(t, name, func(t *testing.T) {
			c := newProviding(t, terms{atOnce: 5, rate: 10, per: time.Second})
			nodes := c.trio()
			c.load(nodes[2:], 50, time.Second, "x")
			atLeast(t, c.during(1500*time.Millisecond), 10, "c")
			tc.end(c, "c")
			c.load(nodes[:2], 50, time.Second, "x")
			time.Sleep(tc.takes)
			atLeast(t, c.during(2*time.Second), 9, "")
		})
	}
}

func TestAMinorityStartsNothingUnderASharedLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newProviding(t, terms{atOnce: 3, rate: 6, per: time.Second})
		nodes := c.trio()
		c.load(nodes, 100, 100*time.Millisecond, "x")
		time.Sleep(time.Second)
		c.Partition("c")
		time.Sleep(11 * time.Second)
		counts := c.during(4 * time.Second)
		check.Equal(t, counts["c"], 0)
		atLeast(t, counts, 22, "")
		check.Is(t, nodes[2].Health(bg), cluster.ErrNoMajority)
		c.Heal()
		atLeast(t, c.during(10*time.Second), 5, "c")
		check.OK(t, nodes[2].Health(bg))
	})
}

func TestHealthNamesTheMemberThatASharedLimitWaitsFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newProviding(t, terms{atOnce: 3})
		nodes := c.trio()
		c.Cut("a", "b")
		c.load(nodes, 1, 0, "x")
		check.Equal(t, c.during(5*time.Second), map[string]int{"": 1, "c": 1, "x": 1})
		check.Says(t, nodes[0].Health(bg), "shared limit", `"b"`)
		c.Heal()
		atLeast(t, c.during(6*time.Second), 1, "a", "b")
	})
}

func TestALongPeriodOutlastsEveryNode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newProviding(t, terms{rate: 30, per: time.Hour})
		old := c.trio()
		c.load(old, 4, 0, "x")
		atLeast(t, c.during(5*time.Second), 12, "")
		var fresh []*node
		for i, n := range old {
			if fresh = append(fresh, c.caller("new "+n.Name())); i == 0 {
				c.Kill(n.Name())
			} else {
				check.OK(t, n.Close())
			}
		}
		c.load(fresh[:1], 40, 0, "x")
		time.Sleep(10 * time.Second)
		check.OK(t, fresh[1].Close())
		check.OK(t, fresh[2].Close())
		check.Equal(t, len(c.since(c.began)), 30)
		time.Sleep(time.Hour + 2*time.Minute) // the time at which a permit is free is rounded up
		check.Equal(t, len(c.since(c.began)), 52)
	})
}

func TestARateOutlastsItsActorAndCoversLocalOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newProviding(t, terms{rate: 5, per: 3 * time.Second})
		a, b := c.pair()
		for _, n := range []*node{a, a, b} {
			ref := c.host(n.System, c.limits(), actors.Local())
			for range 5 {
				check.OK(t, actors.Send(bg, n.System, call{Tenant: "x"}, actors.Confirm()))
			}
			check.OK(t, ref.Stop(bg))
		}
		starts := c.since(c.began)
		check.True(t, starts[14].at.Sub(starts[0].at) < 7*time.Second, "three periods' calls took %v", starts[14].at.Sub(starts[0].at))
	})
}

func TestAStopDoesNotWaitForPermitsThatAreSpent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newProviding(t, terms{rate: 2, per: time.Hour})
		nodes := c.trio()
		c.load(nodes[:1], 3, 0, "x")
		time.Sleep(5 * time.Second)
		began := time.Now()
		check.Says(t, nodes[0].Close(), "1 unhandled")
		check.True(t, time.Since(began) < 5*time.Second, "the stop took %v", time.Since(began))
	})
}
