//go:build unix

package observe_test

import (
	"context"
	"log/slog"
	"path/filepath"
	"strconv"
	"testing"

	goredis "github.com/redis/go-redis/v9"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/transport/redis"
)

func quietSystem(t *testing.T, opts ...actors.SystemOption) *actors.System {
	sys := check.Must(actors.NewSystem(append(opts, actors.WithLogger(slog.New(slog.DiscardHandler)))...))
	t.Cleanup(func() { sys.Close() })
	return sys
}

func storedSystem(t *testing.T) (*actors.System, *durable.Store) {
	store := check.Must(sqlite.Open(t.Context(), filepath.Join(t.TempDir(), "store.db")))
	t.Cleanup(func() { _ = store.Close() })
	return quietSystem(t, durable.WithStore(store)), store
}

func withTenant(ctx context.Context) context.Context {
	return baggage.ContextWithBaggage(ctx, check.Must(baggage.Parse("tenant=acme")))
}

// tenantsOf handles orders by sending a mail, and returns the tenant and trace that each mail has.
func tenantsOf(sys *actors.System) *check.Log[string] {
	got := new(check.Log[string])
	check.Must(actors.Handle(sys, "mail", func(ctx context.Context, _ mail) error {
		got.Add(baggage.FromContext(ctx).Member("tenant").Value() + " " + trace.SpanContextFromContext(ctx).TraceID().String()[:2])
		return nil
	}, actors.Local()))
	check.Must(actors.Handle(sys, "orders", func(ctx context.Context, _ order) error { return actors.Send(ctx, sys, mail{}) }))
	return got
}

func TestBaggageReachesTheHandler(t *testing.T) {
	otel.SetTextMapPropagator(propagation.Baggage{})
	defer otel.SetTextMapPropagator(propagation.NewCompositeTextMapPropagator())
	type send = func(context.Context) error
	from := func(sys *actors.System) send {
		return func(ctx context.Context) error { return actors.Send(ctx, sys, order{}) }
	}
	future := func(sys *actors.System, store *durable.Store) send {
		futures := check.Must(durable.NewFutures(sys, durable.FutureConfig{Store: store}))
		return func(ctx context.Context) error { return check.Err(durable.Submit(ctx, futures, order{})) }
	}
	for name, setUp := range map[string]func(*testing.T) (*actors.System, send){
		"memory": func(t *testing.T) (*actors.System, send) {
			sys := quietSystem(t)
			return sys, from(sys)
		},
		"future in memory": func(t *testing.T) (*actors.System, send) {
			sys := quietSystem(t)
			return sys, future(sys, nil)
		},
		"cluster": func(t *testing.T) (*actors.System, send) {
			a, b, secret := quietSystem(t), quietSystem(t), cluster.NewSecret()
			seed := check.Must(cluster.Join(t.Context(), a, cluster.Config{Secret: secret}))
			check.Must(cluster.Join(t.Context(), b, cluster.Config{Secret: secret, Seeds: []string{seed.Addr()}}))
			return b, from(a)
		},
		"stored future": func(t *testing.T) (*actors.System, send) {
			sys, store := storedSystem(t)
			check.OK(t, actors.Register[order](sys, "order", actors.Via(store)))
			return sys, future(sys, store)
		},
		"outbox": func(t *testing.T) (*actors.System, send) {
			sys, store := storedSystem(t)
			check.OK(t, actors.Register[order](sys, "order"))
			return sys, func(ctx context.Context) error { return durable.Send(ctx, store, store.DB(), order{}) }
		},
		"broker": func(t *testing.T) (*actors.System, send) {
			port := servertest.Port(t)
			servertest.Start(t, port, nil, servertest.Find(t, "redis-server"), "--bind", "127.0.0.1", "--port", strconv.Itoa(port), "--save", "",
				"--appendonly", "yes", "--appendfsync", "always", "--dir", t.TempDir())
			sys, bus := quietSystem(t), check.Must(redis.Open(t.Context(), &goredis.UniversalOptions{Addrs: []string{servertest.Address(port)}}))
			check.OK(t, actors.Register[order](sys, "order", actors.Via(bus)))
			return sys, from(sys)
		},
	} {
		t.Run(name, func(t *testing.T) {
			sys, send := setUp(t)
			got := tenantsOf(sys)
			traced := trace.ContextWithSpanContext(t.Context(), trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{0xab}, SpanID: trace.SpanID{1}}))
			for i, ctx := range []context.Context{withTenant(traced), withTenant(t.Context()), traced, t.Context()} {
				check.OK(t, send(ctx))
				check.Await(t, "the mail", func() bool { return got.Len() > i })
			}
			check.Equal(t, got.All(), []string{"acme ab", "acme 00", " ab", " 00"})
		})
	}
}
