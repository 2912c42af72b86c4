//go:build unix

package entity_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable/entity"
	"github.com/mailroom/mailroom/internal/check"
)

// remindMe has a positive command set a reminder with its negative, in so many seconds, and 0 cancel that.
func remindMe(ctx context.Context, _ *tally, c add) error {
	switch {
	case c.N > 0:
		return entity.Remind(ctx, "undo", time.Duration(c.N)*time.Second, add{c.Key, -c.N})
	case c.N == 0:
		return entity.CancelReminder(ctx, "undo")
	}
	return nil
}

func TestAReminderIsReplacedCancelledAndOutlastsARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		where := newFile(t)
		first := open(t, where)
		first.host(remindMe)
		first.send("replaced", 10, 20, 30)
		first.send("cancelled", 10, 0)
		time.Sleep(time.Second)
		check.Equal(t, first.queues(), map[string]int{"handler:add": 1})
		first.stop()

		n := open(t, where)
		set := n.host(remindMe, actors.IdleAfter(time.Second))
		time.Sleep(28 * time.Second)
		check.Equal(t, read(t, set, "replaced").Seen, []int{10, 20, 30})
		time.Sleep(2 * time.Second)
		check.Equal(t, read(t, set, "replaced").Seen, []int{10, 20, 30, -30})
		check.Equal(t, read(t, set, "cancelled").Seen, []int{10, 0})
		n.stop()
	})
}

func TestAReminderThatIsDueCanStillBeCancelled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := open(t, newFile(t))
		set := n.host(func(ctx context.Context, s *tally, c add) error {
			if c.N == 0 {
				time.Sleep(5 * time.Second) // while the reminder joins the line
			}
			return remindMe(ctx, s, c)
		})
		n.send("a", 1, 0)
		time.Sleep(10 * time.Second)
		check.Equal(t, read(t, set, "a").Seen, []int{1, 0})
		check.Equal(t, n.queues(), map[string]int{})
		n.stop()
	})
}
