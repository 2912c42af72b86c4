package durable_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/cqrs"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/internal/check"
)

type parcelSent struct {
	N   int
	Key string
}

func (p parcelSent) AggregateID() string { return p.Key }

// depotCluster has nodes that know parcelSent, of which those with a store share one.
type depotCluster struct {
	*testing.T
	path, secret string
	seeds        []string
}

func newDepotCluster(t *testing.T) *depotCluster {
	return &depotCluster{T: t, path: filepath.Join(t.TempDir(), "store.db"), secret: cluster.NewSecret()}
}

func (c *depotCluster) register(sys *actors.System) *actors.System {
	check.OK(c.T, actors.Register[parcelSent](sys, "parcel", actors.Key(parcelSent.AggregateID)))
	return sys
}

func (c *depotCluster) relay() (*actors.System, *durable.Store) {
	sys, store := systemWithFile(c.T, c.path)
	return c.register(sys), store
}

func (c *depotCluster) worker() *actors.System {
	sys := check.Must(actors.NewSystem(actors.WithLogger(slog.New(slog.DiscardHandler))))
	c.Cleanup(func() { _ = sys.Close() })
	return c.register(sys)
}

func (c *depotCluster) join(systems ...*actors.System) {
	for _, sys := range systems {
		node := check.Must(cluster.Join(c.Context(), sys, cluster.Config{Secret: c.secret, Seeds: c.seeds}))
		if c.seeds == nil {
			c.seeds = []string{node.Addr()}
		}
	}
}

func (c *depotCluster) publish(store *durable.Store, count, keys int, opts ...actors.SendOption) {
	tx := check.Must(store.DB().BeginTx(c.Context(), new(sql.TxOptions)))
	for n := range count {
		check.OK(c.T, durable.Publish(c.Context(), store, tx, parcelSent{n, strconv.Itoa(n % keys)}, opts...))
	}
	check.OK(c.T, tx.Commit())
}

func noteParcels(log *check.Log[int]) func(context.Context, parcelSent) error {
	return func(_ context.Context, p parcelSent) error { log.Add(p.N); return nil }
}

func awaitOutbox(t *testing.T, store *durable.Store, rows int) {
	t.Helper()
	check.Await(t, fmt.Sprint(rows, " rows in the outbox"), func() bool { return check.Must(store.Queues(t.Context()))["outbox"] == rows })
}

func awaitWaiting(t *testing.T, sys *actors.System, word string) {
	t.Helper()
	check.Await(t, "Health to name "+word, func() bool {
		err := sys.Health(t.Context())
		return errors.Is(err, actors.ErrWaiting) && strings.Contains(err.Error(), word)
	})
}

func TestOutboxPassesAndAwaitsASubscriberOfAnotherNode(t *testing.T) {
	t.Parallel()
	c := newDepotCluster(t)
	shop, store := c.relay()
	depot := c.worker()
	var paused, running check.Log[int]
	ref := check.Must(actors.Subscribe(depot, "paused", noteParcels(&paused), actors.Paused()))
	check.Must(actors.Subscribe(depot, "running", noteParcels(&running)))
	c.join(shop, depot)
	c.publish(store, 100, 100)
	check.Await(t, "the subscriber that runs", func() bool { return running.Len() == 100 })
	awaitOutbox(t, store, 100)
	ref.Resume()
	awaitOutbox(t, store, 0)
	check.Equal(t, paused.Len(), 100)

	check.OK(t, depot.Close())
	c.publish(store, 3, 1)
	awaitWaiting(t, shop, `"running"`)
	check.OK(t, store.DeleteSubscription(t.Context(), "paused"))
	depot = c.worker()
	check.Must(actors.Subscribe(depot, "running", noteParcels(&running)))
	c.join(depot)
	awaitOutbox(t, store, 0)
	check.Equal(t, running.All()[100:], []int{0, 1, 2})
}

func TestOutboxThroughTheCleanCloseOfARelayInACluster(t *testing.T) {
	t.Parallel()
	const count, keys = 60, 20
	c := newDepotCluster(t)
	first, store := c.relay()
	depot := c.worker()
	var got check.Log[int]
	for _, sys := range []*actors.System{first, depot} {
		check.Must(actors.Subscribe(sys, "slow", func(_ context.Context, p parcelSent) error {
			time.Sleep(20 * time.Millisecond)
			got.Add(p.N)
			return nil
		}))
	}
	c.join(depot, first)
	c.publish(store, count, keys)
	check.Await(t, "a start", func() bool { return got.Len() >= 3 })
	check.OK(t, first.Close())
	second, store := c.relay()
	c.join(second)
	awaitOutbox(t, store, 0)
	next := map[int]int{}
	for _, n := range got.All() {
		check.Equal(t, n/keys, next[n%keys])
		next[n%keys]++
	}
	check.Equal(t, got.Len(), count)
}

func TestOutboxReachesEveryNodeOnceItHasJoined(t *testing.T) {
	t.Parallel()
	c := newDepotCluster(t)
	first, store := c.relay()
	depot := c.worker()
	var there, here check.Log[int]
	check.Must(actors.Subscribe(depot, "cache", noteParcels(&there), actors.EveryNode()))
	c.join(depot, first)
	tx := check.Must(store.DB().BeginTx(t.Context(), nil))
	check.OK(t, durable.Publish(t.Context(), store, tx, parcelSent{7, "a"}, actors.After(2*time.Second)))
	check.OK(t, errors.Join(tx.Commit(), first.Close()))

	second, store := c.relay()
	check.Must(actors.Subscribe(second, "cache", noteParcels(&here), actors.EveryNode()))
	awaitWaiting(t, second, "every node")
	c.join(second)
	awaitOutbox(t, store, 0)
	check.Equal(t, [][]int{here.All(), there.All()}, [][]int{{7}, {7}})
}

func TestRedeliveryOnOneCQRSRouteHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	const count, keys = 200, 100
	sys, store := systemWithFile(t, filepath.Join(t.TempDir(), "store.db"))
	type ship struct{ parcelSent }
	var billed check.Log[int]
	command, sent := cqrs.Type[ship]("ship"), cqrs.Type[parcelSent]("sent")
	listener := func(name string, h func(parcelSent) error) cqrs.Declaration {
		return cqrs.Context(name, cqrs.Listens("depot", "events", sent), cqrs.Redelivery(2, time.Hour),
			cqrs.Projection("p", cqrs.ProjectionConfig{}, cqrs.Project(func(_ context.Context, e cqrs.Event[parcelSent]) error { return h(e.Data) })))
	}
	engine := check.Must(cqrs.Start(sys, cqrs.Config{Store: store, Endpoints: cqrs.Via(nil)},
		cqrs.Context("depot", cqrs.Accepts("commands", command), cqrs.Publishes("events", sent),
			cqrs.Handle(func(ctx context.Context, s *cqrs.Scope, c ship) error { return s.Publish(ctx, c.parcelSent) })),
		listener("mail", func(parcelSent) error { return errors.New("the mail is down") }),
		listener("bills", func(p parcelSent) error { billed.Add(p.N); return nil }),
		cqrs.DefaultRouting(cqrs.Sends("depot", "commands", command))))
	for n := range count {
		check.OK(t, engine.Send(t.Context(), "depot", ship{parcelSent{n, strconv.Itoa(n % keys)}}))
	}
	check.Await(t, "the other route", func() bool { return billed.Len() == count })
	awaitOutbox(t, store, count)
}

func TestOutboxMarksWhatMayHaveRun(t *testing.T) {
	t.Parallel()
	t.Run("its relay dies", func(t *testing.T) {
		marksARepeat(t, func(_ *actors.System, store *durable.Store) { check.OK(t, store.Close()) })
	})
	t.Run("its relay runs out of time", func(t *testing.T) {
		marksARepeat(t, func(sys *actors.System, _ *durable.Store) {
			ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
			defer cancel()
			_ = sys.Shutdown(ctx) // it may report that
		})
	})
}

func marksARepeat(t *testing.T, end func(*actors.System, *durable.Store)) {
	t.Parallel()
	c := newDepotCluster(t)
	store := check.Must(sqlite.Open(t.Context(), c.path, durable.Lease(time.Second)))
	defer store.Close()
	first := c.register(check.Must(actors.NewSystem(durable.WithStore(store), actors.WithLogger(slog.New(slog.DiscardHandler)))))
	defer first.Close()
	depot := c.worker()
	var marks check.Log[bool]
	dead, die := context.WithCancel(t.Context())
	defer die()
	check.Must(actors.Subscribe(depot, "slow", func(ctx context.Context, _ parcelSent) error {
		marks.Add(actors.MessageOf(ctx).Redelivered)
		<-dead.Done()
		return nil
	}))
	c.join(depot, first)
	c.publish(store, 1, 1)
	check.Await(t, "the call", func() bool { return marks.Len() > 0 })
	end(first, store)
	die()
	second, store := c.relay()
	c.join(second)
	awaitOutbox(t, store, 0)
	check.Equal(t, marks.All()[:2], []bool{false, true})
}
