package router

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"sync"
	"unicode/utf8"

	"github.com/mailroom/mailroom/internal/process"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport"
)

// Candidate is the consumer of a singleton's endpoint, which is Keyed and has no types. A store or cluster gives one
// lease at a time to one of the candidates for a name, and leaves it there while that is ready. It calls
// Rebalance when the lease is gained, too. The Listener that it returns is also a [process.Candidacy].
type Candidate interface {
	transport.Consumer
	// IsReady reports whether it would run. It takes no lock.
	IsReady() bool
}

type candidate struct {
	*Actor
	*process.Singleton
}

func (c candidate) Rebalance() { c.process.Changed() }

// singletonPrefix keeps a singleton's endpoint apart from an Entities that has its name in another build.
const singletonPrefix = "singleton:"

// noMessage is what a singleton's mailbox takes, so that it stays empty.
type noMessage struct{}

// StartSingleton makes an actor that calls run while this node is the one to.
func StartSingleton(s *System, name string, run func(context.Context) error, opts []ActorOption) error {
	top, err := s.tree.Top()
	if err != nil {
		return err
	}
	sp, err := specOf[noMessage](s, name, Singleton, opts)
	if err == nil {
		err = checkSingleton(name, sp)
	}
	if err != nil {
		return err
	}
	a, err := newActor(s, name, Singleton, sp, Code[noMessage]{})
	if err != nil {
		return err
	}
	c := candidate{a, process.NewSingleton(&a.process, run)}
	via, err := c.open(top)
	if err != nil {
		return err
	}
	s.givenUp.set(name, nil)
	a.process.StartPolls()
	if via == nil {
		c.Begin(nil)
	} else if err = c.listenOn(via); err != nil {
		a.process.Discard()
		return fmt.Errorf("mailroom: starting the singleton %q: %w", name, err)
	}
	return nil
}

func checkSingleton(name string, sp *Spec) error {
	require, plain, policies := sentinel.Require, mailbox.NewConfig(), sp.Process.Supervisor
	err := errors.Join(mailbox.Check[noMessage](&plain),
		require(utf8.ValidString(name), "its name is not UTF-8"),
		require(reflect.DeepEqual(sp.Mailbox, plain), "WithMailbox: a singleton takes no messages"),
		require(sp.Stages == nil, "WithStages: a singleton takes no messages"),
		require(sp.Topics == nil && sp.Prefetch == 0, "FromTopics and Prefetch: a singleton takes no messages"),
		require(!policies.HasRule(supervisor.DeadLetter) && !policies.HasRule(supervisor.Park), "DeadLetter and Park: a singleton has no message to keep; use Stop"))
	if err != nil {
		return sentinel.Invalidf("actor %q: %w", name, err)
	}
	return nil
}

// open puts it in the tree, and returns what decides where it runs, or nil.
func (c candidate) open(top *process.Incarnation) (via transport.Transport, _ error) {
	s := c.System()
	s.placing.Lock()
	defer s.placing.Unlock()
	if via = s.store; via == nil {
		via = s.clusterTransport()
	}
	if via == nil || c.spec.IsLocal {
		return nil, c.process.Open(top)
	}
	c.exposure.Store(newExposure())
	return via, c.process.Open(top)
}

func (c candidate) listenOn(via transport.Transport) error {
	x := c.exposure.Load()
	defer x.takeTurn()()
	if c.process.IsStopping() {
		return nil
	}
	c.process.Changed() // so that IsReady is up to date
	listener, err := via.Listen(context.Background(), transport.Endpoint{Name: singletonPrefix + c.Name(), Kind: transport.Handler, Keyed: true}, c)
	if err != nil {
		return err
	}
	x.change(func(e *endpoints) { e.listeners[via] = listener })
	candidacy := listener.(process.Candidacy) //nolint:forcetypeassert // see Candidate
	c.Begin(candidacy)
	candidacy.Review() // for a change while it had none to tell
	return nil
}

// PlaceSingletonsBy has the system's store decide where they run.
func (s *System) PlaceSingletonsBy(store transport.Transport) error {
	s.placing.Lock()
	defer s.placing.Unlock()
	if slices.ContainsFunc(s.Actors(), func(a *Actor) bool { return a.kind == Singleton && !a.spec.IsLocal }) {
		return sentinel.Invalidf("a singleton was started before the store, which must decide where it runs; call Singleton after NewSystem")
	}
	s.store = store
	return nil
}

// setCluster refuses a cluster whose nodes would each be running a singleton already.
func (s *System) setCluster(t transport.Transport) error {
	s.placing.Lock()
	defer s.placing.Unlock()
	for _, a := range s.Actors() {
		if a.kind == Singleton && !a.spec.IsLocal && a.exposure.Load() == nil {
			return sentinel.Invalidf("the singleton %q was started before Join, and so runs on every node that starts; call Singleton after Join, or give it Local() if each node is to run its own", a.Name())
		}
	}
	if !s.cluster.CompareAndSwap(nil, &membership{t}) {
		return fmt.Errorf("%w: system %q is connected already", sentinel.ErrNameTaken, s.Name())
	}
	return nil
}

var errNoCluster = errors.New("mailroom: the node could not join the cluster, which was to decide where the singleton runs")

// givenUp is the singletons that a failure has stopped on this node, and that have not been started again.
type givenUp struct {
	mu     sync.Mutex
	causes map[string]error
}

// maxGivenUp limits those that are remembered. Later ones are only logged.
const maxGivenUp = 1000

// set forgets the name if cause is nil.
func (g *givenUp) set(name string, cause error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case cause == nil:
		delete(g.causes, name)
	case g.causes == nil:
		g.causes = map[string]error{name: cause}
	case len(g.causes) < maxGivenUp:
		g.causes[name] = cause
	}
}

// SingletonFaults returns an error for each singleton that this node has given up, in order of name.
func (s *System) SingletonFaults() (faults []error) {
	s.givenUp.mu.Lock()
	causes := maps.Clone(s.givenUp.causes)
	s.givenUp.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(causes)) {
		faults = append(faults, fmt.Errorf("mailroom: this node has given up the singleton %q, which may now run nowhere; call Singleton again, or restart the node: %w", name, causes[name]))
	}
	return faults
}
