//go:build unix

package broker_test

import (
	"context"
	"errors"
	"strings"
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
	for name, c := range map[string]struct{ capacity, count, size int }{
		"the consumer is full": {10_000, 65, 1 << 20},
		"the mailbox is full":  {5, 10, 0},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startServer(t).till().withScans()
			var isMended atomic.Bool
			ref := check.Must(actors.Subscribe(n.System, "audit", func(context.Context, scan) error {
				if !isMended.Load() {
					return errors.New("broken")
				}
				return nil
			}, actors.WithMailbox(mailbox.Capacity(c.capacity)), actors.WithSupervisor(supervisor.Retry(1000, supervisor.Delays(time.Second)))))
			for range c.count {
				check.OK(t, actors.Publish(t.Context(), n.System, scan{Pages: strings.Repeat("x", c.size)}))
			}
			check.Await(t, "Health", func() bool { return n.says("stuck") })
			check.Is(t, n.Health(t.Context()), actors.ErrMailboxFull, actors.ErrWaiting)
			check.Says(t, n.Health(t.Context()), `"audit"`)

			isMended.Store(true)
			check.Await(t, "the backlog, and health", func() bool { return ref.Stats().Handled == int64(c.count) && n.Health(t.Context()) == nil })
		})
	}
}
