package decorators_test

import (
	"context"
	"fmt"
	"runtime"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/actors/actorstest"
	"github.com/mailroom/mailroom/decorators"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

func inSystem(t *testing.T, test func(*testing.T, *actors.System), opts ...actors.SystemOption) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(t, actorstest.NewSystem(t, opts...)) })
}

func ended[T any](ref *actors.Ref[T]) bool {
	synctest.Wait()
	return check.Closed(ref.Done())
}

func TestAFinishedChainEndsItsSubscriptionAtOnce(t *testing.T) {
	c := decorators.For[int]()
	twice := func(n int) []int { return []int{n, n} }
	for name, tc := range map[string]struct {
		build func(decorators.Handler[int]) (decorators.Handler[int], error)
		last  int
		want  []int
	}{
		"First":      {c.First(func(n int) bool { return n == 2 }).Build, 2, []int{2}},
		"TakeWhile":  {c.TakeWhile(small).Build, 3, []int{1, 2}},
		"Select":     {decorators.Select(c, func(n int) int { return -n }).Take(2).Build, 2, []int{-1, -2}},
		"SelectMany": {decorators.SelectMany(c, twice).Take(3).Build, 2, []int{1, 1, 2}},
		"detached":   {c.SoftFireAndForget(nil).Take(1).Build, 1, []int{1}},
		"Branch": {func(h decorators.Handler[int]) (decorators.Handler[int], error) {
			return c.Branch(c.Take(1).MustBuild(nothing), c.Take(3).MustBuild(h))
		}, 3, []int{1, 2, 3}},
		"BranchOut": {c.BranchOut(c.Take(3).MustBuild(nothing)).Take(1).Build, 3, []int{1}},
	} {
		t.Run(name, func(t *testing.T) {
			inSystem(t, func(t *testing.T, sys *actors.System) {
				var got check.Log[int]
				ref := check.Must(actors.Subscribe(sys, "s", record(&got), actors.WithStages(tc.build)))
				for n := 1; n <= 4; n++ {
					check.OK(t, actors.Publish(bg, sys, n))
					check.Equal(t, ended(ref), n >= tc.last)
				}
				check.Equal(t, got.All(), tc.want)
				check.Equal(t, ref.Stats().Dead, 0)
			})
		})
	}
}

func TestAChainEndsOnlyItsOwnSubscription(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		once := check.Must(actors.Subscribe(sys, "once", decorators.For[string]().Take(1).MustBuild(nothing)))
		relay := check.Must(actors.Subscribe(sys, "relay", decorators.For[int]().Take(5).MustBuild(func(ctx context.Context, _ int) error {
			return once.Tell(ctx, "", actors.Confirm())
		})))
		check.OK(t, relay.Tell(bg, 1, actors.Confirm()))
		check.Equal(t, [2]bool{ended(once), ended(relay)}, [2]bool{true, false})
	})
}

func TestACollectedHandlerEndsItsSubscriptionWithNoMessage(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		v := &view{title: "held"}
		h, gone := decorators.Weak(v, (*view).Update)
		ref := check.Must(actors.Subscribe(sys, "view", h, actors.StopWhen(gone)))
		runtime.GC()
		pass(time.Minute)
		check.Equal(t, ended(ref), false)
		runtime.KeepAlive(v)
		runtime.GC()
		pass(time.Second)
		check.Equal(t, ended(ref), true)
	})
}

func TestShutdownWaitsForDetachedWorkAndItsFailureCanBeReplayed(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		var got check.Log[string]
		check.Must(actors.Subscribe(sys, "next", record(&got)))
		tries := 0
		chain := decorators.Select(decorators.For[int](), strconv.Itoa).ConcurrentFireAndForget(nil, 1)
		ref := check.Must(actors.Subscribe(sys, "s", chain.MustBuild(func(ctx context.Context, s string) error {
			time.Sleep(time.Second)
			if tries++; tries == 1 {
				return errBoom
			}
			return actors.Publish(ctx, sys, s+actors.MessageOf(ctx).ID)
		})))
		check.OK(t, ref.Tell(bg, 7, actors.ID("id"), actors.Confirm()))
		pass(time.Minute)
		check.Equal(t, check.Must(sys.DeadLetters().Replay(bg, actors.Filter{})), 1)
		check.OK(t, sys.Close())
		check.Equal(t, got.All(), []string{"7id"})
	})
}

func TestABreakerPausesItsSubscription(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		var runs check.Log[string]
		begin := time.Now()
		chain := decorators.For[int]().Retry(1, supervisor.Delays()).CircuitBreaker(decorators.Breaker{Failures: 1, OpenFor: time.Minute, Pause: true})
		ref := check.Must(actors.Subscribe(sys, "s", chain.MustBuild(func(ctx context.Context, n int) error {
			runs.Add(fmt.Sprint(actors.MessageOf(ctx).Attempt, "@", time.Since(begin)))
			if time.Sleep(time.Second); n == 0 {
				return errBoom
			}
			return nil
		}), actors.WithMailbox(mailbox.Concurrent(2))))
		check.Is(t, ref.Tell(bg, 0, actors.Confirm()), errBoom)
		check.Must(actors.PublishAll(bg, sys, []int{1, 2, 3}))
		pass(time.Hour)
		check.Equal(t, runs.All(), []string{"1@0s", "1@1m1s", "1@1m2s", "1@1m2s"})
		check.Equal(t, ref.Stats(), actors.Stats{Accepted: 4, Failed: 1, Handled: 3})
	})
}

func TestOneChainAroundEveryDelivery(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sys := actorstest.NewSystem(t, actors.InterceptHandlers(decorators.For[any]().Concurrent(2).Build))
		var log check.Log[string]
		for _, name := range []string{"a", "b", "c"} {
			check.Must(actors.Subscribe(sys, name, timeline[int](&log)))
		}
		check.OK(t, actors.Publish(bg, sys, 1, actors.Confirm()))
		check.Equal(t, log.All(), []string{"1@0s", "1@0s", "1@1s"})
	})
}

func TestAChainAroundEveryDeliveryKnowsItsSubscription(t *testing.T) {
	var names check.Log[string]
	note := decorators.Hooks[any]{Before: func(ctx context.Context, _ any) { names.Add(actors.Self(ctx).Name()) }}
	inSystem(t, func(t *testing.T, sys *actors.System) {
		for _, name := range []string{"a", "b"} {
			check.Must(actors.Subscribe(sys, name, nothing[int]))
			check.OK(t, actors.Publish(bg, sys, 1, actors.OnlyFor(name), actors.Confirm()))
		}
		check.Equal(t, names.All(), []string{"a", "b"})
	}, actors.InterceptHandlers(decorators.For[any]().Hooks(note).Build))
}

func TestValidateOnTheSendingSide(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		ref := check.Must(actors.Subscribe(sys, "s", nothing[age]))
		check.Is(t, actors.Publish(bg, sys, age(-1)), decorators.ErrInvalidMessage)
		check.OK(t, actors.Publish(bg, sys, age(1)))
		check.Equal(t, ref.Stats().Accepted, 1)
	}, actors.InterceptSends(decorators.For[any]().Validate().Build))
}

type tally struct{ sum int }

func (c *tally) Receive(ctx context.Context, n int) error {
	if c.sum += n; n < 0 {
		panic("negative")
	}
	return actors.Reply(ctx, c.sum)
}

func TestStagesCannotBreakAStatefulActorsPromises(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		create := func(context.Context) (*tally, error) { return &tally{}, nil }
		recovering := actors.WithStages(decorators.For[int]().Retry(2, supervisor.Delays()).Recover().Build)
		for _, ref := range []*actors.Ref[int]{
			check.Must(actors.Spawn[int](sys, "actor", create, recovering)),
			check.Must(actors.Entities(sys, "entities", func(int) string { return "k" },
				func(ctx context.Context, _ string) (*tally, error) { return create(ctx) }, recovering)),
		} {
			check.Equal(t, check.Must(actors.Ask[int](bg, ref, 5)), 5)
			check.Says(t, check.Err(actors.Ask[int](bg, ref, -1)), "needs fresh state")
			check.Equal(t, check.Must(actors.Ask[int](bg, ref, 1)), 1)
		}
		detaching := check.Must(actors.Spawn[int](sys, "detaching", create, actors.WithStages(decorators.For[int]().FireAndForget(nil).Build)))
		check.OK(t, detaching.Tell(bg, 1))
		pass(0)
		check.Says(t, check.Must(sys.DeadLetters().List(bg, actors.Filter{}))[0].Err, "in parallel, or after returning")
	})
}
