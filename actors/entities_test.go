package actors_test

import (
	"context"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/supervisor"
)

// counters makes entities that count their messages, such as "a", "a panic" and "a slow".
func counters(sys *actors.System, events *check.Log[string], opts ...actors.Option) *actors.Ref[string] {
	return check.Must(actors.Entities(sys, "e", prefix, func(_ context.Context, key string) (*script[string], error) {
		events.Add("+" + key)
		count := 0
		return &script[string]{
			receive: func(ctx context.Context, msg string) error {
				switch count++; msg[1:] {
				case " panic":
					panic("boom")
				case " slow":
					time.Sleep(time.Second)
				case " stop":
					actors.Self(ctx).Stop()
				}
				return actors.Reply(ctx, count)
			},
			stop: func(context.Context) error {
				time.Sleep(time.Second)
				events.Add("-" + key)
				return nil
			},
		}, nil
	}, opts...))
}

func count(sys *actors.System, msg string) int { return check.Must(actors.Request[int](bg, sys, msg)) }

func TestEntitiesHaveTheirOwnStateAndRunInParallel(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		ref := counters(sys, new(check.Log[string]))
		tell(t, ref, "a slow", "b slow", "a slow", "b slow", "c panic", "c")
		begin := time.Now()
		check.Equal(t, []int{count(sys, "a"), count(sys, "b"), count(sys, "c")}, []int{3, 3, 2})
		check.Equal(t, time.Since(begin), 2*time.Second)
		check.Equal(t, count(sys, "a stop"), 4)
		check.Equal(t, count(sys, "a"), 1)
	})
}

func TestAMessageArrivesJustAsItsEntityStops(t *testing.T) {
	for _, gap := range []time.Duration{time.Minute, time.Minute + 500*time.Millisecond} {
		inSystem(t, func(t *testing.T, sys *actors.System) {
			var events check.Log[string]
			ref := counters(sys, &events, actors.IdleAfter(time.Minute))
			count(sys, "a")
			pass(59 * time.Second)
			check.Equal(t, count(sys, "a"), 2)
			pass(gap)
			check.Equal(t, count(sys, "a"), 1)
			check.Equal(t, events.All(), []string{"+a", "-a", "+a"})
			check.Equal(t, ref.Stats(), actors.Stats{Accepted: 3, Handled: 3})
		})
	}
}

func TestMaxEntitiesStopsTheLongestIdle(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		var events check.Log[string]
		counters(sys, &events, actors.MaxEntities(2))
		for _, key := range []string{"a", "b", "a", "c"} {
			count(sys, key)
		}
		check.Equal(t, events.All(), []string{"+a", "+b", "-b", "+c"})
	})
}

func TestAnEntityThatCannotBeMadeBacksOff(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		var tries check.Log[time.Duration]
		begin := time.Now()
		ref := check.Must(actors.Entities(sys, "e", itself, func(context.Context, string) (*script[string], error) {
			if tries.Add(time.Since(begin)) < 3 {
				return nil, errBoom
			}
			return &script[string]{receive: nothing[string]}, nil
		}, actors.WithSupervisor(supervisor.CreateBackoff(supervisor.Delays(time.Second)))))
		check.Says(t, ref.Tell(bg, ""), "empty key")
		tell(t, ref, "a", "a", "a")
		pass(time.Minute)
		check.Equal(t, tries.All(), []time.Duration{0, time.Second, 2 * time.Second})
		check.Equal(t, ref.Stats(), actors.Stats{Accepted: 3, Handled: 1, Dead: 2})
	})
}

func TestAnEntityHasChildrenAndTimersButStillGoesIdle(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		var tr tree
		var got check.Log[string]
		ref := check.Must(actors.Entities(sys, "e", itself, func(ctx context.Context, _ string) (*script[string], error) {
			tr.spawn(actors.Self(ctx), "child", nil)
			return &script[string]{receive: func(ctx context.Context, msg string) error {
				got.Add(actors.Self(ctx).Name() + " " + msg)
				return nil
			}}, check.Err(actors.Every(ctx, 25*time.Second, "tick"))
		}, actors.IdleAfter(time.Minute)))
		tell(t, ref, "a")
		pass(time.Hour)
		check.Equal(t, got.All(), []string{"e/a a", "e/a tick", "e/a tick"})
		check.Equal(t, tr.events.All(), []string{"+child", "-child"})
	})
}

func TestAReplayReachesTheEntityThatFailedWhateverKeyItsSenderGave(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		var ran check.Log[string]
		ref := check.Must(actors.Entities(sys, "e", prefix, func(_ context.Context, key string) (*script[string], error) {
			return &script[string]{receive: func(context.Context, string) error {
				if ran.Add(key); len(ran.All()) == 1 {
					return errBoom
				}
				return nil
			}}, nil
		}))
		check.OK(t, ref.Tell(bg, "a", actors.ByKey("z")))
		pass(time.Second)
		check.Must(sys.DeadLetters().Replay(bg, actors.Filter{}))
		pass(time.Second)
		check.Equal(t, ran.All(), []string{"a", "a"})
	})
}
