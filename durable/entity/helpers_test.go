//go:build unix

package entity_test

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/entity"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/pgtest"
)

// tally is the state of most tests' entities.
type tally struct {
	Sum   int
	Seen  []int
	Marks map[string]int `json:",omitempty"`
}

// add is their command. What it does besides adding is up to each test.
type add struct {
	Key string
	N   int
}

// added is stored, and noted stays in memory.
type (
	added add
	noted add
)

var errRefused = errors.New("refused")

// onBothDatabases runs each test on an empty database of each kind.
func onBothDatabases(t *testing.T, tests map[string]func(t *testing.T, where string)) {
	t.Parallel()
	run := func(t *testing.T, create func(*testing.T) string) {
		for name, test := range tests {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				test(t, create(t))
			})
		}
	}
	t.Run("sqlite", func(t *testing.T) {
		t.Parallel()
		run(t, newFile)
	})
	t.Run("postgres", func(t *testing.T) {
		t.Parallel()
		server := pgtest.Start(t)
		run(t, func(*testing.T) string { return check.Must(server.NewDatabase()) })
	})
}

func newFile(t *testing.T) string { return filepath.Join(t.TempDir(), "store.db") }

// node stands for one process.
type node struct {
	*actors.System
	t     *testing.T
	store *durable.Store
}

func open(t *testing.T, where string, opts ...durable.Option) *node {
	t.Helper()
	connect := sqlite.Open
	if strings.HasPrefix(where, "postgres://") {
		connect = postgres.Open
	}
	store := check.Must(connect(t.Context(), where, opts...))
	n := &node{check.Must(actors.NewSystem(durable.WithStore(store), actors.WithLogger(slog.New(slog.DiscardHandler)))), t, store}
	t.Cleanup(n.die)
	check.OK(t, errors.Join(
		actors.Register[add](n.System, "add", actors.Via(store), actors.Key(func(c add) string { return c.Key })),
		actors.Register[added](n.System, "added", actors.Via(store), actors.Key(func(c added) string { return c.Key })),
		actors.Register[noted](n.System, "noted", actors.Key(func(c noted) string { return c.Key })),
		actors.RegisterError(n.System, "refused", errRefused),
	))
	return n
}

// die ends the node as a kill would.
func (n *node) die() {
	_ = n.store.Close()
	ctx, cancel := context.WithTimeout(context.Background(), time.Millisecond)
	defer cancel()
	_ = n.Shutdown(ctx)
}

func (n *node) stop() { check.OK(n.t, errors.Join(n.Close(), n.store.Close())) }

// host runs tallies. Each add changes the state, then calls more unless that is nil, and replies with the sum.
func (n *node) host(more func(context.Context, *tally, add) error, opts ...actors.Option) *entity.Set[tally] {
	n.t.Helper()
	set, err := entity.Start(n.System, entity.Config{Name: "tallies", Store: n.store, Options: opts},
		entity.Respond(func(s *tally, ctx context.Context, c add) (int, error) {
			if s.Sum, s.Seen = s.Sum+c.N, append(s.Seen, c.N); more != nil {
				return s.Sum, more(ctx, s, c)
			}
			return s.Sum, nil
		}))
	check.OK(n.t, err)
	return set
}

func (n *node) ask(c add, opts ...actors.SendOption) (int, error) {
	ctx, cancel := context.WithTimeout(n.t.Context(), time.Minute)
	defer cancel()
	return actors.Request[int](ctx, n.System, c, opts...)
}

func (n *node) send(key string, numbers ...int) {
	n.t.Helper()
	for _, number := range numbers {
		check.OK(n.t, actors.Send(n.t.Context(), n.System, add{key, number}))
	}
}

func (n *node) queues() map[string]int { return check.Must(n.store.Queues(n.t.Context())) }

func (n *node) awaitIdle() {
	n.t.Helper()
	check.Await(n.t, "the queues to empty", func() bool { return len(n.queues()) == 0 })
}

func read[S any](t *testing.T, set *entity.Set[S], key string) S {
	t.Helper()
	state, _, err := set.Read(t.Context(), key)
	check.OK(t, err)
	return state
}

func upTo(n int) (list []int) {
	for i := range n {
		list = append(list, i)
	}
	return list
}
