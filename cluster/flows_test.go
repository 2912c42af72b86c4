package cluster_test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
)

func smallWindow(cfg *cluster.Config) { cfg.WindowMessages = 120 }

// flood sends a tenant's calls from some goroutines until the test ends, or the system does.
func flood(t *testing.T, from *node, next func(n int) call) {
	for range 3 {
		go func() {
			for n := 0; ; n++ {
				if actors.Send(t.Context(), from.System, next(n)) != nil {
					return
				}
			}
		}()
	}
}

func TestASmallTenantPassesABacklogLargerThanWindowAndMailbox(t *testing.T) {
	byCall := actors.Key(func(c call) string { return c.Tenant + strconv.Itoa(c.N) })
	for name, tc := range map[string]struct {
		behavior mailbox.Behavior
		key      []actors.TypeOption
	}{
		"turns":            {mailbox.FairBy(tenantOf), nil},
		"turns, with keys": {mailbox.FairBy(tenantOf), []actors.TypeOption{byCall}},
		"a shared rate":    {mailbox.Shared(mailbox.ThroughputBy(tenantOf, 5, time.Minute)), nil},
	} {
		virtual(t, name, func(t *testing.T) {
			c := newProviding(t, terms{})
			var nodes []*node
			for _, name := range []string{"sender", "b", "c"} {
				n := c.start(name, smallWindow)
				check.OK(t, actors.Register[call](n.System, "call", append(tc.key, actors.FlowKey(tenantOf))...))
				if nodes = append(nodes, n); name != "sender" {
					c.host(n.System, actors.WithMailbox(tc.behavior, mailbox.Capacity(16)))
				}
			}
			time.Sleep(foundingTime)
			for _, from := range nodes[:2] {
				flood(t, from, func(n int) call { return call{"big", n, 50 * time.Millisecond} })
			}
			time.Sleep(time.Second)
			pending := nodes[0].Node.Stats().Pending
			check.True(t, pending >= 55 && pending <= 61, "the big tenant has %d in a window of 120", pending)
			for n, from := range nodes {
				check.OK(t, actors.Send(within(t, 250*time.Millisecond), from.System, call{Tenant: "small", N: n}, actors.Confirm()))
			}
		})
	}
}

// stuckPair returns a node that sends to another, whose handler waits for release if a call takes any time.
func stuckPair(t *testing.T, key func(call) string) (sender *node, handled *check.Log[call], release chan struct{}) {
	c, handled, release := newCluster(t), new(check.Log[call]), make(chan struct{})
	sender, host := c.start("a", smallWindow), c.start("b")
	for _, n := range []*node{sender, host} {
		check.OK(t, actors.Register[call](n.System, "call", actors.FlowKey(tenantOf), actors.Key(key)))
	}
	check.Must(actors.Handle(host.System, "provider", func(_ context.Context, m call) error {
		if m.Takes > 0 {
			<-release
		}
		handled.Add(m)
		return nil
	}, actors.WithMailbox(mailbox.OrderedBy(key), mailbox.Concurrent(100))))
	return sender, handled, release
}

func TestAStuckKeyLeavesItsTenantSomeOfTheWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sender, _, release := stuckPair(t, func(c call) string { return c.Takes.String() })
		defer close(release)
		flood(t, sender, func(n int) call { return call{"x", n, time.Hour} })
		time.Sleep(time.Second)
		check.OK(t, actors.Send(within(t, 100*time.Millisecond), sender.System, call{Tenant: "x"}, actors.Confirm()))
	})
}

func TestAKeysDelayedMessagesKeepTheirOrderAcrossTenants(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sender, handled, release := stuckPair(t, func(c call) string { return strconv.Itoa(c.N) })
		for n := range 60 {
			check.OK(t, actors.Send(bg, sender.System, call{"full", n + 1, time.Hour}))
		}
		want := []call{{Tenant: "full"}, {Tenant: "other"}}
		for _, m := range want {
			check.OK(t, actors.Send(bg, sender.System, m, actors.After(time.Second)))
		}
		time.Sleep(2 * time.Second)
		check.Equal(t, handled.Len(), 0)
		close(release)
		eventually(t, handled.Len, 62)
		check.Equal(t, slices.DeleteFunc(handled.All(), func(c call) bool { return c.N != 0 }), want)
	})
}

func TestOneTenantsCallsGoToTheLeastLoadedNode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newProviding(t, terms{atOnce: 9})
		sender := c.trio()[0]
		for n := range 30 {
			check.OK(t, actors.Send(bg, sender.System, call{"x", n, time.Second}))
		}
		atLeast(t, c.during(6*time.Second), 8, "a", "b", "c")
	})
}

func TestABurstFromEveryNodeIsDebouncedOnOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const tenants = 12
		c := newProviding(t, terms{})
		nodes := []*node{c.start("a"), c.start("b"), c.start("c"), c.start("sender")}
		for _, n := range nodes {
			if registerCall(t, n.System); n.Name() != "sender" {
				c.host(n.System, actors.WithMailbox(mailbox.Debounce(tenantOf, time.Second, time.Minute)))
			}
		}
		want := map[string]int{}
		for n := range 2 * len(nodes) {
			for i := range tenants {
				m, after := call{Tenant: fmt.Sprint("tenant ", i), N: n}, []actors.SendOption{actors.After(50 * time.Millisecond)}
				check.OK(t, actors.Send(bg, nodes[(n+i)%len(nodes)].System, m, after[:n/len(nodes)]...))
				want[m.Tenant] = n
			}
			time.Sleep(100 * time.Millisecond)
		}
		counts, got := c.during(2*time.Second), map[string]int{}
		for _, s := range c.since(c.began) {
			got[s.Tenant] = s.N
		}
		check.Equal(t, got, want)
		check.Equal(t, len(c.since(c.began)), tenants)
		atLeast(t, counts, 1, "a", "b", "c")
	})
}
