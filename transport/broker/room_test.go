//go:build unix

package broker_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

func TestHealthNamesAQueueThatStuckMessagesHaveStopped(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ capacity, count int }{
		"the consumer is full": {10_000, 300},
		"the mailbox is full":  {5, 10},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startServer(t).tillOfKeys(false)
			var isMended atomic.Bool
			ref := check.Must(actors.Subscribe(n.System, "audit", func(context.Context, order) error {
				if !isMended.Load() {
					return errors.New("broken")
				}
				return nil
			}, actors.WithMailbox(mailbox.Capacity(c.capacity)), actors.WithSupervisor(supervisor.Retry(1000, supervisor.Delays(time.Second)))))
			publishEach[order](n, -int64(c.count), 0)
			check.Await(t, "Health", func() bool { return n.says("stuck") })
			check.Is(t, n.Health(t.Context()), actors.ErrMailboxFull, actors.ErrWaiting)
			check.Says(t, n.Health(t.Context()), `"audit"`)

			isMended.Store(true)
			check.Await(t, "the backlog, and health", func() bool { return ref.Stats().Handled == int64(c.count) && n.Health(t.Context()) == nil })
		})
	}
}
