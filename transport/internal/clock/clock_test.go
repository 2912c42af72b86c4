package clock_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/transport/internal/clock"
)

func TestFollowsItsServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c clock.Clock
		_, isKnown := c.Now()
		check.True(t, !isKnown, "it is known before a reading")
		const ms = time.Millisecond
		for _, ahead := range []time.Duration{0, 300 * ms, -700 * ms, time.Hour + 123*ms, -time.Hour - 987*ms, 0} {
			check.OK(t, c.Set(t.Context(), func(context.Context) (time.Time, error) {
				time.Sleep(ms)
				defer time.Sleep(ms)
				return time.Now().Add(ahead).Truncate(time.Second), nil
			}))
			now, isKnown := c.Now()
			wrong := (time.Until(now) - ahead).Abs()
			check.True(t, isKnown && wrong < 40*ms && (ahead != 0 || wrong == 0), "a server %v ahead is told %v wrong", ahead, wrong)
			time.Sleep(clock.Interval)
		}
	})
}
