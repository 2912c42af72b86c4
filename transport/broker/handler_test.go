//go:build unix

package broker_test

import (
	"context"
	"testing"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
)

// handle returns the numbers that a node's handler of a type gets.
func handle[S sale](n till, name string) *check.Log[int64] {
	got := new(check.Log[int64])
	check.Must(actors.Handle(n.System, name, func(_ context.Context, s S) error { got.Add(s.amount()); return nil }))
	return got
}

// rollBackHandler has a build handle a refund and stop, and returns a node that has sent another since.
func (s *server) rollBackHandler() till {
	shop, next := s.till().withRefunds(), s.till().withRefunds()
	got := handle[refund](next, "refunds")
	check.OK(s.t, actors.Send(s.t.Context(), shop.System, refund{1}))
	check.Await(s.t, "the refund", func() bool { return got.Len() == 1 })
	check.OK(s.t, next.Close())
	check.OK(s.t, actors.Send(s.t.Context(), shop.System, refund{2}, actors.ID("second")))
	check.Await(s.t, "the sender's Health", shop.isWaiting)
	return shop
}

func TestASendersHealthNamesAHandlerThatWasRolledBack(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	shop := s.rollBackHandler()
	check.Says(t, shop.Health(t.Context()), `"refund"`, "handle.refund", "RetireType")

	next := s.till().withRefunds()
	got := handle[refund](next, "refunds")
	check.Await(t, "the refund, and health", func() bool { return got.Len() == 1 && shop.Health(t.Context()) == nil })
	err := shop.bus.RetireType(t.Context(), "", "refund")
	check.Is(t, err, actors.ErrInvalid)
	check.Says(t, err, next.Name())
}

func TestRetiringAHandlerMakesDeadLettersOfItsQueue(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	shop := s.rollBackHandler()
	shop.publish("an event, which is not the handler's", refund{3})
	s.add("sales", "MessageType", "order", "data", `{"N":4}`)
	s.add("sales", "MessageType", "refund", "ce_id", "foreign", "data", `{"N":5}`)
	check.OK(t, s.open().RetireType(t.Context(), "", "refund"))

	var ids []string
	for _, l := range check.Must(shop.DeadLetters().List(t.Context(), actors.Filter{})) {
		ids = append(ids, l.ID)
	}
	check.Equal(t, ids, []string{"second", "foreign"})
	check.Equal(t, len(check.Must(s.client().XInfoGroups(t.Context(), "sales").Result())), 0)
	check.Await(t, "health", func() bool { return shop.Health(t.Context()) == nil })

	got := handle[refund](s.till().withRefunds(), "refunds")
	check.Equal(t, check.Must(shop.DeadLetters().Replay(t.Context(), actors.Filter{})), 2)
	check.Await(t, "the replays", func() bool { return got.Len() == 2 })
}
