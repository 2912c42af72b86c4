//go:build unix

package nats_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	natsd "github.com/nats-io/nats-server/v2/server"
	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/nats"
)

const deadline = 2 * time.Second

type node struct {
	*actors.System
	bus  *broker.Broker
	wire *servertest.Wire
	logs *logs
}

type logs struct{ check.Log[string] }

func (l *logs) Write(p []byte) (int, error) { l.Add(string(p)); return len(p), nil }

// join starts a node whose ints have the topic "numbers".
func join(t *testing.T, config nats.Config, opts ...actors.TypeOption) node {
	t.Helper()
	n := node{wire: new(servertest.Wire), logs: new(logs)}
	config.Options = append(slices.Clip(config.Options), natsgo.SetCustomDialer(n.wire))
	n.System = check.Must(actors.NewSystem(actors.WithLogger(slog.New(slog.NewTextHandler(n.logs, nil)))))
	n.bus = check.Must(nats.Open(t.Context(), config, broker.AckDeadline(deadline)))
	t.Cleanup(n.stop)
	check.OK(t, actors.Register[int](n.System, "numbers", append(opts, actors.Via(n.bus))...))
	return n
}

// stop does not wait for handlers.
func (n node) stop() {
	ctx, cancel := context.WithTimeout(context.Background(), 100*time.Millisecond)
	defer cancel()
	_ = n.Shutdown(ctx)
}

func (n node) publish(t *testing.T, from, to int) {
	t.Helper()
	for i := from; i < to; i++ {
		check.OK(t, actors.Publish(t.Context(), n.System, i))
	}
}

func record[T any](log *check.Log[T]) func(context.Context, T) error {
	return func(_ context.Context, v T) error { log.Add(v); return nil }
}

func TestCredentialsStayOutOfErrors(t *testing.T) {
	t.Parallel()
	s, closed := string(start(t)), servertest.Address(servertest.Port(t))
	for url, want := range map[string]error{
		"nats://app:wrong-" + password + "@" + s:       natsgo.ErrAuthorization,
		"nats://" + password + "@" + s:                 natsgo.ErrAuthorization,
		"nats://app:" + password + "@" + closed:        broker.ErrUnavailable,
		"nats://app:" + password + "%zz@" + s:          actors.ErrInvalid,
		"nats://" + closed + "," + password + "@" + s:  actors.ErrInvalid,
		"nats://app:" + password + ",x@" + s:           actors.ErrInvalid,
		"nats://" + closed + "/" + password + "@" + s:  actors.ErrInvalid,
		"nats://app:" + password + "@127.0.0.1:noport": actors.ErrInvalid,
	} {
		_, err := nats.Open(t.Context(), nats.Config{URL: url, Options: []natsgo.Option{natsgo.Timeout(time.Minute)}})
		check.Is(t, err, want)
		check.True(t, !strings.Contains(fmt.Sprintf("%+v", err), password), "the password is in %v", err)
	}

	n := join(t, server(s).config())
	check.Must(actors.Subscribe(n.System, "log", record(new(check.Log[int]))))
	n.wire.Cut()
	check.Await(t, "the outage", func() bool { return n.logs.Len() > 0 && n.Health(t.Context()) != nil })
	said := fmt.Sprint(n.logs.All(), n.Health(t.Context()))
	check.True(t, !strings.Contains(said, password), "the password is in %s", said)
}

func TestRefusals(t *testing.T) {
	t.Parallel()
	s := start(t)
	config, js := s.config(), s.client(t)
	check.Is(t, check.Err(nats.Open(t.Context(), nats.Config{URL: config.URL, Replicas: 6})), actors.ErrInvalid)
	check.Is(t, check.Err(nats.Open(t.Context(), s.config(nil))), actors.ErrInvalid)
	bare := serverOptions(natsd.RANDOM_PORT, "")
	bare.JetStream = false
	check.Says(t, check.Err(nats.Open(t.Context(), embed(t, bare).config())), "jetstream not enabled")

	n := join(t, config, oneKey)
	check.Must(js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "taken", Subjects: []string{"other"}}))
	check.Is(t, actors.Register[string](n.System, "taken", actors.Via(n.bus)), actors.ErrInvalid)
	config.Replicas = 3
	bus := check.Must(nats.Open(t.Context(), config))
	defer bus.Close()
	check.Is(t, actors.Register[bool](n.System, "replicated", actors.Via(bus)), actors.ErrInvalid)

	for fault, c := range map[string]jetstream.ConsumerConfig{
		"limit": {MaxDeliver: 3}, "explicit": {AckPolicy: jetstream.AckAllPolicy}, "inactive": {InactiveThreshold: time.Hour}, "pinned": {},
	} {
		c.Durable, c.FilterSubject = "numbers--"+fault, "numbers"
		check.Must(js.CreateConsumer(t.Context(), "numbers", c))
		_, err := actors.Subscribe(n.System, fault, record(new(check.Log[int])))
		check.Is(t, err, actors.ErrInvalid)
		_, after, _ := strings.Cut(err.Error(), "consumer "+c.Durable)
		check.True(t, strings.Contains(after, fault), "%v does not name the fault", err)
	}
}

func TestUsesAStreamThatCoversTheTopic(t *testing.T) {
	t.Parallel()
	s := start(t)
	js := s.client(t)
	stream := check.Must(js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"shop.>"}}))
	n := join(t, s.config(), actors.Topic("shop.a"))
	n.publish(t, 100, 101) // the stream keeps it, but it is from before the subscription
	var got check.Log[int]
	check.Must(actors.Subscribe(n.System, "log", record(&got), actors.FromTopics("shop.b")))
	check.Must(js.Publish(t.Context(), "shop.c", []byte("200")))
	check.Must(js.Publish(t.Context(), "shop.b", []byte("2")))
	n.publish(t, 1, 2)
	check.Await(t, "both", func() bool { return got.Len() >= 2 })
	check.Equal(t, slices.Sorted(slices.Values(got.All())), []int{1, 2})
	check.Is(t, actors.Publish(t.Context(), n.System, 3, actors.After(time.Hour)), errors.ErrUnsupported)
	check.Equal(t, check.Must(stream.Info(t.Context())).State.Msgs, 4)
}

func TestLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	s := start(t)
	js, n, dead := s.client(t), join(t, s.config()), join(t, s.config())
	var got check.Log[int]
	check.Must(actors.Subscribe(n.System, "log", record(&got)))
	check.Must(actors.Respond(n.System, "echo", func(_ context.Context, i int) (int, error) { return i, nil }))
	check.OK(t, actors.Publish(t.Context(), n.System, 1, actors.After(300*time.Millisecond)))
	check.Must(actors.Request[int](t.Context(), n.System, 2))
	check.Must(actors.Request[int](t.Context(), dead.System, 3))
	stream := check.Must(js.Stream(t.Context(), "numbers"))
	check.Await(t, "an empty stream", func() bool { return got.Len() == 1 && check.Must(stream.Info(t.Context())).State.Msgs == 0 })

	replyStreams := func() (list []string) {
		for name := range js.StreamNames(t.Context(), jetstream.WithStreamListSubject("mailroom.reply.>")).Name() {
			list = append(list, name)
		}
		return list
	}
	dead.wire.Cut()
	dead.stop()
	left := check.Must(js.Stream(t.Context(), check.Must(js.StreamNameBySubject(t.Context(), "mailroom.reply."+dead.Name()))))
	consumer := <-left.ListConsumers(t.Context()).Info()
	check.Equal(t, consumer.Config.InactiveThreshold, broker.Expiry)
	check.OK(t, left.DeleteConsumer(t.Context(), consumer.Name)) // as the server then would
	nats.Sweep(t.Context(), js, time.Hour)
	check.Equal(t, len(replyStreams()), 2)
	nats.Sweep(t.Context(), js, 0)
	check.Equal(t, len(replyStreams()), 1)
	check.OK(t, n.Close())
	check.Equal(t, replyStreams(), nil)
}

func TestEachLoneMessageIsAcknowledgedAndKeepsNothingOfTheLast(t *testing.T) {
	t.Parallel()
	s := start(t)
	n := join(t, s.config())
	var got check.Log[actors.Message]
	check.Must(actors.Subscribe(n.System, "log", func(ctx context.Context, _ int) error { got.Add(actors.MessageOf(ctx)); return nil }))
	stream := check.Must(s.client(t).Stream(t.Context(), "numbers"))
	for i := range 20 {
		opts := [][]actors.SendOption{{actors.ID("id" + fmt.Sprint(i)), actors.Header("h", "v")}, nil}[i%2]
		check.OK(t, actors.Publish(t.Context(), n.System, i, opts...))
		check.Await(t, "an empty stream", func() bool { return got.Len() > i && check.Must(stream.Info(t.Context())).State.Msgs == 0 })
		m := got.All()[i]
		check.Equal(t, []any{m.Redelivered, m.Headers != nil, strings.HasPrefix(m.ID, "id")}, []any{false, opts != nil, opts != nil})
	}
}

func TestManySendersKeepTheirOrderThroughCutsAndCancellations(t *testing.T) {
	t.Parallel()
	const senders, each = 16, 300
	s := start(t)
	from, to := join(t, s.config()), join(t, s.config())
	var got, accepted check.Log[int]
	check.Must(actors.Subscribe(to.System, "log", record(&got)))
	var all sync.WaitGroup
	for sender := range senders {
		all.Go(func() {
			for i := range each {
				if sender == 0 && i%100 == 50 {
					from.wire.Cut()
					from.wire.Mend()
				}
				ctx, cancel := context.WithTimeout(t.Context(), []time.Duration{time.Minute, time.Duration(i) * time.Microsecond}[i%2])
				err := actors.Publish(ctx, from.System, sender*each+i)
				if cancel(); err == nil {
					accepted.Add(sender*each + i)
				} else {
					check.True(t, i%2 == 1 && errors.Is(err, context.DeadlineExceeded), "message %d: %v", i, err)
				}
			}
		})
	}
	all.Wait()
	to.publish(t, -1, 0)
	check.Await(t, "the end", func() bool { return slices.Contains(got.All(), -1) })
	arrived, last := map[int]bool{}, map[int]int{}
	for _, n := range got.All() {
		if n >= 0 && n%2 == 0 && !arrived[n] {
			check.True(t, n >= last[n/each], "%d came after %d", n, last[n/each])
			last[n/each] = n
		}
		arrived[n] = true
	}
	for _, n := range accepted.All() {
		check.True(t, arrived[n], "%d was accepted, and did not arrive", n)
	}
}

func TestPrefetchBeyondTheServersDefault(t *testing.T) {
	t.Parallel()
	n := join(t, start(t).config())
	ref := check.Must(actors.Subscribe(n.System, "log", record(new(check.Log[int])), actors.Prefetch(1100), actors.Paused()))
	n.publish(t, 0, 1100)
	check.Await(t, "all", func() bool { return ref.Stats().Pending == 1100 })
}

func TestWhatWaitsSurvivesAKill(t *testing.T) {
	t.Parallel()
	s, process := spawn(t)
	n := join(t, s.config())
	var got check.Log[int]
	check.OK(t, check.Must(actors.Subscribe(n.System, "log", record(&got))).Stop(t.Context()))
	n.publish(t, 1, 2) // to a consumer that has delivered nothing yet
	check.OK(t, actors.Publish(t.Context(), n.System, 2, actors.After(time.Second)))
	process.Kill()
	process.Resume()
	check.Must(actors.Subscribe(join(t, s.config()).System, "log", record(&got)))
	check.Await(t, "both", func() bool { return slices.Contains(got.All(), 1) && slices.Contains(got.All(), 2) })
}

func TestReplacesAClientThatHasClosed(t *testing.T) {
	t.Parallel()
	var conns check.Log[*natsgo.Conn]
	var got check.Log[int]
	n := join(t, start(t).config(natsgo.ConnectHandler(func(c *natsgo.Conn) { conns.Add(c) })))
	check.Must(actors.Subscribe(n.System, "log", record(&got)))
	check.Await(t, "the client", func() bool { return conns.Len() == 1 })
	conns.All()[0].Close() // as it does at an error from the server that it does not know
	n.publish(t, 0, 1)
	check.Await(t, "the message", func() bool { return got.Len() > 0 })
}
