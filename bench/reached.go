package main

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/mailbox"
)

const theLimit = "the limit"

// reached is a rate, and more tasks than it allows.
type reached struct {
	keys   []string
	each   int // starts of a key in a period
	period time.Duration
}

// The first periods, in which a backlog builds up and nodes find their parts, are not timed.
const warmPeriods, timedPeriods = 2, 4

// reachedRows compares the time for each message with what the limit alone would make it.
func reachedRows(s sizes, far site) []row {
	r := reached{texts(s.between(8, 16), 16), s.between(30, 60), time.Duration(s.between(400, 600)) * time.Millisecond}
	whole, byKey := mailbox.Throughput(r.limit(), r.period), mailbox.ThroughputBy(task.AggregateID, r.each, r.period)
	far.nodes = 3
	rowOf := func(name string, entrants ...entrant) row {
		ideal := entrant{theLimit, func(m *meter) { m.report(timeUnit, float64(r.period)/float64(r.limit())) }}
		return row{
			name: "reached, " + name, detail: fmt.Sprintf("%d in %v, or %d for each of %d keys", r.limit(), r.period, r.each, len(r.keys)),
			floor: 0.9, rounds: 3, entrants: append([]entrant{ideal}, entrants...),
		}
	}
	shared := func(run func(mailbox.Behavior) func(*meter)) []entrant {
		return []entrant{{"Shared(Throughput)", run(mailbox.Shared(whole))}, {"Shared(ThroughputBy)", run(mailbox.Shared(byKey))}}
	}
	return []row{
		rowOf("in memory", entrant{"Throughput", r.inMemory(whole)}, entrant{"ThroughputBy", r.inMemory(byKey)}),
		rowOf("in a cluster of 3", shared(r.inCluster)...),
		rowOf("3 nodes, PostgreSQL 1 ms away", shared(func(limit mailbox.Behavior) func(*meter) { return r.stored(far, limit) })...),
	}
}

func (r reached) limit() int { return r.each * len(r.keys) }

// measure sends through every node. It times whole periods' worth of starts, from the middle of one burst of permits to the middle of another.
func (r reached) measure(m *meter, start func(handled func(int64)) (sends []func(task))) {
	total, first := (warmPeriods+timedPeriods+2)*r.limit(), warmPeriods*r.limit()+r.limit()/2
	var mu sync.Mutex
	count, marks := 0, make(chan struct{}, 3)
	sends := start(func(int64) {
		mu.Lock()
		defer mu.Unlock()
		if count++; count == first || count == first+timedPeriods*r.limit() || count == total {
			marks <- struct{}{}
		}
	})
	var sending sync.WaitGroup
	sending.Go(func() {
		spread(60, total, new(sync.WaitGroup), func(i int) {
			sends[i/len(r.keys)%len(sends)](task{r.keys[i%len(r.keys)], int64(i + 1)})
		})
	})
	within("the first periods", marks)
	m.timeNow(func() int { within("the timed periods", marks); return timedPeriods * r.limit() })
	within("the last periods", marks)
	sending.Wait()
}

func (r reached) on(ctx context.Context, m *meter, nodes []*actors.System, limit mailbox.Behavior) {
	r.measure(m, func(handled func(int64)) (sends []func(task)) {
		for _, sys := range nodes {
			must(actors.Handle(sys, "worker", ourNode{handled: handled}.count, manyAtOnce(), actors.WithMailbox(limit)))
			sends = append(sends, func(t task) { ok(actors.Send(ctx, sys, t)) })
		}
		return sends
	})
}

func (r reached) inMemory(limit mailbox.Behavior) func(*meter) {
	return withSystem(func(ctx context.Context, m *meter, sys *actors.System) { r.on(ctx, m, []*actors.System{sys}, limit) })
}

func (r reached) inCluster(limit mailbox.Behavior) func(*meter) {
	return func(m *meter) {
		withCluster(3, func(ctx context.Context, nodes []*actors.System) { r.on(ctx, m, nodes, limit) })
	}
}

func (r reached) stored(at site, limit mailbox.Behavior) func(*meter) {
	s := storedFlows([]mailbox.Behavior{limit})
	return func(m *meter) {
		at.create(func(address string) {
			s.prepare(at, address)
			var proxies distant
			defer proxies.close()
			nodes := make([]node, at.nodes)
			r.measure(m, func(handled func(int64)) (sends []func(task)) {
				for i := range nodes {
					nodes[i] = s.start(context.Background(), at, at.through(&proxies, address), handled)
					sends = append(sends, nodes[i].send)
				}
				return sends
			})
			for _, n := range nodes {
				n.stop()
			}
		})
	}
}
