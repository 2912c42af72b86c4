//go:build !race

package cluster_test

import (
	"context"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
)

// Under the race detector, two cores cannot keep 2,450 sessions alive.
func TestFiftyNodesConverge(t *testing.T) {
	if testing.Short() {
		t.Skip("its 2,450 sessions take a quarter of a minute")
	}
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		var heard atomic.Int64
		var nodes []*node
		for i := range 50 {
			n := c.system(strconv.Itoa(i))
			check.Must(actors.Subscribe(n.System, "s", func(context.Context, int) error { heard.Add(1); return nil }, actors.EveryNode()))
			nodes = append(nodes, c.join(n))
		}
		for _, n := range nodes {
			eventually(t, func() int { return len(n.Members()) }, 50)
			check.OK(t, actors.Publish(within(t, time.Minute), n.System, 1, actors.Confirm()))
		}
		check.Equal(t, heard.Load(), 2500)
		var closing sync.WaitGroup
		for _, n := range nodes {
			closing.Go(func() { check.Equal(t, n.Close(), nil) })
		}
		closing.Wait()
	})
}
