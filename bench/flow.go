package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/mailbox"
)

const (
	withoutIt    = "without it"
	neverReached = 1 << 30
)

// flowBehavior has limits that the rows do not reach.
type flowBehavior struct {
	name     string
	behavior mailbox.Behavior
}

func unreached() []flowBehavior {
	ids := texts(1<<16, 8) // more than a mailbox holds, so that no message replaces another
	idOf := func(t task) string { return ids[t.N%int64(len(ids))] }
	return []flowBehavior{
		{"ThroughputBy", mailbox.ThroughputBy(task.AggregateID, neverReached, time.Second)},
		{"ConcurrentBy", mailbox.ConcurrentBy(task.AggregateID, neverReached)},
		{"FairBy", mailbox.FairBy(task.AggregateID)},
		{"Debounce", mailbox.Debounce(idOf, time.Nanosecond, time.Nanosecond)},
		{"Shared(Throughput)", mailbox.Shared(mailbox.Throughput(neverReached, time.Second))},
		{"Shared(Concurrent)", mailbox.Shared(mailbox.Concurrent(neverReached))},
		{"Shared(ThroughputBy)", mailbox.Shared(mailbox.ThroughputBy(task.AggregateID, neverReached, time.Second))},
	}
}

// flowRows returns what limits by key and across nodes cost, and what they deliver.
func flowRows(seed uint64) []row {
	s := sizes{rand.New(rand.NewPCG(seed, 4))}
	n, workers, keyLength := s.about(400_000), s.between(4, 16), s.between(8, 36)
	local := flowTraffic{n, workers, texts(s.between(200, 900), keyLength), s.Uint64()}
	remote, l := local, sharedLoad(seed)
	remote.messages /= 2
	far := site{database: postgresDatabase(), nodes: 2, distance: time.Millisecond}
	few, many := local, local
	few.messages, few.keys = s.between(2_000_000, 2_400_000), texts(100, keyLength)
	many.messages = few.messages

	behaviors := unreached()
	beside := func(r row, run func(...mailbox.Behavior) func(*meter)) row {
		r.entrants = []entrant{{withoutIt, run()}}
		for _, b := range behaviors {
			r.entrants = append(r.entrants, entrant{b.name, run(b.behavior)})
		}
		return r.atLeast(0.75)
	}
	rows := []row{
		beside(row{name: "not reached, in memory", detail: local.String()}, local.inMemory),
		beside(row{name: "not reached, in the cluster", detail: remote.String()}, remote.inCluster),
		beside(l.row("not reached, on PostgreSQL 1 ms away"), func(b ...mailbox.Behavior) func(*meter) { return l.on(far, storedFlows(b)) }),
	}
	rows = append(rows, reachedRows(s, far)...)
	manyKeys := sync.OnceValue(func() []string { return texts(1_000_000, keyLength) })
	hourly := flowBehavior{"ThroughputBy", mailbox.ThroughputBy(task.AggregateID, neverReached, time.Hour)} // so that it remembers every key
	for _, b := range append([]flowBehavior{hourly}, behaviors[1:3]...) {
		rows = append(rows, row{name: "many keys, " + b.name, detail: fmt.Sprintf("%d messages, %d at once", few.messages, workers), floor: 0.5, rounds: 3, entrants: []entrant{
			{"100 keys", few.inMemory(b.behavior)},
			{"1,000,000 keys", func(m *meter) { many.keys = manyKeys(); many.inMemory(b.behavior)(m) }},
		}})
	}
	return rows
}

// summarizeFlows prints each entrant's rate, as a multiple of that of the first of its row.
func summarizeFlows(results []result) {
	fmt.Println("\nrate, as a multiple of that without the behaviour, of the limit, or of that with 100 keys")
	for _, r := range results {
		if first := r.entrants[0].name; first != withoutIt && first != theLimit && !strings.HasPrefix(first, "100 ") {
			continue
		}
		for i, e := range r.entrants[1:] {
			ratio := r.times[0] / r.times[i+1]
			fmt.Printf("  %-62s %6.2fx   floor %4gx, %s\n", r.name+", "+e.name, ratio, r.floor, verdict(ratio >= r.floor))
		}
	}
}

func byFlow() actors.TypeOption { return actors.FlowKey(task.AggregateID) }

// flowTraffic is one sender's tasks, whose keys come in a shuffled round.
type flowTraffic struct {
	messages, workers int
	keys              []string
	seed              uint64
}

func (t flowTraffic) String() string {
	return fmt.Sprintf("%d messages, %d at once, %d keys of %d B", t.messages, t.workers, len(t.keys), len(t.keys[0]))
}

// measure has the tasks of one system handled by some others, or by itself.
func (t flowTraffic) measure(ctx context.Context, m *meter, from *actors.System, to []*actors.System, behaviors []mailbox.Behavior) {
	var done sync.WaitGroup
	for _, sys := range to {
		must(actors.Handle(sys, "worker", func(context.Context, task) error { done.Done(); return nil },
			actors.WithMailbox(mailbox.Concurrent(t.workers)), actors.WithMailbox(behaviors...)))
	}
	order := rand.New(rand.NewPCG(t.seed, 0)).Perm(len(t.keys))
	keys := make([]string, len(order))
	for i, k := range order {
		keys[i] = strings.Clone(t.keys[k]) // side by side, as a sender has the key at hand
	}
	send := func(first, n int) {
		done.Add(n)
		spread(1, n, &done, func(i int) { ok(actors.Send(ctx, from, task{keys[i%len(keys)], int64(first + i)})) })
	}
	const warmUp = 2000
	send(1, warmUp)
	m.time(t.messages, func() { send(1+warmUp, t.messages) })
}

func (t flowTraffic) inMemory(behaviors ...mailbox.Behavior) func(*meter) {
	return withSystem(func(ctx context.Context, m *meter, sys *actors.System) {
		t.measure(ctx, m, sys, []*actors.System{sys}, behaviors)
	})
}

// inCluster sends from one node to two others.
func (t flowTraffic) inCluster(behaviors ...mailbox.Behavior) func(*meter) {
	return func(m *meter) {
		withCluster(3, func(ctx context.Context, nodes []*actors.System) { t.measure(ctx, m, nodes[0], nodes[1:], behaviors) })
	}
}

// withCluster gives use some nodes on loopback, which know tasks.
func withCluster(size int, use func(context.Context, []*actors.System)) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	cfg, nodes := cluster.Config{Secret: cluster.NewSecret()}, make([]*actors.System, size)
	for i := range nodes {
		nodes[i] = newSystem()
		ok(actors.Register[task](nodes[i], "task", byFlow()))
		cfg.Seeds = []string{must(cluster.Join(ctx, nodes[i], cfg)).Addr()}
	}
	use(ctx, nodes)
	for _, sys := range nodes {
		ok(sys.Close())
	}
}

// storedFlows is a handler of a stored type that has a flow key.
func storedFlows(behaviors []mailbox.Behavior) service {
	return ourService(func(ctx context.Context, n ourNode) func(task) {
		n.stores(byFlow())
		must(actors.Handle(n.sys, "worker", n.count, manyAtOnce(), actors.WithMailbox(behaviors...)))
		return func(t task) { ok(actors.Send(ctx, n.sys, t)) }
	})
}
