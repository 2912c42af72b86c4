//go:build unix

package cqrs_test

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cqrs"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/pgtest"
)

type (
	Create  struct{ ID, Name string }
	Rename  struct{ ID, Name string }
	Created struct{ ID, Name string }
	Renamed struct{ ID, Name string }
	Noted   struct{ ID, Name string } // is no aggregate's
)

func (m Create) AggregateID() string  { return m.ID }
func (m Rename) AggregateID() string  { return m.ID }
func (m Created) AggregateID() string { return m.ID }
func (m Renamed) AggregateID() string { return m.ID }
func (m Noted) AggregateID() string   { return m.ID }

var (
	create  = cqrs.Type[Create]("create")
	rename  = cqrs.Type[Rename]("rename")
	created = cqrs.Type[Created]("created")
	renamed = cqrs.Type[Renamed]("renamed")
	noted   = cqrs.Type[Noted]("noted")

	errBoom = errors.New("boom")
)

type Item struct{ Names []string }

func (i *Item) Apply(event cqrs.Message) { i.Names = append(i.Names, nameOf(event)) }

func nameOf(m cqrs.Message) string {
	switch m := m.(type) {
	case Created:
		return m.Name
	case Renamed:
		return m.Name
	case Noted:
		return m.Name
	}
	return "?"
}

func raise(ctx context.Context, s *cqrs.Scope, event cqrs.Message, opts ...actors.SendOption) error {
	item, err := cqrs.Load[Item](ctx, s, event.AggregateID())
	if err != nil {
		return err
	}
	item.Raise(event)
	return s.Save(ctx, item, opts...)
}

// items is a context with an aggregate, whose commands anybody can send.
func items(more ...cqrs.Part) []cqrs.Declaration {
	return []cqrs.Declaration{
		cqrs.Context("items", append(more,
			cqrs.Accepts("commands", create, rename), cqrs.Publishes("events", created, renamed, noted), cqrs.Aggregate[Item]("item", created, renamed),
			cqrs.Handle(func(ctx context.Context, s *cqrs.Scope, c Create) error { return raise(ctx, s, Created(c)) }),
			cqrs.Handle(func(ctx context.Context, s *cqrs.Scope, c Rename) error { return raise(ctx, s, Renamed(c)) }))...),
		cqrs.DefaultRouting(cqrs.Sends("items", "commands", create, rename)),
	}
}

// views is items, and a context that listens to it.
func views(parts ...cqrs.Part) []cqrs.Declaration {
	return append(items(), cqrs.Context("views", append(parts, cqrs.Listens("items", "events", created, renamed, noted))...))
}

// storedViews hears only the events of the aggregate.
func storedViews(parts ...cqrs.Part) []cqrs.Declaration {
	return append(items(), cqrs.Context("views", append(parts, cqrs.Listens("items", "events", created, renamed))...))
}

func names(log *check.Log[string]) cqrs.Projector {
	return cqrs.Project(func(_ context.Context, e cqrs.Event[cqrs.Message]) error { log.Add(nameOf(e.Data)); return nil })
}

// node is one process.
type node struct {
	*cqrs.Engine
	t     *testing.T
	sys   *actors.System
	store *durable.Store
}

// open returns a system, with the database at where unless that is empty.
func open(t *testing.T, where string) *node { return openWith(t, where, nil, nil) }

func openWith(t *testing.T, where string, storeOptions []durable.Option, more []actors.SystemOption) *node {
	n, opts := &node{t: t}, []actors.SystemOption{actors.WithLogger(slog.New(slog.DiscardHandler))}
	if strings.HasPrefix(where, "postgres:") {
		n.store = check.Must(postgres.Open(t.Context(), where, storeOptions...))
	} else if where != "" {
		n.store = check.Must(sqlite.Open(t.Context(), where, storeOptions...))
	}
	if n.store != nil {
		opts = append(opts, durable.WithStore(n.store))
	}
	n.sys = check.Must(actors.NewSystem(append(opts, more...)...))
	t.Cleanup(func() { _ = n.stop() })
	return n
}

func (n *node) run(config cqrs.Config, declarations ...cqrs.Declaration) *node {
	n.t.Helper()
	var err error
	config.Store = n.store
	n.Engine, err = cqrs.Start(n.sys, config, declarations...)
	check.OK(n.t, err)
	return n
}

func start(t *testing.T, where string, declarations ...cqrs.Declaration) *node {
	t.Helper()
	return open(t, where).run(cqrs.Config{}, declarations...)
}

func (n *node) stop() error {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	err := n.sys.Shutdown(ctx)
	if n.store != nil {
		_ = n.store.Close()
	}
	return err
}

func (n *node) scope() *cqrs.Scope { return check.Must(n.Scope("items")) }

// emit saves or publishes events, as code outside a handler does.
func (n *node) emit(events ...cqrs.Message) {
	n.t.Helper()
	for _, event := range events {
		if _, plain := event.(Noted); plain {
			check.OK(n.t, n.scope().Publish(n.t.Context(), event))
		} else {
			check.OK(n.t, raise(n.t.Context(), n.scope(), event))
		}
	}
}

func (n *node) letters() []actors.DeadLetter {
	return check.Must(n.sys.DeadLetters().List(n.t.Context(), actors.Filter{}))
}

type journalCase = func(t *testing.T, where string)

// TestJournals runs the cases that depend on where events are kept. They share one PostgreSQL server.
func TestJournals(t *testing.T) {
	for kind, prepare := range map[string]func(*testing.T) func(*testing.T) string{
		"memory": func(*testing.T) func(*testing.T) string { return func(*testing.T) string { return "" } },
		"sqlite": func(*testing.T) func(*testing.T) string {
			return func(t *testing.T) string { return filepath.Join(t.TempDir(), "store.db") }
		},
		"postgres": func(t *testing.T) func(*testing.T) string {
			server := pgtest.Start(t)
			return func(*testing.T) string { return check.Must(server.NewDatabase()) }
		},
	} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			where, cases := prepare(t), []map[string]journalCase{sourcingCases, projectionCases, sagaCases}
			if kind != "memory" {
				cases = append(cases, storedCases, mixedCases)
			}
			for _, group := range cases {
				for name, run := range group {
					t.Run(name, func(t *testing.T) { t.Parallel(); run(t, where(t)) })
				}
			}
		})
	}
}

func gets[V any](t *testing.T, log *check.Log[V], want ...V) {
	t.Helper()
	check.Await(t, "the condition", func() bool { return log.Len() >= len(want) })
	check.Equal(t, log.All(), want)
}
