package wait_test

import (
	"context"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/wait"
)

func TestALimitActsAsATimeoutWheneverItIsFirstLookedAt(t *testing.T) {
	type key struct{}
	for seed := range uint64(500) {
		synctest.Test(t, func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			seconds := func() time.Duration { return time.Duration(1+random.IntN(4)) * time.Second }
			parent, cancel := context.WithTimeout(context.WithValue(t.Context(), key{}, 7), seconds())
			defer cancel()
			d := seconds()
			want, end := context.WithTimeout(parent, d)
			defer end()
			got := wait.Within(parent, d)
			defer got.End()
			deadline, _ := want.Deadline()
			cancelled := false
			agrees := func(err error) {
				t.Helper()
				if cancelled && !time.Now().Before(deadline) {
					check.True(t, err != nil, "seed %d: it has not ended", seed)
				} else {
					check.Equal(t, err, want.Err())
				}
			}
			for range 8 {
				switch random.IntN(12) {
				case 0:
					cancelled = true
					cancel()
				case 1:
					cancelled = true
					end()
					got.End()
				case 2:
					child, stop := context.WithCancel(got)
					agrees(child.Err())
					stop()
				case 3:
					check.Equal(t, check.Closed(got.Done()), check.Closed(want.Done()))
				case 4, 5:
					agrees(got.Err())
				default:
					time.Sleep(time.Second)
					synctest.Wait()
				}
			}
			ours, _ := got.Deadline()
			agrees(got.Err())
			check.Equal(t, []any{ours, got.Value(key{})}, []any{deadline, 7})
		})
	}
}

// late is a context whose deadline has passed, and whose timer has yet to fire.
type late struct{ context.Context }

func (late) Deadline() (time.Time, bool) { return time.Unix(1, 0), true }

func TestALimitDoesNotEndAheadOfTheParentWhoseDeadlineItHas(t *testing.T) {
	limit := wait.Within(late{t.Context()}, time.Hour)
	defer limit.End()
	check.OK(t, limit.Err())
	check.True(t, !check.Closed(limit.Done()), "it is done")
}
