//go:build unix

package broker_test

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/avro"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/redis"
)

type (
	order  struct{ N int64 }
	refund struct{ N int64 }
)

type server struct {
	*servertest.Process
	t       *testing.T
	options *goredis.UniversalOptions
}

func startServer(t *testing.T) *server {
	port := servertest.Port(t)
	return &server{
		servertest.Start(t, port, nil, servertest.Find(t, "redis-server"), "--bind", "127.0.0.1", "--port", strconv.Itoa(port), "--save", "", "--appendonly", "yes", "--appendfsync", "always"),
		t, &goredis.UniversalOptions{Addrs: []string{servertest.Address(port)}},
	}
}

func (s *server) open(opts ...broker.Option) *broker.Broker {
	bus := check.Must(redis.Open(s.t.Context(), s.options, append(opts, broker.AckDeadline(3*time.Second))...))
	s.t.Cleanup(func() { _ = bus.Close() })
	return bus
}

func newSystem(t *testing.T, opts ...actors.SystemOption) *actors.System {
	sys := check.Must(actors.NewSystem(append(opts, actors.WithLogger(slog.New(slog.DiscardHandler)))...))
	t.Cleanup(func() { sys.Close() })
	return sys
}

func openStore(t *testing.T) *durable.Store {
	store := check.Must(sqlite.Open(t.Context(), filepath.Join(t.TempDir(), "store.db")))
	t.Cleanup(func() { _ = store.Close() })
	return store
}

// listen returns the IDs of the messages that a subscription gets.
func listen[T any](sys *actors.System, name string, opts ...actors.Option) *check.Log[string] {
	ids := new(check.Log[string])
	check.Must(actors.Subscribe(sys, name, func(ctx context.Context, _ T) error { ids.Add(actors.MessageOf(ctx).ID); return nil }, opts...))
	return ids
}

// stranger is another program, which hears orders on one broker.
func stranger(t *testing.T, bus *broker.Broker, opts ...actors.Option) *check.Log[string] {
	sys := newSystem(t)
	check.OK(t, actors.Register[order](sys, "order", actors.Via(bus)))
	return listen[order](sys, "stranger", opts...)
}

func gets(t *testing.T, ids *check.Log[string], want ...string) {
	t.Helper()
	check.Await(t, "the messages", func() bool { return ids.Len() >= len(want) })
	check.Equal(t, ids.All(), want)
}

func TestAnEventGoesToSeveral(t *testing.T) {
	t.Parallel()
	east, west := startServer(t), startServer(t)
	codec := check.Must(avro.New(avro.Schema[order](`{"type":"record","name":"order","fields":[{"name":"N","type":"long"}]}`)))
	inEast, inWest := stranger(t, east.open()), stranger(t, west.open(broker.WithCodec(codec)))
	store := openStore(t)
	for home, opts := range map[string][]actors.TypeOption{
		"memory": {actors.AlsoTo(east.open())},
		"store":  {actors.Via(store), actors.AlsoTo(east.open())},
		"broker": {actors.Via(east.open())},
	} {
		sys := newSystem(t)
		if home == "store" {
			sys = newSystem(t, durable.WithStore(store))
		}
		check.OK(t, actors.Register[order](sys, "order", append(opts, actors.AlsoTo(west.open(broker.WithCodec(codec))))...))
		own, before := listen[order](sys, "own"), inEast.All()
		check.Must(actors.Handle(sys, "handler", func(context.Context, order) error { return nil }))
		check.OK(t, actors.Send(t.Context(), sys, order{1}, actors.Confirm())) // which is no event
		check.OK(t, actors.Publish(t.Context(), sys, order{2}, actors.ID(home)))
		gets(t, own, home)
		gets(t, inEast, append(before, home)...)
		gets(t, inWest, append(before, home)...)
		check.OK(t, sys.Close())
		check.Equal(t, own.Len(), 1)
	}
}

func TestCopiesShareAnIDAndOutliveEachOther(t *testing.T) {
	t.Parallel()
	east, west, sys := startServer(t), startServer(t), newSystem(t)
	inEast, inWest := stranger(t, east.open()), stranger(t, west.open())
	check.OK(t, actors.Register[order](sys, "order", actors.AlsoTo(east.open(broker.SendLimit(200*time.Millisecond)), west.open())))
	own := listen[order](sys, "own")
	check.OK(t, actors.Publish(t.Context(), sys, order{1}, actors.Confirm()))
	check.Await(t, "the copy", func() bool { return inEast.Len() == 1 })
	gets(t, inWest, inEast.All()...)

	east.Kill()
	check.Is(t, actors.Publish(t.Context(), sys, order{2}), broker.ErrUnavailable)
	check.Await(t, "the other copies", func() bool { return own.Len() == 2 && inWest.Len() == 2 })
}

func TestInMemoryStaysOutOfTheCluster(t *testing.T) {
	t.Parallel()
	s, secret := startServer(t), cluster.NewSecret()
	outside, a, b := stranger(t, s.open()), newSystem(t), newSystem(t)
	seed := check.Must(cluster.Join(t.Context(), a, cluster.Config{Bind: "127.0.0.1:0", Secret: secret}))
	check.Must(cluster.Join(t.Context(), b, cluster.Config{Bind: "127.0.0.1:0", Secret: secret, Seeds: []string{seed.Addr()}}))
	refundsAtA, refundsAtB := listen[refund](a, "refunds"), listen[refund](b, "refunds")
	check.OK(t, errors.Join(
		actors.Register[refund](a, "refund", actors.InMemory()), actors.Register[refund](b, "refund", actors.InMemory()),
		actors.Register[order](a, "order", actors.AlsoTo(s.open())), actors.Register[order](b, "order")))
	ordersAtB := listen[order](b, "orders")
	check.OK(t, actors.Publish(t.Context(), a, refund{}, actors.Confirm()))
	check.Equal(t, []int{refundsAtA.Len(), refundsAtB.Len()}, []int{1, 0})
	check.Is(t, actors.Publish(t.Context(), a, refund{}, actors.To(b.Name())), actors.ErrUnknownNode)
	check.OK(t, actors.Publish(t.Context(), a, order{}, actors.ID("1")))
	gets(t, ordersAtB, "1")
	gets(t, outside, "1")
}

func TestConflictingRoutes(t *testing.T) {
	t.Parallel()
	s, sys := startServer(t), newSystem(t)
	first, second, taken := s.open(), s.open(), s.open()
	check.OK(t, actors.Register[refund](newSystem(t), "refund", actors.Via(taken)))
	check.OK(t, actors.Register[refund](sys, "refund", actors.Alias("old")))
	for want, opts := range map[string][]actors.TypeOption{
		"Via is given twice":    {actors.Via(first), actors.Via(second)},
		"goes there already":    {actors.Via(first), actors.AlsoTo(second, first)},
		"both InMemory and Via": {actors.Via(first), actors.InMemory()},
		"goes to no broker":     {actors.Topic("orders")},
		"that is open":          {actors.Via((*broker.Broker)(nil))},
		"has a system already":  {actors.Via(taken)},
		"system's own use":      {actors.Via(first), actors.Topic("mailroom.dead")},
		`"old" is the wire`:     {actors.Alias("old")},
		"not this system's":     {actors.AlsoTo(openStore(t))},
		"no schema":             {actors.Via(s.open(broker.WithCodec(check.Must(avro.New()))))},
	} {
		check.Says(t, actors.Register[order](sys, "order", opts...), want)
	}
	check.Is(t, actors.Send(t.Context(), sys, order{}, actors.OnTopic("x")), errors.ErrUnsupported)
	hear := func(context.Context, order) error { return nil }
	listener := check.Must(actors.Listen(t.Context(), sys, "x", hear))
	check.Is(t, actors.Register[order](sys, "order", actors.Via(first)), errors.ErrUnsupported)
	check.OK(t, listener.Stop(t.Context()))
	check.OK(t, actors.Register[order](sys, "order", actors.Via(first))) // none of those left a trace
	check.Is(t, check.Err(actors.Listen(t.Context(), sys, "x", hear)), errors.ErrUnsupported)
	check.Says(t, check.Err(actors.Subscribe(sys, "handle.order", func(context.Context, order) error { return nil })), "cannot begin with")
	check.Says(t, check.Err(redis.Open(t.Context(), s.options, broker.Prefix("No"))), `Prefix("No")`)
}

func TestCodecOfATypeOutranksItsBrokers(t *testing.T) {
	t.Parallel()
	s, sys := startServer(t), newSystem(t)
	bus := s.open(broker.WithCodec(transport.Protobuf{}))
	check.OK(t, actors.Register[*wrapperspb.Int64Value](sys, "number", actors.Via(bus)))
	check.OK(t, actors.Register[order](sys, "order", actors.Via(bus), actors.WithCodec(transport.JSON{})))
	check.OK(t, errors.Join(actors.Publish(t.Context(), sys, wrapperspb.Int64(5)), actors.Publish(t.Context(), sys, order{5})))
	client := goredis.NewUniversalClient(s.options)
	defer client.Close()
	for topic, want := range map[string][]any{"number": {"application/protobuf", "\x08\x05"}, "order": {"application/json", `{"N":5}`}} {
		entry := check.Must(client.XRange(t.Context(), topic, "-", "+").Result())[0].Values
		check.Equal(t, []any{entry["content-type"], entry["data"]}, want)
	}
}

// The broker comes back with nothing, so its topology must be made again too.
func TestOutboxThroughAnOutage(t *testing.T) {
	t.Parallel()
	s, store := startServer(t), openStore(t)
	sys := newSystem(t, durable.WithStore(store))
	check.OK(t, actors.Register[order](sys, "order", actors.Via(s.open()), actors.Key(func(order) string { return "k" })))
	ids := listen[order](sys, "log", actors.FromTopics("urgent"))
	post := func(id string, opts ...actors.SendOption) {
		tx := check.Must(store.DB().BeginTx(t.Context(), nil))
		check.OK(t, durable.Publish(t.Context(), store, tx, order{}, append(opts, actors.ID(id))...))
		check.OK(t, tx.Commit())
	}
	post("1", actors.OnTopic("urgent"), actors.After(50*time.Millisecond))
	gets(t, ids, "1")
	s.Kill() // perhaps before the first is acknowledged, which then comes again
	check.Await(t, "the outage", func() bool { return sys.Health(t.Context()) != nil })
	post("2")
	post("3")
	s.Resume()
	check.Await(t, "the last", func() bool { return slices.Contains(ids.All(), "3") })
	check.Equal(t, slices.DeleteFunc(ids.All(), func(id string) bool { return id == "1" }), []string{"2", "3"})
}

func TestLettersGoToTheStoreIfThereIsOne(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	sys, plain := newSystem(t, durable.WithStore(openStore(t))), newSystem(t)
	check.OK(t, errors.Join(actors.Register[order](sys, "order", actors.Via(s.open())), actors.Register[order](plain, "order", actors.Via(s.open()))))
	var calls check.Log[int]
	check.Must(actors.Subscribe(sys, "failing", func(context.Context, order) error {
		if calls.Add(0) == 1 {
			return supervisor.Permanent(errors.New("boom"))
		}
		return nil
	}, actors.FromTopics("urgent")))
	bystander := listen[order](plain, "bystander", actors.FromTopics("urgent"))
	check.OK(t, actors.Publish(t.Context(), sys, order{}, actors.ID("1"), actors.OnTopic("urgent")))
	check.Await(t, "the dead letter", func() bool { return len(check.Must(sys.DeadLetters().List(t.Context(), actors.Filter{}))) == 1 })
	check.Equal(t, len(check.Must(plain.DeadLetters().List(t.Context(), actors.Filter{}))), 0)
	check.Equal(t, check.Must(sys.DeadLetters().Replay(t.Context(), actors.Filter{})), 1)
	check.Await(t, "the replay", func() bool { return calls.Len() == 2 })
	check.OK(t, actors.Publish(t.Context(), sys, order{}, actors.ID("2"), actors.OnTopic("urgent")))
	gets(t, bystander, "1", "2")
}

func TestAMessageStaysUntilItsLetterIsKept(t *testing.T) {
	t.Parallel()
	s, sys := startServer(t), newSystem(t)
	client := goredis.NewUniversalClient(s.options)
	defer client.Close()
	check.OK(t, client.Set(t.Context(), "mailroom.dead", "in the way", 0).Err())
	check.OK(t, actors.Register[order](sys, "order", actors.Via(s.open())))
	ref := check.Must(actors.Subscribe(sys, "failing", func(context.Context, order) error { return supervisor.Permanent(errors.New("boom")) }))
	check.OK(t, actors.Publish(t.Context(), sys, order{7}))
	check.Await(t, "two releases", func() bool { return ref.Stats().Released >= 2 })
	check.Equal(t, ref.Stats().Dead, 0)
	check.OK(t, client.Del(t.Context(), "mailroom.dead").Err())
	check.Await(t, "the dead letter", func() bool { return ref.Stats().Dead == 1 })
	check.Equal[any](t, check.Must(sys.DeadLetters().List(t.Context(), actors.Filter{}))[0].Message, order{7})
}

func TestSkipUnknownTypes(t *testing.T) {
	t.Parallel()
	s, sender, sys := startServer(t), newSystem(t), newSystem(t)
	bus, shop := s.open(), actors.Topic("shop")
	check.OK(t, errors.Join(actors.Register[order](sender, "order", actors.Via(bus), shop), actors.Register[refund](sender, "refund", actors.Via(bus), shop),
		actors.Register[order](sys, "order", actors.Via(s.open(broker.SkipUnknownTypes())), shop)))
	ids := listen[order](sys, "log")
	check.OK(t, errors.Join(actors.Publish(t.Context(), sender, refund{}), actors.Publish(t.Context(), sender, order{}, actors.ID("1"))))
	gets(t, ids, "1")
	check.Equal(t, sys.Stats().Ledger.Dead, 0)
}

// A group on the dead letters' stream would have Redis trim them away.
func TestTheSystemsOwnTopicsAreRefused(t *testing.T) {
	t.Parallel()
	sys := newSystem(t)
	check.OK(t, actors.Register[order](sys, "order", actors.Via(startServer(t).open())))
	for _, topic := range []string{"mailroom.dead", "mailroom.node.a", "mailroom.reply.a"} {
		for _, err := range []error{
			actors.Publish(t.Context(), sys, order{}, actors.OnTopic(topic)),
			check.Err(actors.Subscribe(sys, topic, func(context.Context, order) error { return nil }, actors.FromTopics(topic))),
		} {
			check.Is(t, err, actors.ErrInvalid)
			check.Says(t, err, topic, "system's own use")
		}
	}
}
