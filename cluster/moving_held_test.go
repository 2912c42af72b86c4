package cluster_test

import (
	"context"
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

// onJoinAndLeave runs a test on two hosts and a client, once for each way in which keys move.
func onJoinAndLeave(t *testing.T, opts []actors.Option, test func(t *testing.T, c *tallies, client *node, move func())) {
	for name, move := range map[string]func(*tallies, *node){
		"a node joins":  func(c *tallies, _ *node) { c.host("late") },
		"a node leaves": func(c *tallies, a *node) { check.OK(c.t, a.Close()) },
	} {
		virtual(t, name, func(t *testing.T) {
			c := newTallies(t, opts...)
			client, a, _ := c.client(true), c.host("a"), c.host("b")
			test(t, c, client, func() { move(c, a) })
		})
	}
}

func (c *tallies) failUntilMended() (mend func()) {
	var isMended atomic.Bool
	c.before = func(context.Context, *node, bump) error {
		if !isMended.Load() {
			return errBoom
		}
		return nil
	}
	return func() { isMended.Store(true) }
}

func (c *tallies) replay() (replayed int) {
	for _, n := range c.all {
		replayed += check.Must(n.DeadLetters().Replay(bg, actors.Filter{}))
	}
	return replayed
}

func TestADeadLetterIsReplayedToItsKeysNewOwner(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newTallies(t)
		mend := c.failUntilMended()
		c.bumpAll(c.host("a"), bump{})
		time.Sleep(time.Second)
		mend()
		c.host("late")
		check.Equal(t, c.replay(), someKeys)
		c.finish(someKeys)
	})
}

func TestEntitiesThatAskOthersDoNotHoldUpTheirOwnMove(t *testing.T) {
	const keys = 6000 // enough for moving shards to wait on each other
	onJoinAndLeave(t, nil, func(t *testing.T, c *tallies, client *node, move func()) {
		c.before = func(ctx context.Context, n *node, b bump) error {
			if b.Do != "ask" {
				return nil
			}
			time.Sleep(time.Second)
			return check.Err(actors.Request[string](ctx, n.System, bump{Key: "idle" + b.Key, Do: "who"})) // which asks nobody
		}
		for i := range keys {
			check.OK(t, actors.Send(bg, client.System, bump{Key: strconv.Itoa(i), Do: "ask"}))
		}
		time.Sleep(300 * time.Millisecond)
		move()
		c.finish(keys)
	})
}

func TestAMessageThatAJoinCancelsRunsAgainOnTheNewOwner(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newTallies(t)
		c.before = func(ctx context.Context, _ *node, _ bump) error {
			select {
			case <-ctx.Done():
				return ctx.Err()
			case <-time.After(time.Minute):
				return nil
			}
		}
		client, _ := c.client(true), c.host("a")
		c.bumpAll(client, bump{})
		time.Sleep(time.Second)
		c.host("late")
		c.finish(someKeys)
	})
}

func TestADelayIsServedOnceWhenItsKeyMoves(t *testing.T) {
	opts := []actors.Option{actors.WithMailbox(mailbox.Delay(20 * time.Second))}
	onJoinAndLeave(t, opts, func(t *testing.T, c *tallies, client *node, move func()) {
		began := time.Now()
		c.bumpAll(client, bump{})
		time.Sleep(time.Second)
		move()
		eventually(t, c.count, someKeys)
		check.True(t, time.Since(began) < 25*time.Second, "a Delay of 20 s took %v", time.Since(began))
	})
}

func TestARetryWaitIsServedOnceWhenItsKeyMoves(t *testing.T) {
	opts := []actors.Option{actors.WithSupervisor(supervisor.Retry(2, supervisor.Delays(20*time.Second)))}
	onJoinAndLeave(t, opts, func(t *testing.T, c *tallies, client *node, move func()) {
		c.before = func(context.Context, *node, bump) error { return errBoom }
		began := time.Now()
		c.bumpAll(client, bump{})
		time.Sleep(time.Second)
		move()
		eventually(t, func() bool { return client.Node.Stats().Pending == 0 }, true)
		check.True(t, time.Since(began) < 25*time.Second, "two attempts, 20 s apart, took %v", time.Since(began))
	})
}

func TestAMovePausesOnlyItsKeys(t *testing.T) {
	onJoinAndLeave(t, nil, func(t *testing.T, _ *tallies, client *node, move func()) {
		var longest atomic.Int64
		done := make(chan struct{})
		for i := range someKeys {
			go func() {
				defer func() { done <- struct{}{} }()
				owner := ""
				for range 30 {
					began := time.Now()
					now, err := actors.Request[string](bg, client.System, bump{Key: fmt.Sprint(i), Do: "who"})
					took, limit := time.Since(began), 2*time.Millisecond
					if now != owner {
						limit = 100 * time.Millisecond
						if owner != "" {
							longest.Store(max(longest.Load(), int64(took)))
						}
					}
					check.True(t, err == nil && took < limit, "from %q to %q took %v: %v", owner, now, took, err)
					owner = now
					time.Sleep(10 * time.Millisecond)
				}
			}()
		}
		time.Sleep(100 * time.Millisecond)
		move()
		for range someKeys {
			<-done
		}
		check.True(t, longest.Load() > 0, "no key moved")
	})
}

func TestAStopHookSavesAfterShutdownHasCancelledItsHandler(t *testing.T) {
	for name, start := range map[string]func(*tallies, string) *node{"with no cluster": (*tallies).prepare, "in a cluster": (*tallies).host} {
		virtual(t, name, func(t *testing.T) {
			c := newTallies(t)
			c.before = func(ctx context.Context, _ *node, b bump) error {
				if b.Do == "stall" {
					<-ctx.Done()
				}
				return ctx.Err()
			}
			a := start(c, "a")
			check.OK(t, actors.Send(bg, a.System, bump{Key: "k"}, actors.Confirm()))
			check.OK(t, actors.Send(bg, a.System, bump{Key: "k", Do: "stall"}))
			time.Sleep(time.Second)
			err := a.Close()
			time.Sleep(time.Second)
			c.mu.Lock()
			defer c.mu.Unlock()
			check.True(t, c.saved["k"] == 1, "the confirmed bump was not saved: %v", err)
		})
	}
}
