package main

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
)

const (
	listeners   = 100_000
	liveTopics  = 10_000
	churnTarget = 20_000 // listeners a second
)

func listenRows() []row {
	topics := texts(liveTopics, 10)
	crowd := fmt.Sprintf("%d on %d topics", listeners, liveTopics)
	return []row{
		{name: "idle listeners", detail: crowd + ", after a message each", rounds: 1, entrants: []entrant{
			{"mailroom, one context", idleListeners(topics, false)}, {"mailroom, a context each", idleListeners(topics, true)},
		}},
		{name: "listeners come and go", detail: "three nodes, beside " + crowd, rounds: 3, entrants: []entrant{
			{"mailroom, on known topics", churn(topics, topics)}, {"mailroom, each on a new topic", churn(topics, texts(listeners, 12))},
		}},
		fanOutRow("fan-out, topics in turn", crowd, topics, 1),
		fanOutRow("fan-out, bursts of 10", crowd, topics, 10),
	}
}

func summarizeListeners(results []result) {
	for _, r := range results {
		for i, e := range r.entrants {
			if r.floor == 0 && r.times[i] > 0 {
				rate := float64(time.Second) / r.times[i]
				fmt.Printf("\n  %-40s %6.0f a second   floor %d, %s", e.name, rate, churnTarget, verdict(rate >= churnTarget))
			}
		}
	}
	fmt.Println()
	summarizeRatios(results)
}

// idleListeners does not count the contexts themselves, but does count what a context keeps for a listener.
func idleListeners(topics []string, haveOwnContexts bool) func(*meter) {
	return withSystem(func(ctx context.Context, m *meter, sys *actors.System) {
		contexts := make([]context.Context, listeners)
		for i := range contexts {
			if contexts[i] = ctx; haveOwnContexts {
				own, cancel := context.WithCancel(ctx)
				defer cancel()
				contexts[i] = own
			}
		}
		var done sync.WaitGroup
		hear := func(context.Context, message) error { done.Done(); return nil }
		m.footprint(listeners, func() {
			done.Add(listeners)
			for i, ctx := range contexts {
				must(actors.Listen(ctx, sys, topics[i%len(topics)], hear))
			}
			for _, topic := range topics {
				ok(actors.Publish(ctx, sys, message{}, actors.OnTopic(topic)))
			}
			done.Wait()
		})
		runtime.KeepAlive(contexts)
	})
}

// withNodes gives use so many systems that have joined each other.
func withNodes(n int, use func(context.Context, []*actors.System)) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	cfg, nodes := cluster.Config{Secret: cluster.NewSecret()}, make([]*actors.System, n)
	for i := range nodes {
		nodes[i] = newSystem()
		cfg.Seeds = []string{must(cluster.Join(ctx, nodes[i], cfg)).Addr()}
	}
	use(ctx, nodes)
	for _, sys := range nodes {
		ok(sys.Close())
	}
}

// connecting is how many connections are being set up at once.
const connecting = 256

// churn times listeners that each start, and are then cancelled and waited for, on all the nodes.
func churn(standing, passing []string) func(*meter) {
	return func(m *meter) {
		withNodes(3, func(ctx context.Context, nodes []*actors.System) {
			var done sync.WaitGroup
			hear := func(context.Context, packet) error { return nil }
			spread(connecting, listeners, &done, func(i int) { must(actors.Listen(ctx, nodes[i%3], standing[i%len(standing)], hear)) })
			m.time(listeners, func() {
				spread(connecting, listeners, &done, func(i int) {
					own, cancel := context.WithCancel(context.Background())
					ref := must(actors.Listen(own, nodes[i%3], passing[i%len(passing)], hear))
					cancel()
					<-ref.Done()
				})
			})
		})
	}
}

// fanOut is a publisher, and the listeners of another node. Each listener has a counter of its own.
type fanOut func(topics []string, newCounter func() *counter, use func(publish func(topic string, p packet)))

// fanOutRow times each delivery. Every topic gets 10 messages of 100 B, so many in a row.
func fanOutRow(name, detail string, topics []string, burst int) row {
	const each = 10
	over := func(f fanOut) func(*meter) {
		return func(m *meter) {
			var done sync.WaitGroup
			f(topics, func() *counter { return newCounter(each, &done) }, func(publish func(string, packet)) {
				p := newPacket(100)
				m.time(each*listeners, func() {
					spread(1, each*len(topics), &done, func(i int) { publish(topics[i/burst%len(topics)], p) })
				})
			})
		}
	}
	return row{name: name, detail: detail, floor: 1, rounds: 5, entrants: []entrant{
		{"mailroom, encrypted", over(mailroomFanOut)}, {"core NATS", over(natsFanOut)},
	}}
}

func mailroomFanOut(topics []string, newCounter func() *counter, use func(func(string, packet))) {
	withNodes(2, func(ctx context.Context, nodes []*actors.System) {
		spread(connecting, listeners, new(sync.WaitGroup), func(i int) {
			c := newCounter()
			must(actors.Listen(ctx, nodes[1], topics[i%len(topics)], func(context.Context, packet) error { c.count(); return nil }))
		})
		use(func(topic string, p packet) { ok(actors.Publish(ctx, nodes[0], p, actors.OnTopic(topic))) })
	})
}

// natsFanOut has a subscription for each listener, all on one connection.
func natsFanOut(topics []string, newCounter func() *counter, use func(func(string, packet))) {
	url, stop := startNATS("")
	defer stop()
	from, to := must(nats.Connect(url)), must(nats.Connect(url))
	defer from.Close()
	defer to.Close()
	for i := range listeners {
		c := newCounter()
		must(to.Subscribe(topics[i%len(topics)], func(m *nats.Msg) {
			ok(proto.Unmarshal(m.Data, new(anypb.Any)))
			c.count()
		}))
	}
	ok(to.FlushTimeout(time.Minute))
	use(func(topic string, p packet) { ok(from.Publish(topic, must(proto.Marshal(p)))) })
}
