package decorators_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/decorators"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
)

// initial is the key of "a1". A bare number has none.
func initial(s string) string { return strings.TrimRight(s, "0123456789") }

func TestThroughputByLimitsEachKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log check.Log[string]
		h := decorators.For[string]().ThroughputBy(initial, 2, time.Minute).MustBuild(timeline[string](&log))
		inTurn(h, "a1")
		pass(10 * time.Second)
		inTurn(h, "a2", "a3", "a4", "a5", "b1", "1", "2", "3")
		pass(time.Hour)
		check.Equal(t, strings.Join(log.All(), " "), "a1@0s a2@10s b1@10s 1@10s 2@10s 3@10s a3@1m0s a4@1m10s a5@2m0s")
	})
}

func TestDebounceRunsTheNewestOfEachBurst(t *testing.T) {
	for atMost, want := range map[time.Duration]string{
		mailbox.Forever:  "1@0s b1@5s a6@25s",
		10 * time.Second: "1@0s b1@5s a3@10s a6@22s",
	} {
		synctest.Test(t, func(t *testing.T) {
			var log check.Log[string]
			h := decorators.For[string]().Debounce(initial, 5*time.Second, atMost).MustBuild(timeline[string](&log))
			inTurn(h, "b1", "1")
			for n := range 6 {
				inTurn(h, fmt.Sprint("a", n+1))
				pass(4 * time.Second)
			}
			pass(time.Hour)
			check.Equal(t, strings.Join(log.All(), " "), want)
		})
	}
}

func TestReplacedCallersShareTheOutcome(t *testing.T) {
	for newest, want := range map[string]string{"a3": "A3 <nil>", "a4": " boom", "a5": " mailroom: the newer call that replaced this one panicked"} {
		synctest.Test(t, func(t *testing.T) {
			fn := check.Must(decorators.BuildFunc(decorators.For[string]().Recover().Debounce(initial, time.Second, time.Minute),
				func(_ context.Context, s string) (string, error) {
					switch s {
					case "a4":
						return s, errBoom
					case "a5":
						panic("boom")
					}
					return strings.ToUpper(s), nil
				}))
			var calls sync.WaitGroup
			for _, replaced := range []string{"a1", "a2"} {
				calls.Go(func() {
					value, err := fn(bg, replaced)
					got := fmt.Sprint(value, " ", err)
					check.True(t, strings.HasPrefix(got, want), "%s got %q, want %q", replaced, got, want)
				})
			}
			synctest.Wait()
			_, err := fn(bg, newest)
			check.Equal(t, err == nil, newest == "a3")
			calls.Wait()
		})
	}
}

func TestDebounceOutlivesCallersThatGiveUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log check.Log[string]
		h := decorators.For[string]().Debounce(initial, 10*time.Second, time.Minute).MustBuild(timeline[string](&log))
		giveUp := func(msg string, after time.Duration) {
			ctx, cancel := context.WithTimeout(bg, after)
			defer cancel()
			check.Is(t, h(ctx, msg), context.DeadlineExceeded)
		}
		giveUp("c1", time.Second) // and nothing runs for it
		inTurn(h, "a1")
		pass(5 * time.Second)
		giveUp("a2", 7*time.Second) // when a1 is overdue

		go giveUp("b1", time.Second)
		synctest.Wait()
		check.OK(t, h(bg, "b2"))
		check.Equal(t, log.All(), []string{"a1@13s", "b2@23s"})
	})
}

func TestDebounceAfterDetachingKeepsTheLastSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log check.Log[string]
		var owner decorators.Owner
		h := decorators.For[string]().SoftFireAndForget(&owner).Debounce(initial, time.Second, time.Minute).MustBuild(record(&log))
		for n := range 100 {
			feed(h, fmt.Sprint("a", n), fmt.Sprint("b", n))
		}
		check.OK(t, owner.Wait(bg))
		check.Equal(t, slices.Sorted(slices.Values(log.All())), []string{"a99", "b99"})
	})
}
