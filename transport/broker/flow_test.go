//go:build unix

package broker_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
)

func TestFlowControlThatABrokerCannotKeepIsRefused(t *testing.T) {
	t.Parallel()
	sys, key := newSystem(t), func(order) string { return "k" }
	check.OK(t, actors.Register[order](sys, "order", actors.Via(startServer(t).open()), actors.FlowKey(key)))
	for says, behaviors := range map[string][]mailbox.Behavior{
		"through a store or the cluster": {
			mailbox.FairBy(key), mailbox.ConcurrentBy(key, 1), mailbox.ThroughputBy(key, 1, time.Second), mailbox.Debounce(key, time.Second, time.Second),
		},
		"join a cluster first": {mailbox.Shared(mailbox.Concurrent(1))},
	} {
		for _, b := range behaviors {
			_, err := actors.Handle(sys, "till", func(context.Context, order) error { return nil }, actors.WithMailbox(b))
			check.Is(t, err, actors.ErrInvalid, errors.ErrUnsupported)
			check.Says(t, err, says)
		}
	}
}
