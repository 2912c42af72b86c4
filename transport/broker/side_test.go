//go:build unix

package broker_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	goredis "github.com/redis/go-redis/v9"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport/broker"
)

func (s *server) client() *goredis.Client {
	client := goredis.NewClient(s.options.Simple())
	s.t.Cleanup(func() { _ = client.Close() })
	return client
}

// add publishes as another program would.
func (s *server) add(topic string, fields ...string) {
	client := s.client()
	check.OK(s.t, client.XAdd(s.t.Context(), &goredis.XAddArgs{Stream: topic, Values: fields}).Err())
}

// rollBack records that "audit" takes refunds, and returns a node that only publishes.
func (s *server) rollBack() till {
	next := s.till().withRefunds()
	listen[sale](next.System, "audit")
	check.OK(s.t, next.Close())
	return s.till().withRefunds()
}

func (n till) publishRefunds(count int) {
	refunds := make([]refund, count)
	for i := range refunds {
		refunds[i].N = int64(i)
	}
	check.Must(actors.PublishAll(n.t.Context(), n.System, refunds))
}

func (n till) says(text string) bool {
	err := n.Health(n.t.Context())
	return err != nil && strings.Contains(err.Error(), text)
}

func TestARollbackDoesNotStopTheTypesThatTheOldBuildTakes(t *testing.T) {
	t.Parallel()
	const count = 10_100 // more than a consumer holds
	s := startServer(t)
	shop, old := s.rollBack(), s.till()
	ids := listen[sale](old.System, "audit")
	shop.publishRefunds(count)
	shop.publish("order", order{})
	gets(t, ids, "order")
	check.True(t, old.isWaiting() && old.says(`"refund"`), "Health is %v", old.Health(t.Context()))
	check.OK(t, old.Close())

	var got check.Log[int64]
	check.Must(actors.Subscribe(s.till().withRefunds().System, "audit", func(_ context.Context, e sale) error { got.Add(e.amount()); return nil }))
	check.Await(t, "the refunds", func() bool { return got.Len() >= count })
	check.Equal(t, len(slices.Compact(slices.Sorted(slices.Values(got.All())))), count)
}

func TestAMovedMessageOfAnotherProgramIsUnchanged(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	s.rollBack()
	old := s.till()
	listen[sale](old.System, "audit")
	s.add("sales", "MessageType", "refund", "odd name", "\xff\n", "data", `{"N":7,"Scan":"`+strings.Repeat("x", 2<<20)+`"}`)
	s.add("sales", "MessageType", "refund", "data", `{"N":8,"Scan":"`+strings.Repeat("x", 2<<20)+`"}`)
	id := check.Must(s.client().XRange(t.Context(), "sales", "-", "+").Result())[0].ID
	check.Await(t, "the move", func() bool { return old.says("side queue") && !old.says("hold up") })
	check.OK(t, old.Close())

	next := s.till().withRefunds()
	var got check.Log[actors.Message]
	check.Must(actors.Subscribe(next.System, "audit", func(ctx context.Context, e sale) error {
		if e.amount() == 7 {
			if got.Add(actors.MessageOf(ctx)); got.Len() == 1 {
				return supervisor.Permanent(errors.New("broken"))
			}
		}
		return nil
	}))
	check.Await(t, "a letter", func() bool { return next.letters() == 1 })
	check.Must(next.DeadLetters().Replay(t.Context(), actors.Filter{}))
	check.Await(t, "its replay", func() bool { return got.Len() == 2 })
	for _, m := range got.All() {
		check.True(t, strings.Contains(m.ID, id), "its ID is %q, and the broker's was %q", m.ID, id)
		check.Equal(t, m.Headers["odd name"], "\xff\n")
	}
}

func TestASideQueueGoesWithItsMainQueue(t *testing.T) {
	t.Parallel()
	for name, remove := range map[string]func(context.Context, *broker.Broker) error{
		"DeleteSubscription": func(ctx context.Context, b *broker.Broker) error { return b.DeleteSubscription(ctx, "audit") },
		"RetireType": func(ctx context.Context, b *broker.Broker) error {
			return errors.Join(b.RetireType(ctx, "audit", "refund"), b.RetireType(ctx, "audit", "order"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := startServer(t)
			shop, old, client := s.rollBack(), s.till(), s.client()
			sides := func() []string { return check.Must(client.Keys(t.Context(), "*mailroom.waiting.*").Result()) }
			listen[sale](old.System, "audit")
			shop.publishRefunds(1000)
			check.Await(t, "the move", func() bool { return old.says("side queue") && !old.says("hold up") })
			check.OK(t, old.Close())
			check.True(t, len(sides()) > 0, "there is no side queue")
			check.OK(t, remove(t.Context(), s.open()))
			check.Equal(t, len(sides()), 0)
			check.Await(t, "health", func() bool { return shop.Health(t.Context()) == nil })
		})
	}
}

func TestMessagesStayWhereTheyAreIfNoSideQueueCanBeMade(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	shop, old := s.rollBack(), s.till(broker.ManualTopology())
	ids := listen[sale](old.System, "audit")
	shop.publishRefunds(1000)
	check.Await(t, "Health to name the queue", func() bool { return old.isWaiting() && old.says("mailroom.waiting.") })
	shop.publish("order", order{})
	gets(t, ids, "order")
	old.withRefunds()
	check.Await(t, "the refunds", func() bool { return ids.Len() == 1001 })
}
