package cluster_test

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
)

func TestElevenNodesBroadcastAndAskEachOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		var heard check.Log[string]
		var nodes []*node
		for i := range 11 {
			n := c.start(strconv.Itoa(i))
			check.Must(actors.Subscribe(n.System, "news", func(_ context.Context, from string) error {
				heard.Add(from + ">" + n.Name())
				return nil
			}, actors.EveryNode()))
			check.Must(actors.Respond(n.System, "echo", func(_ context.Context, from string) (string, error) { return from + ">" + n.Name(), nil }))
			nodes = append(nodes, n)
		}
		var calls sync.WaitGroup
		var want []string
		for _, from := range nodes {
			calls.Go(func() { check.Equal(t, actors.Publish(bg, from.System, from.Name(), actors.Confirm()), nil) })
			for _, to := range nodes {
				want = append(want, from.Name()+">"+to.Name())
				calls.Go(func() { check.Equal(t, ask(from, from.Name(), actors.To(to.Name())), from.Name()+">"+to.Name()) })
			}
		}
		calls.Wait()
		check.Equal(t, slices.Sorted(slices.Values(heard.All())), slices.Sorted(slices.Values(want)))
	})
}

func TestEachSubscriptionNameGetsAMessageOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		a, b := c.pair()
		d := c.start("d")
		var shared, own, local check.Log[int]
		refs := []*actors.Ref[int]{
			check.Must(actors.Subscribe(b.System, "shared", record(&shared))),
			check.Must(actors.Subscribe(d.System, "shared", record(&shared))),
		}
		check.Must(actors.Subscribe(d.System, "own", record(&own)))
		check.Must(actors.Subscribe(a.System, "local", record(&local), actors.Local()))
		check.Must(actors.Subscribe(b.System, "local", record(&local), actors.Local()))
		for i := range 20 {
			check.OK(t, actors.Publish(bg, a.System, i, actors.Confirm()))
		}
		check.Equal(t, [3]int{shared.Len(), own.Len(), local.Len()}, [3]int{20, 20, 20})
		check.True(t, refs[0].Stats().Handled > 0 && refs[1].Stats().Handled > 0, "one node did all the work")
		check.OK(t, actors.Publish(bg, a.System, 0, actors.Confirm(), actors.To("b")))
		check.Equal(t, [3]int{shared.Len(), own.Len(), local.Len()}, [3]int{21, 20, 20})
		check.Equal(t, a.Node.Stats(), actors.Stats{Accepted: 41, Handled: 41})
	})
}

func TestAnyTargetedPrefersThisNodeThenTheLeastLoaded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		here := answerName[int](a)
		answerName[int](b)
		check.Equal(t, ask(a, 0), "a")
		here.Pause()
		check.OK(t, actors.Send(bg, a.System, 0))
		check.Equal(t, ask(a, 0), "b")
		here.Resume()
	})
}

func TestAKeyGoesToOneNodeFromEverySender(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		answerName[int](a)
		answerName[int](b)
		owners := map[string]bool{}
		for key := range 40 {
			byKey := actors.ByKey(strconv.Itoa(key))
			owner := ask(a, 0, byKey)
			check.Equal(t, ask(b, 0, byKey), owner)
			owners[owner] = true
		}
		check.Equal(t, owners, map[string]bool{"a": true, "b": true})
	})
}

func TestWhatCannotBeRoutedFailsAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		ref := answerName[int](b)
		check.Is(t, actors.Send(bg, a.System, 0, actors.To("nobody")), actors.ErrUnknownNode)
		check.Is(t, actors.Publish(bg, a.System, 0, actors.To("")), actors.ErrUnknownNode)
		check.Is(t, actors.Send(bg, b.System, 0, actors.To("a")), actors.ErrNoHandler)
		check.Is(t, actors.Send(bg, a.System, "other type"), actors.ErrNoHandler)
		check.OK(t, ref.Stop(bg))
		check.Is(t, actors.Send(bg, a.System, 0), actors.ErrNoHandler)
		check.OK(t, actors.Publish(bg, a.System, 0))
		check.Equal(t, a.System.Stats().Unrouted, 1)
		check.Equal(t, a.Node.Stats(), actors.Stats{})
	})
}

func TestKeysStayInOrderAsNodesJoinAndLeave(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, s := newCluster(t), newSequence(t)
		a, b := s.worker(c, "a"), s.worker(c, "b")
		stop := s.stream(a)
		s.progress("b")
		d := s.worker(c, "d")
		s.progress("d")
		check.OK(t, b.Close())
		s.progress("d")
		check.OK(t, d.Close())
		s.progress("a")
		stop()
		check.Equal(t, a.letters(), nil)
		eventually(t, func() []string { return slices.Sorted(slices.Values(a.events.All())) }, []string{"b joined", "b left", "d joined", "d left"})
	})
}

func TestABrokenConnectionLosesAndRepeatsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, s := newCluster(t), newSequence(t)
		a, b := c.start("a"), s.worker(c, "b")
		stop := s.stream(a)
		for i := range 12 {
			s.progress("b")
			c.Break([]*node{a, b}[i%2].Name())
		}
		stop()
	})
}

func TestTheOnlyHandlerRestartsOnAnotherNode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		a, b := c.pair()
		var got check.Log[int]
		check.Must(actors.Handle(b.System, "h", record(&got)))
		check.Must(actors.Subscribe(b.System, "s", record(&got)))
		check.OK(t, b.Close())
		late := c.start("late") // it has never seen the handler
		check.OK(t, errors.Join(actors.Send(bg, a.System, 1), actors.Publish(bg, late.System, 2)))
		d := c.start("d")
		check.Must(actors.Handle(d.System, "h", record(&got)))
		eventually(t, got.Len, 1)
		check.Must(actors.Subscribe(d.System, "s", record(&got)))
		check.OK(t, errors.Join(a.Close(), late.Close(), d.Close()))
		check.Equal(t, got.All(), []int{1, 2})
	})
}

func TestALeavingNodeFirstHandlesWhatWasSentToIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		var got check.Log[int]
		check.Must(actors.Handle(b.System, "h", record(&got), actors.WithMailbox(mailbox.Capacity(4))))
		for i := range 3000 {
			check.OK(t, actors.Send(bg, a.System, i, actors.To("b")))
		}
		check.OK(t, b.Close())
		check.Equal(t, got.Len(), 3000)
		check.OK(t, a.Close())
		check.Equal(t, a.Node.Stats(), actors.Stats{Accepted: 3000, Handled: 3000})
	})
}

func TestShutdownSendsWhatIsLeftOrReportsIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		var got check.Log[string]
		check.Must(actors.Handle(b.System, "h", record(&got)))
		check.Must(actors.Handle(b.System, "paused", nothing[int], actors.Paused()))
		check.OK(t, errors.Join(actors.Send(bg, a.System, "soon", actors.After(100*time.Millisecond)), actors.Send(bg, a.System, "now"),
			actors.Send(bg, a.System, "too late", actors.After(time.Hour)), actors.Send(bg, a.System, 1)))
		stop, _ := errors.AsType[*actors.StopError](a.Shutdown(within(t, 2*time.Second)))
		check.Equal(t, slices.Sorted(slices.Values(got.All())), []string{"now", "soon"})
		check.Equal(t, []any{stop.Letters[0].Message, stop.Letters[1].Message}, []any{1, "too late"})
		check.Is(t, stop.Letters[0].Err, actors.ErrOutcomeUnknown)
	})
}

func TestAFullMailboxSlowsOnlyItsOwnSenders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		a, b := c.start("a"), c.start("b", func(cfg *cluster.Config) { cfg.WindowMessages = 8 })
		answerName[string](b)
		var others check.Log[float64]
		check.Must(actors.Handle(a.System, "c", record(&others)))
		flooded, replies := make(chan struct{}), make(chan string, 1)
		full := check.Must(actors.Handle(a.System, "full", func(ctx context.Context, n int) error {
			if n == 0 {
				<-flooded
				reply, _ := actors.Request[string](ctx, a.System, "")
				replies <- reply
				<-flooded
			}
			return nil
		}, actors.WithMailbox(mailbox.Capacity(2))))
		for n := range 8 {
			check.OK(t, actors.Send(bg, b.System, n))
		}
		check.Is(t, actors.Send(within(t, 50*time.Millisecond), b.System, 8), actors.ErrMailboxFull, context.DeadlineExceeded)
		check.OK(t, actors.Send(bg, b.System, 1.5, actors.Confirm()))
		flooded <- struct{}{}
		check.Equal(t, <-replies, "b")
		check.Equal(t, full.Stats().Pending, 2)
		close(flooded)
		check.OK(t, actors.Send(bg, b.System, 9, actors.Confirm()))
		check.Equal(t, full.Stats(), actors.Stats{Accepted: 9, Handled: 9})
	})
}

func TestPeersLearnFiveThousandSubscriptions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		a, b := c.pair()
		for i := range 5000 {
			check.Must(actors.Subscribe(a.System, strconv.Itoa(i), nothing[int]))
		}
		for _, n := range []*node{b, c.start("late")} {
			check.OK(t, actors.Publish(within(t, time.Minute), n.System, 1, actors.Confirm()))
			check.Equal(t, n.Node.Stats().Handled, 5000)
		}
	})
}

type account struct {
	node   *node
	key    string
	events *check.Log[string]
}

func (a *account) Receive(ctx context.Context, _ numbered) error {
	return actors.Reply(ctx, a.node.Name())
}

func (a *account) OnStop(context.Context) error {
	a.events.Add(a.node.Name() + a.key)
	return nil
}

func TestEntitiesLiveOnTheirKeysNode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		var stops check.Log[string]
		host := func(name string) *node {
			n := c.start(name)
			check.Must(actors.Entities(n.System, "accounts", keyOf, func(_ context.Context, key string) (*account, error) {
				return &account{n, key, &stops}, nil
			}))
			return n
		}
		a, client := host("a"), c.start("client") // which does not know the key function
		for key := range 30 {
			check.Equal(t, ask(client, numbered{Key: strconv.Itoa(key)}), "a")
		}
		b := host("b")
		var moved []string
		for key := range 30 {
			m := numbered{Key: strconv.Itoa(key)}
			owner := ask(client, m)
			check.Equal(t, [2]string{ask(a, m), ask(b, m, actors.ByKey("ignored"))}, [2]string{owner, owner})
			if owner == "b" {
				moved = append(moved, "a"+m.Key)
			}
		}
		check.True(t, len(moved) > 0 && len(moved) < 30, "%d of 30 keys moved", len(moved))
		slices.Sort(moved)
		eventually(t, func() []string { return slices.Sorted(slices.Values(stops.All())) }, moved)
	})
}

type watcher struct{ got *check.Log[actors.Terminated] }

func (w watcher) Receive(_ context.Context, news actors.Terminated) error {
	w.got.Add(news)
	return nil
}

func TestAnExposedActorCanBeToldAskedAndWatched(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		create := func(context.Context) (*account, error) { return &account{b, "", new(check.Log[string])}, nil }
		own := check.Must(actors.Spawn[numbered](b.System, "open", create, actors.Exposed()))
		check.Must(actors.Spawn[numbered](b.System, "hidden", create))
		check.Is(t, check.Err(actors.Lookup[numbered](a.System, "b", "hidden")), actors.ErrNoHandler)
		check.Is(t, check.Err(actors.Lookup[numbered](a.System, "z", "open")), actors.ErrUnknownNode)
		check.Is(t, check.Err(actors.Lookup[int](a.System, "b", "open")), actors.ErrInvalid)

		ref := check.Must(actors.Lookup[numbered](a.System, "b", "open"))
		var got check.Log[actors.Terminated]
		check.Must(actors.Spawn[actors.Terminated](a.System, "watcher", func(ctx context.Context) (watcher, error) {
			return watcher{&got}, check.Err(actors.Watch(ctx, ref, func(t actors.Terminated) actors.Terminated { return t }))
		}))
		check.OK(t, ref.Tell(bg, numbered{}))
		check.Equal(t, check.Must(actors.Ask[string](bg, ref, numbered{})), "b")
		check.Is(t, ref.Stop(bg), actors.ErrInvalid)
		check.OK(t, own.Stop(bg))
		<-ref.Done()
		eventually(t, got.All, []actors.Terminated{{Name: "open"}})
		check.Is(t, ref.Tell(bg, numbered{}), actors.ErrStopped)
		check.Equal(t, own.Stats().Handled, 2)
	})
}
