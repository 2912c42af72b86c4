//go:build unix

package broker_test

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
)

func TestARetiredTypeIsADeadLetterOnlyIfItWasSentToThatSubscription(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	shop, next := s.till().withRefunds(), s.till().withRefunds()
	listen[sale](next.System, "audit")
	check.OK(t, next.Close())
	shop.publish("event", refund{})
	check.OK(t, actors.Publish(t.Context(), shop.System, refund{}, actors.ID("command"), actors.OnlyFor("audit")))
	shop.publish("order", order{})
	check.OK(t, shop.bus.RetireType(t.Context(), "audit", "refund"))

	old := s.till()
	gets(t, listen[sale](old.System, "audit"), "order")
	check.Await(t, "a letter", func() bool { return old.letters() > 0 })
	letters := check.Must(old.DeadLetters().List(t.Context(), actors.Filter{}))
	check.Equal(t, len(letters), 1)
	check.Equal(t, letters[0].ID, "command")
}

func TestRetiringStopsWhenABuildTakesTheQueueAgain(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	shop, first, admin := s.till(), s.till(), s.open()
	listen[sale](first.System, "audit")
	check.OK(t, first.Close())
	check.OK(t, actors.Publish(t.Context(), shop.System, order{}, actors.OnlyFor("audit")))
	retired := make(chan error, 1)
	go func() { retired <- admin.RetireType(t.Context(), "audit", "order") }()
	check.Await(t, "the emptying", func() bool { return shop.letters() > 0 })

	ids := listen[sale](s.till().System, "audit")
	var want []string
	for i := range 20 {
		want = append(want, fmt.Sprint(10+i))
		shop.publish(want[i], order{})
	}
	err := <-retired
	check.Is(t, err, actors.ErrInvalid)
	check.Says(t, err, `"audit"`, "again")
	check.Await(t, "the orders", func() bool { return ids.Len() >= len(want) })
	check.Equal(t, slices.Sorted(slices.Values(ids.All())), want)
}

func TestWhatIsSentWhileASideQueueIsEmptiedIsRefusedOrADeadLetter(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	shop, old := s.rollBackKeys(), s.tillOfKeys(false)
	check.OK(t, actors.Publish(t.Context(), shop.System, refund{}, actors.OnlyFor("audit")))
	shop.publishRefunds(999)
	listen[sale](old.System, "audit")
	check.Await(t, "the move", func() bool { return old.says("1000 of type") && !old.says(`topic "sales"`) })
	check.OK(t, old.Close())

	admin, retired := s.open(), make(chan error, 1)
	check.OK(t, admin.RetireType(t.Context(), "audit", "order"))
	go func() { retired <- admin.RetireType(t.Context(), "audit", "refund") }()
	check.Await(t, "the side queue's emptying", func() bool { return shop.letters() > 0 })
	accepted := 1
	if err := actors.Publish(t.Context(), shop.System, refund{}, actors.OnlyFor("audit")); err == nil {
		accepted++
	} else {
		check.Is(t, err, actors.ErrNoHandler)
	}
	check.OK(t, <-retired)
	check.Equal(t, shop.letters(), accepted)
}

// retireUpTo starts to retire the orders of "audit", and returns once it is about to make a request that has all of some texts.
// It goes on when resume is called, which returns its result.
func (s *server) retireUpTo(texts ...string) (resume func() error) {
	reached, resumed, retired := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	pause := sync.OnceFunc(func() {
		close(reached)
		select {
		case <-resumed:
		case <-s.t.Context().Done():
		}
	})
	admin := s.tapped(func(request string) fault {
		if !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(strings.ToLower(request), text) }) {
			pause()
		}
		return noFault
	}).open()
	go func() { retired <- admin.RetireType(s.t.Context(), "audit", "order") }()
	select {
	case <-reached:
	case err := <-retired:
		s.t.Fatalf("RetireType returned %v first", err)
	}
	return func() error { close(resumed); return <-retired }
}

func TestABuildThatStartsAsItsQueueIsDeletedMissesNothing(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	shop, first, next := s.till(), s.till(), s.till()
	listen[sale](first.System, "audit")
	check.OK(t, first.Close())
	resume := s.retireUpTo(aDeletion, "audit")

	var ids check.Log[string]
	started := make(chan *actors.Ref[sale], 1)
	go func() {
		ref := check.Must(actors.Subscribe(next.System, "audit", func(ctx context.Context, _ sale) error {
			ids.Add(actors.MessageOf(ctx).ID)
			return nil
		}, actors.Paused(), actors.Prefetch(1)))
		shop.publish("first", order{})
		shop.publish("second", order{})
		started <- ref
	}()
	time.Sleep(time.Second) // in which Subscribe must not return
	check.OK(t, resume())
	(<-started).Resume()
	gets(t, &ids, "first", "second")
}

func TestACommandIsRefusedAsItsQueueIsDeleted(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	shop, first := s.till(), s.till()
	listen[sale](first.System, "audit")
	check.OK(t, first.Close())
	resume := s.retireUpTo(aDeletion, "audit")
	err := actors.Publish(t.Context(), shop.System, order{}, actors.OnlyFor("audit"))
	check.Is(t, err, actors.ErrNoHandler)
	check.Says(t, err, `"audit"`, "RetireType")
	check.OK(t, resume())
}

func TestABuildThatStartsAsItsTypeIsRetiredWaitsForThat(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	first, next := s.till().withRefunds(), s.till()
	listen[sale](first.System, "audit")
	check.OK(t, first.Close())
	resume := s.retireUpTo(`"type":"order","version":2`)

	started := make(chan *check.Log[string], 1)
	go func() { started <- listen[sale](next.System, "audit") }()
	time.Sleep(500 * time.Millisecond)
	check.True(t, len(started) == 0, "Subscribe returned while its type was being retired")
	check.OK(t, resume())
	ids := <-started
	var want []string
	for i := range 20 {
		want = append(want, fmt.Sprint(10+i))
		next.publish(want[i], order{})
	}
	check.Await(t, "the orders", func() bool { return len(slices.Compact(slices.Sorted(slices.Values(ids.All())))) == len(want) })
}

func TestTheQueueOfAnAliasIsFoundWhenItIsMadeLater(t *testing.T) {
	t.Parallel()
	s, old, next := startServer(t), newSystem(t), newSystem(t)
	check.OK(t, actors.Register[order](next, "order", actors.Via(s.open()), actors.Alias("purchase")))
	var got check.Log[int64]
	check.Must(actors.Handle(next, "till", func(_ context.Context, o order) error { got.Add(o.N); return nil }))
	check.OK(t, actors.Register[order](old, "purchase", actors.Via(s.open())))
	check.OK(t, actors.Send(t.Context(), old, order{N: 7}))
	check.Await(t, "the message", func() bool { return got.Len() > 0 })
	check.Equal(t, got.All(), []int64{7})
}

func TestASubscriptionThatRunsIsNotDeleted(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	n, admin := s.till(), s.open()
	ids := listen[sale](n.System, "audit")
	err := admin.DeleteSubscription(t.Context(), "audit")
	check.Is(t, err, actors.ErrInvalid)
	check.Says(t, err, n.Name(), `"audit"`, "stop", "RetireType")
	check.Is(t, n.bus.DeleteSubscription(t.Context(), "audit"), actors.ErrInvalid)
	n.publish("order", order{})
	gets(t, ids, "order")

	check.OK(t, admin.DeleteSubscription(t.Context(), "never recorded"))
	check.OK(t, n.Close())
	check.OK(t, admin.DeleteSubscription(t.Context(), "audit"))
}

func TestHealthSuggestsDeletingOnlyASubscriptionThatNobodyRuns(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	shop, old, next := s.till().withRefunds(), s.till(), s.till().withRefunds()
	listen[sale](old.System, "audit")
	listen[sale](next.System, "audit")
	check.OK(t, next.Close())
	shop.publish("refund", refund{})
	says := func(text string) bool { return strings.Contains(fmt.Sprint(shop.Health(t.Context())), text) }
	check.Await(t, "Health", func() bool { return says("RetireType") })
	check.True(t, !says("DeleteSubscription"), "%v", shop.Health(t.Context()))
	check.OK(t, old.Close())
	check.Await(t, "the other cure", func() bool { return says("DeleteSubscription") })
}

// logLines is where a logger writes.
type logLines struct{ check.Log[string] }

func (l *logLines) Write(line []byte) (int, error) { l.Add(string(line)); return len(line), nil }

func TestTheDropsOfARetiredTypeAreLoggedOnce(t *testing.T) {
	t.Parallel()
	s, lines := startServer(t), new(logLines)
	shop, next := s.till().withRefunds(), s.till().withRefunds()
	listen[sale](next.System, "audit")
	check.OK(t, next.Close())
	shop.publish("first", refund{N: 987654321})
	shop.publish("second", refund{N: 987654321})
	shop.publish("order", order{})
	check.OK(t, shop.bus.RetireType(t.Context(), "audit", "refund"))

	old := check.Must(actors.NewSystem(actors.WithLogger(slog.New(slog.NewTextHandler(lines, nil)))))
	t.Cleanup(func() { _ = old.Close() })
	check.OK(t, actors.Register[order](old, "order", actors.Via(s.open()), actors.Topic("sales")))
	gets(t, listen[sale](old, "audit"), "order")
	log := strings.Join(lines.All(), "")
	check.Equal(t, strings.Count(log, "retired"), 1)
	check.True(t, strings.Contains(log, "topic=sales queue=audit type=refund") && !strings.Contains(log, "987654321"), "the log: %s", log)
}
