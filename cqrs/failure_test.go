//go:build unix

package cqrs_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/cqrs"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/pgtest"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/nats"
)

// Dispatch is about a parcel, whose ID is not its saga's key. Its Name says what its handler does.
type Dispatch struct{ Parcel, Name string }

func (m Dispatch) AggregateID() string { return m.Parcel }

var dispatch = cqrs.Type[Dispatch]("dispatch")

type delivery struct{ Failures []string }

// depot is a context that logs each run of its handler.
func depot(runs *check.Log[string], h func(Dispatch) error) cqrs.Declaration {
	return cqrs.Context("depot", cqrs.Accepts("commands", dispatch), cqrs.Redelivery(2, time.Millisecond),
		cqrs.Handle(func(_ context.Context, _ *cqrs.Scope, c Dispatch) error {
			runs.Add(c.Name)
			return h(c)
		}))
}

func asNamed(c Dispatch) error {
	switch c.Name {
	case "fail":
		return errBoom
	case "refuse":
		return supervisor.Permanent(errBoom)
	case "panic":
		panic("boom")
	}
	return nil
}

// courier is a saga that sends a Dispatch for each Noted, and ends at a Renamed or with the Noted "last".
func courier(more ...cqrs.Part) []cqrs.Declaration {
	return []cqrs.Declaration{
		cqrs.Context("items", cqrs.Publishes("events", noted, renamed)),
		cqrs.Saga("courier", append(more, cqrs.Listens("items", "events", noted, renamed), cqrs.Sends("depot", "commands", dispatch), cqrs.Redelivery(3, time.Millisecond),
			cqrs.Begin(Noted.AggregateID, func(ctx context.Context, s *cqrs.Instance[delivery], e cqrs.Event[Noted]) error {
				if s.Key == "last" {
					s.End()
				}
				return s.Send(ctx, "depot", Dispatch{"parcel", e.Data.Name})
			}),
			cqrs.Continue(Renamed.AggregateID, func(_ context.Context, s *cqrs.Instance[delivery], _ cqrs.Event[Renamed]) error {
				s.End()
				return nil
			}))...),
	}
}

func noteFailure() cqrs.Part {
	return cqrs.OnFailure(func(_ context.Context, s *cqrs.Instance[delivery], f cqrs.Failure[Dispatch]) error {
		s.State.Failures = append(s.State.Failures, fmt.Sprint(f.Context, " ", f.Command.Name, " ", errors.Is(f.Err, errBoom)))
		return nil
	})
}

func (n *node) delivery(key string) (delivery, cqrs.SagaStatus) {
	n.t.Helper()
	state, status, err := cqrs.ReadSaga[delivery](n.t.Context(), n.Engine, "courier", key)
	check.OK(n.t, err)
	return state, status
}

func (n *node) hasHeard(key string) bool {
	state, _ := n.delivery(key)
	return len(state.Failures) > 0
}

func (n *node) hears(key string, want ...string) {
	n.t.Helper()
	var state delivery
	check.Await(n.t, "the saga to hear", func() bool {
		state, _ = n.delivery(key)
		return len(state.Failures) >= len(want)
	})
	check.Equal(n.t, state.Failures, want)
}

// awaitLetters waits until an actor has so many letters whose errors have this text.
func (n *node) awaitLetters(actor string, count int, text string) {
	n.t.Helper()
	filter := actors.Filter{Actor: actor, Match: func(l actors.DeadLetter) bool { return strings.Contains(l.Err.Error(), text) }}
	check.Await(n.t, "the dead letters", func() bool { return len(check.Must(n.sys.DeadLetters().List(n.t.Context(), filter))) == count })
}

func (n *node) endDelivery(key string) {
	check.OK(n.t, n.scope().Publish(n.t.Context(), Renamed{ID: key}))
}

func isNotice(msg any) bool { return strings.HasPrefix(fmt.Sprintf("%T", msg), "cqrs.notice") }

// site is where the nodes of one test run.
type site struct {
	where, natsURL string
	cluster        *cluster.Config
	storeOptions   []durable.Option
}

func (s *site) start(t *testing.T, opts []actors.SystemOption, declarations ...cqrs.Declaration) *node {
	t.Helper()
	config := cqrs.Config{OneNode: true}
	if s.natsURL != "" {
		bus := check.Must(nats.Open(t.Context(), nats.Config{AcceptLoss: []string{"*"}, URL: s.natsURL}, broker.AckDeadline(2*time.Second)))
		t.Cleanup(func() { _ = bus.Close() })
		config.Endpoints = cqrs.Via(bus)
	}
	n := openWith(t, s.where, s.storeOptions, opts)
	check.OK(t, actors.RegisterError(n.sys, "boom", errBoom))
	if s.cluster != nil {
		s.cluster.Seeds = append(s.cluster.Seeds, check.Must(cluster.Join(t.Context(), n.sys, *s.cluster)).Addr())
		config.Endpoints = func(cqrs.Address) cqrs.Endpoint { return cqrs.Endpoint{} }
		config.OneNode = len(declarations) > 1 // a depot has no state, so it needs no such promise
	}
	return n.run(config, declarations...)
}

// onSites runs a test on each of these routes.
func onSites(t *testing.T, test func(*testing.T, *site), names ...string) {
	t.Parallel()
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := new(site)
			if strings.Contains(name, "sqlite") {
				s.where = filepath.Join(t.TempDir(), "store.db")
			}
			if strings.Contains(name, "nats") {
				s.natsURL = startNATS(t)
			}
			switch name {
			case "postgres":
				s.where = check.Must(pgtest.Start(t).NewDatabase())
			case "cluster", "cluster and sqlite":
				s.cluster = &cluster.Config{Bind: "127.0.0.1:0", Secret: cluster.NewSecret()}
			case "memory":
				synctest.Test(t, func(t *testing.T) { test(t, s) })
				return
			}
			test(t, s)
		})
	}
}

// startBoth starts a depot and a courier, on two nodes unless nothing connects those.
func (s *site) startBoth(t *testing.T, opts []actors.SystemOption, receiver cqrs.Declaration, saga []cqrs.Declaration) (d, c *node) {
	if s.where == "" && s.natsURL == "" && s.cluster == nil {
		n := s.start(t, opts, append(saga, receiver)...)
		return n, n
	}
	return s.start(t, opts, receiver), s.start(t, nil, saga...)
}

func TestASagaHearsOfEachFailureOnce(t *testing.T) {
	onSites(t, func(t *testing.T, s *site) {
		var runs check.Log[string]
		d, c := s.startBoth(t, nil, depot(&runs, asNamed), courier(noteFailure()))
		const key = "a/b é"
		c.emit(Noted{key, "fail"}, Noted{key, "ship"}, Noted{key, "refuse"}, Noted{key, "panic"})
		want := []string{"depot fail true", "depot refuse true", "depot panic false"}
		c.hears(key, want...)
		d.awaitLetters("depot.commands", 3, "boom")

		before := runs.All() // a command from an outbox may run more often in a cluster
		check.Equal(t, slices.Compact(slices.Clone(before)), []string{"fail", "ship", "refuse", "panic"})

		// A replay runs nothing, and the saga does not hear again.
		check.Must(d.sys.DeadLetters().Replay(t.Context(), actors.Filter{Actor: "depot.commands", Match: func(l actors.DeadLetter) bool {
			return strings.Contains(l.Err.Error(), "boom")
		}}))
		d.awaitLetters("depot.commands", 3, cqrs.ErrReported.Error())
		c.emit(Noted{key, "refuse"})
		c.hears(key, append(want, "depot refuse true")...)
		check.Equal(t, runs.All(), append(before, "refuse"))
	}, "memory", "cluster", "cluster and sqlite", "sqlite", "postgres", "nats", "nats and sqlite")
}

func TestACommandIsKeptUntilItsNoticeCanBeSent(t *testing.T) {
	onSites(t, func(t *testing.T, s *site) {
		var runs check.Log[string]
		var mended atomic.Bool
		refuse := actors.InterceptSends(actors.Around(func(ctx context.Context, msg any, next func(context.Context, any) error) error {
			if !mended.Load() && isNotice(msg) {
				return errors.New("no way out")
			}
			return next(ctx, msg)
		}))
		d, c := s.startBoth(t, []actors.SystemOption{refuse}, depot(&runs, asNamed), courier(noteFailure()))
		for i, name := range []string{"fail", "refuse"} {
			mended.Store(false)
			c.emit(Noted{name, name})
			check.Await(t, "Health to name the command", func() bool {
				err := d.sys.Health(t.Context())
				return errors.Is(err, actors.ErrWaiting) && strings.Contains(err.Error(), `saga "courier"`) && runs.Len() > 0 && runs.All()[runs.Len()-1] == name
			})
			check.True(t, len(d.letters()) <= i, "it is a dead letter already")
			mended.Store(true)
			c.hears(name, "depot "+name+" true")
			d.awaitLetters("depot.commands", i+1, "")
		}
	}, "memory", "sqlite", "nats")
}

func TestACommandWhoseFailureNobodyHandlesCanBeReplayed(t *testing.T) {
	for key, saga := range map[string][]cqrs.Declaration{"no OnFailure": courier(), "last": courier(noteFailure())} {
		synctest.Test(t, func(t *testing.T) {
			var runs check.Log[string]
			n := start(t, "", append(saga, depot(&runs, asNamed))...)
			n.emit(Noted{key, "refuse"})
			synctest.Wait()
			check.Equal(t, len(n.letters()[0].Headers), 0)
			check.Equal(t, check.Must(n.sys.DeadLetters().Replay(t.Context(), actors.Filter{})), 1)
			synctest.Wait()
			check.Equal(t, runs.Len(), 2)
			check.Equal(t, len(n.letters()), 1)
			check.Is(t, n.letters()[0].Err, errBoom)
		})
	}
}

func TestAFailureAfterTheEndIsADeadLetter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := start(t, "", append(courier(noteFailure()), depot(new(check.Log[string]), asNamed))...)
		n.emit(Noted{"k", "fail"})
		n.endDelivery("k") // before the second attempt
		time.Sleep(time.Minute)
		letters := check.Must(n.sys.DeadLetters().List(t.Context(), actors.Filter{Actor: "courier.saga.failures"}))
		check.Equal(t, len(letters), 1)
		check.Is(t, letters[0].Err, cqrs.ErrEnded)
		check.Says(t, letters[0].Err, `"courier/k"`, "dispatch", "boom")
	})
}

func TestARepeatOfACommandThatHasSucceededIsNoFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var runs check.Log[string]
		n := start(t, "", cqrs.Context("items", cqrs.Publishes("events", noted)),
			cqrs.Saga("courier", cqrs.Listens("items", "events", noted), cqrs.Sends("depot", "commands", dispatch), noteFailure(),
				cqrs.Begin(Noted.AggregateID, func(ctx context.Context, s *cqrs.Instance[delivery], _ cqrs.Event[Noted]) error {
					return s.Send(ctx, "depot", Dispatch{"parcel", "ship"}, actors.ID("same"))
				})),
			cqrs.Context("depot", cqrs.Accepts("commands", dispatch), cqrs.Publishes("events", created), cqrs.Redelivery(1, 0),
				cqrs.Handle(func(ctx context.Context, s *cqrs.Scope, c Dispatch) error {
					if runs.Add(c.Name) > 1 {
						panic("it has gone already")
					}
					return s.Publish(ctx, Created{ID: c.Parcel})
				})))
		n.emit(Noted{ID: "k"}, Noted{ID: "k"})
		time.Sleep(time.Minute)
		check.Equal(t, runs.Len(), 2)
		check.Equal(t, len(n.letters()), 0)
		n.hears("k")
	})
}

func TestOnFailureCommitsAsAnyHandlerDoes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var runs, ids check.Log[string]
		n := start(t, "", append(courier(cqrs.OnFailure(func(ctx context.Context, s *cqrs.Instance[delivery], f cqrs.Failure[Dispatch]) error {
			check.OK(t, s.Send(ctx, "depot", Dispatch{"parcel", "return"}))
			if s.End(); ids.Add(f.ID) <= 3 {
				return errBoom
			}
			return nil
		})), depot(&runs, asNamed))...)
		n.emit(Noted{"k", "refuse"})
		time.Sleep(time.Minute)
		check.Equal(t, runs.All(), []string{"refuse"})
		check.Equal(t, check.Must(n.sys.DeadLetters().Replay(t.Context(), actors.Filter{Actor: "courier.saga.failures"})), 1)
		time.Sleep(time.Minute)
		check.Equal(t, runs.All(), []string{"refuse", "return"})
		check.Equal(t, n.letters()[0].ID, ids.All()[0])
		_, status := n.delivery("k")
		check.Equal(t, status, cqrs.SagaEnded)
	})
}

func TestAFailureWaitsForABuildThatHandlesIt(t *testing.T) {
	onSites(t, func(t *testing.T, s *site) {
		sender := s.start(t, nil, courier(noteFailure())...)
		var runs check.Log[string]
		isRolledBack := make(chan struct{})
		d := s.start(t, nil, depot(&runs, func(c Dispatch) error {
			select {
			case <-isRolledBack:
			case <-t.Context().Done():
			}
			return asNamed(c)
		}))
		sender.emit(Noted{"k", "refuse"})
		gets(t, &runs, "refuse")
		_ = sender.stop() // its relay may still be waiting for the depot
		old := s.start(t, nil, courier()...)
		close(isRolledBack)
		old.emit(Noted{"old", "refuse"})
		d.awaitLetters("depot.commands", 2, "")
		old.hears("k")

		s.start(t, nil, courier(noteFailure())...)
		old.hears("k", "depot refuse true")
		old.hears("old")
	}, "sqlite", "nats and sqlite")
}

// oddDispatch is the Dispatch of a build that cannot decode it.
type oddDispatch struct {
	Parcel string
	Name   int
}

func (m oddDispatch) AggregateID() string { return m.Parcel }

func TestASagaHearsOfACommandThatCannotBeDecoded(t *testing.T) {
	onSites(t, func(t *testing.T, s *site) {
		odd := cqrs.Context("depot", cqrs.Accepts("commands", cqrs.Type[oddDispatch]("dispatch")), cqrs.Handle(ignore[oddDispatch]))
		c := s.start(t, nil, courier(noteFailure())...)
		// The notice comes first, so a letter that cannot be stored does not keep it back.
		var opts []actors.SystemOption
		if s.natsURL != "" {
			opts = append(opts, actors.WithDeadLetterStore(brokenLetters{}))
		}
		s.start(t, opts, odd)
		c.emit(Noted{"k", "ship"})
		c.hears("k", "depot ship false")
	}, "sqlite", "nats", "nats and sqlite")
}

type brokenLetters struct{ actors.DeadLetterStore }

func (brokenLetters) Put(context.Context, []actors.DeadLetter) error { return errBoom }

func TestASagaHearsOfACommandThatTheOutboxGivesUp(t *testing.T) {
	onSites(t, func(t *testing.T, s *site) {
		heavy := actors.InterceptSends(actors.Around(func(ctx context.Context, msg any, next func(context.Context, any) error) error {
			if _, isCommand := msg.(Dispatch); isCommand {
				ctx = actors.WithHeader(ctx, "padding", strings.Repeat("x", 20<<10)) // more than a broker takes
			}
			return next(ctx, msg)
		}))
		c := s.start(t, []actors.SystemOption{heavy}, courier(noteFailure())...)
		c.emit(Noted{"k", "ship"})
		c.hears("k", "depot ship false")
		c.awaitLetters("outbox", 1, actors.ErrTooLarge.Error())
	}, "nats and sqlite")
}

func TestACommandWhoseNoticeWouldBeTooLargeIsNotSent(t *testing.T) {
	onSites(t, func(t *testing.T, s *site) {
		limit := 1 << 20
		if s.natsURL != "" { // which has that limit itself
			limit *= 4
		}
		var runs check.Log[string]
		n := s.start(t, []actors.SystemOption{actors.MaxMessageSize(limit)}, append(courier(noteFailure()), depot(&runs, asNamed))...)
		n.emit(Noted{"k", strings.Repeat("x", 800<<10)})
		n.awaitLetters("", 1, "that has an OnFailure can have")
		check.Equal(t, runs.Len(), 0)
	}, "sqlite", "nats")
}

const depotVariable = "MAILROOM_TEST_DEPOT"

func die() error {
	_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
	select {}
}

// fatalLetters kills its process as a command is about to become a dead letter.
type fatalLetters struct{ actors.DeadLetterStore }

func (fatalLetters) Put(context.Context, []actors.DeadLetter) error { return die() }

// TestDepotProcess is a depot that dies in a command's handler, just before its notice, or just after that.
func TestDepotProcess(t *testing.T) {
	args, isChild := os.LookupEnv(depotVariable)
	if !isChild {
		return // another test runs it
	}
	var s site
	var when string
	check.Must(fmt.Sscanf(args, "%q %q %q", &s.where, &s.natsURL, &when))
	s.storeOptions = []durable.Option{durable.Lease(childLease)}
	var opts []actors.SystemOption
	handle := asNamed
	switch when {
	case "handler":
		handle = func(Dispatch) error { return die() }
	case "before":
		opts = append(opts, actors.InterceptSends(actors.Around(func(ctx context.Context, msg any, next func(context.Context, any) error) error {
			if isNotice(msg) {
				return die()
			}
			return next(ctx, msg)
		})))
	case "after":
		opts = append(opts, actors.WithDeadLetterStore(fatalLetters{}))
	}
	go func() {
		_, _ = os.Stdin.Read(make([]byte, 1)) // it closes if the parent dies
		os.Exit(3)
	}()
	n := s.start(t, opts, depot(new(check.Log[string]), handle))
	check.Await(t, "the end", func() bool { return when == "handler" && n.hasHeard("k") })
	_ = die()
}

// runDyingDepot returns once a depot in another process has killed itself.
func (s *site) runDyingDepot(t *testing.T, when string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, check.Must(os.Executable()), "-test.run=^TestDepotProcess$")
	cmd.Env = append(os.Environ(), fmt.Sprintf("%s=%q %q %q", depotVariable, s.where, s.natsURL, when))
	check.Must(cmd.StdinPipe())
	output, err := cmd.CombinedOutput()
	check.OK(t, ctx.Err())
	check.True(t, err != nil && strings.Contains(err.Error(), "killed"), "the depot ended with %v:\n%s", err, output)
}

func TestAFailureSurvivesACrashAroundItsNotice(t *testing.T) {
	onSites(t, func(t *testing.T, s *site) {
		c := s.start(t, nil, courier(noteFailure())...)
		c.emit(Noted{"k", "fail"})
		s.runDyingDepot(t, "before")
		c.hears("k")
		s.runDyingDepot(t, "after")

		var runs check.Log[string]
		d := s.start(t, nil, depot(&runs, asNamed))
		if s.where != "" { // it must not run, since it might succeed
			d.awaitLetters("depot.commands", 1, cqrs.ErrReported.Error())
			check.Equal(t, runs.Len(), 0)
		} else { // it fails again, and sends its notice again
			d.awaitLetters("depot.commands", 1, "boom")
		}
		c.emit(Noted{"k", "refuse"})
		c.hears("k", "depot fail true", "depot refuse true")
	}, "sqlite", "postgres", "nats", "nats and sqlite")
}

func TestASagaHearsOfACommandThatKillsItsConsumers(t *testing.T) {
	onSites(t, func(t *testing.T, s *site) {
		c := s.start(t, nil, courier(noteFailure())...)
		c.emit(Noted{"k", "ship"})
		for i := 0; i < 8 && !c.hasHeard("k"); i++ { // five die of it, and the next gives it up
			s.runDyingDepot(t, "handler")
		}
		c.hears("k", "depot ship false")
	}, "sqlite")
}

func TestStartChecksOnFailure(t *testing.T) {
	_, err := cqrs.Start(open(t, "").sys, cqrs.Config{}, append(courier(noteFailure(), noteFailure(),
		cqrs.OnFailure[delivery, Create](nil)), cqrs.Context("depot", noteFailure()))...)
	check.Is(t, err, actors.ErrInvalid)
	check.Says(t, err, "has two OnFailures", "the function is nil", "OnFailure of cqrs_test.Create, which it does not send", "cannot have OnFailure")
}

func readingASaga(t *testing.T, where string) {
	n := start(t, where, append(courier(noteFailure()), depot(new(check.Log[string]), asNamed))...)
	check.OK(t, actors.RegisterError(n.sys, "boom", errBoom))
	reader := n
	if where != "" {
		reader = start(t, where) // which declares nothing
	}
	is := func(key string, want cqrs.SagaStatus) {
		t.Helper()
		check.Await(t, "the saga to be "+want.String(), func() bool { _, status := reader.delivery(key); return status == want })
	}
	is("k", cqrs.SagaNotBegun)
	n.endDelivery("early")
	n.emit(Noted{"k", "refuse"})
	is("k", cqrs.SagaRunning)
	reader.hears("k", "depot refuse true")
	is("early", cqrs.SagaNotBegun)
	if where != "" {
		_, _, err := cqrs.ReadSaga[int](t.Context(), reader.Engine, "courier", "k")
		check.Is(t, err, actors.ErrInvalid)
	}
	n.endDelivery("k")
	is("k", cqrs.SagaEnded)
	reader.hears("k")

	for _, name := range []string{"courrier", "depot", ""} {
		_, _, err := cqrs.ReadSaga[delivery](t.Context(), reader.Engine, name, "k")
		check.Is(t, err, cqrs.ErrNotDeclared)
	}
	_, _, err := cqrs.ReadSaga[progress](t.Context(), n.Engine, "courier", "k")
	check.Is(t, err, cqrs.ErrNotDeclared)
	check.Says(t, err, "cqrs_test.delivery")
}
