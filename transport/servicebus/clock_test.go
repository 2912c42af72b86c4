//go:build unix

package servicebus

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
)

func TestTimesAreByTheServicesClock(t *testing.T) {
	const limit, near = time.Minute, 250 * time.Millisecond
	for _, skew := range []time.Duration{-time.Hour - 400*time.Millisecond, 700 * time.Millisecond, time.Hour} {
		for _, keyed := range []bool{false, true} {
			bubble(t, fmt.Sprint(skew, "/keyed=", keyed), func(t *testing.T, s *service) {
				s.skew = skew
				sys := s.user().defaults(t, keyed)
				var came check.Log[time.Time]
				check.Must(actors.Subscribe(sys, "log", func(context.Context, step) error { came.Add(time.Now()); return nil }))
				check.Must(actors.Respond(sys, "left", func(ctx context.Context, _ step) (time.Duration, error) {
					deadline, _ := ctx.Deadline()
					return time.Until(deadline), nil
				}))
				time.Sleep(10 * time.Second)

				ctx, cancel := context.WithTimeout(t.Context(), limit)
				defer cancel()
				left, err := actors.Request[time.Duration](ctx, sys, step{Key: "k"})
				check.True(t, err == nil && (left-limit).Abs() < near, "the handler had %v: %v", left, err)

				due := time.Now().Add(limit)
				check.OK(t, actors.Publish(t.Context(), sys, step{Key: "k"}, actors.After(limit)))
				time.Sleep(2 * limit)
				check.True(t, came.Len() == 1 && came.All()[0].Sub(due).Abs() < near, "due at %v, it came at %v", due, came.All())
			})
		}
	}
}
