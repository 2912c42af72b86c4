//go:build !race

// These 22 deploys take the paths of moving_test.go, and eight times as long under the race detector.

package cluster_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

func TestEntitiesThatSaveInStopHooksLoseNothingInARollingDeploy(t *testing.T) {
	slow := func(context.Context, *node, bump) error { time.Sleep(100 * time.Millisecond); return nil }
	for name, opts := range map[string][]actors.Option{
		"plain":        nil,
		"Delay":        {actors.WithMailbox(mailbox.Delay(time.Second))},
		"NoDuplicates": {actors.WithMailbox(mailbox.NoDuplicates(func(b bump) string { return fmt.Sprint(b) }))},
		"Priorities":   {actors.WithMailbox(mailbox.Priorities(3))},
		"Capacity":     {actors.WithMailbox(mailbox.Capacity(8))},
		"Throughput":   {actors.WithMailbox(mailbox.Throughput(6, 100*time.Millisecond))},
		"Concurrent":   {actors.WithMailbox(mailbox.Concurrent(6))},
		"IdleAfter":    {actors.IdleAfter(130 * time.Millisecond)},
		"MaxEntities":  {actors.MaxEntities(8)},
	} {
		for _, hasKey := range []bool{true, false} {
			virtual(t, fmt.Sprint(name, ", Key ", hasKey), func(t *testing.T) {
				c := newTallies(t, opts...)
				c.before = slow
				c.finish(c.deploy(hasKey))
			})
		}
	}
	for _, hasKey := range []bool{true, false} {
		virtual(t, fmt.Sprint("Retry, Key ", hasKey), func(t *testing.T) {
			c := newTallies(t, actors.WithSupervisor(supervisor.Retry(3, supervisor.Delays(300*time.Millisecond))))
			c.before = func(ctx context.Context, _ *node, b bump) error {
				if b.N%3 == 0 && actors.MessageOf(ctx).Attempt == 1 {
					return errBoom
				}
				return nil
			}
			c.finish(c.deploy(hasKey))
		})
		virtual(t, fmt.Sprint("After, Key ", hasKey), func(t *testing.T) {
			c := newTallies(t)
			c.finish(c.deploy(hasKey, actors.After(1500*time.Millisecond)))
		})
	}
}
