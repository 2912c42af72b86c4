package durabletest

import (
	"context"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
)

func sharedCases() []testCase {
	return []testCase{
		{"SharedRateHolds", func(w *world) { sharedRateHolds(w, 1, mailbox.Throughput(sharedRate, sharedPeriod)) }},
		{"SharedRateHoldsForEachKey", func(w *world) { sharedRateHolds(w, 2, mailbox.ThroughputBy(tenantOfCall, sharedRate, sharedPeriod)) }},
		{"SharedSlotsHold", func(w *world) { sharedSlotsHold(w, 1, mailbox.Concurrent(sharedSlots)) }},
		{"SharedSlotsHoldForEachKey", func(w *world) { sharedSlotsHold(w, 2, mailbox.ConcurrentBy(tenantOfCall, sharedSlots)) }},
		{"OneBusyNodeHasTheWholeLimit", oneBusyNodeHasTheWholeLimit},
		{"SharedRateSurvivesARestart", sharedRateSurvivesARestart},
	}
}

const (
	sharedNodes  = 3
	sharedSlots  = 4
	sharedRate   = 12
	sharedPeriod = 500 * time.Millisecond
)

// call is the stored message of these cases.
type call struct{ Tenant int }

func tenantOfCall(c call) string { return strconv.Itoa(c.Tenant) }

// provider is a node whose handler of calls has some behaviours.
type provider struct {
	*node
	ref *actors.Ref[call]
}

func (w *world) provider(h func(context.Context, call) error, behaviors ...mailbox.Behavior) provider {
	w.Helper()
	n := w.start()
	check.OK(w.T, actors.Register[call](n.System, "call", actors.Via(n.store), actors.FlowKey(tenantOfCall)))
	ref, err := actors.Handle(n.System, "provider", h, actors.WithMailbox(behaviors...))
	check.OK(w.T, err)
	return provider{n, ref}
}

func (w *world) sendCalls(p provider, tenant, count int) {
	var senders sync.WaitGroup
	for range count {
		senders.Go(func() { check.Equal(w.T, actors.Send(w.Context(), p.System, call{tenant}), nil) })
	}
	senders.Wait()
}

// haveAllWorked reports whether each has handled a message.
func haveAllWorked(providers []provider) bool {
	return !slices.ContainsFunc(providers, func(p provider) bool { return p.ref.Stats().Handled == 0 })
}

func sharedRateHolds(w *world, tenants int, limit mailbox.Behavior) {
	begin, starts := time.Now(), make([]check.Log[time.Duration], tenants)
	var providers []provider
	for range sharedNodes {
		providers = append(providers, w.provider(func(_ context.Context, c call) error {
			starts[c.Tenant].Add(time.Since(begin))
			return nil
		}, mailbox.Shared(limit)))
	}
	sent := make([]int, tenants)
	w.await("every node to work, and a period at 90% of the rate", func() bool { // a busy machine may spoil some periods
		isDelivered := haveAllWorked(providers)
		for tenant := range tenants {
			times := slices.Sorted(slices.Values(starts[tenant].All()))
			more := len(times) + 6*sharedRate - sent[tenant]
			w.sendCalls(providers[len(times)%sharedNodes], tenant, more)
			sent[tenant] += more
			isDelivered = isDelivered && len(times) >= 4*sharedRate && lastCycle(times) <= sharedPeriod*10/9
		}
		return isDelivered
	})
	for tenant := range tenants {
		times := slices.Sorted(slices.Values(starts[tenant].All()))
		for i, at := range times {
			check.True(w.T, at >= time.Duration(i/sharedRate)*sharedPeriod, "start %d came after %v", i, at)
			// Each node's one worker may have taken its permit before the span began.
			if first := i - sharedRate - sharedNodes; first >= 0 {
				check.True(w.T, at-times[first] >= sharedPeriod, "starts %d to %d came within %v", first, i, at-times[first])
			}
		}
	}
	for _, p := range providers {
		_ = p.stop(time.Millisecond) // it would go on with what it has read ahead
	}
}

// lastCycle returns the mean time from one use of a permit to the next, over the latest use of each.
func lastCycle(times []time.Duration) (mean time.Duration) {
	for i := len(times) - sharedRate; i < len(times); i++ {
		mean += (times[i] - times[i-sharedRate]) / sharedRate
	}
	return mean
}

func sharedSlotsHold(w *world, tenants int, limit mailbox.Behavior) {
	running, isFilled := make([]atomic.Int64, tenants), make([]chan struct{}, tenants)
	fill := make([]func(), tenants)
	for tenant := range tenants {
		isFilled[tenant] = make(chan struct{})
		fill[tenant] = sync.OnceFunc(func() { close(isFilled[tenant]) })
	}
	var providers []provider
	for range sharedNodes {
		providers = append(providers, w.provider(func(ctx context.Context, c call) error {
			now := running[c.Tenant].Add(1)
			defer running[c.Tenant].Add(-1)
			if check.True(w.T, now <= sharedSlots, "%d ran at once", now); now == sharedSlots {
				fill[c.Tenant]()
			}
			for _, filled := range isFilled { // so the first calls end only once every tenant has all its slots
				select {
				case <-filled:
				case <-ctx.Done():
				}
			}
			time.Sleep(10 * time.Millisecond)
			return nil
		}, mailbox.Concurrent(tenants*sharedSlots), mailbox.Shared(limit)))
	}
	for round := 0; round == 0 || !haveAllWorked(providers); round++ {
		for tenant := range tenants {
			w.sendCalls(providers[round%sharedNodes], tenant, 15*sharedSlots)
		}
		w.awaitNoRows(providers[0].node)
		check.True(w.T, round < 20, "a node has had no work")
	}
	w.await("the claims of idle nodes to go", func() bool { return w.countRows(providers[0].node, "permits") == 0 })
}

// The busy node is another each time, so it must get the slots that the last one had.
func oneBusyNodeHasTheWholeLimit(w *world) {
	var running atomic.Int64
	release := make(chan struct{})
	var providers []provider
	for range sharedNodes {
		providers = append(providers, w.provider(func(ctx context.Context, _ call) error {
			running.Add(1)
			select {
			case <-release:
			case <-ctx.Done():
			}
			running.Add(-1)
			return nil
		}, mailbox.Shared(mailbox.Concurrent(sharedSlots), mailbox.Throughput(sharedSlots, sharedPeriod))))
	}
	for _, p := range providers {
		for range sharedSlots {
			check.OK(w.T, p.ref.Tell(w.Context(), call{}))
		}
		w.await("one node to have every slot", func() bool { return running.Load() == sharedSlots })
		for range sharedSlots {
			release <- struct{}{}
		}
		w.await("its calls to end", func() bool { return running.Load() == 0 })
	}
}

// A node that stops leaves what it has used, and gives back the rest.
func sharedRateSurvivesARestart(w *world) {
	var handled atomic.Int64
	start := func() provider {
		return w.provider(func(context.Context, call) error {
			handled.Add(1)
			return nil
		}, mailbox.Shared(mailbox.ThroughputBy(tenantOfCall, 5, 24*time.Hour)))
	}
	first := start()
	w.sendCalls(first, 0, 3)
	w.awaitNoRows(first.node)
	check.OK(w.T, first.stop(time.Minute))

	second := start()
	w.sendCalls(second, 0, 4)
	w.await("the rest of the day's permits", func() bool { return handled.Load() >= 5 })
	w.sendCalls(second, 1, 1)
	w.await("another tenant's call", func() bool { return handled.Load() >= 6 })
	time.Sleep(300 * time.Millisecond)
	check.Equal(w.T, handled.Load(), 6)
	check.Equal(w.T, w.countRows(second.node, "messages"), 2)
}
