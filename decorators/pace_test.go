package decorators_test

import (
	"context"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/decorators"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/supervisor"
)

func TestWaitersAreServedInOrder(t *testing.T) {
	c := decorators.For[string]()
	first := func(s string) string { return s[:1] }
	for want, chain := range map[string]decorators.Chain[string, string]{
		"a1@0s a2@1s b1@2s a3@3s":     c.Concurrent(1),
		"a1@0s b1@0s a2@1s a3@2s":     c.SemaphoreBy(first, 1),
		"a1@0s a2@10s b1@20s a3@1m0s": c.Throughput(1, 10*time.Second).Throughput(3, time.Minute),
	} {
		synctest.Test(t, func(t *testing.T) {
			var log check.Log[string]
			inTurn(chain.MustBuild(timeline[string](&log)), "a1", "a2", "b1", "a3")
			pass(time.Hour)
			check.Equal(t, strings.Join(log.All(), " "), want)
		})
	}
}

func TestACancelledWaitReturnsAtOnceAndGivesBackItsSlot(t *testing.T) {
	c := decorators.For[string]()
	same := func(string) string { return "k" }
	for name, chain := range map[string]func() decorators.Chain[string, string]{
		"Concurrent":   func() decorators.Chain[string, string] { return c.Concurrent(1) },
		"SemaphoreBy":  func() decorators.Chain[string, string] { return c.SemaphoreBy(same, 1) },
		"Shared":       func() decorators.Chain[string, string] { return c.SharedSemaphore(decorators.NewSlots(1), nil) },
		"Throughput":   func() decorators.Chain[string, string] { return c.Throughput(1, time.Second) },
		"ThroughputBy": func() decorators.Chain[string, string] { return c.ThroughputBy(same, 1, time.Second) },
		"Delay":        func() decorators.Chain[string, string] { return c.Delay(time.Second) },
		"DispatchOn": func() decorators.Chain[string, string] {
			return c.DispatchOn(lateExecutor{})
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var log check.Log[string]
				h := chain().MustBuild(timeline[string](&log))
				inTurn(h, "first")
				ctx, cancel := context.WithTimeout(bg, 100*time.Millisecond)
				defer cancel()
				begin := time.Now()
				check.Is(t, h(ctx, "cancelled"), context.DeadlineExceeded)
				check.Equal(t, time.Since(begin), 100*time.Millisecond)
				check.OK(t, h(bg, "third"))
				check.True(t, time.Since(begin) <= 2100*time.Millisecond, "the third ended after %v", time.Since(begin))
				check.Equal(t, log.Len(), 2)
			})
		})
	}
}

// lateExecutor runs each function a second later.
type lateExecutor struct{}

func (lateExecutor) Execute(_ context.Context, fn func()) error {
	time.AfterFunc(time.Second, fn)
	return nil
}

func TestRandomCancellationsLoseNoSlot(t *testing.T) {
	for seed := range uint64(50) {
		synctest.Test(t, func(t *testing.T) {
			r := rand.New(rand.NewPCG(seed, 0))
			var running, most atomic.Int64
			h := decorators.For[time.Duration]().Recover().Concurrent(3).MustBuild(func(_ context.Context, d time.Duration) error {
				defer running.Add(-1)
				check.True(t, running.Add(1) <= 3, "more than 3 at once")
				if time.Sleep(d); d == time.Second {
					panic("slots survive this too")
				} else if d == time.Hour {
					most.Add(1)
				}
				return nil
			})
			for range 100 {
				ctx, cancel := context.WithTimeout(bg, time.Duration(r.IntN(9))*time.Second)
				defer cancel()
				go h(ctx, time.Duration(r.IntN(3))*time.Second) //nolint:errcheck // any result will do
			}
			pass(time.Minute)
			inTurn(h, time.Hour, time.Hour, time.Hour)
			pass(time.Hour)
			check.Equal(t, most.Load(), 3)
		})
	}
}

func TestRetryAndConcurrentInEitherOrder(t *testing.T) {
	c, wait := decorators.For[string](), supervisor.Delays(time.Minute)
	for want, chain := range map[string]decorators.Chain[string, string]{
		"a b a": c.Retry(2, wait).Concurrent(1),
		"a a b": c.Concurrent(1).Retry(2, wait),
	} {
		synctest.Test(t, func(t *testing.T) {
			var ran check.Log[string]
			inTurn(chain.MustBuild(func(_ context.Context, msg string) error {
				if ran.Add(msg) == 1 {
					return errBoom
				}
				return nil
			}), "a", "b")
			pass(time.Hour)
			check.Equal(t, strings.Join(ran.All(), " "), want)
		})
	}
}
