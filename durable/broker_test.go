//go:build unix

package durable_test

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/redis"
)

func TestOutboxWaitsWhileABrokerRefusesPermission(t *testing.T) {
	t.Parallel()
	type entry struct{ N int }
	ctx, port := t.Context(), servertest.Port(t)
	servertest.Start(t, port, nil, servertest.Find(t, "redis-server"), "--bind", "127.0.0.1", "--port", strconv.Itoa(port), "--save", "", "--appendonly", "yes", "--appendfsync", "always")
	admin := goredis.NewClient(&goredis.Options{Addr: servertest.Address(port)})
	defer admin.Close()
	permit := func(rules ...any) {
		check.OK(t, admin.Do(ctx, append([]any{"ACL", "SETUSER", "relay"}, rules...)...).Err())
	}
	permit("on", ">secret", "allkeys", "allchannels", "allcommands")
	start := func(user, password string, opts ...actors.SystemOption) *actors.System {
		bus := check.Must(redis.Open(ctx, &goredis.UniversalOptions{Addrs: []string{servertest.Address(port)}, Username: user, Password: password}))
		sys := check.Must(actors.NewSystem(append(opts, actors.WithLogger(slog.New(slog.DiscardHandler)))...))
		t.Cleanup(func() { _ = sys.Close() })
		check.OK(t, actors.Register[entry](sys, "entry", actors.Via(bus), actors.Key(func(entry) string { return "one" })))
		return sys
	}
	var got check.Log[int]
	check.Must(actors.Subscribe(start("", ""), "ledger", func(_ context.Context, e entry) error { got.Add(e.N); return nil }))
	store := check.Must(sqlite.Open(ctx, filepath.Join(t.TempDir(), "store.db")))
	t.Cleanup(func() { _ = store.Close() })
	sys := start("relay", "secret", durable.WithStore(store))
	publish := func(numbers ...int) {
		tx := check.Must(store.DB().BeginTx(ctx, nil))
		for _, n := range numbers {
			check.OK(t, durable.Publish(ctx, store, tx, entry{n}))
		}
		check.OK(t, tx.Commit())
	}

	publish(0, 1)
	check.Await(t, "the first entries", func() bool { return got.Len() == 2 })
	permit("resetkeys")
	publish(2, 3, 4, 5, 6, 7)
	letters := func() int { return len(check.Must(sys.DeadLetters().List(ctx, actors.Filter{Actor: "outbox"}))) }
	check.Await(t, "the refusal", func() bool {
		return errors.Is(sys.Health(ctx), transport.ErrSetUp) || check.Must(store.Queues(ctx))["outbox"] == 0
	})
	time.Sleep(2 * time.Second)
	check.Says(t, sys.Health(ctx), "outbox", `"entry"`, "NOPERM")
	permit("allkeys")
	publish(8, 9)
	check.Await(t, "the last entry", func() bool { all := got.All(); return all[len(all)-1] == 9 })
	check.Equal(t, got.All(), []int{0, 1, 2, 3, 4, 5, 6, 7, 8, 9})
	check.Equal(t, letters(), 0)
	check.Await(t, "Health to be nil", func() bool { return sys.Health(ctx) == nil })
}
