//go:build unix

package nats_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/transport/nats"
)

var oneKey = actors.Key(func(int) string { return "k" })

// inOrder waits for the numbers below count. One may be repeated, but none may come early.
func inOrder(t *testing.T, log *check.Log[int], count int) {
	t.Helper()
	check.Await(t, "the last number", func() bool { return slices.Contains(log.All(), count-1) })
	next := 0
	for _, n := range log.All() {
		if n > next {
			t.Fatalf("%d came before %d: %v", n, next, log.All())
		}
		next = max(next, n+1)
	}
}

func TestFullWindowKeepsTheQueue(t *testing.T) {
	t.Parallel()
	s := start(t)
	a, b := join(t, s.config(), oneKey), join(t, s.config(), oneKey)
	var got check.Log[int]
	ref := check.Must(actors.Subscribe(a.System, "log", record(&got), actors.Prefetch(10), actors.Paused()))
	b.publish(t, 0, 30)
	check.Await(t, "a full window", func() bool { return ref.Stats().Pending == 10 })
	check.Must(actors.Subscribe(b.System, "log", record(&got), actors.Prefetch(2))) // fewer than it will inherit
	time.Sleep(deadline * 5 / 2)
	check.Equal(t, got.All(), nil)
	check.Equal(t, check.Must(s.client(t).Consumer(t.Context(), "numbers", "numbers--log")).CachedInfo().NumAckPending, 10)
	a.wire.Cut()
	inOrder(t, &got, 30)
}

// The server offers the successor a new message first, and the old ones in reverse.
func TestSuccessorWaitsForOlderMessages(t *testing.T) {
	t.Parallel()
	s := start(t)
	js, n := s.client(t), join(t, s.config(), oneKey)
	var got check.Log[int]
	check.OK(t, check.Must(actors.Subscribe(n.System, "log", record(&got))).Stop(t.Context()))
	n.publish(t, 0, 20)
	consumer := check.Must(js.Consumer(t.Context(), "numbers", "numbers--log"))
	var held []jetstream.Msg
	for m := range check.Must(consumer.Fetch(3, jetstream.FetchPriorityGroup("ordered"))).Messages() {
		held = append(held, m)
	}
	check.Equal(t, len(held), 3)
	check.OK(t, check.Must(js.Stream(t.Context(), "numbers")).UnpinConsumer(t.Context(), "numbers--log", "ordered"))
	check.Must(actors.Subscribe(n.System, "log", record(&got)))
	for _, m := range slices.Backward(held) {
		time.Sleep(deadline / 6)
		check.OK(t, m.Nak())
	}
	inOrder(t, &got, 20)
}

func TestMessageThatGoesAstrayStillComesFirst(t *testing.T) {
	t.Parallel()
	s := start(t)
	js, n := s.client(t), join(t, s.config(), oneKey)
	var got check.Log[int]
	ref := check.Must(actors.Subscribe(n.System, "log", record(&got), actors.Prefetch(1), actors.Paused()))
	n.publish(t, 0, 5)
	check.Await(t, "a full window", func() bool { return ref.Stats().Pending == 1 })
	pin := check.Must(js.Consumer(t.Context(), "numbers", "numbers--log")).CachedInfo().PriorityGroups[0].PinnedClientID
	stray := check.Must(js.Conn().RequestWithContext(t.Context(), "$JS.API.CONSUMER.MSG.NEXT.numbers.numbers--log", fmt.Appendf(nil, `{"batch":1,"group":"ordered","id":%q}`, pin)))
	check.Equal(t, string(stray.Data), "1")
	ref.Resume()
	inOrder(t, &got, 5)
}

func TestOrderThroughChangesOfLeader(t *testing.T) {
	t.Parallel()
	servers := startCluster(t, 3)
	var configs []nats.Config
	for i, s := range servers {
		configs = append(configs, s.config())
		configs[i].Replicas = 3
	}
	js := servers[2].client(t)
	var got check.Log[int]
	sender := join(t, configs[0], oneKey)
	for _, config := range configs[1:] {
		check.Must(actors.Subscribe(join(t, config, oneKey).System, "log", func(_ context.Context, n int) error {
			time.Sleep(2 * time.Millisecond)
			got.Add(n)
			return nil
		}, actors.Prefetch(8)))
	}
	check.Equal(t, check.Must(js.Stream(t.Context(), "numbers")).CachedInfo().Config.Replicas, 3)
	for i, subject := range []string{"CONSUMER.LEADER.STEPDOWN.numbers.numbers--log", "STREAM.LEADER.STEPDOWN.numbers"} {
		sender.publish(t, 100*i, 100*i+50)
		check.Await(t, "some to be handled", func() bool { return slices.Contains(got.All(), 100*i) })
		check.Must(js.Conn().Request("$JS.API."+subject, nil, time.Minute))
		sender.publish(t, 100*i+50, 100*i+100)
	}
	inOrder(t, &got, 200)
}

func TestSuccessorKeepsOnlySomeOfALargeInheritanceInMemory(t *testing.T) {
	t.Parallel()
	const count = 16
	s := start(t)
	js, n := s.client(t), join(t, s.config(), oneKey)
	var got check.Log[int]
	check.OK(t, check.Must(actors.Subscribe(n.System, "log", record(&got))).Stop(t.Context()))
	for i := range count {
		check.Must(js.Publish(t.Context(), "numbers", fmt.Append(nil, i, strings.Repeat(" ", 1_000_000))))
	}
	consumer := check.Must(js.Consumer(t.Context(), "numbers", "numbers--log"))
	taken := 0 // by a consumer that then dies
	for range check.Must(consumer.Fetch(count, jetstream.FetchPriorityGroup("ordered"))).Messages() {
		taken++
	}
	check.Equal(t, taken, count)
	rereads := check.Must(js.Conn().SubscribeSync("$JS.API.STREAM.MSG.GET.numbers"))
	check.OK(t, js.Conn().Flush())
	check.Must(actors.Subscribe(n.System, "log", record(&got)))
	inOrder(t, &got, count)
	check.OK(t, js.Conn().Flush())
	reread, _, err := rereads.Pending()
	check.True(t, err == nil && reread >= count-9, "it kept all but %d of them: %v", reread, err)
}
