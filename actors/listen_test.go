package actors_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

func publishOn[T any](t *testing.T, sys *actors.System, topic string, msgs ...T) {
	t.Helper()
	check.OK(t, check.Err(actors.PublishAll(bg, sys, msgs, actors.OnTopic(topic))))
}

func untilCancelled(ctx context.Context, _ int) error {
	<-ctx.Done()
	return ctx.Err()
}

func TestAListenerHearsOnlyItsTopicAndType(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		var first, second, elsewhere, subscribed check.Log[int]
		var texts check.Log[string]
		check.Must(actors.Listen(t.Context(), sys, "a", record(&first)))
		check.Must(actors.Listen(t.Context(), sys, "a", record(&second)))
		check.Must(actors.Listen(t.Context(), sys, "b", record(&elsewhere)))
		check.Must(actors.Listen(t.Context(), sys, "a", record(&texts)))
		check.Must(actors.Subscribe(sys, "all", record(&subscribed)))
		publishOn(t, sys, "a", 1, 2)
		publishOn[any](t, sys, "a", 3, "x")
		publishOn(t, sys, "nobody", 4)
		check.OK(t, actors.Publish(bg, sys, 5))
		synctest.Wait()
		check.Equal(t, [][]int{first.All(), second.All(), elsewhere.All(), subscribed.All()}, [][]int{{1, 2, 3}, {1, 2, 3}, nil, {5}})
		check.Equal(t, texts.All(), []string{"x"})
		check.Equal(t, sys.Stats().Unrouted, 0)
	})
}

func TestAListenerEndsWithItsContextAndLeavesOnlyItsCounts(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		ctx, cancel := context.WithCancel(bg)
		var refs []*actors.Ref[int]
		for _, topic := range []string{"a", "a", "b"} {
			refs = append(refs, check.Must(actors.Listen(ctx, sys, topic, untilCancelled)))
		}
		publishOn(t, sys, "a", 1, 2, 3)
		synctest.Wait()
		row := actors.ActorInfo{
			Name: "listeners of int", Kind: actors.KindListeners, Type: "int", Children: 3, Running: 2, Capacity: 10_000, Stats: actors.Stats{Accepted: 6, Pending: 6},
		}
		check.Equal(t, check.Must(sys.Inspect(bg)).Actors, []actors.ActorInfo{row})
		check.Equal(t, check.Must(sys.Actor(refs[0].Name())), row)
		check.Is(t, sys.Pause(row.Name), errors.ErrUnsupported)

		cancel()
		for _, ref := range refs {
			<-ref.Done()
			check.OK(t, ref.Err())
		}
		publishOn(t, sys, "a", 4)
		ledger := actors.Stats{Accepted: 6, Failed: 2, Dropped: 4}
		check.Equal(t, sys.Stats().Ledger, ledger)
		check.Equal(t, sys.Groups(), []actors.Group{{Name: row.Name, Stats: ledger}})
		check.Equal(t, len(check.Must(sys.Inspect(bg)).Actors)+len(letters(sys)), 0)
		check.Is(t, check.Err(actors.Listen(ctx, sys, "a", nothing[int])), context.Canceled)
	})
}

func TestStopAndShutdownDrainAListenerAndDropWhatIsLeft(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		slow := func(context.Context, int) error { time.Sleep(time.Second); return nil }
		stopped, cut := check.Must(actors.Listen(bg, sys, "a", slow)), check.Must(actors.Listen(bg, sys, "a", untilCancelled))
		paused := check.Must(actors.Listen(bg, sys, "a", slow, actors.Paused()))
		publishOn(t, sys, "a", 1, 2)
		check.OK(t, stopped.Stop(bg))
		check.Is(t, cut.Stop(within(t, time.Second)), context.DeadlineExceeded)
		check.OK(t, sys.Close())
		check.Equal(t, []actors.Stats{stopped.Stats(), cut.Stats(), paused.Stats()},
			[]actors.Stats{{Accepted: 2, Handled: 2}, {Accepted: 2, Dropped: 2}, {Accepted: 2, Dropped: 2}})
		check.True(t, check.Closed(paused.Done()), "a listener outlived its system")
		check.Is(t, check.Err(actors.Listen(bg, sys, "a", slow)), actors.ErrStopped)
	})
}

func TestAFailureEndsAListenerUnlessAPolicyDealsWithIt(t *testing.T) {
	on := func(d supervisor.Directive) supervisor.Policy { return supervisor.On(supervisor.Is(errBoom), d) }
	ended := actors.Stats{Accepted: 2, Failed: 1, Dropped: 1}
	for name, c := range map[string]struct {
		policies []supervisor.Policy
		panics   bool
		want     actors.Stats
	}{
		"no policy":   {want: ended},
		"panic":       {panics: true, want: ended},
		"retry":       {policies: []supervisor.Policy{supervisor.Retry(2, supervisor.Delays(time.Second))}, want: actors.Stats{Accepted: 2, Handled: 2}},
		"restart":     {policies: []supervisor.Policy{supervisor.Retry(2, supervisor.Delays(time.Second)), on(supervisor.Restart)}, want: actors.Stats{Accepted: 2, Handled: 2}},
		"ignore":      {policies: []supervisor.Policy{on(supervisor.Ignore)}, want: actors.Stats{Accepted: 2, Handled: 1, Dropped: 1}},
		"dead letter": {policies: []supervisor.Policy{on(supervisor.DeadLetter)}, want: actors.Stats{Accepted: 2, Handled: 1, Dead: 1}},
		"park":        {policies: []supervisor.Policy{on(supervisor.Park)}, want: ended},
		"escalate":    {policies: []supervisor.Policy{on(supervisor.Escalate)}, want: ended},
	} {
		t.Run(name, func(t *testing.T) {
			inBareSystem(t, func(t *testing.T, sys *actors.System) {
				ref := check.Must(actors.Listen(bg, sys, "a", func(ctx context.Context, n int) error {
					if c.panics {
						panic(errBoom)
					} else if n == 1 && actors.MessageOf(ctx).Attempt == 1 {
						return errBoom
					}
					return nil
				}, actors.WithSupervisor(c.policies...), actors.Paused()))
				publishOn(t, sys, "a", 1, 2)
				ref.Resume()
				pass(time.Minute)
				check.Equal(t, ref.Stats(), c.want)
				check.Equal(t, int64(len(letters(sys))), c.want.Dead)
				check.Equal(t, check.Closed(ref.Done()), c.want == ended)
				check.Equal(t, errors.Is(ref.Err(), errBoom), c.want == ended)
			})
		})
	}
}

func TestASlowListenerIsEndedUnlessItsOptionsSayOtherwise(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		var quick, oldest, newest, waited check.Log[int]
		small := func(log *check.Log[int], rule mailbox.Overflow) *actors.Ref[int] {
			return check.Must(actors.Listen(bg, sys, "a", record(log), actors.Paused(), actors.WithMailbox(mailbox.Capacity(2), mailbox.WhenFull(rule))))
		}
		slow := check.Must(actors.Listen(bg, sys, "a", untilCancelled, actors.WithMailbox(mailbox.Capacity(2))))
		refs := []*actors.Ref[int]{small(&oldest, mailbox.DropOldest), small(&newest, mailbox.DropNewest)}
		check.Must(actors.Listen(bg, sys, "a", record(&quick)))
		publishOn(t, sys, "a", 1, 2, 3, 4)
		<-slow.Done()
		check.Is(t, slow.Err(), actors.ErrMissed)
		check.Says(t, slow.Err(), `"a"`, "too slow", "mailbox.WhenFull")
		for _, ref := range refs {
			ref.Resume()
			check.OK(t, ref.Stop(bg))
		}
		synctest.Wait()
		check.Equal(t, [][]int{quick.All(), oldest.All(), newest.All()}, [][]int{{1, 2, 3, 4}, {3, 4}, {1, 2}})

		waiting := small(&waited, mailbox.Wait)
		time.AfterFunc(time.Second, waiting.Resume)
		publishOn(t, sys, "a", 5, 6, 7)
		synctest.Wait()
		waiting.Pause()
		publishOn(t, sys, "a", 8, 9)
		check.Is(t, actors.Publish(within(t, time.Second), sys, 10, actors.OnTopic("a")), actors.ErrMailboxFull)
		synctest.Wait()
		check.Is(t, waiting.Err(), actors.ErrMissed)
		check.Equal(t, [][]int{quick.All()[4:], waited.All()}, [][]int{{5, 6, 7, 8, 9, 10}, {5, 6, 7}})
	})
}

func TestAPublishThatMissesItsListenersByAStarIsRefused(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		check.Must(actors.Listen(bg, sys, "values", nothing[int]))
		check.Must(actors.Listen(bg, sys, "pointers", nothing[*int]))
		check.Is(t, actors.Publish(bg, sys, new(1), actors.OnTopic("values")), actors.ErrInvalid)
		check.Says(t, actors.Publish(bg, sys, 1, actors.OnTopic("pointers")), "does for *int")
		publishOn(t, sys, "nobody", new(1))
		check.Must(actors.Handle(sys, "handler", nothing[int]))
		check.Says(t, actors.Send(bg, sys, 1, actors.OnTopic("values")), "only a Publish")
	})
}

func TestAListenerHasInterceptorsHeadersAndFilters(t *testing.T) {
	var seen check.Log[string]
	note := func(next func(context.Context, int) error) (func(context.Context, int) error, error) {
		return func(ctx context.Context, n int) error {
			seen.Add(fmt.Sprint(actors.Self(ctx).Group(), ":", n, actors.MessageOf(ctx).Headers["from"]))
			return next(ctx, n)
		}, nil
	}
	inSystem(t, func(t *testing.T, sys *actors.System) {
		check.Must(actors.Listen(bg, sys, "a", nothing[int], actors.WhereHeader("from", func(from string) bool { return from != "me" })))
		check.OK(t, actors.Publish(bg, sys, 1, actors.OnTopic("a"), actors.Header("from", "me")))
		check.OK(t, actors.Publish(bg, sys, 2, actors.OnTopic("a"), actors.Header("from", "you")))
		synctest.Wait()
		check.Equal(t, seen.All(), []string{":1me", ":2you", "listeners of int:2you"})
	}, actors.InterceptSends(note), actors.InterceptHandlers(note))
}

func TestWhatAListenerCannotKeepIsRefused(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		for _, opt := range []actors.Option{
			actors.EveryNode(), actors.Exposed(), actors.FromTopics("b"), actors.Prefetch(1), actors.IdleAfter(time.Second),
			actors.WithMailbox(mailbox.Shared(mailbox.Concurrent(1))),
		} {
			check.Is(t, check.Err(actors.Listen(bg, sys, "a", nothing[int], opt)), errors.ErrUnsupported)
		}
		for _, opt := range []actors.SendOption{actors.Confirm(), actors.After(time.Second), actors.To(sys.Name()), actors.OnlyFor("x")} {
			check.Is(t, actors.Publish(bg, sys, 1, actors.OnTopic("a"), opt), errors.ErrUnsupported)
		}
		check.Is(t, check.Err(actors.Listen(bg, sys, "a", nothing[error])), errors.ErrUnsupported)
		for _, topic := range []string{"", "\xff", strings.Repeat("a", 501)} {
			check.Is(t, check.Err(actors.Listen(bg, sys, topic, nothing[int])), actors.ErrInvalid)
		}
		check.Is(t, check.Err(actors.Listen[int](bg, sys, "a", nil)), actors.ErrInvalid)

		parent := check.Must(actors.Listen(bg, sys, "a", func(ctx context.Context, _ int) error {
			return check.Err(actors.Spawn(actors.Self(ctx), "child", func(context.Context) (*script[int], error) { return new(script[int]), nil }))
		}))
		check.Says(t, check.Err(actors.Listen(bg, sys, "a", nothing[int])), "MaxActors")
		publishOn(t, sys, "a", 1)
		<-parent.Done()
		check.Is(t, parent.Err(), errors.ErrUnsupported)
		check.Must(actors.Listen(bg, sys, "a", nothing[int]))
	}, actors.MaxActors(1))
}

func TestListenersComeAndGoAmongPublishers(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		var all sync.WaitGroup
		for who := range 8 {
			all.Go(func() {
				for round := range 100 {
					ctx, cancel := context.WithCancel(bg)
					topic, own, heard := fmt.Sprint(round%3), who*1000+round, make(chan struct{})
					ref := check.Must(actors.Listen(ctx, sys, topic, func(_ context.Context, n int) error {
						if n == own {
							close(heard)
						}
						return nil
					}))
					publishOn(t, sys, topic, own)
					<-heard
					cancel()
					<-ref.Done()
					check.True(t, sys.Stats().Ledger.Balanced(), "the ledger does not balance")
				}
			})
		}
		all.Wait()
		check.Equal(t, sys.Stats().Ledger.Pending, 0)
	})
}
