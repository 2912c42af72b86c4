package mailbox_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

// timeline notes when each message starts, as "a1@2s".
type timeline struct {
	check.Log[string]
	start time.Time
	takes time.Duration
}

func newTimeline(takes time.Duration) *timeline { return &timeline{start: time.Now(), takes: takes} }

func (l *timeline) handle(_ context.Context, msg string) error {
	l.Add(fmt.Sprint(msg, "@", time.Since(l.start)))
	time.Sleep(l.takes)
	return nil
}

func (l *timeline) String() string { return strings.Join(l.All(), " ") }

func (l *timeline) subscribe(sys *actors.System, behaviors ...mailbox.Behavior) *actors.Ref[string] {
	return check.Must(actors.Subscribe(sys, "flow", l.handle, actors.WithMailbox(behaviors...)))
}

func second(s string) string { return s[1:2] }

func TestAKeyAtItsRateHoldsUpNoOther(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l := newTimeline(0)
		ref := l.subscribe(sys, mailbox.ThroughputBy(prefix, 2, time.Second))
		tell(t, ref, "a1", "a2", "a3", "a4", "a5", "b1")
		info := check.Must(sys.Actor("flow"))
		check.Equal(t, fmt.Sprint(info.Waiting, "|", info.WaitingLimit, "|", info.WaitingKey, "|", info.WaitingFor), "rate limit|ThroughputBy(2, 1s)|a|1s")
		pass(time.Minute)
		check.Equal(t, l.String(), "a1@0s a2@0s b1@0s a3@1s a4@1s a5@2s")
	})
}

func TestConcurrentByAloneRunsKeysSideBySide(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l := newTimeline(time.Second)
		ref := l.subscribe(sys, mailbox.ConcurrentBy(prefix, 1))
		for _, msg := range []string{"a1", "a2", "b1", "a3"} {
			tell(t, ref, msg)
		}
		info := check.Must(sys.Actor("flow"))
		check.Equal(t, fmt.Sprint(info.Waiting, "|", info.WaitingLimit, "|", info.WaitingKey), "concurrency limit|ConcurrentBy(1)|a")
		pass(time.Minute)
		check.Equal(t, l.String(), "a1@0s b1@0s a2@1s a3@2s")
	})
}

func TestAMessageThatWaitsHoldsNoPermit(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l := newTimeline(0)
		ref := l.subscribe(sys, mailbox.ThroughputBy(prefix, 1, time.Minute), mailbox.ThroughputBy(second, 1, time.Second), mailbox.Throughput(3, time.Second))
		tell(t, ref, "ax", "ay", "by", "cz")
		pass(time.Hour)
		check.Equal(t, l.String(), "ax@0s by@0s cz@0s ay@1m0s")
	})
}

func TestLimitByGivesEachKeyItsOwnLimit(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l, plans := newTimeline(0), map[string]int{"g": 3, "f": 1}
		ref := l.subscribe(sys, mailbox.LimitBy(func(s string) (string, int) { return prefix(s), plans[prefix(s)] }, time.Second))
		tell(t, ref, "f1", "f2", "g1", "g2", "g3", "g4")
		check.Is(t, ref.Tell(bg, "x1"), actors.ErrInvalid)
		pass(time.Minute)
		check.Equal(t, strings.Join(l.All()[:4], " "), "f1@0s g1@0s g2@0s g3@0s")
		check.Equal(t, l.Len(), 6)
	})
}

func TestKeysTakeTurnsWithinAPriority(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l := newTimeline(time.Second)
		ref := l.subscribe(sys, mailbox.FairBy(prefix), mailbox.Priorities(2))
		tell(t, ref, "a1")
		tell(t, ref, "a2", "a3", "a4", "b1", "b2", "c1")
		check.OK(t, ref.Tell(bg, "a0", actors.Priority(1)))
		pass(time.Minute)
		check.Equal(t, l.String(), "a1@0s a0@1s a2@2s b1@3s c1@4s a3@5s b2@6s a4@7s")
	})
}

func TestKeysTakeTurnsAtALimitThatTheyAllWaitFor(t *testing.T) {
	for name, limit := range map[string]mailbox.Behavior{
		"of the mailbox": mailbox.Throughput(1, time.Second),
		"shared":         mailbox.Shared(mailbox.Throughput(1, time.Second)),
		"of another key": mailbox.ThroughputBy(func(string) string { return "provider" }, 1, time.Second),
	} {
		t.Run(name, func(t *testing.T) {
			inSystem(t, func(t *testing.T, sys *actors.System) {
				l := newTimeline(0)
				ref := l.subscribe(sys, mailbox.FairBy(prefix), limit)
				tell(t, ref, "a1", "a2", "a3", "a4")
				tell(t, ref, "b1", "b2")
				pass(time.Minute)
				check.Equal(t, l.String(), "a1@0s a2@1s b1@2s a3@3s b2@4s a4@5s")
			})
		})
	}
}

func TestAFlowKeyLeavesRoomForOthers(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l := newTimeline(0)
		ref := l.subscribe(sys, mailbox.Capacity(10), mailbox.FairBy(prefix), mailbox.ThroughputBy(second, 1, time.Second))
		go func() {
			for i := range 100 {
				check.OK(t, ref.Tell(bg, "ax"+strconv.Itoa(i)))
			}
		}()
		pass(0)
		check.Equal(t, ref.Stats().Pending, 5)
		err := ref.Tell(within(t, time.Millisecond), "bx")
		check.Says(t, err, `key "x" has its share`)
		tell(t, ref, "by")
		check.Equal(t, l.String(), "ax0@0s by@1ms")
		pass(time.Hour)
		check.Equal(t, l.Len(), 101)
	})
}

func TestABatchTakesOnlyWhatHasPermits(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l := newTimeline(0)
		ref := check.Must(actors.SubscribeBatch(sys, "flow", 4, time.Millisecond, func(ctx context.Context, batch []string) error {
			return l.handle(ctx, strings.Join(batch, "+"))
		}, actors.Paused(), actors.WithMailbox(mailbox.FairBy(prefix), mailbox.ThroughputBy(prefix, 2, time.Second))))
		tell(t, ref, "a1", "a2", "a3", "a4", "b1", "c1")
		ref.Resume()
		pass(time.Minute)
		check.Equal(t, l.String(), "a1+b1+c1+a2@0s a3+a4@1s")
	})
}

func TestACustomRefusalGivesBackAKeysPermit(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l := newTimeline(0)
		opensAt := time.Now().Add(time.Second)
		ref := l.subscribe(sys, mailbox.ThroughputBy(prefix, 1, time.Hour), mailbox.Custom(func() mailbox.Limit[string] { return notBefore(opensAt) }))
		tell(t, ref, "a1")
		pass(time.Minute)
		check.Equal(t, l.String(), "a1@1s")
	})
}

type notBefore time.Time

func (n notBefore) Acquire(string, func()) time.Duration { return max(time.Until(time.Time(n)), 0) }
func (notBefore) Release(string)                         {}

func TestAReplayedParkKeepsToItsKeysRate(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l := newTimeline(0)
		ref := check.Must(actors.Subscribe(sys, "flow", func(ctx context.Context, msg string) error {
			if _ = l.handle(ctx, msg); l.Len() == 1 {
				return errBoom
			}
			return nil
		}, actors.WithMailbox(mailbox.ThroughputBy(prefix, 1, time.Second)), actors.WithSupervisor(supervisor.On(supervisor.Any(), supervisor.Park))))
		tell(t, ref, "a1", "a2", "b1")
		check.Equal(t, check.Must(sys.DeadLetters().Replay(bg, actors.Filter{})), 1)
		pass(time.Minute)
		check.Equal(t, l.String(), "a1@0s b1@0s a1@1s a2@2s")
	})
}

func TestAHandlerThatWaitsForItsOwnKeysSlotIsADeadlock(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		check.Must(actors.Respond(sys, "flow", func(ctx context.Context, msg string) (string, error) {
			if len(msg) > 1 {
				return actors.Request[string](ctx, sys, msg[1:])
			}
			return msg, nil
		}, actors.WithMailbox(mailbox.ConcurrentBy(prefix, 1))))
		check.Equal(t, check.Must(actors.Request[string](bg, sys, "ab")), "b")
		check.Is(t, check.Err(actors.Request[string](bg, sys, "aa")), actors.ErrDeadlock)
	})
}

func TestANewKeyWaitsWhileTooManyAreRemembered(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l := newTimeline(0)
		ref := l.subscribe(sys, mailbox.ThroughputBy(prefix, 2, time.Second), mailbox.MaxRemembered(2))
		tell(t, ref, "a1", "b1")
		tell(t, ref, "c1", "a2")
		pass(time.Minute)
		check.Equal(t, l.String(), "a1@0s b1@0s a2@0s c1@1s")
	})
}

func TestIdleKeysAreFreed(t *testing.T) {
	heap := func() int64 {
		runtime.GC()
		runtime.GC()
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	inSystem(t, func(t *testing.T, sys *actors.System) {
		const keys = 30_000
		whole := func(s string) string { return s }
		ref := check.Must(actors.Subscribe(sys, "flow", func(context.Context, string) error { return nil }, actors.WithMailbox(mailbox.Unbounded(),
			mailbox.ThroughputBy(whole, 1, time.Minute), mailbox.ConcurrentBy(whole, 1), mailbox.Concurrent(2), mailbox.FairBy(whole), mailbox.Debounce(whole, time.Second, time.Second))))
		before := heap()
		for i := range keys {
			check.OK(t, ref.Tell(bg, strconv.Itoa(i)))
		}
		pass(2 * time.Second)
		remembered := heap() - before
		pass(time.Minute)
		left := heap() - before
		check.True(t, ref.Stats().Handled == keys && left < remembered/4 && left < 40*keys, "%d B while they were remembered, and %d B after", remembered, left)
	})
}

func TestBadFlowSettingsAreRefused(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		for says, b := range map[string]mailbox.Behavior{
			"ThroughputBy(key, 0, 1s)":         mailbox.ThroughputBy(prefix, 0, time.Second),
			"ThroughputBy(key, 1, 0s)":         mailbox.ThroughputBy(prefix, 1, 0),
			"ConcurrentBy: the key function":   mailbox.ConcurrentBy[string](nil, 1),
			"does not take the messages":       mailbox.ConcurrentBy(strconv.Itoa, 1),
			"FairBy: the key function is a":    mailbox.FairBy(strconv.Itoa),
			"an atMost that is no shorter":     mailbox.Debounce(prefix, time.Second, time.Millisecond),
			"put other behaviours beside it":   mailbox.Shared(mailbox.FairBy(prefix)),
			"Shared: give it one or more":      mailbox.Shared(),
			"Concurrent(0)":                    mailbox.Shared(mailbox.Concurrent(0)),
			"a positive period, or mailbox.At": mailbox.LimitBy(func(s string) (string, int) { return s, 1 }, -1),
		} {
			_, err := actors.Subscribe(sys, "flow", newTimeline(0).handle, actors.WithMailbox(b))
			check.Is(t, err, actors.ErrInvalid)
			check.Says(t, err, says)
		}
	})
}

func TestAnUrgentMessageDoesNotWaitForOneThatWasWokenBeforeIt(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l := newTimeline(time.Second)
		ref := l.subscribe(sys, mailbox.Priorities(2), mailbox.ConcurrentBy(prefix, 1), mailbox.Concurrent(2))
		urgent := func(msgs ...string) {
			for _, msg := range msgs {
				check.OK(t, ref.Tell(bg, msg, actors.Priority(1)))
			}
		}
		tell(t, ref, "a1", "a2")
		pass(500 * time.Millisecond)
		urgent("b1")
		pass(0)
		urgent("a3", "a4", "c1") // a3 takes the permit for which a2 is woken
		pass(time.Minute)
		check.Equal(t, l.String(), "a1@0s b1@500ms a3@1s c1@1.5s a4@2s a2@3s")
	})
}

func TestABacklogDoesNotGoToAndFroBetweenTwoLimits(t *testing.T) {
	const backlog = 20_000
	began := time.Now()
	inSystem(t, func(t *testing.T, sys *actors.System) {
		next := 0
		ref := check.Must(actors.Subscribe(sys, "flow", func(_ context.Context, msg string) error {
			check.Equal(t, msg, "a"+strconv.Itoa(next))
			next++
			time.Sleep(time.Second/2 + time.Duration(next%2)*time.Second) // so each limit in turn is the last to have a permit
			return nil
		}, actors.WithMailbox(mailbox.Unbounded(), mailbox.ConcurrentBy(prefix, 1), mailbox.ThroughputBy(prefix, 1, time.Second))))
		for i := range backlog {
			check.OK(t, ref.Tell(bg, "a"+strconv.Itoa(i)))
		}
		pass(backlog * 1250 * time.Millisecond)
		check.Equal(t, ref.Stats().Handled, backlog)
	})
	check.True(t, time.Since(began) < time.Minute, "it took %v", time.Since(began))
}

func TestMessagesThatWaitForASecondLimitHoldUpNoneThatLacksIt(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l := newTimeline(0)
		ref := l.subscribe(sys, mailbox.ThroughputBy(prefix, 1, time.Second), mailbox.ThroughputBy(second, 1, time.Minute))
		tell(t, ref, "ax1", "ax2", "ax3")
		pass(2 * time.Second)
		check.Equal(t, check.Must(sys.Actor("flow")).WaitingKey, "x")
		tell(t, ref, "ay1")
		pass(time.Hour)
		check.Equal(t, l.String(), "ax1@0s ay1@2s ax2@1m0s ax3@2m0s")
	})
}

func TestAWaitForRoomThatAnAnswerWillMakeIsNoDeadlock(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		ref := check.Must(actors.Respond(sys, "flow", func(ctx context.Context, msg string) (string, error) {
			switch msg {
			case "later":
				answer, err := actors.DeferReply[string](ctx)
				time.AfterFunc(time.Second, func() { answer("", nil) })
				return "", err
			case "send":
				return "", check.Must(actors.SelfRef[string](ctx)).Tell(ctx, "sent")
			}
			return "", nil
		}, actors.WithMailbox(mailbox.Capacity(2))))
		tell(t, ref, "later")
		check.OK(t, ref.Tell(bg, "send", actors.Confirm()))
	})
}

func TestLimitsThatWaitForEachOtherLeaveNoMessageBehind(t *testing.T) {
	keys := []func(string) string{prefix, second, func(s string) string { return s[:2] }, func(string) string { return "all" }}
	for seed := range uint64(50) {
		inSystem(t, func(t *testing.T, sys *actors.System) {
			r := rand.New(rand.NewPCG(seed, 0))
			behaviors := []mailbox.Behavior{mailbox.Priorities(2), mailbox.Concurrent(1 + r.IntN(4)), mailbox.FairBy(prefix)}[:1+r.IntN(3)]
			for range 2 + r.IntN(3) {
				key, n := keys[r.IntN(len(keys))], 1+r.IntN(2)
				behaviors = append(behaviors, mailbox.LimitBy(func(s string) (string, int) { return key(s), n }, time.Duration(r.IntN(4))*700*time.Millisecond))
			}
			ref := check.Must(actors.Respond(sys, "flow", func(_ context.Context, msg string) (string, error) {
				time.Sleep(time.Duration(msg[2]-'0') * 200 * time.Millisecond)
				return msg, nil
			}, actors.WithMailbox(behaviors...)))
			tenants, users := 1+r.IntN(3), 1+r.IntN(3)
			for range 40 {
				msg, priority := fmt.Sprint(r.IntN(tenants), "", r.IntN(users), "", r.IntN(10)), actors.Priority(1+r.IntN(2))
				if r.IntN(4) == 0 { // which may be given up wherever it waits
					ctx := within(t, time.Duration(1+r.IntN(10))*time.Second)
					go func() { _, _ = actors.Ask[string](ctx, ref, msg, priority) }()
				} else {
					check.OK(t, ref.Tell(bg, msg, priority))
				}
				pass(time.Duration(r.IntN(3)) * 100 * time.Millisecond)
			}
			pass(time.Hour)
			check.True(t, ref.Stats().Pending == 0, "seed %d: %+v", seed, ref.Stats())
		})
	}
}

func TestARetryThatWaitsForItsKeyHoldsUpNoOther(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l := newTimeline(0)
		ref := check.Must(actors.Subscribe(sys, "flow", func(ctx context.Context, msg string) error {
			if _ = l.handle(ctx, msg); l.Len() == 1 {
				return errBoom
			}
			return nil
		}, actors.WithMailbox(mailbox.ThroughputBy(prefix, 1, 10*time.Second)), actors.WithSupervisor(supervisor.Retry(2, supervisor.Delays(time.Second)))))
		tell(t, ref, "a1", "a2", "b1")
		pass(time.Minute)
		check.Equal(t, l.String(), "a1@0s b1@1s a1@10s a2@20s")
	})
}

func TestAnOverflowRuleDropsOnlyFromTheKeyThatHasItsShare(t *testing.T) {
	for rule, want := range map[mailbox.Overflow]string{mailbox.DropOldest: "b1@0s a4@0s c1@0s a5@0s a6@0s", mailbox.DropNewest: "b1@0s a1@0s c1@0s a2@0s a3@0s"} {
		inSystem(t, func(t *testing.T, sys *actors.System) {
			l := newTimeline(0)
			ref := l.subscribe(sys, mailbox.FairBy(prefix), mailbox.Capacity(6), mailbox.WhenFull(rule))
			ref.Pause()
			tell(t, ref, "b1", "a1", "a2", "a3", "a4", "a5", "a6", "c1")
			ref.Resume()
			pass(0)
			check.Equal(t, l.String(), want)
		})
	}
}
