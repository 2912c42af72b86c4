package cluster_test

import (
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/check"
)

// In these two tests node a neither asks another node nor answers one, which would teach it the type of the reply.

func TestAFutureInMemoryRunsOnceOnAnotherNodesEntity(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newTallies(t)
		a, _ := c.host("a"), c.host("b")
		futures := check.Must(durable.NewFutures(a.System, durable.FutureConfig{}))
		for i := range someKeys {
			id := check.Must(durable.Submit(bg, futures, bump{Key: strconv.Itoa(i)}))
			if _, err := durable.Await[string](within(t, time.Hour), futures, id); err != nil {
				t.Fatalf("%d futures ran %d times, and the last failed: %v", i+1, c.count(), err)
			}
		}
		c.finish(someKeys)
	})
}

func TestARequestToThePIDOfEntitiesIsAnsweredByAnotherNode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newTallies(t)
		a, _ := c.host("a"), c.host("b")
		for i := range someKeys {
			if _, err := a.Protoactor().Root.RequestFuture(c.refs[a].PID(), bump{Key: strconv.Itoa(i)}, time.Second).Result(); err != nil {
				t.Fatalf("%v: %q", err, c.dead())
			}
		}
		c.finish(someKeys)
	})
}

func TestASendToThePIDOfEntitiesReachesTheOwner(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newTallies(t)
		a, b := c.host("a"), c.host("b")
		a.Protoactor().Root.Send(c.refs[a].PID(), bump{Key: c.owners(b)["b"][0]})
		c.finish(1)
	})
}

func TestJoinWaitsForTheStopHooksOfEarlierEntities(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newTallies(t)
		c.host("a")
		late := c.prepare("late")
		c.bumpAll(late, bump{})
		time.Sleep(time.Second)
		c.bumpAll(c.join(late), bump{N: 1})
		c.finish(2 * someKeys)
	})
}

func TestANodeThatStartsInAPartitionIsNeverHealthy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newTallies(t)
		_, _, _ = c.host("a"), c.host("b"), c.host("d")
		c.Partition("d")
		c.Kill("d")
		d := c.join(c.prepare("d"), func(cfg *cluster.Config) { cfg.Seeds = []string{"a", "b", "d"} })
		check.Is(t, d.Health(bg), cluster.ErrNoMajority)
	})
}

func TestNoMajorityNamesTheCureForADeadSeed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newTallies(t)
		a := c.host("a")
		c.Crash("a")
		b := c.join(c.prepare("b"), func(cfg *cluster.Config) { cfg.Seeds = []string{a.Addr()} })
		time.Sleep(time.Minute)
		err := check.Err(actors.Request[string](bg, b.System, bump{Key: "k"}))
		check.Is(t, err, cluster.ErrNoMajority)
		check.Says(t, err, a.Addr(), "Seeds", "Node.Remove")
		check.OK(t, b.Remove(a.Addr()))
		time.Sleep(10 * time.Second)
		check.Equal(t, check.Must(actors.Request[string](bg, b.System, bump{Key: "k"})), "b")
	})
}
