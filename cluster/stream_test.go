package cluster_test

import (
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/decorators"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

// Consecutive messages share an envelope on the wire, and their acknowledgements share a frame.
// These tests check that each still has its own ID, place in line and outcome.

func upTo(n int) []int {
	numbers := make([]int, n)
	for i := range numbers {
		numbers[i] = i
	}
	return numbers
}

// backlog returns once all that a has published waits in the paused mailbox.
func backlog[T any](t *testing.T, a *node, to *actors.Ref[T], msgs []T) {
	t.Helper()
	to.Pause()
	check.Must(actors.PublishAll(bg, a.System, msgs))
	eventually(t, func() int64 { return to.Stats().Accepted }, int64(len(msgs)))
	to.Resume()
}

func TestEachMessageOfAStreamKeepsItsOwnIDAndSender(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		var kept check.Log[context.Context]
		check.Must(actors.Subscribe(b.System, "keep", func(ctx context.Context, _ int) error { kept.Add(ctx); return nil }))
		relay := check.Must(actors.Subscribe(a.System, "relay", func(ctx context.Context, _ string) error {
			return check.Err(actors.PublishAll(ctx, a.System, upTo(500)))
		}, actors.Local()))
		check.Must(actors.PublishAll(bg, a.System, upTo(500)))
		check.OK(t, relay.Tell(bg, "go"))
		eventually(t, kept.Len, 1000)
		ids := map[string]bool{}
		for i, ctx := range kept.All() {
			m := actors.MessageOf(ctx)
			ids[m.ID] = true
			check.Equal(t, m.Sender, []string{"", "relay"}[i/500])
		}
		check.Equal(t, len(ids), 1000)
	})
}

func TestAFailureInAStreamIsRetriedInPlaceAndThenDeadLettered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		var got check.Log[int]
		var ids check.Log[string]
		ref := check.Must(actors.Subscribe(b.System, "work", func(ctx context.Context, n int) error {
			got.Add(n)
			switch m := actors.MessageOf(ctx); {
			case n == 100 && m.Attempt == 1:
				panic("once")
			case n == 200:
				ids.Add(m.ID)
				return errBoom
			}
			return nil
		}, actors.WithSupervisor(supervisor.Retry(2, supervisor.Delays(time.Millisecond)))))
		backlog(t, a, ref, upTo(300))
		eventually(t, a.Node.Stats, actors.Stats{Accepted: 300, Handled: 299, Dead: 1})
		eventually(t, ref.Stats, actors.Stats{Accepted: 300, Handled: 299, Dead: 1})
		check.Equal(t, got.All(), slices.Sorted(slices.Values(append(upTo(300), 100, 200))))
		letter := b.letters()[0]
		check.Equal(t, letter.Message, any(200))
		check.Equal(t, ids.All(), []string{letter.ID, letter.ID})
	})
}

func TestAStreamIsAcknowledgedUpToItsRunningMessage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		l := newLatch()
		defer l.open()
		ref := check.Must(actors.Subscribe(b.System, "work", func(ctx context.Context, n int) error {
			if n == 10 {
				l.wait(ctx)
			}
			return nil
		}))
		backlog(t, a, ref, upTo(100))
		eventually(t, a.Node.Stats, actors.Stats{Accepted: 100, Handled: 10, Pending: 90})
	})
}

func TestAMessageOfAStreamIsNotAcknowledgedBeforeItsDetachedWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		l := newLatch()
		defer l.open()
		ref := check.Must(actors.Subscribe(b.System, "work", decorators.For[int]().FireAndForget(nil).MustBuild(func(ctx context.Context, n int) error {
			if n == 10 {
				l.wait(ctx)
				return errBoom
			}
			return nil
		})))
		backlog(t, a, ref, upTo(100))
		eventually(t, a.Node.Stats, actors.Stats{Accepted: 100, Handled: 99, Pending: 1})
		l.open()
		eventually(t, a.Node.Stats, actors.Stats{Accepted: 100, Handled: 99, Dead: 1})
		eventually(t, ref.Stats, actors.Stats{Accepted: 100, Handled: 99, Dead: 1})
		check.Equal(t, b.letters()[0].Message, any(10))
	})
}

func TestWhatIsLeftOfAStreamGoesToAnotherNode(t *testing.T) {
	for name, end := range map[string]func(*testCluster, *actors.Ref[int]){
		"a stop runs out of time": func(c *testCluster, ref *actors.Ref[int]) { _ = ref.Stop(within(c.t, 50*time.Millisecond)) },
		"the node is lost":        func(c *testCluster, _ *actors.Ref[int]) { c.Kill("b") },
	} {
		virtual(t, name, func(t *testing.T) {
			c := newCluster(t)
			a, b := c.pair()
			var stuck check.Log[string]
			ref := check.Must(actors.Subscribe(b.System, "work", func(ctx context.Context, n int) error {
				if n < 10 {
					return nil
				}
				stuck.Add(actors.MessageOf(ctx).ID)
				<-ctx.Done()
				return ctx.Err()
			}))
			backlog(t, a, ref, upTo(1000))
			eventually(t, func() int64 { return a.Node.Stats().Handled + int64(stuck.Len()) }, 11)
			var got check.Log[int]
			check.Must(actors.Subscribe(c.start("c").System, "work", func(ctx context.Context, n int) error {
				m := actors.MessageOf(ctx)
				check.True(t, m.Redelivered && (n == 10) == (m.ID == stuck.All()[0]), "%d came as %+v", n, m)
				return record(&got)(ctx, n)
			}))
			end(c, ref)
			eventually(t, a.Node.Stats, actors.Stats{Accepted: 1000, Handled: 1000})
			check.Equal(t, got.All(), upTo(1000)[10:])
			check.Equal(t, len(a.letters())+len(b.letters()), 0)
		})
	}
}

func TestTheSendersDeadLettersOfAStreamHoldItsMessages(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		check.Must(actors.Subscribe(b.System, "work", nothing[int], actors.Paused()))
		check.Must(actors.PublishAll(bg, a.System, upTo(600)))
		stop, ok := errors.AsType[*actors.StopError](a.Shutdown(within(t, 100*time.Millisecond)))
		check.True(t, ok, "Shutdown reported nothing")
		var got []int
		for _, letter := range stop.Letters {
			n, _ := letter.Message.(int)
			got = append(got, n)
		}
		check.Equal(t, got, upTo(600))
	})
}

func TestAMessageOfAStreamThatCannotBeDecodedKeepsItsBytes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		check.OK(t, errors.Join(actors.Register[int](a.System, "n"), actors.Register[int8](b.System, "n")))
		var got check.Log[int8]
		check.Must(actors.Subscribe(b.System, "work", record(&got)))
		check.Must(actors.PublishAll(bg, a.System, slices.Repeat(upTo(130), 20)))
		eventually(t, a.Node.Stats, actors.Stats{Accepted: 2600, Handled: 2560, Dead: 40})
		for i, n := range got.All() {
			check.Equal(t, int(n), i%128)
		}
		for i, letter := range b.letters() {
			raw, _ := letter.Message.(actors.Undecoded)
			check.Equal(t, string(raw.Body), strconv.Itoa(128+i%2))
		}
	})
}

func TestRandomStreamsArriveWholeAndInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for seed := range uint64(4) {
			random, c := rand.New(rand.NewPCG(seed, 0)), newCluster(t)
			a := c.start("a", func(cfg *cluster.Config) { cfg.WindowMessages = []int{100, 10_000}[seed%2] })
			b, other := c.start("b"), c.start("c")
			var logs [3]check.Log[string]
			subscribe := func(i int, on *node, opts ...actors.Option) {
				check.Must(actors.Subscribe(on.System, "s"+strconv.Itoa(i), func(_ context.Context, m *wrapperspb.StringValue) error {
					logs[i].Add(m.GetValue())
					return nil
				}, opts...))
			}
			subscribe(0, b, actors.WithMailbox(mailbox.Capacity(1+random.IntN(300))))
			subscribe(1, other, actors.EveryNode())
			subscribe(2, other, actors.WithMailbox(mailbox.Priorities(2)))
			var sent []string
			for i := range 3000 {
				text, opts := strconv.Itoa(i), []actors.SendOption(nil)
				switch random.IntN(200) {
				case 0:
					text = ""
				case 1, 2:
					text += strings.Repeat("x", random.IntN(5000))
				case 3:
					opts = append(opts, actors.Header("h", text))
				case 4:
					c.Break("a")
				}
				sent = append(sent, text)
				check.OK(t, actors.Publish(bg, a.System, wrapperspb.String(text), opts...))
			}
			eventually(t, a.Node.Stats, actors.Stats{Accepted: 9000, Handled: 9000})
			for i := range logs {
				check.True(t, slices.Equal(logs[i].All(), sent), "seed %d: subscription %d got other messages than were sent", seed, i)
			}
		}
	})
}

func TestTheEndOfALongStreamArrivesWithNothingBehindIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		var next atomic.Int64
		check.Must(actors.Subscribe(b.System, "count", func(_ context.Context, m *wrapperspb.Int64Value) error {
			check.Equal(t, m.GetValue(), next.Add(1)-1)
			return nil
		}))
		for sent := int64(0); sent < 100_000; {
			for range 9973 {
				check.OK(t, actors.Publish(bg, a.System, wrapperspb.Int64(sent)))
				sent++
			}
			eventually(t, a.Node.Stats, actors.Stats{Accepted: sent, Handled: sent})
		}
	})
}

func TestAStreamGivesBackAllItsRoomInTheWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		// A message also has a byte for its parts, two for its serial, and one for the length of its sender.
		a, b := c.start("a", func(cfg *cluster.Config) { cfg.WindowBytes = 1000 * (len("7relay") + 4) }), c.start("b")
		ref := check.Must(actors.Subscribe(b.System, "work", nothing[int]))
		relay := check.Must(actors.Subscribe(a.System, "relay", func(ctx context.Context, _ string) error {
			return check.Err(actors.PublishAll(ctx, a.System, slices.Repeat([]int{7}, 3000)))
		}, actors.Local()))
		check.OK(t, relay.Tell(bg, "go", actors.Confirm()))
		eventually(t, a.Node.Stats, actors.Stats{Accepted: 3000, Handled: 3000})
		ref.Pause()
		check.OK(t, relay.Tell(bg, "go"))
		eventually(t, func() int64 { return ref.Stats().Pending }, 1000)
		check.Equal(t, a.Node.Stats().Pending, 1000)
		ref.Resume()
	})
}

// knot is a value that its unmarshaler makes point to itself.
type knot struct {
	n    int
	self *knot
}

func (k *knot) MarshalJSON() ([]byte, error) { return json.Marshal(k.n) }

func (k *knot) UnmarshalJSON(data []byte) error {
	k.self = k
	return json.Unmarshal(data, &k.n)
}

func TestWhatAnUnmarshalerHasFilledInStaysAsItIs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		var got check.Log[int]
		ref := check.Must(actors.Subscribe(b.System, "work", func(_ context.Context, k knot) error { got.Add(k.self.n); return nil }))
		knots := make([]knot, 200)
		for i := range knots {
			knots[i].n = i
		}
		backlog(t, a, ref, knots)
		eventually(t, got.Len, 200)
		check.Equal(t, got.All(), upTo(200))
	})
}

func TestRequestsAreAnsweredAcrossBrokenConnections(t *testing.T) {
	c := newCluster(t)
	a, b := c.start("a"), c.start("b")
	check.Must(actors.Respond(b.System, "double", func(_ context.Context, n int) (int, error) { return 2 * n, nil }))
	for n := range 2000 {
		if n%500 == 250 {
			b.BreakConnections()
		}
		check.Equal(t, check.Must(actors.Request[int](bg, a.System, n)), 2*n)
	}
}

// mailboxes are two kinds of mailbox that must treat a stream alike.
var mailboxes = map[string]actors.Option{
	"in order":   actors.WithMailbox(mailbox.Capacity(1000)),
	"priorities": actors.WithMailbox(mailbox.Priorities(2)),
}

func TestAHandlerThatAStopHasDisownedCannotAcknowledge(t *testing.T) {
	const subscriptions = 20
	for name, withMailbox := range mailboxes {
		virtual(t, name, func(t *testing.T) {
			a, b := newCluster(t).pair()
			var running atomic.Int64
			for i := range subscriptions {
				check.Must(actors.Subscribe(b.System, "s"+strconv.Itoa(i), func(ctx context.Context, n int) error {
					if n == 0 {
						running.Add(1)
					}
					<-ctx.Done()
					return nil // with its work undone
				}, withMailbox))
			}
			check.Must(actors.PublishAll(bg, a.System, upTo(500)))
			eventually(t, running.Load, subscriptions)
			eventually(t, func() int64 { return b.System.Stats().Ledger.Accepted }, 500*subscriptions)
			_ = b.Shutdown(within(t, 100*time.Millisecond))
			_ = a.Shutdown(within(t, 100*time.Millisecond))
			check.True(t, a.Node.Stats().Handled == 0, "sender: %v; receiver: %v", a.Node.Stats(), b.System.Stats().Ledger)
		})
	}
}

func TestARetryOfDetachedWorkHoldsTheRestOfAStream(t *testing.T) {
	for name, withMailbox := range mailboxes {
		virtual(t, name, func(t *testing.T) {
			a, b := newCluster(t).pair()
			second, proceed := make(chan struct{}), make(chan struct{})
			failLater := decorators.For[int]().FireAndForget(nil).MustBuild(func(context.Context, int) error {
				<-second
				return errBoom
			})
			var got check.Log[int]
			ref := check.Must(actors.Subscribe(b.System, "work", func(ctx context.Context, n int) error {
				switch got.Add(n); n {
				case 0:
					return failLater(ctx, n)
				case 1:
					close(second)
					<-proceed
				}
				return nil
			}, withMailbox, actors.WithSupervisor(supervisor.Retry(2, supervisor.Delays(time.Hour)))))
			backlog(t, a, ref, upTo(100))
			<-second
			time.Sleep(200 * time.Millisecond) // for 0 to fail, and begin its wait
			close(proceed)
			time.Sleep(200 * time.Millisecond)
			check.True(t, got.Len() == 2, "%d messages started, though the first waits for a retry", got.Len())
		})
	}
}

func TestInstancesTakeTurnsWhileAnotherSubscriptionIsAway(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		a, b := c.pair()
		other, away := c.start("c"), c.start("d")
		refs := []*actors.Ref[int]{
			check.Must(actors.Subscribe(b.System, "work", nothing[int])),
			check.Must(actors.Subscribe(other.System, "work", nothing[int])),
		}
		check.Must(actors.Subscribe(away.System, "audit", nothing[int]))
		check.OK(t, away.Close())
		for n := range int64(40) {
			check.OK(t, actors.Publish(bg, a.System, int(n)))
			eventually(t, func() int64 { return a.Node.Stats().Handled }, n+1)
		}
		x, y := refs[0].Stats().Handled, refs[1].Stats().Handled
		check.True(t, min(x, y) >= 10, "the two instances got %d and %d", x, y)
	})
}
