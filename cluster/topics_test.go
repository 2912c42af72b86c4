package cluster_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
)

// audience is a listener, and what it has heard.
type audience struct {
	*actors.Ref[int]
	heard check.Log[int]
}

func (n *node) listen(topic string, opts ...actors.Option) *audience {
	a := new(audience)
	a.Ref = check.Must(actors.Listen(bg, n.System, topic, record(&a.heard), opts...))
	return a
}

// publishOn also checks that nothing keeps the publisher waiting.
func (n *node) publishOn(t *testing.T, topic string, msgs ...int) {
	t.Helper()
	began := time.Now()
	check.OK(t, check.Err(actors.PublishAll(bg, n.System, msgs, actors.OnTopic(topic))))
	check.Equal(t, time.Since(began), 0)
}

func smallTopicWindow(c *cluster.Config) { c.WindowBytes = 4 << 10 }

var dropsOldest = actors.WithMailbox(mailbox.WhenFull(mailbox.DropOldest))

func TestATopicCrossesOnceToEachNodeThatListens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		a, b, other := c.start("a"), c.start("b"), c.start("c")
		local, elsewhere := b.listen("room", actors.Local()), other.listen("hall")
		other.listen("room", actors.Local())
		check.Must(actors.Listen(bg, other.System, "room", nothing[string]))
		listeners := []*audience{a.listen("room"), b.listen("room")}
		began := time.Now()
		listeners = append(listeners, b.listen("room"))
		check.Equal(t, time.Since(began), 0) // a second needs no announcement

		a.publishOn(t, "room", upTo(100)...)
		a.publishOn(t, "nobody", 1)
		time.Sleep(time.Second)
		check.Equal(t, a.Node.Stats(), actors.Stats{Accepted: 100, Handled: 100})
		for _, l := range listeners {
			check.Equal(t, l.heard.All(), upTo(100))
			check.OK(t, l.Stop(bg))
		}
		check.Equal(t, local.heard.Len()+elsewhere.heard.Len(), 0)
		time.Sleep(time.Second)
		a.publishOn(t, "room", 1)
		check.Equal(t, a.Node.Stats().Accepted, 100)

		var got check.Log[actors.Message]
		check.Must(actors.Listen(bg, b.System, "room", func(ctx context.Context, _ int) error { got.Add(actors.MessageOf(ctx)); return nil }))
		check.OK(t, actors.Publish(bg, a.System, 1, actors.OnTopic("room"), actors.ID("i"), actors.ByKey("k"), actors.Header("h", "v")))
		check.OK(t, a.Close()) // which sends what it has
		synctest.Wait()
		check.Equal(t, got.All(), []actors.Message{{ID: "i", Key: "k", Headers: map[string]string{"h": "v"}, Attempt: 1}})
	})
}

func TestTopicsAreKnownOnceListenOrJoinHasReturned(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const topics = 400 // whose names fill several frames
		name := func(i int) string { return fmt.Sprintf("%0400d", i) }
		c := newCluster(t)
		a := c.system("a")
		early := a.listen("early")
		c.join(a)
		b := c.start("b")
		c.start("d")
		listeners, began := make([]*audience, topics), time.Now()
		var all sync.WaitGroup
		for i := range listeners {
			all.Go(func() {
				listeners[i] = a.listen(name(i))
				b.publishOn(t, name(i), 1)
			})
		}
		all.Wait()
		check.True(t, time.Since(began) < 10*time.Millisecond, "the announcements were not shared, and took %v", time.Since(began))

		late := c.start("c")
		late.publishOn(t, "early", 2)
		for i := range listeners {
			late.publishOn(t, name(i), 2)
		}
		time.Sleep(time.Second)
		check.Equal(t, early.heard.All(), []int{2})
		for _, l := range listeners {
			check.Equal(t, slices.Sorted(slices.Values(l.heard.All())), []int{1, 2})
		}
	})
}

func TestTheListenersOfANodeThatHasGoneLeaveNoLetters(t *testing.T) {
	for name, end := range map[string]func(*testCluster){
		"killed":  func(c *testCluster) { c.Kill("b") },
		"crashed": func(c *testCluster) { c.Crash("b") },
		"left":    func(c *testCluster) { check.OK(c.t, c.Leave("b")) },
	} {
		virtual(t, name, func(t *testing.T) {
			c := newCluster(t)
			a, b := c.pair()
			stays := a.listen("room")
			var gone *audience
			for range 50 {
				gone = b.listen("room")
			}
			end(c)
			<-gone.Done()
			a.publishOn(t, "room", upTo(20)...)
			time.Sleep(15 * time.Second)
			before := a.Node.Stats()
			check.Equal(t, before, actors.Stats{Accepted: before.Accepted, Dropped: before.Accepted})
			a.publishOn(t, "room", 20)
			synctest.Wait()
			check.Equal(t, a.Node.Stats(), before)
			check.Equal(t, len(a.letters())+len(b.letters()), 0)
			check.Equal(t, stays.heard.All(), upTo(21))
		})
	}
}

func TestAFrozenNodeBlocksNobodyAndLearnsWhatItMissed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		a, b := c.start("a", smallTopicWindow), c.start("b")
		strict, lenient, quiet := b.listen("room"), b.listen("room", dropsOldest), b.listen("hall")
		c.Freeze("b")
		a.publishOn(t, "room", upTo(200)...)
		time.Sleep(time.Second)
		c.Thaw("b")
		<-strict.Done()
		check.Is(t, strict.Err(), actors.ErrMissed)
		check.Says(t, strict.Err(), `"room"`, `node "a"`)
		time.Sleep(time.Second)

		again, sent := b.listen("room"), int(a.Node.Stats().Handled)
		a.publishOn(t, "room", 200)
		a.publishOn(t, "hall", 1)
		time.Sleep(time.Second)
		check.True(t, sent > 0 && sent < 200, "%d fitted in the window", sent)
		check.True(t, slices.Equal(strict.heard.All(), upTo(strict.heard.Len())), "it went on past a gap: %v", strict.heard.All())
		check.Equal(t, [][]int{lenient.heard.All(), again.heard.All(), quiet.heard.All()}, [][]int{append(upTo(sent), 200), {200}, {1}})
	})
}

func TestAfterAPartitionOnlyTheListenersThatMissedSomethingEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		a, b := c.pair()
		early, late, quiet, stopped, across := b.listen("early"), b.listen("late"), b.listen("quiet"), b.listen("stopped"), a.listen("early")

		c.Partition("b") // too short to lose the session
		a.publishOn(t, "quiet", 1)
		time.Sleep(2 * time.Second)
		c.Heal()
		c.Break("b")
		eventually(t, quiet.heard.All, []int{1})

		c.Partition("b")
		a.publishOn(t, "early", 1)
		time.Sleep(30 * time.Second)
		check.Equal(t, a.names(), "a")
		a.publishOn(t, "late", 1)
		check.OK(t, stopped.Stop(bg))
		meanwhile := b.listen("meanwhile")
		c.Heal()
		for _, l := range []*audience{early, late} {
			<-l.Done()
			check.Is(t, l.Err(), actors.ErrMissed)
		}
		time.Sleep(5 * time.Second)
		before := a.Node.Stats().Accepted
		for _, topic := range []string{"quiet", "meanwhile", "stopped", "late"} {
			a.publishOn(t, topic, 2)
		}
		b.publishOn(t, "early", 2)
		time.Sleep(time.Second)
		check.Equal(t, a.Node.Stats().Accepted-before, 2)
		check.Equal(t, [][]int{quiet.heard.All(), meanwhile.heard.All(), across.heard.All()}, [][]int{{1, 2}, {2}, {1, 2}})
		check.Equal(t, len(a.letters())+len(b.letters()), 0)
	})
}

func TestOnlyAListenerThatAsksHoldsUpAnotherNodesPublisher(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		a, b := c.start("a", smallTopicWindow), c.start("b")
		waits := actors.WithMailbox(mailbox.Capacity(2), mailbox.WhenFull(mailbox.Wait))
		beside, waiting, other := b.listen("room"), b.listen("room", waits, actors.Paused()), b.listen("other", waits)
		slow, quick := b.listen("hall", actors.Paused(), actors.WithMailbox(mailbox.Capacity(2))), b.listen("hall")
		published := make(chan error, 1)
		go func() { published <- check.Err(actors.PublishAll(bg, a.System, upTo(200), actors.OnTopic("room"))) }()
		time.Sleep(time.Second)
		a.publishOn(t, "hall", upTo(5)...)
		a.publishOn(t, "other", 1)
		time.Sleep(time.Second)
		check.Equal(t, len(published), 0)
		check.Is(t, slow.Err(), actors.ErrMissed)
		check.Equal(t, [][]int{quick.heard.All(), other.heard.All()}, [][]int{upTo(5), {1}})

		waiting.Resume()
		check.OK(t, <-published)
		time.Sleep(time.Second)
		check.Equal(t, [][]int{waiting.heard.All(), beside.heard.All()}, [][]int{upTo(200), upTo(200)})

		waiting.Pause()
		check.Is(t, check.Err(actors.PublishAll(within(t, time.Second), a.System, upTo(200), actors.OnTopic("room"))), actors.ErrMailboxFull, context.DeadlineExceeded)
		<-beside.Done()
		check.Is(t, beside.Err(), actors.ErrMissed)
		eventually(t, func() bool { return a.settled() && b.settled() }, true)
		check.Equal(t, len(a.letters())+len(b.letters()), 0)
	})
}

func TestListenersFollowTheirTypesRegistration(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type lossy struct{ hidden int }
		a, b := newCluster(t).pair()
		check.Is(t, check.Err(actors.Listen(bg, b.System, "room", nothing[lossy])), actors.ErrInvalid)
		check.Must(actors.Listen(bg, b.System, "room", nothing[lossy], actors.Local()))
		check.OK(t, actors.Publish(bg, b.System, lossy{1}, actors.OnTopic("room")))

		l := b.listen("room")
		check.OK(t, errors.Join(actors.Register[int](b.System, "count"), actors.Register[string](a.System, "count")))
		time.Sleep(time.Second)
		check.OK(t, actors.Publish(bg, a.System, "no number", actors.OnTopic("room")))
		<-l.Done()
		check.Is(t, l.Err(), actors.ErrMissed)
		check.Says(t, l.Err(), "decoding a count")
		check.Equal(t, len(a.letters())+len(b.letters()), 0)
	})
}

func TestAListenerThatAPublisherDidNotKnowOfIsEnded(t *testing.T) {
	run := func(name string, keepsQuiet bool, fault func(t *testing.T, c *testCluster, p *node, listen func())) {
		virtual(t, name, func(t *testing.T) {
			c := newCluster(t)
			c.start("x")
			p, l := c.start("p"), c.start("l")
			time.Sleep(4 * time.Second)
			var strict, lenient, quiet *audience
			fault(t, c, p, func() { strict, lenient, quiet = l.listen("room"), l.listen("room", dropsOldest), l.listen("hall") })
			c.Heal()
			time.Sleep(20 * time.Second)
			check.Is(t, strict.Err(), actors.ErrMissed)
			check.OK(t, lenient.Err())
			check.Equal(t, quiet.Err() == nil, keepsQuiet)
		})
	}
	run("it was silent during Listen", true, func(t *testing.T, c *testCluster, p *node, listen func()) {
		c.Cut("p", "l")
		listen()
		p.publishOn(t, "room", 1)
	})
	run("it joined during a partition", true, func(t *testing.T, c *testCluster, _ *node, listen func()) {
		listen()
		c.Partition("l")
		time.Sleep(15 * time.Second)
		c.start("new").publishOn(t, "room", 1)
	})
	run("it left during a partition", false, func(t *testing.T, c *testCluster, p *node, listen func()) {
		listen()
		c.Partition("l")
		time.Sleep(15 * time.Second)
		p.publishOn(t, "room", 1)
		check.OK(t, c.Leave("p"))
		c.start("p")
	})
	virtual(t, "the news was held up", func(t *testing.T) {
		c := newCluster(t)
		p, l := c.pair()
		c.Cut("a", "b")
		strict := l.listen("room")
		p.publishOn(t, "room", 1)
		c.Heal()
		time.Sleep(20 * time.Second)
		check.Is(t, strict.Err(), actors.ErrMissed)
	})
}

func TestJoinsDeploysAndADeadMemberEndNoListener(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		c.Delay(time.Millisecond, time.Millisecond)
		x, p := c.start("x"), c.start("p")
		p.publishOn(t, "room", 0)
		l := c.system("l")
		early := l.listen("room")
		c.join(l)
		l.listen("room", actors.WithMailbox(mailbox.WhenFull(mailbox.Wait)))
		for i := range 3 {
			p.publishOn(t, "room", i+1)
			check.OK(t, c.Leave("p"))
			p = c.start("p")
		}
		x.publishOn(t, "hall", 0)
		c.Crash("p")
		late := l.listen("hall")
		x.publishOn(t, "hall", 1)
		time.Sleep(30 * time.Second)
		check.OK(t, errors.Join(early.Err(), late.Err()))
		check.Equal(t, [][]int{early.heard.All(), late.heard.All()}, [][]int{{1, 2, 3}, {1}})
	})
}

func TestListenDoesNotWaitAfterOneSideHasLostTheOther(t *testing.T) {
	for cut := 4 * time.Second; cut < 13*time.Second; cut += time.Second {
		virtual(t, cut.String(), func(t *testing.T) {
			c := newCluster(t)
			_, b := c.pair()
			c.start("c")
			b.listen("room")
			c.Freeze("b")
			time.Sleep(cut)
			c.Thaw("b")
			time.Sleep(15 * time.Second)
			began := time.Now()
			b.listen("room")
			check.Equal(t, time.Since(began), 0)
		})
	}
}

func TestAPublishThatMissesAnotherNodesListenersByAStarIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		b.listen("room")
		check.Is(t, actors.Publish(bg, a.System, new(1), actors.OnTopic("room")), actors.ErrInvalid)
	})
}
