package main

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/mailroom/mailroom/actors"
)

// requestLimit is the time limit of a peer's request. Ours have their default limit.
const requestLimit = time.Minute

// sizes draws the sizes of the rows from a seed.
type sizes struct{ *rand.Rand }

func (s sizes) between(low, high int) int { return low + s.IntN(high-low+1) }

// about returns a number within a fifth of n.
func (s sizes) about(n int) int { return s.between(n-n/5, n+n/5) }

// shapeRows returns the traffic shapes. Each has Mailroom, one peer, and the floor of their ratio.
func shapeRows(seed uint64) []row {
	s := sizes{rand.New(rand.NewPCG(seed, 0))}
	return []row{
		tell(s).atLeast(3),
		publish(s).atLeast(2),
		request(s).atLeast(1),
		tellWithHeader(s).atLeast(1),
		entitySends(s).atLeast(1),
		entityRequests(s).atLeast(1),
		ring(s).atLeast(1),
		spawnAndStop(s).atLeast(0.7),
		workerPool(s).atLeast(0.5),
	}
}

// summarizeRatios prints each ratio to the row's fastest peer beside its floor, their geometric mean, and the worst.
func summarizeRatios(results []result) {
	var bars []bar
	for _, r := range results {
		if peers := barsOf(r); len(peers) > 0 {
			b := slices.MinFunc(peers, byRatio)
			if len(bars) == 0 {
				fmt.Println("\nour rate, as a multiple of the faster peer's")
			}
			bars = append(bars, b)
			fmt.Printf("  %-40s %6.2fx   floor %3gx, %s\n", b.work, b.ratio, r.floor, verdict(b.ratio >= r.floor))
		}
	}
	if len(bars) == 0 {
		return
	}
	logs := 0.0
	for _, b := range bars {
		logs += math.Log(b.ratio)
	}
	worst := slices.MinFunc(bars, byRatio)
	fmt.Printf("  %-40s %6.2fx\n", fmt.Sprintf("geometric mean of %d", len(bars)), math.Exp(logs/float64(len(bars))))
	fmt.Printf("  %-40s %6.2fx   %s\n", "worst row", worst.ratio, worst.work)
}

func tell(s sizes) row {
	n, senders := s.about(1_000_000), s.between(1, 4)
	var done sync.WaitGroup
	return row{name: "tell", detail: fmt.Sprintf("%d messages, %d sending", n, senders), entrants: []entrant{
		{"mailroom", withSystem(func(ctx context.Context, m *meter, sys *actors.System) {
			ref := spawn[message](sys, "count", newCounter(n, &done))
			m.time(n, func() { spread(senders, n, &done, func(i int) { ok(ref.Tell(ctx, message{A: int64(i)})) }) })
		})},
		{"protoactor", func(m *meter) {
			root := newProtoactor().Root
			pid := root.Spawn(newCounter(n, &done).props())
			m.time(n, func() { spread(senders, n, &done, func(i int) { root.Send(pid, message{A: int64(i)}) }) })
		}},
	}}
}

func publish(s sizes) row {
	subscribers := s.between(3, 8)
	n := s.about(1_000_000) / subscribers
	var done sync.WaitGroup
	measure := func(m *meter, send func(i int)) { m.time(n*subscribers, func() { spread(1, n, &done, send) }) }
	return row{name: "publish", detail: fmt.Sprintf("%d messages to %d subscribers, per delivery", n, subscribers), entrants: []entrant{
		{"mailroom", withSystem(func(ctx context.Context, m *meter, sys *actors.System) {
			for i := range subscribers {
				must(actors.Subscribe(sys, strconv.Itoa(i), newCounter(n, &done).Receive))
			}
			measure(m, func(i int) { ok(actors.Publish(ctx, sys, message{A: int64(i)})) })
		})},
		{"protoactor event stream", func(m *meter) {
			sys := newProtoactor()
			for range subscribers {
				pid := sys.Root.Spawn(newCounter(n, &done).props())
				sys.EventStream.Subscribe(func(event any) { sys.Root.Send(pid, event) }) // to an actor, as ours go
			}
			measure(m, func(i int) { sys.EventStream.Publish(message{A: int64(i)}) })
		}},
	}}
}

func request(s sizes) row {
	n := s.about(50_000)
	measure := func(m *meter, ask func(message) message) {
		m.time(n, func() {
			for i := range int64(n) {
				expect("the reply", ask(message{A: i}).A, i)
			}
		})
	}
	return row{name: "request", detail: fmt.Sprintf("%d requests, 1 calling", n), entrants: []entrant{
		{"mailroom", withSystem(func(ctx context.Context, m *meter, sys *actors.System) {
			must(actors.Respond(sys, "echo", func(_ context.Context, msg message) (message, error) { return msg, nil }))
			measure(m, func(msg message) message { return must(actors.Request[message](ctx, sys, msg)) })
		})},
		{"protoactor future", func(m *meter) {
			root := newProtoactor().Root
			pid := root.Spawn(propsOf(func(ctx actor.Context, msg message) { ctx.Respond(msg) }))
			measure(m, func(msg message) message {
				reply, _ := must(root.RequestFuture(pid, msg, requestLimit).Result()).(message)
				return reply
			})
		}},
	}}
}

// tellWithHeader times carrying a header. Both handlers read one in a thousand, to check that they arrive.
func tellWithHeader(s sizes) row {
	const name, readEvery = "request-id", 1000
	n, length := s.about(300_000), s.between(8, 64)
	var done sync.WaitGroup
	return row{name: "tell with a header", detail: fmt.Sprintf("%d messages, each with its own value of %d B", n, length), entrants: []entrant{
		{"mailroom", withSystem(func(ctx context.Context, m *meter, sys *actors.System) {
			values, c := texts(n, length), newCounter(n, &done)
			ref := spawn[message](sys, "count", receiver[message](func(ctx context.Context, msg message) error {
				if msg.A%readEvery == 0 {
					expect("the header", actors.MessageOf(ctx).Headers[name], values[msg.A])
				}
				c.count()
				return nil
			}))
			m.time(n, func() {
				spread(1, n, &done, func(i int) { ok(ref.Tell(ctx, message{A: int64(i)}, actors.Header(name, values[i]))) })
			})
		})},
		{"protoactor envelope", func(m *meter) {
			values, c, root := texts(n, length), newCounter(n, &done), newProtoactor().Root
			pid := root.Spawn(propsOf(func(ctx actor.Context, msg message) {
				if msg.A%readEvery == 0 {
					expect("the header", ctx.MessageHeader().Get(name), values[msg.A])
				}
				c.count()
			}))
			m.time(n, func() {
				spread(1, n, &done, func(i int) {
					envelope := actor.WrapEnvelope(message{A: int64(i)})
					envelope.SetHeader(name, values[i])
					root.Send(pid, envelope)
				})
			})
		}},
	}}
}

// ring passes one token round. The token counts its hops.
func ring(s sizes) row {
	const members = 100
	hops := s.about(200_000)
	var done sync.WaitGroup
	measure := func(m *meter, start func(message)) {
		done.Add(1)
		m.time(hops, func() {
			start(message{A: 1})
			done.Wait()
		})
	}
	return row{name: "ring", detail: fmt.Sprintf("1 token, %d hops round %d actors", hops, members), entrants: []entrant{
		{"mailroom", withSystem(func(ctx context.Context, m *meter, sys *actors.System) {
			refs := make([]*actors.Ref[message], members)
			for i := range refs {
				refs[i] = spawn[message](sys, strconv.Itoa(i), receiver[message](func(ctx context.Context, token message) error {
					if token.A == int64(hops) {
						done.Done()
					} else {
						ok(refs[(i+1)%members].Tell(ctx, message{A: token.A + 1}))
					}
					return nil
				}))
			}
			measure(m, func(token message) { ok(refs[0].Tell(ctx, token)) })
		})},
		{"protoactor", func(m *meter) {
			root, pids := newProtoactor().Root, make([]*actor.PID, members)
			for i := range pids {
				pids[i] = root.Spawn(propsOf(func(ctx actor.Context, token message) {
					if token.A == int64(hops) {
						done.Done()
					} else {
						ctx.Send(pids[(i+1)%members], message{A: token.A + 1})
					}
				}))
			}
			measure(m, func(token message) { root.Send(pids[0], token) })
		}},
	}}
}

// spawnAndStop waits for each named actor to handle its message and stop, before it starts the next.
func spawnAndStop(s sizes) row {
	n, length := s.about(20_000), s.between(8, 24)
	var done sync.WaitGroup
	measure := func(m *meter, live func(name string)) {
		names := texts(n, length)
		m.time(n, func() { spread(1, n, &done, func(i int) { live(names[i]) }) })
	}
	return row{name: "spawn, one message, stop", detail: fmt.Sprintf("%d actors, with names of %d B", n, length), entrants: []entrant{
		{"mailroom", withSystem(func(ctx context.Context, m *meter, sys *actors.System) {
			c := newCounter(n, &done)
			create := func(context.Context) (*counter, error) { return c, nil }
			measure(m, func(name string) {
				ref := must(actors.Spawn[message](sys, name, create))
				ok(ref.Tell(ctx, message{}))
				ok(ref.Stop(ctx))
			})
		})},
		{"protoactor", func(m *meter) {
			root, props := newProtoactor().Root, newCounter(n, &done).props()
			measure(m, func(name string) {
				pid := must(root.SpawnNamed(props, name))
				root.Send(pid, message{})
				ok(root.PoisonFuture(pid).Wait())
			})
		}},
	}}
}
