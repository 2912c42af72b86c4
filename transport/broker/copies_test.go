//go:build unix

package broker_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
)

func TestACopyForOtherProgramsHoldsUpNoSubscription(t *testing.T) {
	t.Parallel()
	sys, bus, sales := newSystem(t), startServer(t).open(), actors.Topic("sales")
	check.OK(t, actors.Register[order](sys, "order", actors.Via(bus), sales, actors.Key(func(order) string { return "k" })))
	check.OK(t, actors.Register[refund](sys, "refund", actors.AlsoTo(bus), sales, actors.Key(func(refund) string { return "k" })))
	ids := listen[sale](sys, "audit")
	check.OK(t, actors.Publish(t.Context(), sys, refund{}, actors.ID("refund"), actors.Confirm()))
	check.OK(t, actors.Publish(t.Context(), sys, order{}, actors.ID("order")))
	gets(t, ids, "refund", "order")
	check.OK(t, sys.Health(t.Context()))
}

// Another program's message goes to the topic, and so to the handler's queues of both names.
func TestARenamedTypeGetsAnotherProgramsMessageOnce(t *testing.T) {
	t.Parallel()
	s, old, next := startServer(t), newSystem(t), newSystem(t)
	check.OK(t, actors.Register[order](old, "purchase", actors.Via(s.open())))
	check.OK(t, actors.Send(t.Context(), old, order{1})) // which makes the old name's queue
	s.add("purchase", "data", `{"N":2}`)                 // only that queue has this

	var got check.Log[int64]
	release := make(chan struct{})
	check.OK(t, actors.Register[order](next, "order", actors.Via(s.open()), actors.Alias("purchase"), actors.Topic("purchase")))
	check.Must(actors.Handle(next, "till", func(ctx context.Context, o order) error {
		got.Add(o.N)
		select {
		case <-release:
		case <-ctx.Done():
		}
		return nil
	}, actors.Prefetch(1)))
	check.Await(t, "the first", func() bool { return got.Len() == 1 })
	time.Sleep(3500 * time.Millisecond) // past the deadline that allows for the clocks

	s.add("purchase", "data", `{"N":3}`)
	check.OK(t, actors.Send(t.Context(), old, order{4})) // behind the copy in the old queue
	time.Sleep(10 * time.Millisecond)                    // so that the copy has an age
	close(release)
	check.Await(t, "the rest", func() bool { return slices.Contains(got.All(), 3) && slices.Contains(got.All(), 4) })
	check.OK(t, next.Close())
	check.Equal(t, slices.Sorted(slices.Values(got.All())), []int64{1, 2, 3, 4})
}
