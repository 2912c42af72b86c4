//go:build unix

package cqrs_test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"

	goredis "github.com/redis/go-redis/v9"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/cqrs"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/redis"
)

func startRedis(t *testing.T) (*goredis.UniversalOptions, func() *broker.Broker) {
	port := servertest.Port(t)
	servertest.Start(t, port, nil, servertest.Find(t, "redis-server"), "--bind", "127.0.0.1", "--port", strconv.Itoa(port), "--save", "", "--appendonly", "yes", "--appendfsync", "always")
	options := &goredis.UniversalOptions{Addrs: []string{servertest.Address(port)}}
	return options, func() *broker.Broker {
		bus := check.Must(redis.Open(t.Context(), options))
		t.Cleanup(func() { _ = bus.Close() })
		return bus
	}
}

// Each context is in a process of its own.
func TestTheSameDeclarationsRunEverywhere(t *testing.T) {
	onBroker := func(where func() string) func(t *testing.T) func() (*node, cqrs.Config) {
		return func(t *testing.T) func() (*node, cqrs.Config) {
			_, connect := startRedis(t)
			return func() (*node, cqrs.Config) {
				bus := connect()
				return open(t, where()), cqrs.Config{Endpoints: cqrs.Via(bus), OneNode: true}
			}
		}
	}
	file := func() string { return filepath.Join(t.TempDir(), "store.db") }
	for name, prepare := range map[string]func(t *testing.T) func() (*node, cqrs.Config){
		"store": func(t *testing.T) func() (*node, cqrs.Config) {
			where := file()
			return func() (*node, cqrs.Config) { return open(t, where), cqrs.Config{} }
		},
		"cluster": func(t *testing.T) func() (*node, cqrs.Config) {
			config := cluster.Config{Bind: "127.0.0.1:0", Secret: cluster.NewSecret()}
			return func() (*node, cqrs.Config) {
				n := open(t, "")
				config.Seeds = append(config.Seeds, check.Must(cluster.Join(t.Context(), n.sys, config)).Addr())
				return n, cqrs.Config{OneNode: true}
			}
		},
		"broker":           onBroker(func() string { return "" }),
		"broker and store": onBroker(file),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var got check.Log[string]
			process := prepare(t)
			launch := func(declarations ...cqrs.Declaration) *node {
				n, config := process()
				return n.run(config, declarations...)
			}
			launch(items()...)
			launch(cqrs.Context("views", cqrs.Listens("items", "in", created, renamed), cqrs.Projection("p", cqrs.ProjectionConfig{},
				cqrs.Project(func(_ context.Context, e cqrs.Event[cqrs.Message]) error {
					got.Add(fmt.Sprint(e.Context, " ", e.Version, " ", nameOf(e.Data)))
					return nil
				}))))
			n := launch(cqrs.DefaultRouting(cqrs.Sends("items", "commands", create, rename)),
				cqrs.Saga("echo", cqrs.Listens("items", "in", created), cqrs.React(func(ctx context.Context, commands cqrs.Sender, e cqrs.Event[Created]) error {
					return commands.Send(ctx, "items", Rename{e.Data.ID, e.Data.Name + " again"})
				})))
			check.OK(t, n.Send(t.Context(), "items", Create{"1", "a"}, actors.Confirm()))
			gets(t, &got, "items 1 a", "items 2 a again")
		})
	}
}

func TestResolvers(t *testing.T) {
	options, connect := startRedis(t)
	bus, other := connect(), connect()
	byPriority := func(a cqrs.Address) cqrs.Endpoint {
		return cqrs.Endpoint{Via: bus, Topic: fmt.Sprint(a.Context, "-", a.Priority)}
	}
	var got check.Log[string]
	declarations := append(items(cqrs.Route("commands", cqrs.RouteConfig{Priorities: 2, Endpoints: byPriority})),
		cqrs.Saga("ear", cqrs.Listens("items", "in", created), cqrs.React(func(_ context.Context, _ cqrs.Sender, e cqrs.Event[Created]) error { got.Add(e.Data.Name); return nil })))
	n := open(t, "").run(cqrs.Config{Endpoints: cqrs.Via(other), OneNode: true}, declarations...)
	check.OK(t, n.Send(t.Context(), "items", Create{"1", "high"}, actors.Priority(1), actors.Confirm()))
	check.OK(t, n.Send(t.Context(), "items", Create{"1", "low"}, actors.Confirm()))
	gets(t, &got, "high", "low")
	client := goredis.NewUniversalClient(options)
	defer client.Close()
	added := map[string]int64{}
	for _, topic := range client.Keys(t.Context(), "items*").Val() {
		added[topic] = check.Must(client.XInfoStream(t.Context(), topic).Result()).EntriesAdded
	}
	check.Equal(t, added, map[string]int64{"items-1": 1, "items-2": 1, "items.events": 2})

	_, err := cqrs.Start(open(t, "").sys, cqrs.Config{}, append(items(cqrs.Route("commands", cqrs.RouteConfig{Priorities: 2, Endpoints: func(a cqrs.Address) cqrs.Endpoint {
		return []cqrs.Endpoint{{Via: bus}, {Topic: "no broker"}}[a.Priority-1]
	}})), cqrs.Context("sender", cqrs.Sends("items", "commands", create), cqrs.Route("commands", cqrs.RouteConfig{Endpoints: cqrs.Via(other)})))...)
	check.Says(t, err, "has a Topic, and no broker", "are on different stores or brokers", `has other endpoints for cqrs_test.Create than context "items"`)
}

func TestAProjectionOnABrokerPassesNoFailureThroughARestart(t *testing.T) {
	_, connect := startRedis(t)
	var calls check.Log[string]
	var mended atomic.Bool
	run := func() *node {
		bus := connect()
		return open(t, "").run(cqrs.Config{Endpoints: cqrs.Via(bus), OneNode: true}, views(cqrs.Redelivery(1, 0), cqrs.Projection("p", cqrs.ProjectionConfig{},
			cqrs.Project(func(_ context.Context, e cqrs.Event[cqrs.Message]) error {
				if calls.Add(nameOf(e.Data)); !mended.Load() {
					return supervisor.Permanent(errBoom)
				}
				return nil
			})))...)
	}
	n := run()
	n.emit(Noted{"a", "bad"}, Noted{"a", "later"})
	check.Await(t, "the condition", func() bool { return calls.Len() > 2 })
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_ = n.sys.Shutdown(ended) // it may name a handler
	before := calls.All()
	check.Equal(t, slices.Compact(calls.All()), []string{"bad"})
	mended.Store(true)
	run()
	gets(t, &calls, append(before, "bad", "later")...)
}

func TestOneContextAcceptsACommandOnTwoRoutes(t *testing.T) {
	for name, prepare := range map[string]func(t *testing.T) (*node, cqrs.Config){
		"memory": func(t *testing.T) (*node, cqrs.Config) { return open(t, ""), cqrs.Config{} },
		"store": func(t *testing.T) (*node, cqrs.Config) {
			return open(t, filepath.Join(t.TempDir(), "store.db")), cqrs.Config{}
		},
		"broker": func(t *testing.T) (*node, cqrs.Config) {
			_, connect := startRedis(t)
			bus := connect()
			return open(t, ""), cqrs.Config{Endpoints: cqrs.Via(bus)}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var got check.Log[string]
			n, config := prepare(t)
			n.run(config,
				cqrs.Context("items", cqrs.Accepts("web", create), cqrs.Accepts("bulk", create), cqrs.Accepts("spare", create),
					cqrs.Handle(func(ctx context.Context, _ *cqrs.Scope, c Create) error {
						got.Add(actors.Self(ctx).Name() + " " + c.Name)
						return nil
					})),
				cqrs.Context("importer", cqrs.Sends("items", "bulk", create)),
				cqrs.DefaultRouting(cqrs.Sends("items", "web", create)))
			check.OK(t, n.Send(t.Context(), "items", Create{"1", "a"}, actors.Confirm()))
			check.OK(t, check.Must(n.Scope("importer")).Send(t.Context(), "items", Create{"1", "b"}, actors.Confirm()))
			check.OK(t, n.Send(t.Context(), "items", Create{"1", "c"}, actors.Confirm()))
			want := []string{"items.web a", "items.bulk b", "items.web c"}
			if name == "broker" { // another program names only the topic
				check.OK(t, actors.Publish(t.Context(), n.sys, Create{"1", "d"}, actors.OnTopic("items.web")))
				want = append(want, "items.web d")
				check.Await(t, "every route to have had it", func() bool {
					return check.Must(n.sys.Actor("items.bulk")).Stats.Accepted == 2 && check.Must(n.sys.Actor("items.spare")).Stats.Accepted == 1 && got.Len() >= 4
				})
			}
			check.OK(t, n.stop())
			check.Equal(t, got.All(), want)
			check.Says(t, errors.New(n.Mermaid()), "web:", "bulk:", "spare:")
		})
	}
	_, err := cqrs.Start(open(t, "").sys, cqrs.Config{}, cqrs.Context("items", cqrs.Accepts("web", create, create), cqrs.Handle(ignore[Create]),
		cqrs.Sends("away", "web", create), cqrs.Sends("away", "bulk", create)))
	check.Says(t, err, "Accepts has cqrs_test.Create twice", "Sends has cqrs_test.Create twice")
}

// Two nodes would each have their own version of an aggregate.
func TestStateInMemoryIsRefusedWhereNodesShareRoutes(t *testing.T) {
	join := func(n *node) *node {
		check.Must(cluster.Join(t.Context(), n.sys, cluster.Config{Bind: "127.0.0.1:0", Secret: cluster.NewSecret()}))
		return n
	}
	check.Says(t, check.Err(cqrs.Start(join(open(t, "")).sys, cqrs.Config{}, items()...)), `context "items"`, "Store", "OneNode")
	late := join(start(t, "", items()...))
	check.Says(t, raise(t.Context(), late.scope(), Created{"1", "a"}), "Store", "OneNode")

	_, connect := startRedis(t)
	_, err := cqrs.Start(open(t, "").sys, cqrs.Config{Endpoints: cqrs.Via(connect())}, shopping(noStep)...)
	check.Is(t, err, actors.ErrInvalid)
	check.Says(t, err, `context "items"`, `saga "cart"`, "OneNode")
}
