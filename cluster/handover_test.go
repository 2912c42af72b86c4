package cluster_test

import (
	"context"
	"errors"
	"runtime"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
)

func TestStoppingTheLocalInstanceLeavesItsPublishesToTheOtherNodes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		var got check.Log[int]
		l := newLatch()
		defer l.open()
		own := check.Must(actors.Subscribe(a.System, "work", behind(l, record(&got)), actors.WithMailbox(mailbox.Capacity(1))))
		published := inBackground(func() error {
			return errors.Join(actors.Publish(bg, a.System, 0), actors.Publish(bg, a.System, 1), actors.Publish(bg, a.System, 2))
		})
		eventually(t, l.arrived.Load, 1)
		time.Sleep(100 * time.Millisecond) // for the publisher to wait for room
		check.Must(actors.Subscribe(b.System, "work", record(&got)))
		stopped := inBackground(func() error { return own.Stop(bg) })
		time.Sleep(100 * time.Millisecond) // for the stop to begin
		l.open()
		check.OK(t, errors.Join(published(), stopped()))
		eventually(t, a.settled, true)
		check.True(t, got.Len() == 3, "3 were published with no error, %v handled, and %d are dead letters", got.All(), len(a.letters()))
	})
}

// publishDuring publishes from a while change runs, and checks that b's and a's
// instances of one subscription handle each message once between them. It needs real
// time, since a virtual clock would let the change begin only while the publisher waits.
func publishDuring(t *testing.T, prepare func(a *node, h func(context.Context, int) error) (change func())) {
	t.Helper()
	a, b := newCluster(t).pair()
	var handled atomic.Int64
	count := func(context.Context, int) error { handled.Add(1); return nil }
	check.Must(actors.Subscribe(b.System, "work", count))
	change := prepare(a, count)
	var over atomic.Bool
	sent := int64(0)
	published := inBackground(func() error {
		for ; !over.Load() && sent < 500_000; sent++ {
			if err := actors.Publish(bg, a.System, 1); err != nil {
				return err
			}
		}
		return nil
	})
	eventually(t, func() bool { return handled.Load() > 0 }, true)
	change()
	over.Store(true)
	check.OK(t, published())
	eventually(t, a.settled, true)
	check.True(t, handled.Load() == sent, "%d published, %d handled, %d dead letters", sent, handled.Load(), len(a.letters()))
}

func TestSubscribingWhilePublishingRepeatsNothing(t *testing.T) {
	publishDuring(t, func(a *node, h func(context.Context, int) error) func() {
		return func() { check.Must(actors.Subscribe(a.System, "work", h)) }
	})
}

func TestStoppingOneOfTwoInstancesWhilePublishingLosesNothing(t *testing.T) {
	publishDuring(t, func(a *node, h func(context.Context, int) error) func() {
		own := check.Must(actors.Subscribe(a.System, "work", h))
		return func() { check.OK(t, own.Stop(bg)) }
	})
}

func TestKeysStayInOrderWhenTheSenderStartsAHandlerOfItsOwn(t *testing.T) {
	a, b := newCluster(t).pair()
	s, l := newSequence(t), newLatch()
	defer l.open()
	check.Must(actors.Handle(b.System, "work", behind(l, s.on(b))))
	var over atomic.Bool
	sent := inBackground(func() error {
		for i := 0; !over.Load() && i < 9000; i++ {
			key := strconv.Itoa(i % 10)
			if err := actors.Send(bg, a.System, numbered{key, i / 10}, actors.ByKey(key)); err != nil {
				return err
			}
			runtime.Gosched()
		}
		return nil
	})
	for a.Node.Stats().Accepted < 10 {
		runtime.Gosched()
	}
	check.Must(actors.Handle(a.System, "work", s.on(a)))
	over.Store(true)
	l.open()
	check.OK(t, sent())
	eventually(t, a.settled, true)
}

func TestASlowOldOwnerLosesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		a, b := c.pair()
		next := c.start("next")
		var got check.Log[int]
		l := newLatch()
		defer l.open()
		check.Must(actors.Handle(b.System, "work", behind(l, record(&got))))
		check.OK(t, actors.Send(bg, a.System, 0, actors.ByKey("k")))
		eventually(t, l.arrived.Load, 1)
		left := inBackground(b.Close)
		awaitWithdrawal[int](t, a, "b")
		check.OK(t, actors.Send(bg, a.System, 1, actors.ByKey("k")))
		check.OK(t, actors.Send(bg, a.System, 2, actors.ByKey("k")))
		time.Sleep(600 * time.Millisecond) // for the node's periodic task to see them
		check.Must(actors.Handle(next.System, "work", record(&got)))
		becomes(11*time.Second, func() bool { return len(a.letters()) > 0 }) // past the 10 s of an absence
		l.open()
		check.OK(t, left())
		eventually(t, a.settled, true)
		for _, letter := range a.letters() {
			t.Errorf("dead letter: %+v", letter)
		}
		check.Equal(t, got.All(), []int{0, 1, 2})
	})
}

func TestANodeThatJoinsDuringADrainExpectsTheSubscriptionBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		old := c.start("old")
		l := newLatch()
		defer l.open()
		check.Must(actors.Subscribe(old.System, "work", behind(l, nothing[int])))
		check.OK(t, actors.Publish(bg, old.System, 0))
		eventually(t, l.arrived.Load, 1)
		left := inBackground(old.Close)
		time.Sleep(200 * time.Millisecond) // for the drain to begin
		fresh := c.start("fresh")
		check.OK(t, actors.Publish(bg, fresh.System, 1))
		var got check.Log[int]
		check.Must(actors.Subscribe(fresh.System, "work", record(&got)))
		l.open()
		check.OK(t, left())
		eventually(t, fresh.settled, true)
		check.Equal(t, got.All(), []int{1})
	})
}

func TestAKeyStaysInOrderWhenItsOnlyHandlerIsStoppedAndStartedElsewhere(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		a, b := c.pair()
		next := c.start("next")
		var got check.Log[int]
		l := newLatch()
		defer l.open()
		old := check.Must(actors.Handle(b.System, "work", behind(l, record(&got))))
		check.OK(t, actors.Send(bg, a.System, 0, actors.ByKey("k")))
		eventually(t, l.arrived.Load, 1)
		stopped := inBackground(func() error { return old.Stop(bg) })
		awaitWithdrawal[int](t, a, "b")
		check.Must(actors.Handle(next.System, "work", record(&got)))
		check.OK(t, actors.Send(bg, a.System, 1, actors.ByKey("k")))
		becomes(300*time.Millisecond, func() bool { return got.Len() > 0 })
		l.open()
		check.OK(t, stopped())
		eventually(t, a.settled, true)
		check.Equal(t, got.All(), []int{0, 1})
	})
}

func TestEntityKeysStayInOrderForASenderWithoutTheKeyFunction(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		client, s, l := c.start("client"), newSequence(t), newLatch()
		defer l.open()
		host := func(n *node, h actorFunc[numbered], opts ...actors.Option) {
			check.Must(actors.Entities(n.System, "accounts", keyOf, func(context.Context, string) (actorFunc[numbered], error) { return h, nil }, opts...))
		}
		slow := c.start("slow")
		host(slow, behind(l, s.on(slow)), actors.WithMailbox(mailbox.Capacity(1), mailbox.Concurrent(1)))
		for range 3 { // these fill the mailbox
			check.OK(t, actors.Send(bg, client.System, numbered{Key: "filler" + strconv.Itoa(int(client.Node.Stats().Accepted))}))
		}
		eventually(t, l.arrived.Load, 1)
		time.Sleep(100 * time.Millisecond) // for the last to wait at the full mailbox
		const keys, rounds = 20, 12        // so that the node which tells the client its keys nearly always changes
		for round := range rounds {
			for key := range keys {
				check.OK(t, actors.Send(bg, client.System, numbered{strconv.Itoa(key), round}))
			}
			n := c.start("host" + strconv.Itoa(round))
			host(n, s.on(n))
		}
		l.open()
		eventually(t, client.settled, true)
		check.Equal(t, s.count(""), 3+keys*rounds)
	})
}

func TestShutdownHandlesAKeyedMessageThatFallsDueInTheDrain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, joined := range []bool{false, true} {
			c := newCluster(t)
			a := c.system("a")
			if joined {
				c.join(a)
			}
			var got check.Log[int]
			check.Must(actors.Handle(a.System, "work", record(&got)))
			check.OK(t, actors.Send(bg, a.System, 1, actors.ByKey("k"), actors.After(200*time.Millisecond)))
			err := a.Shutdown(within(t, 2*time.Second))
			check.True(t, err == nil && got.Len() == 1, "joined=%v: handled %v, and Shutdown returned %v", joined, got.All(), err)
		}
	})
}

func TestAKeyCanMoveAfterItsLocalMessagesWereDropped(t *testing.T) {
	for name, behavior := range map[string]mailbox.Behavior{
		"NoDuplicates": mailbox.NoDuplicates(keyOf),
		"Distinct":     mailbox.Distinct(keyOf, time.Minute),
		"DropNewest":   mailbox.WhenFull(mailbox.DropNewest),
		"DropOldest":   mailbox.WhenFull(mailbox.DropOldest),
	} {
		virtual(t, name, func(t *testing.T) {
			a, b := newCluster(t).pair()
			l := newLatch()
			defer l.open()
			for _, n := range []*node{a, b} {
				check.OK(t, actors.Register[numbered](n.System, "numbered", actors.Key(keyOf)))
			}
			own := check.Must(actors.Handle(a.System, "work", behind(l, nothing[numbered]), actors.WithMailbox(behavior, mailbox.Capacity(2))))
			for range 5 {
				check.OK(t, actors.Send(bg, a.System, numbered{Key: "k"}))
			}
			l.open()
			eventually(t, a.settled, true)
			check.OK(t, actors.Send(bg, a.System, numbered{Key: "k"})) // one that Distinct remembers
			check.Must(actors.Handle(b.System, "work", nothing[numbered]))
			check.OK(t, own.Stop(bg))
			check.OK(t, actors.Send(within(t, 2*time.Second), a.System, numbered{Key: "k"}, actors.Confirm()))
		})
	}
}
