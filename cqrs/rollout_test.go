//go:build unix

package cqrs_test

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	natsd "github.com/nats-io/nats-server/v2/server"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cqrs"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/pgtest"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/nats"
)

// In each rollout, two builds run together under load, and then the old one comes back alone.
func TestRollouts(t *testing.T) {
	t.Parallel()
	file := func(t *testing.T) string { return filepath.Join(t.TempDir(), "store.db") }
	for carrier, prepare := range map[string]func(*testing.T) func(*testing.T) *rollout{
		"sqlite": func(*testing.T) func(*testing.T) *rollout {
			return func(t *testing.T) *rollout { return &rollout{t: t, where: file(t)} }
		},
		"postgres": func(t *testing.T) func(*testing.T) *rollout {
			server := pgtest.Start(t)
			return func(t *testing.T) *rollout { return &rollout{t: t, where: check.Must(server.NewDatabase())} }
		},
		"nats": func(*testing.T) func(*testing.T) *rollout {
			return func(t *testing.T) *rollout { return &rollout{t: t, where: file(t), natsURL: startNATS(t)} }
		},
	} {
		t.Run(carrier, func(t *testing.T) {
			t.Parallel()
			begin := prepare(t)
			var all sync.WaitGroup // they mostly wait, so all run at once
			for name, run := range map[string]func(*rollout){
				"ExtraType": (*rollout).extraType, "ExtraField": (*rollout).extraField, "ExtraProjection": (*rollout).extraProjection, "LateStart": (*rollout).lateStart,
				"ForwardAgain": (*rollout).forwardAgain,
			} {
				all.Go(func() { t.Run(name, func(t *testing.T) { run(begin(t)) }) })
			}
			all.Wait()
		})
	}
}

func startNATS(t *testing.T) (url string) {
	server := check.Must(natsd.NewServer(&natsd.Options{Host: "127.0.0.1", Port: natsd.RANDOM_PORT, JetStream: true, StoreDir: t.TempDir(), NoSigs: true, NoLog: true}))
	server.Start()
	t.Cleanup(func() { server.Shutdown(); server.WaitForShutdown() })
	check.True(t, server.ReadyForConnections(time.Minute), "the server did not start")
	return server.ClientURL()
}

// rollout is the builds of one program. Its commands become events of the same Name, which go to
// the readers "stored" (a projection of the journal) and "saga" (on a route).
type rollout struct {
	t       *testing.T
	where   string
	natsURL string // if the routes are there

	mu    sync.Mutex
	sent  map[string][]string            // names, by aggregate
	heard map[string]map[string][]string // the same, by reader
}

// build is a node, and what carries its routes.
type build struct {
	*node
	config  cqrs.Config
	carrier interface {
		RetireType(ctx context.Context, subscription, wireName string) error
	}
}

func (r *rollout) open() *build {
	b := new(build)
	if r.natsURL != "" {
		bus := check.Must(nats.Open(r.t.Context(), nats.Config{URL: r.natsURL, AcceptLoss: []string{"*"}}, broker.AckDeadline(3*time.Second)))
		r.t.Cleanup(func() { _ = bus.Close() })
		b.config.Endpoints, b.carrier = cqrs.Via(bus), bus
	}
	if b.node = open(r.t, r.where); b.carrier == nil {
		b.carrier = b.store
	}
	return b
}

func (r *rollout) start(declarations []cqrs.Declaration) *build {
	r.t.Helper()
	b := r.open()
	b.run(b.config, declarations...)
	return b
}

// hear leaves out repeats, which a broker's hand-over may bring.
func (r *rollout) hear(reader, id, name string) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.heard == nil {
		r.heard = map[string]map[string][]string{}
	}
	if r.heard[reader] == nil {
		r.heard[reader] = map[string][]string{}
	}
	if r.natsURL == "" || !slices.Contains(r.heard[reader][id], name) {
		r.heard[reader][id] = append(r.heard[reader][id], name)
	}
	return nil
}

func (r *rollout) projection(name string) cqrs.Part {
	return cqrs.Projection(name, cqrs.ProjectionConfig{}, cqrs.Project(func(_ context.Context, e cqrs.Event[cqrs.Message]) error {
		return r.hear(name, e.Data.AggregateID(), nameOf(e.Data))
	}))
}

func reacting[E cqrs.Message](r *rollout) cqrs.Part {
	return cqrs.React(func(_ context.Context, _ cqrs.Sender, e cqrs.Event[E]) error {
		return r.hear("saga", e.Data.AggregateID(), nameOf(e.Data))
	})
}

// oldBuild has only Create. One attempt is all that it gives a message.
func (r *rollout) oldBuild(more ...cqrs.Part) []cqrs.Declaration {
	return append(creating(cqrs.Redelivery(1, 0)),
		cqrs.Context("views", append(more, cqrs.Listens("items", "events", created), r.projection("stored"))...),
		cqrs.Saga("ear", cqrs.Listens("items", "events", created), reacting[Created](r), cqrs.Redelivery(1, 0)))
}

func (r *rollout) buildWithRename() []cqrs.Declaration {
	return append(items(),
		cqrs.Context("views", cqrs.Listens("items", "events", created, renamed), r.projection("stored")),
		cqrs.Saga("ear", cqrs.Listens("items", "events", created, renamed), reacting[Created](r), reacting[Renamed](r)))
}

func asCreate(id, name string) cqrs.Message { return Create{id, name} }
func asRename(id, name string) cqrs.Message { return Rename{id, name} }

// send has a build send an aggregate its next command.
func (r *rollout) send(from *build, id string, command func(id, name string) cqrs.Message) {
	r.mu.Lock()
	if r.sent == nil {
		r.sent = map[string][]string{}
	}
	name := fmt.Sprint(len(r.sent[id]))
	r.sent[id] = append(r.sent[id], name)
	r.mu.Unlock()
	if err := from.Send(r.t.Context(), "items", command(id, name)); err != nil {
		r.t.Error(err)
	}
}

// load calls round a few times for each of some aggregates, and for all of those at once.
func (*rollout) load(prefix string, round func(id string)) {
	var all sync.WaitGroup
	for i := range 6 {
		all.Go(func() {
			for range 3 {
				round(fmt.Sprint(prefix, i))
			}
		})
	}
	all.Wait()
}

// reaches waits until the readers have had every event of the aggregates with this prefix, and checks their order.
func (r *rollout) reaches(prefix string, readers ...string) {
	r.t.Helper()
	for id, want := range r.sent {
		if !strings.HasPrefix(id, prefix) {
			continue
		}
		for _, reader := range readers {
			check.Await(r.t, reader+" to have "+id, func() bool { return len(r.heardBy(reader, id)) >= len(want) })
			check.Equal(r.t, r.heardBy(reader, id), want)
		}
	}
}

func (r *rollout) heardBy(reader, id string) []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.heard[reader][id])
}

func (r *rollout) hasNoLetters(b *build) { r.t.Helper(); check.Equal(r.t, b.letters(), nil) }

// stopRelayed stops a build once its events have left the outbox.
func (r *rollout) stopRelayed(b *build) { r.t.Helper(); saveAndStop(b.node) }

func (r *rollout) extraType() {
	old, next := r.start(r.oldBuild()), r.start(r.buildWithRename())
	r.load("both", func(id string) {
		r.send(old, id, asCreate)
		r.send(next, id, asRename)
		r.send(next, id, asCreate)
	})
	r.reaches("both", "stored", "saga")
	r.stopRelayed(next)

	// The old build does what it can. A new command waits, and so does an old one whose aggregate has a new event.
	sender := r.start([]cqrs.Declaration{cqrs.DefaultRouting(cqrs.Sends("items", "commands", create, rename))})
	r.send(sender, "waits", asRename)
	r.send(sender, "waits", asCreate)
	r.send(sender, "both0", asCreate)
	r.load("alone", func(id string) { r.send(old, id, asCreate) })
	r.reaches("alone", "stored", "saga")
	old.awaitWaiting("items.commands", `"rename"`, "items/renamed")
	check.OK(r.t, old.stop())
	next = r.start(r.buildWithRename())
	r.reaches("", "stored", "saga")
	r.stopRelayed(next)

	// This time the new build is gone for good.
	old = r.start(r.oldBuild())
	check.OK(r.t, sender.Send(r.t.Context(), "items", Rename{"retired", "dropped"}))
	r.send(sender, "retired", asCreate)
	old.awaitWaiting("items.commands", `"rename"`)
	check.OK(r.t, old.carrier.RetireType(r.t.Context(), "items.commands", "rename"))
	check.OK(r.t, old.carrier.RetireType(r.t.Context(), "ear.events", "renamed"))
	r.reaches("retired", "stored", "saga")
	old.awaitHealthy()
	for _, l := range old.letters() { // a broker keeps a retired command as a dead letter
		raw, _ := l.Message.(actors.Undecoded)
		check.True(r.t, r.natsURL != "" && strings.Contains(string(raw.Body), "dropped"), "a dead letter: %v", l)
	}
}

// After a rollback, the new build comes back while the old nodes still run.
func (r *rollout) forwardAgain() {
	next := r.start(r.buildWithRename())
	r.send(next, "a", asRename)
	r.reaches("", "stored", "saga")
	r.stopRelayed(next)

	olds := []*build{r.start(r.oldBuild()), r.start(r.oldBuild())}
	r.send(olds[0], "a", asCreate)
	r.send(olds[0], "a", asCreate)
	trying := func() (nodes int) {
		for _, b := range olds {
			if strings.Contains(fmt.Sprint(b.sys.Health(r.t.Context())), `actor "items.commands"`) {
				nodes++
			}
		}
		return nodes
	}
	check.Await(r.t, "an old node to try", func() bool { return trying() > 0 })
	if r.natsURL != "" {
		check.Await(r.t, "the other to try", func() bool { return trying() == 2 })
		check.Await(r.t, "the command to stay with one", func() bool { return trying() == 1 })
	}
	r.send(olds[0], "other", asCreate)
	r.reaches("other", "saga")

	next = r.start(r.buildWithRename())
	r.reaches("", "stored", "saga")
	r.stopRelayed(next)
	r.send(olds[0], "last", asCreate)
	r.reaches("last", "saga")
	r.hasNoLetters(olds[0])
}

// localCreated is Created with one more field.
type localCreated struct{ ID, Name, Locale string }

func (m localCreated) AggregateID() string { return m.ID }

type (
	oldTally struct{ Events int }
	newTally struct{ Events, ByNew int }
)

// tallying is a build whose saga counts the events of each aggregate.
func tallying[E cqrs.Message, S any](event func(Create) E, count func(*S, E)) []cqrs.Declaration {
	typ := cqrs.Type[E]("created")
	return []cqrs.Declaration{
		cqrs.DefaultRouting(cqrs.Sends("items", "commands", create)),
		cqrs.Context("items", cqrs.Accepts("commands", create), cqrs.Publishes("events", typ), cqrs.Aggregate[Item]("item", typ),
			cqrs.Handle(func(ctx context.Context, s *cqrs.Scope, c Create) error { return raise(ctx, s, event(c)) })),
		cqrs.Saga("tally", cqrs.Listens("items", "events", typ),
			cqrs.Begin(E.AggregateID, func(_ context.Context, s *cqrs.Instance[S], e cqrs.Event[E]) error {
				count(&s.State, e.Data)
				return nil
			})),
	}
}

func (r *rollout) extraField() {
	var last sync.Map // each aggregate's state, as the new build last left it
	older := tallying(func(c Create) Created { return Created(c) }, func(s *oldTally, e Created) {
		s.Events++
		_ = r.hear("saga", e.ID, e.Name)
	})
	newer := tallying(func(c Create) localCreated { return localCreated{c.ID, c.Name, "fr"} }, func(s *newTally, e localCreated) {
		if before, ok := last.Load(e.ID); ok && before.(newTally).Events <= s.Events { // or this is a repeat
			check.True(r.t, s.ByNew >= before.(newTally).ByNew, "the state of %s went from %v to %v", e.ID, before, *s)
		}
		s.Events, s.ByNew = s.Events+1, s.ByNew+1
		last.Store(e.ID, *s)
		_ = r.hear("saga", e.ID, e.Name)
	})
	settle := func(b *build) {
		r.load("", func(id string) { r.send(b, id, asCreate) })
		r.reaches("", "saga")
	}
	next := r.start(newer)
	settle(next)
	old := r.start(older)
	r.load("", func(id string) { r.send(old, id, asCreate); r.send(next, id, asCreate) })
	r.reaches("", "saga")
	r.stopRelayed(next)
	settle(old)
	check.OK(r.t, old.stop())
	next = r.start(newer)
	settle(next)
	for id, names := range r.sent {
		state, _ := last.Load(id)
		check.Equal(r.t, state.(newTally).Events, len(names))
		check.True(r.t, state.(newTally).ByNew >= 6, "%s has lost the count of the new build: %v", id, state)
	}
	r.hasNoLetters(next)
}

func (r *rollout) extraProjection() {
	newer := append(r.oldBuild(r.projection("extra")),
		cqrs.Saga("follow", cqrs.Listens("items", "in", created),
			cqrs.React(func(_ context.Context, _ cqrs.Sender, e cqrs.Event[Created]) error {
				return r.hear("follow", e.Data.ID, e.Data.Name)
			})))
	old := r.start(r.oldBuild())
	r.load("before", func(id string) { r.send(old, id, asCreate) })
	r.reaches("before", "stored", "saga")
	next := r.start(newer)
	r.load("since", func(id string) { r.send(old, id, asCreate); r.send(next, id, asCreate) })
	r.reaches("", "stored", "saga", "extra")
	r.reaches("since", "follow")
	r.stopRelayed(next)

	r.load("since", func(id string) { r.send(old, id, asCreate) })
	r.reaches("", "stored", "saga")
	old.awaitWaiting("follow.in")
	r.start(newer)
	r.reaches("", "extra")
	r.reaches("since", "follow")
	old.awaitHealthy()
	r.hasNoLetters(old)
}

// The new build's store and relay run long before its engine does.
func (r *rollout) lateStart() {
	r.stopRelayed(r.start(r.buildWithRename()))
	old, late := r.start(r.oldBuild()), r.open()
	sender := r.start([]cqrs.Declaration{cqrs.DefaultRouting(cqrs.Sends("items", "commands", create, rename))})
	r.load("new", func(id string) { r.send(sender, id, asRename); r.send(sender, id, asCreate) })
	r.load("old", func(id string) { r.send(sender, id, asCreate) })
	r.reaches("old", "stored", "saga")
	old.awaitWaiting("items.commands", `"rename"`)
	late.run(late.config, r.buildWithRename()...)
	r.reaches("", "stored", "saga")
	r.stopRelayed(late)
	check.OK(r.t, old.Send(r.t.Context(), "items", Create{"after", "0"}, actors.Confirm()))
	r.hasNoLetters(old)
}
