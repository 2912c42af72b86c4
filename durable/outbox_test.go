package durable_test

import (
	"context"
	"log/slog"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/internal/check"
)

func TestOutboxThroughACluster(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	store := check.Must(sqlite.Open(ctx, filepath.Join(t.TempDir(), "store.db")))
	defer store.Close()
	quiet := actors.WithLogger(slog.New(slog.DiscardHandler))
	shop, depot := check.Must(actors.NewSystem(quiet, durable.WithStore(store))), check.Must(actors.NewSystem(quiet))
	defer shop.Close()
	defer depot.Close()
	type order struct{ N int }
	for _, sys := range []*actors.System{shop, depot} {
		check.OK(t, actors.Register[order](sys, "order", actors.Key(func(order) string { return "k" })))
	}
	secret := cluster.NewSecret()
	seed := check.Must(cluster.Join(ctx, shop, cluster.Config{Secret: secret}))

	var want []int
	tx := check.Must(store.DB().BeginTx(ctx, nil))
	for n := range 20 {
		send := durable.Publish[order]
		if want = append(want, n); n%2 == 1 {
			send = durable.Send[order]
		}
		check.OK(t, send(ctx, store, tx, order{n}))
	}
	check.OK(t, tx.Commit())

	var got check.Log[int]
	finish := make(chan struct{})
	handle := func(_ context.Context, o order) error {
		got.Add(o.N)
		select {
		case <-finish:
		case <-ctx.Done():
		}
		if o.N == 4 || o.N == 5 {
			return actors.ErrInvalid // the depot's dead letter, which the relay must not send again
		}
		return nil
	}
	check.Must(actors.Subscribe(depot, "orders", handle))
	check.Must(actors.Handle(depot, "packer", handle))
	check.Must(cluster.Join(ctx, depot, cluster.Config{Secret: secret, Seeds: []string{seed.Addr()}}))
	waiting := func() int { return check.Must(store.Queues(ctx))["outbox"] }
	for got.Len() == 0 && waiting() > 0 {
		time.Sleep(5 * time.Millisecond)
	}
	time.Sleep(50 * time.Millisecond)
	check.Equal(t, waiting(), 20)
	for close(finish); waiting() > 0; {
		time.Sleep(5 * time.Millisecond)
	}
	byRecipient := func(numbers []int) []int { // each goes at its own pace
		slices.SortStableFunc(numbers, func(a, b int) int { return a%2 - b%2 })
		return numbers
	}
	check.Equal(t, byRecipient(got.All()), byRecipient(want))
	check.Equal(t, len(check.Must(depot.DeadLetters().List(ctx, actors.Filter{}))), 2)
	check.Equal(t, len(check.Must(shop.DeadLetters().List(ctx, actors.Filter{}))), 0)
}
